"""Pins which model a tree serves, and lets each process prove that it has that one.

The supervisor reads every file once and pins its digest and stamp. A later check compares stamps,
and reads a file only if its stamp has changed. So a restart takes no longer for a larger model.
"""

import hashlib
import json
import os
from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import Path

from npu.config.folder import description_files
from npu.config.spec import ModelError, ModelSpec
from npu.weights.digest import Content, Stamp, has_digest, read_description


class ModelChanged(ModelError):
    def __init__(self, path: Path, how: str = "has changed") -> None:
        super().__init__(
            f"{path} {how} since the server started; undo that, "
            "or run `vigil reload` to serve the new model"
        )


def read_descriptions(folder: Path) -> dict[str, Content]:
    """The config and tokenizer files. Raises ModelError."""
    return {name: read_description(folder / name) for name in description_files(folder)}


def require_descriptions(model: ModelSpec, only: Collection[str] | None = None) -> None:
    """Raises ModelError unless the config and tokenizer files are the pinned ones."""
    if not model.descriptions:
        return
    folder = Path(model.folder)
    pinned = {name: each for name, each in model.descriptions.items() if not only or name in only}
    present = {name for name in description_files(folder) if not only or name in only}
    for name in sorted(present ^ pinned.keys()):
        raise ModelChanged(folder / name, "was added" if name in present else "was removed")
    for name in _touched(folder, ((name, each.stamp) for name, each in pinned.items())):
        if read_description(folder / name).digest != pinned[name].digest:
            raise ModelChanged(folder / name)


def read_own_template(name: str | None) -> tuple[str, Content] | None:
    """Reads the operator's template. A missing file is left for the API to report."""
    if name is None or not os.path.isfile(path := os.path.expanduser(name)):
        return None
    return path, read_description(Path(path))


def require_own_template(model: ModelSpec) -> None:
    """Raises ModelError if the operator's template has changed. Only the API's host needs it."""
    if model.own_template is not None:
        path, pinned = model.own_template
        if read_description(Path(path)).digest != pinned.digest:
            raise ModelChanged(Path(path))


def touched_weights(model: ModelSpec) -> list[Path]:
    """The weight files that were written, replaced or removed since they were pinned."""
    folder = Path(model.folder)
    names = _touched(folder, ((name, each.stamp) for name, each in model.weights.items()))
    return [folder / name for name in names]


def reread_weights(model: ModelSpec, names: Iterable[str], tick: Callable[[str], None]) -> None:
    """Raises ModelError unless these files have their pinned bytes, whatever their stamps say."""
    for name in names:
        path = Path(model.folder) / name
        if not has_digest(path, model.weights[name].digest, partial(tick, f"checking {name}")):
            raise ModelChanged(path)


def digests(model: ModelSpec) -> dict[str, str]:
    return {name: each.digest for name, each in (model.descriptions | model.weights).items()}


def fingerprint(model: ModelSpec) -> str | None:
    """A digest that is the same for every copy of a model. None until the weights are pinned."""
    if not model.weights:
        return None
    template = model.own_template and model.own_template[1].digest
    facts: tuple[object, ...] = sorted(digests(model).items()), template, model.quantize_at_load
    if model.config_overrides:
        facts += (json.dumps(model.config_overrides, sort_keys=True),)
    if model.draft or model.text.mtp:
        facts += (fingerprint(model.draft) if model.draft else "mtp",)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def cache_key(model: ModelSpec) -> str:
    """A part of the name of whatever is cached or handed over, so no other model can take it."""
    return f"{fingerprint(model)}-{model.dtype}"


def _touched(folder: Path, stamps: Iterable[tuple[str, Stamp]]) -> list[str]:
    def has(name: str, stamp: Stamp) -> bool:
        try:
            return Stamp.of(folder / name) == stamp
        except OSError:
            return False

    return [name for name, stamp in stamps if not has(name, stamp)]
