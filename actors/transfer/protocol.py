"""The calls from a worker to the transfer actor. Each gets one Granted, Done or Refused."""

import msgspec

from actors.messages import Abort, Audit, Collected, Lease, Message, Route, Segment, Ship


class Handle(msgspec.Struct, frozen=True):
    """A pinned item. Its memory is not reused until the pin is returned or its holder is reaped."""

    key: str
    incarnation: int
    generation: int
    # (offset, length) in the arena
    extents: tuple[tuple[int, int], ...]
    checksum: int | None


class Call(Message, frozen=True):
    call: int


class Has(Call, frozen=True):
    """Is answered with Done if the embeddings are in the store."""

    key: str


class Put(Call, frozen=True):
    """Waits for memory for a lease's KV. Embeddings have reserved theirs, so they name no lease."""

    key: str
    size: int
    lease: str | None = None
    # How many ranks will get this chunk of KV.
    readers: int = 1


class Seal(Call, frozen=True):
    """The item is written. Returns the pin."""

    handle: Handle
    checksum: int


class Get(Call, frozen=True):
    """Waits for a chunk of KV to be sealed. Each of its readers can get it once."""

    key: str
    lease: str


class Unpin(Call, frozen=True):
    handle: Handle
    damaged: bool = False


class Granted(Call, frozen=True):
    handle: Handle


class Done(Call, frozen=True):
    pass


class Refused(Call, frozen=True):
    cause: str


StoreCall = Has | Put | Seal | Get | Unpin
FromStore = Granted | Done | Refused
ToTransfer = Lease | Route | Ship | Segment | Collected | Abort | Audit | StoreCall


def kv_key(cache_key: str, id: str, start: int, kv_heads: range) -> str:
    """A chunk's key. It names the model, so an engine never receives another model's KV.

    The chunk's size gives its end, so neither side needs the other's block size.
    """
    return f"kv/{cache_key}/{id}/tokens-{start}/heads-{kv_heads.start}-{kv_heads.stop}"
