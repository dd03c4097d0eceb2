"""vLLM's --speculative-config, and the flags that each set one of its entries."""

from collections.abc import Iterable
from typing import Any

from conf.schema import MOST_DRAFT_TOKENS
from supervisor.commands.flags.words import Given

# Each flag's entry, or None for the whole table.
FLAGS = {
    "--speculative-config": None,
    "--spec-method": "method",
    "--spec-model": "model",
    "--speculative-model": "model",
    "--spec-tokens": "num_speculative_tokens",
    "--num-speculative-tokens": "num_speculative_tokens",
}
_METHODS = {"ngram": "ngram", "ngram_gpu": "ngram", "suffix": "ngram", "draft_model": "draft"}
# vLLM tells these from a draft model by their names.
_OTHER_HEADS = ("eagle", "medusa", "dflash", "speculator")


def speculation_keys(flags: Iterable[Given]) -> dict[str, object]:
    """The values of [speculation] that the flags give together. Raises ValueError.

    A method that Vigil lacks gives none, since the answers are the same without it.
    """
    asked: dict[str, Any] = {}
    for flag in flags:
        asked |= {entry: flag.text} if (entry := FLAGS[flag.name]) else flag.table()
    name = str(asked.get("method") or _implied_method(str(asked.get("model", ""))))
    if (method := "mtp" if name.endswith("mtp") else _METHODS.get(name)) is None:
        return {}
    keys: dict[str, object] = {"method": method}
    if method == "draft":
        keys |= {"model": asked.get("model"), "revision": asked.get("revision")}
    if (most := asked.get("num_speculative_tokens")) is not None:
        if not str(most).isdecimal():
            raise ValueError(f"num_speculative_tokens is {most!r}, which is not a count")
        keys["max_tokens"] = min(int(most), MOST_DRAFT_TOKENS)
    keys["min_match"] = asked.get("prompt_lookup_min")
    return {key: value for key, value in keys.items() if value is not None}


def _implied_method(model: str) -> str:
    if model.strip("[]") == "ngram":
        return "ngram"
    return "draft_model" if model and not any(e in model.lower() for e in _OTHER_HEADS) else ""
