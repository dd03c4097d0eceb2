"""Weights that were worked out at load, kept on disk so that they can be mapped like a checkpoint.

Workers then share one copy, and a restart does not work them out again.
"""

import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from npu.config.spec import ModelError, weight_files
from npu.weights.safetensors import page_in

log = logging.getLogger(__name__)

_FORMAT = 1  # of what is kept; a new one makes every older folder stale
_SOURCE = "source"  # the file in which a folder names its checkpoint


class WeightCache:
    """One checkpoint's folder in the cache. Without a disk to write to, nothing is shared."""

    def __init__(self, checkpoint: str) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._checkpoint = checkpoint
        self._folder = Path(home) / "vigil" / "weights" / _fingerprint(checkpoint)
        self._writable: bool | None = None  # not known until something is missing

    def get(
        self, key: str, size: int, make: Callable[[], Tensor], tick: Callable[[], None]
    ) -> Tensor:
        """The `size` bytes that `make` gives, which must follow from the checkpoint and `key`."""
        path = self._folder / key
        if (kept := _map(path, size)) is None:
            made = make()
            if not self._write(path, made, tick) or (kept := _map(path, size)) is None:
                return made
        page_in(kept, tick)
        return kept

    def _write(self, path: Path, data: Tensor, tick: Callable[[], None]) -> bool:
        try:
            if self._writable is None:
                self._open()
            if self._writable:
                _publish(path, data, tick)
        except OSError as error:
            self._writable = False
            log.warning(
                "cannot keep weights in %s (%s), so each worker makes its own copy at every start; "
                "set XDG_CACHE_HOME to a folder with room",
                self._folder,
                error.strerror,
            )
        return bool(self._writable)

    def _open(self) -> None:
        """Makes the folder, and removes those whose checkpoint has changed or gone."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (self._folder / _SOURCE).symlink_to(self._checkpoint)
        for source in self._folder.parent.glob(f"*/{_SOURCE}*"):  # the last * finds broken links
            if _is_stale(source):
                shutil.rmtree(source.parent, ignore_errors=True)  # another worker may be at it too
        self._writable = True


def _fingerprint(checkpoint: str) -> str:
    files = [(Path(checkpoint) / name).resolve() for name in weight_files(checkpoint)]
    stats = [(file, file.stat()) for file in files]
    facts = [(str(file), stat.st_size, stat.st_mtime_ns, stat.st_ino) for file, stat in stats]
    return hashlib.sha256(repr((_FORMAT, facts)).encode()).hexdigest()[:32]


def _is_stale(source: Path) -> bool:
    try:
        return _fingerprint(os.readlink(source)) != source.parent.name
    except (OSError, ModelError):
        return True


def _map(path: Path, size: int) -> Tensor | None:
    """None unless it is there, and whole."""
    try:
        if path.stat().st_size != size:
            path.unlink()
            return None
        return torch.from_file(str(path), shared=False, size=size, dtype=torch.uint8)
    except (OSError, RuntimeError):
        return None


def _publish(path: Path, data: Tensor, tick: Callable[[], None]) -> None:
    """A file appears whole or not at all. Two workers that race both get the first one's."""
    with tempfile.NamedTemporaryFile(dir=path.parent) as file:
        for piece in torch.split(data, 64 << 20):
            file.write(piece.numpy().data)
            file.flush()
            os.fdatasync(file.fileno())
            tick()
        with suppress(FileExistsError):
            os.link(file.name, path)
