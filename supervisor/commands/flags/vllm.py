"""Parses a command's own flags together with those of `vllm serve`."""

import argparse
import difflib
import json
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from conf.hosts import overlap
from conf.schema import AdminConf, ApiConf
from supervisor.commands.flags import speculation
from supervisor.commands.flags.equivalents import EQUIVALENTS, Line, media_limit
from supervisor.commands.flags.unsupported import IGNORED, REFUSED
from supervisor.commands.flags.words import Arity, Given, is_flag, read_config, split

ARITIES: dict[str, Arity] = {
    "--config": "one",
    **IGNORED,
    **{name: refusal.flags[name] for name, refusal in REFUSED.items()},
    **{name: equivalent.arity for name, equivalent in EQUIVALENTS.items()},
}
# Where the admin port goes if --port takes its usual place.
_SPARE_ADMIN_PORT = 9001


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    """They are only described here, since `parse_flags` turns them into `--set`."""
    names = textwrap.fill(", ".join(["--config", *EQUIVALENTS]), 76, break_on_hyphens=False)
    parser.add_argument_group(
        "vLLM's flags", f"These take effect, and docs/migrating.md tells of the others:\n{names}"
    )


def parse_flags(
    parser: argparse.ArgumentParser, argv: Sequence[str], *, takes_model: bool = False
) -> argparse.Namespace:
    """With `takes_model`, a word that follows no flag names the model, and becomes `model`.

    The result also has the files of `--config` in `configs`, the names of the flags that are
    `ignored`, and in `problems` a sentence about everything that must change. None of those holds
    a value that could be a secret.
    """
    problems: dict[str, list[str]] = defaultdict(list)  # the flags that each sentence is about
    configs: list[str] = []
    words = list(_with_config(argv, parser, problems, configs))
    # Of two spellings the later one wins, so each of vLLM's flags keeps its place among the --set.
    places = [
        each if isinstance(each, str) else f"--set=\0{index}" for index, each in enumerate(words)
    ]
    flags, rest = parser.parse_known_args(places)
    given = [words[int(each[1:])] if each[:1] == "\0" else each for each in flags.set]
    flags.model = rest.pop(0) if takes_model and rest and not is_flag(rest[0]) else None
    if flags.model is not None:
        given.append(Given("--model", (flags.model,)))
    line = {each.name: each for each in given if isinstance(each, Given)}

    flags.set, ignored = [], []
    for each in given:
        if isinstance(each, str):
            flags.set.append(each)
            continue
        try:
            is_speculative = each.name in speculation.FLAGS
            overrides = _speculation(given) if is_speculative else _overrides(each, line)
        except ValueError as error:
            problems[str(error)].append(each.name)
            continue
        flags.set += overrides
        ignored += [] if overrides else [_spelled(each)]
    if flags.conf is None and "--port" in line and _takes_admin_port(flags.set):
        flags.set.insert(0, f"admin.port={_SPARE_ADMIN_PORT}")
    flags.configs = configs
    flags.ignored = list(dict.fromkeys(ignored))
    flags.problems = [
        *(f"{', '.join(dict.fromkeys(names))}: {problem}" for problem, names in problems.items()),
        *_strays(rest, [*ARITIES, *parser._option_string_actions]),
    ]
    return flags


def _takes_admin_port(overrides: Sequence[str]) -> bool:
    """Whether the API would listen where the admin port does by default."""
    last = {key: value.strip("\"'") for key, _, value in (o.partition("=") for o in overrides)}
    admin = AdminConf()
    hosts = last.get("api.host", ApiConf().host), last.get("admin.host", admin.host)
    return last.get("api.port") == str(admin.port) and overlap(*hosts)


def _with_config(
    argv: Sequence[str],
    parser: argparse.ArgumentParser,
    problems: dict[str, list[str]],
    configs: list[str],
) -> Iterator[Given | str]:
    """The file's flags come first, so that the command line's win. `configs` gets its name."""
    own, rest = parser._option_string_actions, []
    for word in split(argv, ARITIES, own):
        if isinstance(word, str) or word.name != "--config":
            rest.append(word)
            continue
        try:
            configs.append(word.text)
            yield from split(read_config(word.text), ARITIES, own)
        except ValueError as error:
            problems[str(error)].append(word.name)
    yield from rest


def _overrides(flag: Given, line: Line) -> list[str]:
    """What `--set` would say, which is nothing for a flag that is ignored. Raises ValueError."""
    if flag.name == "--config":
        raise ValueError("one file cannot name another")
    if ARITIES[flag.name] == "none" and flag.values:
        raise ValueError("it takes no value, and --no- before its name turns it off")
    if (refusal := REFUSED.get(flag.name)) and not refusal.is_harmless(flag, line):
        raise ValueError(refusal.instead)
    if (equivalent := EQUIVALENTS.get(flag.name)) is None:
        return []
    sets = []
    if flag.name == "--limit-mm-per-prompt" and (videos := media_limit(flag, "video")) is not None:
        sets.append(f"api.max_videos={videos}")
    if (value := equivalent.read(flag, line)) is None:
        return sets
    entries = _entries(value) if equivalent.by_entry else [("", value)]
    sets += [f"{key}{path}={_toml(v)}" for path, v in entries for key in equivalent.keys.split()]
    if flag.name == "--override-generation-config" and (most := flag.table().get("max_new_tokens")):
        sets.append(f"api.max_output_tokens={_toml(most)}")  # in vLLM no request may exceed it
    return sets


def _speculation(given: Sequence[Given | str]) -> list[str]:
    """These flags mean something only together, and a dotted one may come several times."""
    flags = (each for each in given if isinstance(each, Given) and each.name in speculation.FLAGS)
    keys = speculation.speculation_keys(flags)
    return [f"speculation.{key}={_toml(value)}" for key, value in keys.items()]


def _entries(value: object, path: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(value, dict) and (value or not path):
        for name, item in value.items():
            yield from _entries(item, f"{path}.{name}")
    else:
        yield path, value


def _toml(value: object) -> str:
    """TOML has no null. An empty table stands for it."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(k)} = {_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return "{}" if value is None else json.dumps(value, ensure_ascii=False)


def _spelled(flag: Given) -> str:
    return ".".join([flag.name if flag.is_on else f"--no-{flag.name[2:]}", *flag.path])


def _strays(words: Sequence[str], known: Iterable[str]) -> Iterator[str]:
    if words and not is_flag(words[0]):
        yield "an argument follows no flag; put quotes around a value with spaces, or see --help"
    for name in dict.fromkeys(word.partition("=")[0] for word in words if is_flag(word)):
        near = difflib.get_close_matches(name.replace("_", "-"), list(known), n=1, cutoff=0.8)
        yield f"unknown flag {name}; " + (f"did you mean {near[0]}?" if near else "see --help")
