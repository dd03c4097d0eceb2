"""vLLM's common flags, each a shorthand for one `--set`."""

import argparse
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

_DTYPES = {"half": "float16", "float": "float32"}
_SCALES = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
_ALWAYS = "drop it, since Vigil always does so"
_FROM_THE_MODEL = "drop it, since Vigil takes that from the model"
# What to write in place of vLLM's other flags.
_INSTEAD = {
    "--enable-chunked-prefill": _ALWAYS,
    "--enable-auto-tool-choice": _ALWAYS,
    "--tool-call-parser": _FROM_THE_MODEL,
    "--trust-remote-code": "drop it, since Vigil runs no code from a model's folder",
    "--disable-log-requests": "drop it, since Vigil logs no prompts",
    "--block-size": "drop it, since the device decides",
    "--data-parallel-size": "use --set decode.replicas=N",
    "--device": "use --set model.device=npu, cuda or cpu",
    "--quantization": "a GPTQ checkpoint needs no flag; else use --set model.quantization=int8",
    "--mm-processor-kwargs": "use --set model.processor.NAME=VALUE",
    "--allowed-origins": "use --set api.cors_origins=ORIGIN",
    "--ssl-certfile": "use --set api.tls_cert=FILE",
    "--ssl-keyfile": "use --set api.tls_key=FILE",
}


def _tokens(text: str) -> int:
    if (parts := re.fullmatch(r"([0-9]+(?:\.[0-9]+(?=\D))?)([kKmM]?)", text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count such as 20000, 20k or 32K")
    return int(Decimal(parts[1]) * _SCALES[parts[2]])


def _image_limit(text: str) -> int:
    """Takes {"image": 4} and the older image=4. Other media are refused whatever their limit."""
    try:
        braces = text.lstrip().startswith("{")
        limits = json.loads(text) if braces else dict(re.findall(r"(\w+)\s*=\s*(\w+)", text))
        limit = limits["image"]
        return int(str(limit["count"] if isinstance(limit, dict) else limit))
    except (ValueError, KeyError):
        message = f'{text!r} gives no count of images, as {{"image": 4}} does'
        raise argparse.ArgumentTypeError(message) from None


@dataclass(frozen=True)
class _Flag:
    names: str
    key: str
    read: Callable[[str], object] = str
    many: bool = False
    # For a flag that takes no value.
    sets: bool | None = None


FLAGS = (
    _Flag("--model", "model.name"),
    _Flag("--served-model-name", "model.served_name", many=True),
    _Flag("--host", "api.host"),
    _Flag("--port", "api.port", int),
    _Flag("--api-key", "api.key", many=True),
    _Flag("--dtype", "model.dtype", lambda name: _DTYPES.get(name, name)),
    _Flag("--max-model-len", "model.max_len", _tokens),
    _Flag("--tensor-parallel-size -tp", "prefill.tensor_parallel decode.tensor_parallel", int),
    _Flag("--gpu-memory-utilization", "memory.fraction", float),
    _Flag("--max-num-seqs", "engine.max_sequences", int),
    _Flag("--max-num-batched-tokens", "engine.max_batch_tokens", _tokens),
    _Flag("--seed", "api.seed", int),
    _Flag("--enforce-eager", "engine.graphs", sets=False),
    _Flag("--enable-prefix-caching", "engine.prefix_cache", sets=True),
    _Flag("--no-enable-prefix-caching", "engine.prefix_cache", sets=False),
    _Flag("--limit-mm-per-prompt", "api.max_images", _image_limit),
    _Flag("--revision", "model.revision"),
    _Flag("--chat-template", "model.chat_template"),
)


class _Shorthand(argparse.Action):
    """Joins the list of `--set`, so that of the two spellings the later one wins."""

    def __call__(
        self, parser: object, flags: argparse.Namespace, value: Any, name: str | None = None
    ) -> None:
        flag: _Flag = self.const
        toml = json.dumps(value if flag.sets is None else flag.sets, ensure_ascii=False)
        flags.set = [*flags.set, *(f"{key}={toml}" for key in flag.key.split())]


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("vLLM's flags")
    for flag in FLAGS:
        keys = " and ".join(flag.key.split())
        group.add_argument(
            *flag.names.split(),
            action=_Shorthand,
            const=flag,
            type=flag.read,
            nargs=0 if flag.sets is not None else "+" if flag.many else None,
            metavar="VALUE",
            help=f"sets {keys}" + ("" if flag.sets is None else f" to {json.dumps(flag.sets)}"),
        )


def parse_flags(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    """Also reads --max_model_len, as vLLM does, and says what replaces a flag that Vigil lacks."""
    dashed = [re.sub(r"^--[\w-]+", lambda name: name[0].replace("_", "-"), each) for each in argv]
    flags, unknown = parser.parse_known_args(dashed)
    if unknown:
        name = unknown[0].partition("=")[0]  # its value may be a key
        if name.startswith("-"):
            problem = f"unknown flag {name}; {_INSTEAD.get(name, 'see --help')}"
        else:
            problem = "an argument follows no flag; see --help for the commands, and --model"
        parser.exit(2, f"vigil: {problem}\n")
    return flags
