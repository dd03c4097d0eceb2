"""A file's digest, which is read once and then known by the file's stamp. Free of torch."""

import math
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import xxhash

from npu.config.config_file import ModelError, unreadable
from npu.weights.header import Entry, read_header

Tick = Callable[[], None]

PIECE_BYTES = 4 << 20  # what is read between two ticks
_ZEROS = bytes(16 << 10)
# Values next to a row of zeros may have some zero bytes of their own.
_STRAY_ZEROS = 32
# The kernel dates a write by a coarse clock, so two writes this close may get the same stamp.
_CLOCK_TICK_S = 0.02


class Stamp(NamedTuple):
    """File metadata that any write changes. `cp -p` can restore mtime, but not ctime."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, file: Path | int) -> Self:
        stat = os.stat(file)
        return cls(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


class Content(NamedTuple):
    """The file had this digest while it had this stamp."""

    digest: str
    stamp: Stamp


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "vigil"


def read_description(path: Path) -> Content:
    """The digest and stamp of a config or tokenizer file. Raises ModelError."""
    try:
        stamp = _settled_stamp(path)
        return Content(xxhash.xxh3_128_hexdigest(path.read_bytes()), stamp)
    except OSError as error:
        raise unreadable(path, error) from None


def read_weights(path: Path, tick: Tick) -> Content:
    """Raises ModelError, also for a file whose download is unfinished."""
    try:
        with path.open("rb") as file:
            return read_open_weights(path, file.fileno(), tick)
    except OSError as error:
        raise unreadable(path, error) from None


def read_open_weights(path: Path, fd: int, tick: Tick) -> Content:
    """Reads the whole file, unless a process of this host has done so since its last change."""
    stamp = _settled_stamp(fd)
    note = _note_of(path)
    with suppress(OSError, UnicodeError):
        known, _, rest = note.read_text().partition(" ")
        if rest == _seal(known, stamp):
            return Content(known, stamp)
    entries = read_header(path, fd)
    digest, zero_runs = _scan(fd, tick)
    if Stamp.of(fd) != stamp:
        raise ModelError(f"{path} is being written; wait for its download or copy to end")
    for run in zero_runs:
        if name := _damaged_tensor(fd, _widened(fd, run), entries):
            raise ModelError(
                f"the download of {path} is unfinished: it has the right size, but "
                f"{len(run):,} bytes from {name} on are zeros; download it again"
            )
    with suppress(OSError):  # without the note, the file is only read again
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(f"{digest} {_seal(digest, stamp)}")
    return Content(digest, stamp)


def has_digest(path: Path, digest: str, tick: Tick) -> bool:
    """Reads the whole file, since a fault of memory or of a disk changes no stamp."""
    try:
        with path.open("rb") as file:
            if _scan(fd := file.fileno(), tick)[0] == digest:
                return True
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)  # perhaps only the page cache is bad
            if _scan(fd, tick)[0] == digest:
                return True
    except OSError as error:
        raise unreadable(path, error) from None
    with suppress(OSError):  # a note that cannot be removed could not have been written either
        _note_of(path).unlink()
    return False


def _note_of(path: Path) -> Path:
    return cache_home() / "digests" / xxhash.xxh3_128_hexdigest(os.fsencode(path.resolve()))


def _seal(digest: str, stamp: Stamp) -> str:
    """Ties a digest to a stamp, so that neither a stale nor a damaged note is believed."""
    return xxhash.xxh3_64_hexdigest(repr((digest, tuple(stamp))).encode())


def _settled_stamp(file: Path | int) -> Stamp:
    if 0 <= time.time() - Stamp.of(file).changed_ns / 1e9 < _CLOCK_TICK_S:
        time.sleep(_CLOCK_TICK_S)
    return Stamp.of(file)


def _scan(fd: int, tick: Tick) -> tuple[str, list[range]]:
    """The digest, and the runs of blocks that hold only zeros."""
    digest, offset, block = xxhash.xxh3_128(), 0, len(_ZEROS)
    runs: list[range] = []
    while piece := os.pread(fd, PIECE_BYTES, offset):
        digest.update(piece)
        for at in range(0, len(piece), block):
            if piece.startswith(_ZEROS, at):
                start = runs.pop().start if runs and runs[-1].stop == offset + at else offset + at
                runs.append(range(start, offset + at + block))
        offset += len(piece)
        tick()
    return digest.hexdigest(), runs


def _widened(fd: int, run: range) -> range:
    """The run with the zeros that adjoin it."""
    reach = min(len(_ZEROS), run.start)
    before, after = os.pread(fd, reach, run.start - reach), os.pread(fd, len(_ZEROS), run.stop)
    start = run.start - len(before) + len(before.rstrip(b"\0"))
    return range(start, run.stop + len(after) - len(after.lstrip(b"\0")))


def _damaged_tensor(fd: int, zeros: range, entries: Mapping[str, Entry]) -> str | None:
    """The first tensor with a run of zeros that training cannot have produced.

    A model may have whole rows and columns of zeros: spare embeddings, padding, pruned neurons, or
    one matrix of a layer that was added. The gap that a download leaves cuts through a row, or
    covers a whole weight and runs on into the next.
    """
    # By offset, since tied weights are one tensor under two names.
    weights: dict[int, str] = {}
    cuts_a_row = takes_one_whole = False
    for name, entry in entries.items():
        begin, end = entry.data_offsets
        start, stop = max(begin, zeros.start), min(end, zeros.stop)
        if stop - start <= _STRAY_ZEROS or not name.endswith("weight"):
            continue
        weights[begin] = name
        takes_one_whole |= (start, stop) == (begin, end)
        row = math.ceil((end - begin) / math.prod(entry.shape[:1]))
        before, after = (begin - start) % row, (stop - begin) % row
        # Columns of padding are zeros in the row beyond, too.
        for at, size in ((start - row, before), (stop - after + row, after)):
            if size > _STRAY_ZEROS:
                beyond = os.pread(fd, size, at) if begin <= at <= end - size else b""
                cuts_a_row |= beyond.count(0) < size - _STRAY_ZEROS
    return weights[min(weights)] if cuts_a_row or (takes_one_whole and len(weights) > 1) else None
