"""The files through which the benchmark and the server's workers talk. Free of torch."""

import mmap
import os
import time
from pathlib import Path

import msgspec

from bench.real_size.card import Stretch

FOLDER_VARIABLE = "VIGIL_REAL_SIZE_FOLDER"
# No rank is ever this many collectives or steps ahead of another.
_RING = 4096
_POLL_S = 0.001


class StepRecord(msgspec.Struct, frozen=True):
    """A leader's totals when it has collected a step."""

    # On the machine's monotonic clock.
    at: float
    decoding: int
    prompt_tokens: int
    drew: bool
    host_s: float
    launches: int
    # On the virtual clock: when the step ended on the card, and the card's work until then.
    card_at: float
    card_busy_s: float
    launches_per_layer: int


def read_steps(folder: Path, role: str) -> list[StepRecord]:
    whole_lines = (folder / f"{role}.steps").read_bytes().rpartition(b"\n")[0]
    return msgspec.json.Decoder(StepRecord).decode_lines(whole_lines)


def shared_floats(path: Path, count: int) -> "memoryview[float]":
    """Zeros at first, in any process that names the same file."""
    with path.open("a+b") as file:
        os.ftruncate(file.fileno(), 8 * count)
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("d")


def dilation(folder: Path) -> "memoryview[float]":
    """One number: the real seconds that a virtual second takes. At 0 the cards' work is free."""
    return shared_floats(folder / "dilation", 1)


def weights_read(folder: Path) -> "memoryview[float]":
    """Bytes that the first incarnations have read, roughly, and those that later ones have."""
    return shared_floats(folder / "weights read", 2)


def resumed_in(folder: Path) -> "memoryview[float]":
    """The virtual seconds from a standby's readiness to its first step with every sequence."""
    return shared_floats(folder / "resumed in", 1)


class Ring:
    """Numbered pairs of floats, which one process writes in order and others wait for."""

    def __init__(self, path: Path) -> None:
        self._floats = shared_floats(path, 1 + 2 * _RING)

    def write(self, number: int, first: float, second: float = 0.0) -> None:
        at = 1 + 2 * (number % _RING)
        self._floats[at], self._floats[at + 1] = first, second
        self._floats[0] = number + 1

    def read(self, number: int) -> tuple[float, float]:
        """If the writer has died, the supervisor ends the reader too."""
        while self._floats[0] <= number:
            time.sleep(_POLL_S)
        at = 1 + 2 * (number % _RING)
        return self._floats[at], self._floats[at + 1]


class RingPeers:
    def __init__(self, folder: Path, role: str, rank: int, size: int) -> None:
        self._rings = [Ring(folder / f"{role}.{each}.collectives") for each in range(size)]
        self._own = self._rings[rank]

    def publish(self, collective: int, before: Stretch) -> None:
        self._own.write(collective, *before)

    def stretches(self, collective: int) -> list[Stretch]:
        return [Stretch(*ring.read(collective)) for ring in self._rings]
