"""Reads a command line, and the YAML file that it names, in the ways that vLLM spells flags."""

import json
import re
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import yaml

Arity = Literal["none", "one", "many"]

_FLAG = re.compile(r"-[-A-Za-z]")
_SHORT_NAMES = {
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-dc": "--diffusion-config",
    "-dcp": "--decode-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpa": "--data-parallel-address",
    "-dpb": "--data-parallel-backend",
    "-dpe": "--data-parallel-external-lb",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpl": "--data-parallel-size-local",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-dpn": "--data-parallel-rank",
    "-dpp": "--data-parallel-rpc-port",
    "-dpr": "--data-parallel-start-rank",
    "-ep": "--enable-expert-parallel",
    "-n": "--nnodes",
    "-O": "--optimization-level",
    "-pcp": "--prefill-context-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-r": "--node-rank",
    "-sc": "--speculative-config",
    "-tp": "--tensor-parallel-size",
}


@dataclass(frozen=True)
class Given:
    """One of vLLM's flags, under its full name."""

    name: str
    values: tuple[str, ...] = ()
    # False for a switch that was spelled --no-NAME.
    is_on: bool = True
    # The entry that a dotted flag sets: ("image",) for --limit-mm-per-prompt.image.
    path: tuple[str, ...] = ()

    @property
    def text(self) -> str:
        if not self.values:
            raise ValueError("it needs a value")
        return self.values[0]

    def table(self) -> dict[str, Any]:
        """The value as a JSON object, however it was spelled. Raises ValueError."""
        value = _json_or_text(self.text)
        for key in reversed(self.path):
            value = {key: value}
        if not isinstance(value, dict):
            raise ValueError("it takes a JSON object in single quotes, as in '{\"name\": 1}'")
        return value


def is_flag(word: str) -> bool:
    return _FLAG.match(word) is not None


def split(
    argv: Sequence[str], arities: Mapping[str, Arity], own: Collection[str]
) -> Iterator[Given | str]:
    """Each flag of `arities` with its values, and every other word as it is."""
    # A space after a line's closing backslash makes the shell pass a blank word.
    words = deque(word for word in argv if word != " ")
    while words:
        word = re.sub(r"^-O(?=\w)", "-O=", words.popleft())
        spelled, equals, attached = word.partition("=")
        head, *path = spelled.split(".")
        name, is_on = _full_name(head, arities) if is_flag(word) else (None, True)
        if head.replace("_", "-") in own:
            yield spelled.replace("_", "-") + equals + attached
        elif name is None:
            yield word
        else:
            values = [attached] if equals else []
            most = {"none": 0, "one": 1, "many": 1 if equals else len(words)}[arities[name]]
            while len(values) < most and words and not is_flag(words[0]):
                values.append(words.popleft())
            yield Given(name, tuple(values), is_on, tuple(path))


def read_config(name: str) -> list[str]:
    """The flags in a file for vLLM's --config. Raises ValueError."""
    try:
        config = yaml.safe_load(Path(name).expanduser().read_bytes()) or {}
    except OSError as error:
        raise ValueError(f"cannot read {name}: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError) as error:
        # The error's own text quotes the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        line = f", at line {mark.line + 1}" if mark else ""
        raise ValueError(f"{name} is not valid YAML{line}") from None
    if not isinstance(config, dict) or name.endswith(".toml"):
        raise ValueError(f"{name} must be YAML, as in `port: 8000`; Vigil's TOML goes to --conf")
    words = []
    for key, value in config.items():
        if isinstance(value, bool) and "." not in str(key):
            words.append(f"--{key}" if value else f"--no-{key}")
        elif isinstance(value, list):
            words += [f"--{key}", *map(_as_word, value)] if value else []
        elif value is not None:
            words.append(f"--{key}={_as_word(value)}")
    return words


def _as_word(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict | bool) else str(value)


def _full_name(spelled: str, arities: Mapping[str, Arity]) -> tuple[str | None, bool]:
    name = _SHORT_NAMES.get(spelled, spelled.replace("_", "-"))
    if name in arities:
        return name, True
    if arities.get(switch := name.replace("--no-", "--", 1)) == "none":
        return switch, False
    # Like any argparse program, vLLM takes the start of a name if only one name starts so.
    longer = [each for each in arities if each.startswith(name)]
    return longer[0] if len(longer) == 1 else None, True


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
