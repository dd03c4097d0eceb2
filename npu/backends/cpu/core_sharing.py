"""A host's workers use its cores one at a time, each with all of them. Free of torch.

Two teams of threads on the same cores wait for one another at every operation. So one worker runs
and the others sleep. Time slices are advisory, not a lock: a race or a hung worker costs a little
time, and no wait outlasts `_LONGEST_WAIT_S`.
"""

import ctypes
import mmap
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum

_BULK_TOKENS = 256
_STALE_S = 0.25  # a worker that has not ticked for so long is passed over
_LONGEST_WAIT_S = 1.0
# Each decode step reads all the weights, so with a large model the other slices grow with it.
_DECODE_TURNS, _LONGEST_SLICE_S = 12, 0.95
_LOOK_NS = 50_000_000  # how often a waiting worker ticks and checks the board
_NOBODY = -1


class TimeSlice(Enum):
    """For how many seconds, at least, a worker keeps the cores from one that waits.

    A decode step is seldom cut, and comes between any two other slices, which bounds the gaps in a
    stream. But each decode step reads all the weights, so a backlog of prompts lets fewer of them
    in.
    """

    BRIEF = 0.09
    DECODE = 0.2
    BULK = 0.3

    @classmethod
    def of_step(cls, sequences: int, tokens: int) -> "TimeSlice":
        if tokens == sequences:
            return cls.DECODE
        return cls.BULK if tokens >= _BULK_TOKENS else cls.BRIEF

    def seconds(self, decode_s: float) -> float:
        least: float = self.value
        if self is TimeSlice.DECODE:
            return least
        return max(least, min(_DECODE_TURNS * decode_s, _LONGEST_SLICE_S))


class Claim(ctypes.Structure):
    """A worker that has the cores, or wants them."""

    _fields_ = (("asked", ctypes.c_double), ("seen", ctypes.c_double), ("decodes", ctypes.c_bool))

    def is_live(self, now: float) -> bool:
        return bool(self.seen and now - self.seen < _STALE_S)


class Board(ctypes.Structure):
    """The workers' shared claims. The holder comes first, since its address is the futex."""

    _fields_ = (
        ("holder", ctypes.c_int32),
        ("claims", Claim * 16),
        ("decode_s", ctypes.c_double),  # for how long a decode step last had the cores
    )

    @classmethod
    def shared(cls) -> "Board":
        """A board that is shared with the processes that are forked from here on."""
        board = cls.from_buffer(mmap.mmap(-1, ctypes.sizeof(cls)))
        board.holder = _NOBODY
        return board


# The fork server imports this, and so every worker has the same one.
_BOARD = Board.shared()


def next_up(claims: Sequence[Claim], leaving: int, now: float) -> int:
    """The longest-waiting worker. Decode goes first unless it just ran, so nobody starves."""
    prefer_decode = not claims[leaving].decodes
    waiting = [
        (prefer_decode and not claim.decodes, claim.asked, index)
        for index, claim in enumerate(claims)
        if index != leaving and claim.is_live(now)
    ]
    return min(waiting)[2] if waiting else _NOBODY


class CoreSharing:
    """One worker's side of the sharing. Its `tick` wraps the one that it is given."""

    def __init__(self, tick: Callable[[str], None], board: Board = _BOARD) -> None:
        self._tick = tick
        self._board = board
        self._claims: list[Claim] = list(board.claims)
        self._own = _NOBODY
        self._slice = TimeSlice.BRIEF
        self._began = self._ends = 0.0

    @contextmanager
    def take(self, kind: TimeSlice) -> Iterator[None]:
        if self._own != _NOBODY:  # a slice may hold several steps
            yield
            return
        now, count = time.monotonic(), len(self._claims)
        places = ((os.getpid() + i) % count for i in range(count))
        self._own = next((i for i in places if not self._claims[i].is_live(now)), _NOBODY)
        if self._own == _NOBODY:
            yield
            return
        claim = self._claims[self._own]
        self._slice, claim.decodes = kind, kind is TimeSlice.DECODE
        try:
            self._wait(claim, "its turn at the cores")
            yield
        finally:
            claim.seen = 0
            self._pass_to(next_up(self._claims, self._own, time.monotonic()))
            self._own = _NOBODY

    def tick(self, label: str) -> None:
        """Ticks. If the time slice is over and another worker waits, waits for the next slice."""
        self._tick(label)
        if self._own == _NOBODY:
            return
        claim = self._claims[self._own]
        now = claim.seen = time.monotonic()
        if now > self._ends and (following := next_up(self._claims, self._own, now)) != _NOBODY:
            claim.asked = now  # first, or a quick successor would see it as the longest waiting
            self._pass_to(following)
            self._wait(claim, label)

    def _wait(self, claim: Claim, label: str) -> None:
        board = self._board
        now = claim.asked = claim.seen = time.monotonic()
        while (holder := board.holder) != self._own and now - claim.asked < _LONGEST_WAIT_S:
            if holder == _NOBODY or not self._claims[holder].is_live(now):
                board.holder = self._own
                break
            if _futex(board, _FUTEX_WAIT, holder) < 0:
                self._tick(label)
            now = claim.seen = time.monotonic()
        self._began, self._ends = now, now + self._slice.seconds(board.decode_s)

    def _pass_to(self, following: int) -> None:
        if self._slice is TimeSlice.DECODE:
            self._board.decode_s = time.monotonic() - self._began
        if self._board.holder == self._own:
            self._board.holder = following
            _futex(self._board, _FUTEX_WAKE, len(self._claims))


_SYS_FUTEX = 98 if os.uname().machine == "aarch64" else 202  # otherwise the kernels are x86-64
_FUTEX_WAIT, _FUTEX_WAKE = 0, 1
_TIMEOUT = (ctypes.c_long * 2)(0, _LOOK_NS)
_syscall = ctypes.CDLL(None).syscall


def _futex(board: Board, operation: int, value: int) -> int:
    """Negative if a wait ended without a wake-up."""
    return int(_syscall(ctypes.c_long(_SYS_FUTEX), ctypes.byref(board), operation, value, _TIMEOUT))
