"""The page of shared memory in which an actor shows that it is alive and moving.

The host agent reads it from outside, so reading needs nothing of the actor, not even its GIL.
"""

import mmap
import os
import struct
from dataclasses import dataclass

# Each thread of work has a slot. Slot 0 is the event loop.
SLOTS = 4
_TEXT = 48
# The fields are: where, phase, subject, twice the last collective reached (plus one while in it),
# allowance in ms (0 while idle), and ticks. The ticks are written first and read last, so a reader
# never compares an old gap with a shorter allowance, or with a phase or wait that ended.
_SLOT = struct.Struct(f"{_TEXT}s{_TEXT}s{_TEXT}sQQQ")
_WHERE, _PHASE, _SUBJECT = (index * _TEXT for index in range(3))
_COLLECTIVE, _ALLOWANCE, _TICKS = -3, -2, -1
_write_text = struct.Struct(f"{_TEXT}s").pack_into


@dataclass(frozen=True, slots=True)
class SlotState:
    ticks: int
    # How long the next tick may take. None while there is no work.
    allowance_s: float | None
    where: str = ""
    phase: str = ""
    subject: str = ""
    # The number of the last collective that the thread reached, and whether it is still in it.
    collective: int = 0
    waiting: bool = False


@dataclass(frozen=True, slots=True)
class Vitals:
    heartbeats: int
    slots: tuple[SlotState, ...]


class ProgressSlot:
    """The writing side of one slot. It has one writer at a time."""

    def __init__(self, memory: memoryview) -> None:
        self._memory = memory
        self._words = memory.cast("Q")

    @property
    def ticks(self) -> int:
        return self._words[_TICKS]

    def tick(self, where: str) -> None:
        _write_text(self._memory, _WHERE, where.encode())
        self._words[_TICKS] += 1

    def renew(self) -> None:
        """Ticks without changing `where`. It counts only while ticks are promised."""
        if self._words[_ALLOWANCE]:
            self._words[_TICKS] += 1

    def expect(self, allowance_s: float | None, phase: str = "") -> None:
        """Promises ticks at most `allowance_s` apart; None withdraws the promise."""
        self._words[_TICKS] += 1
        _write_text(self._memory, _PHASE, phase.encode())
        allowance_ms = 0 if allowance_s is None else max(1, round(min(allowance_s, 1e9) * 1000))
        self._words[_ALLOWANCE] = allowance_ms

    def work_on(self, subject: str) -> None:
        _write_text(self._memory, _SUBJECT, subject.encode())

    def reach(self, collective: int) -> None:
        """Marks entry to a collective.

        Until `leave`, progress depends on the group's other members.
        """
        self._words[_TICKS] += 1
        self._words[_COLLECTIVE] = 2 * collective + 1

    def leave(self) -> None:
        self._words[_TICKS] += 1
        self._words[_COLLECTIVE] &= ~1


class ProgressPage:
    def __init__(self, fd: int) -> None:
        os.ftruncate(fd, mmap.PAGESIZE)
        self._memory = memoryview(mmap.mmap(fd, mmap.PAGESIZE))
        self._heartbeats = self._memory[:8].cast("Q")

    def beat(self) -> None:
        self._heartbeats[0] += 1

    def slot(self, index: int) -> ProgressSlot:
        if index >= SLOTS:
            raise ValueError(f"an actor has at most {SLOTS - 1} workers")
        start = 8 + index * _SLOT.size
        return ProgressSlot(self._memory[start : start + _SLOT.size])

    def read(self) -> Vitals:
        slots = _SLOT.iter_unpack(self._memory[8 : 8 + SLOTS * _SLOT.size])
        return Vitals(self._heartbeats[0], tuple(_state(*fields) for fields in slots))


_UNUSED = SlotState(0, None)


def _state(
    where: bytes, phase: bytes, subject: bytes, collective: int, allowance_ms: int, ticks: int
) -> SlotState:
    if not ticks:
        return _UNUSED
    texts = _text(where), _text(phase), _text(subject)
    return SlotState(
        ticks, allowance_ms / 1000 or None, *texts, collective // 2, collective % 2 > 0
    )


def _text(field: bytes) -> str:
    return field.rstrip(b"\0").decode(errors="replace")
