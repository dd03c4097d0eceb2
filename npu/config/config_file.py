"""Reads a model's JSON files. Whatever is wrong with one becomes a ModelError that names it."""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec

Config = dict[str, Any]
_T = TypeVar("_T")


class ModelError(Exception):
    """The model cannot be served as asked. The message is one line for the operator."""


def read_file(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from None
    refuse_placeholder(path, data[:256])
    return data


def unreadable(path: Path, error: OSError) -> ModelError:
    if isinstance(error, FileNotFoundError) and path.is_symlink():
        return ModelError(
            f"{path} is a dangling link to {path.readlink()}; mount or restore its target, "
            "or copy the model with `cp -rL`, which follows links"
        )
    return ModelError(f"cannot read {path}: {error.strerror}")


def refuse_placeholder(path: Path, start: bytes) -> None:
    """Raises ModelError if a file that begins with `start` is only a placeholder."""
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(
            f"{path} is a Git LFS pointer, and not the file itself; "
            f"run `git lfs install && git lfs pull` in {path.parent}"
        )
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise ModelError(f"{path} is a web page that was saved in its place; download it again")


def read_json(path: Path) -> Config:
    """Reads a JSON file, leaving out null values, which mean the default to transformers."""
    try:
        return section({path.name: json.loads(read_file(path))}, path.name)
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None


def read_processor(folder: Path) -> tuple[Config, Config]:
    """The processor's settings and its image processor's, which transformers 5 saves inside."""
    outer_file = folder / "processor_config.json"
    outer = read_json(outer_file) if outer_file.exists() else {}
    inner = section(outer, "image_processor") or read_json(folder / "preprocessor_config.json")
    return outer, inner


def read_video_processor(folder: Path) -> Config:
    """The video processor's settings, from the first place in which transformers looks for them."""
    outer, of_images = read_processor(folder)
    own_file = folder / "video_preprocessor_config.json"
    own = read_json(own_file) if own_file.exists() else of_images
    return section(outer, "video_processor") or own


def section(config: Config, key: str) -> Config:
    table = convert(config.get(key, {}), Config, key)
    return {name: value for name, value in table.items() if value is not None}


def convert(value: Any, kind: type[_T], where: str = "config.json") -> _T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ModelError(f"{where}: {error}") from None


def flag(config: Config, key: str) -> bool:
    return convert(config.get(key, False), bool, f"config.json: {key}")


def require(config: Config, key: str, supported: object) -> None:
    if config.get(key, supported) != supported:
        found = f"{key} {config[key]!r}"
        raise ModelError(f"config.json: {found} is not supported (only {supported!r})")
