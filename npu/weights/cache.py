"""Weights that were computed at load, kept on disk so that they can be mapped like a checkpoint.

Workers then share one copy, and a restart does not compute them again. Each file ends with a
checksum. It is verified whenever the file's stamp is new, and a damaged file is made again.
"""

import hashlib
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from npu.config.spec import ModelError, weight_files
from npu.weights.digest import Stamp, cache_home
from npu.weights.safetensors import page_in
from npu.weights.watch import CacheFiles, Watch

log = logging.getLogger(__name__)

_FORMAT = 2  # the version of the cached files; raising it makes every older folder stale
_SOURCE = "source"  # the file in which a folder names its checkpoint
_VERIFIED = "verified"  # the subfolder with each file's stamp at its last verification
_CHECKSUM_BYTES = 8
_PIECE_BYTES = 64 << 20


class WeightCache:
    """One checkpoint's folder in the cache. Without a disk to write to, nothing is shared."""

    def __init__(self, checkpoint: str, stamps: Sequence[Stamp], watch: Watch) -> None:
        """`stamps` are those of the checkpoint's files, as the caller has them open."""
        self._checkpoint, self._watch = checkpoint, watch
        self._folder = cache_home() / "weights" / _folder_name(stamps)
        self._writable: bool | None = None  # not known until the first miss

    def get(
        self, key: str, size: int, make: Callable[[], Tensor], tick: Callable[[], None]
    ) -> Tensor:
        """The `size` bytes that `make` gives, which must follow from the checkpoint and `key`."""
        path = self._folder / key
        if (kept := self._map(path, size, tick)) is None:
            made = make()
            if not self._write(path, made, tick) or (kept := self._map(path, size, tick)) is None:
                return made
        page_in(kept, tick)
        return kept

    def _map(self, path: Path, size: int, tick: Callable[[], None]) -> Tensor | None:
        """Maps a cached file. None if it is missing, cut short or damaged."""
        try:
            stamp = Stamp.of(path)
            if self._watch.cache is None:
                self._watch.cache = CacheFiles(self._folder)
            if stamp.size == size + _CHECKSUM_BYTES:
                kept = torch.from_file(str(path), shared=False, size=stamp.size, dtype=torch.uint8)
                if _is_sound(path, stamp, kept, tick):
                    self._watch.cache.add(path, stamp)
                    return kept[:size]
            log.warning("%s, in the weight cache, is damaged, and is made again", path)
            path.unlink()
        except (OSError, RuntimeError):
            pass  # the caller makes the tensor, and warns if it cannot be cached
        return None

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


def distrust_cache() -> None:
    """Has every cached file verified again before its next use."""
    for notes in (cache_home() / "weights").glob(f"*/{_VERIFIED}"):
        shutil.rmtree(notes, ignore_errors=True)  # another worker may be at it too


def _folder_name(stamps: Sequence[Stamp]) -> str:
    return hashlib.sha256(repr((_FORMAT, list(stamps))).encode()).hexdigest()[:32]


def _is_stale(source: Path) -> bool:
    try:
        checkpoint = source.readlink()
        stamps = [Stamp.of(checkpoint / name) for name in weight_files(checkpoint)]
    except (OSError, ModelError):
        return True
    return _folder_name(stamps) != source.parent.name


def _is_sound(path: Path, stamp: Stamp, kept: Tensor, tick: Callable[[], None]) -> bool:
    note, expected = path.parent / _VERIFIED / path.name, repr(stamp).encode()
    with suppress(OSError):
        if note.read_bytes() == expected:
            return True
    data, checksum = kept[:-_CHECKSUM_BYTES], kept[-_CHECKSUM_BYTES:]
    if _checksum(path, data, tick) != checksum.numpy().tobytes():
        return False
    with suppress(OSError):  # without the note, the file is only verified again
        note.parent.mkdir(exist_ok=True)
        note.write_bytes(expected)
    return True


def _checksum(path: Path, data: Tensor, tick: Callable[[], None]) -> bytes:
    """A checksum that covers the file's name too, so that one tensor cannot pass for another."""
    checksum = xxhash.xxh3_64(f"{path.parent.name}/{path.name}".encode())
    for piece in torch.split(data, _PIECE_BYTES):
        checksum.update(piece.numpy().data)
        tick()
    return checksum.digest()


def _publish(path: Path, data: Tensor, tick: Callable[[], None]) -> None:
    """Writes a file atomically. Two workers that race both get the first one's file."""
    checksum = torch.frombuffer(bytearray(_checksum(path, data, tick)), dtype=torch.uint8)
    with tempfile.NamedTemporaryFile(dir=path.parent) as file:
        *pieces, last = torch.split(data, _PIECE_BYTES)
        for piece in (*pieces, torch.cat([last, checksum])):
            file.write(piece.numpy().data)
            file.flush()
            os.fdatasync(file.fileno())
            tick()
        # Dated a second back, so that even a write within this clock tick changes its stamp.
        os.utime(file.fileno(), (earlier := time.time() - 1, earlier))
        with suppress(FileExistsError):
            os.link(file.name, path)
