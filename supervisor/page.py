"""The page of shared memory in which an actor shows that it is alive and moving.

The host agent reads it from outside, so reading needs nothing of the actor, not even its GIL.
"""

import mmap
import os
import struct
from dataclasses import dataclass

# A lane is one thread of work. Lane 0 is the event loop.
LANES = 4
_TEXT = 48
# ticks, allowance in ms (0 while idle), where, phase, subject
_LANE = struct.Struct(f"QQ{_TEXT}s{_TEXT}s{_TEXT}s")
_WHERE, _PHASE, _SUBJECT = (16 + index * _TEXT for index in range(3))
_write_text = struct.Struct(f"{_TEXT}s").pack_into


@dataclass(frozen=True, slots=True)
class LaneState:
    ticks: int
    # How long the next tick may take. None while there is no work.
    allowance_s: float | None
    where: str = ""
    phase: str = ""
    subject: str = ""


@dataclass(frozen=True, slots=True)
class Vitals:
    heartbeats: int
    lanes: tuple[LaneState, ...]


class Lane:
    """The writing side of one lane. It has one writer at a time."""

    def __init__(self, memory: memoryview) -> None:
        self._memory = memory
        self._words = memory.cast("Q")

    def tick(self, where: str) -> None:
        _write_text(self._memory, _WHERE, where.encode())
        self._words[0] += 1

    def expect(self, allowance_s: float | None, phase: str = "") -> None:
        """Promises ticks at most `allowance_s` apart; None withdraws the promise."""
        # The tick comes first, so that a shorter allowance never meets an old gap.
        self._words[0] += 1
        _write_text(self._memory, _PHASE, phase.encode())
        self._words[1] = 0 if allowance_s is None else max(1, round(min(allowance_s, 1e9) * 1000))

    def work_on(self, subject: str) -> None:
        _write_text(self._memory, _SUBJECT, subject.encode())


class Page:
    def __init__(self, fd: int) -> None:
        os.ftruncate(fd, mmap.PAGESIZE)
        self._memory = memoryview(mmap.mmap(fd, mmap.PAGESIZE))
        self._heartbeats = self._memory[:8].cast("Q")

    def beat(self) -> None:
        self._heartbeats[0] += 1

    def lane(self, index: int) -> Lane:
        if index >= LANES:
            raise ValueError(f"an actor has at most {LANES - 1} workers")
        start = 8 + index * _LANE.size
        return Lane(self._memory[start : start + _LANE.size])

    def read(self) -> Vitals:
        lanes = _LANE.iter_unpack(self._memory[8 : 8 + LANES * _LANE.size])
        return Vitals(
            self._heartbeats[0],
            tuple(
                LaneState(ticks, allowance_ms / 1000 or None, *map(_text, texts))
                if ticks
                else _UNUSED
                for ticks, allowance_ms, *texts in lanes
            ),
        )


_UNUSED = LaneState(0, None)


def _text(field: bytes) -> str:
    return field.rstrip(b"\0").decode(errors="replace")
