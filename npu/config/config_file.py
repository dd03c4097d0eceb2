"""Reads a model's JSON files. Whatever is wrong with one becomes a ModelError that names it."""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec

Config = dict[str, Any]
_T = TypeVar("_T")


class ModelError(Exception):
    """The model cannot be served as asked. The message is one line for the operator."""


def read_json(path: Path) -> Config:
    """A key whose value is null is left out, since to transformers it means the default."""
    try:
        return section({path.name: json.loads(path.read_bytes())}, path.name)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None


def read_processor(folder: Path) -> tuple[Config, Config]:
    """The processor's settings and its image processor's, which transformers 5 saves inside."""
    outer_file = folder / "processor_config.json"
    outer = read_json(outer_file) if outer_file.exists() else {}
    inner = section(outer, "image_processor") or read_json(folder / "preprocessor_config.json")
    return outer, inner


def section(config: Config, key: str) -> Config:
    table = convert(config.get(key, {}), Config, key)
    return {name: value for name, value in table.items() if value is not None}


def convert(value: Any, kind: type[_T], where: str = "config.json") -> _T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ModelError(f"{where}: {error}") from None


def require(config: Config, key: str, supported: object) -> None:
    if config.get(key, supported) != supported:
        found = f"{key} {config[key]!r}"
        raise ModelError(f"config.json: {found} is not supported (only {supported!r})")
