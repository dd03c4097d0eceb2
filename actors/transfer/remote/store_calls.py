"""What a transfer actor asks of a store client. Each call gets one Report."""

import msgspec

from actors.transfer.extents import Extents

# The client is given CLIENT_TIMEOUT_S for each call, and its process is killed at DEADLINE_S.
CLIENT_TIMEOUT_S = 1.5
DEADLINE_S = 2.0
# A call that fails after more than this has found the store hanging. The requests that wait behind
# it fail with it, so that no request sits through two time-outs.
HANGING_S = 0.5
# Only a backstop, for the segments of a transfer actor that has died.
SEGMENT_EXPIRY_S = 120
MOST_IN_FLIGHT = 8


class _StoreCall(msgspec.Struct, frozen=True, tag=True):
    pass


class Connect(_StoreCall, frozen=True):
    pass


class Verify(_StoreCall, frozen=True):
    key: str
    extents: Extents
    checksum: int


class Upload(_StoreCall, frozen=True):
    # Where each segment lies in the arena, by its name in the store. All are in flight at once.
    segments: dict[str, Extents]
    expiry_s: int = SEGMENT_EXPIRY_S


class Download(_StoreCall, frozen=True):
    segments: dict[str, Extents]


class Delete(_StoreCall, frozen=True):
    names: list[str]


StoreCall = Connect | Verify | Upload | Download | Delete
# Why it failed, if it did.
Outcome = str | None


class Report(msgspec.Struct, frozen=True, array_like=True):
    failure: Outcome = None
    # The process cannot be used again.
    spent: bool = False


class Window:
    """How many segments one call takes. On a slow link it is one, so that no deadline is missed."""

    def __init__(self) -> None:
        self.size = 1

    def observe(self, segments: int, seconds: float, failure: Outcome) -> None:
        if failure is not None or seconds > HANGING_S:
            self.size = 1
        elif seconds > HANGING_S / 2:
            self.size = max(segments // 2, 1)
        elif segments == self.size and seconds < HANGING_S / 4:
            self.size = min(2 * segments, MOST_IN_FLIGHT)
