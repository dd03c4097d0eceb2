"""The messages between a worker and its keeper. A worker asks, and waits for the one answer:

    Attach        Attached
    OpenWeights   Weights, or Loading if another worker is at it, or Missing if this one must load
    NewSlab       Region or NoMemory    while it loads
    Publish       Done                  when it has loaded and checked all of them
    OpenTensor    Region or NoMemory    for its KV pool
    Remember      Done

The keeper knows nothing of tensors or models. It holds regions of bytes, and an opaque manifest.
"""

from typing import Any

import msgspec

# The keeper of a card fills a region with this byte, which a worker must then see.
PROBE_BYTE = 0xA5


class Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Region(Message, frozen=True):
    size: int
    # On the host, the socket that hands out its memfd. On a card, the fields of torch's IPC.
    address: str = ""
    export: tuple[Any, ...] = ()


class Attach(Message, frozen=True):
    lineage: int


class Attached(Message, frozen=True):
    # Whether an earlier incarnation of this lineage has attached.
    has_predecessor: bool
    measurements: dict[str, float]
    # On a card: a region for the self-test, or else why the driver cannot export one.
    probe: Region | None = None
    failure: str = ""


class OpenWeights(Message, frozen=True):
    # Names the model, its part, and all that decides how it is packed.
    key: str
    # A worker holds one set of weights for each purpose: its model's, and perhaps a draft's.
    purpose: str = ""


class Weights(Message, frozen=True):
    slabs: list[Region]
    manifest: bytes


class Loading(Message, frozen=True):
    loader: str


class Missing(Message, frozen=True):
    pass


class NewSlab(Message, frozen=True):
    size: int


class Publish(Message, frozen=True):
    manifest: bytes


class OpenTensor(Message, frozen=True):
    name: str
    size: int
    on_host: bool


class NoMemory(Message, frozen=True):
    why: str


class Remember(Message, frozen=True):
    name: str
    value: float


class Done(Message, frozen=True):
    pass


ToKeeper = Attach | OpenWeights | NewSlab | Publish | OpenTensor | Remember
FromKeeper = Attached | Weights | Loading | Missing | Region | NoMemory | Done
