"""What a transfer actor asks of a store client. Each call gets one Report."""

import msgspec

from actors.transfer.extents import Extents

# For one call, which moves one segment at most. The client is asked to keep to the first, and its
# process is killed at the second.
CLIENT_TIMEOUT_S = 1.5
DEADLINE_S = 2.0
# A call that fails after more than this has found the store hanging. Those who wait behind it fail
# with it, so that no request sits through two time-outs.
HANGING_S = 0.5
# Only a backstop, for the segments of a transfer actor that has died.
SEGMENT_EXPIRY_S = 120


class _StoreCall(msgspec.Struct, frozen=True, tag=True):
    pass


class Connect(_StoreCall, frozen=True):
    pass


class Verify(_StoreCall, frozen=True):
    key: str
    extents: Extents
    checksum: int


class Upload(_StoreCall, frozen=True):
    name: str
    extents: Extents
    expiry_s: int = SEGMENT_EXPIRY_S


class Download(_StoreCall, frozen=True):
    name: str
    extents: Extents


class Delete(_StoreCall, frozen=True):
    names: list[str]


StoreCall = Connect | Verify | Upload | Download | Delete
# Why it failed, if it did.
Outcome = str | None


class Report(msgspec.Struct, frozen=True, array_like=True):
    failure: Outcome = None
    # The process is of no more use.
    spent: bool = False
