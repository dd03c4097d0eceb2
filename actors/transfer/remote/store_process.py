"""A process that carries bytes between the arena and an outside store, and may be killed any time.

It answers each StoreCall with a Report.
"""

import importlib
from collections.abc import Callable
from functools import cache, partial

from actors.transfer.arena import Arena, content_checksum
from actors.transfer.extents import Extents
from actors.transfer.remote.backends.base import Backend, StoreFault
from actors.transfer.remote.store_calls import (
    CLIENT_TIMEOUT_S,
    Connect,
    Delete,
    Download,
    Outcome,
    Report,
    StoreCall,
    Upload,
    Verify,
)
from conf.schema import TransferConf
from supervisor.process.auxiliary_main import Owner


def serve(actor: Owner) -> None:
    conf, arena = actor.args(TransferConf), Arena(actor.fds[0])
    try:
        client = importlib.import_module(f"actors.transfer.remote.backends.{conf.backend}").Client
    except ImportError as error:
        missing = f"its client is missing ({error}); install Vigil with the extra {conf.backend}"
        actor.ready()
        while True:
            actor.receive(StoreCall)
            actor.send(Report(missing))
    store = partial(_connected, client, conf)
    actor.ready()
    while True:
        try:
            report = Report(run_store_call(actor.receive(StoreCall), arena, store))
        except StoreFault as fault:
            report = Report(str(fault), fault.spent)
        actor.send(report)


@cache
def _connected(client: type[Backend], conf: TransferConf) -> Backend:
    return client(conf, CLIENT_TIMEOUT_S)


def run_store_call(store_call: StoreCall, arena: Arena, store: Callable[[], Backend]) -> Outcome:
    match store_call:
        case Connect():
            store()
        case Verify(key, extents, checksum):
            if content_checksum(key, arena.pieces(extents)) != checksum:
                return "the data does not match its checksum"
        case Upload(segments, expiry_s):
            store().put({name: _joined(arena, each) for name, each in segments.items()}, expiry_s)
        case Download(segments):
            found = store().get(list(segments))
            for (name, extents), data in zip(segments.items(), found, strict=True):
                if data is None:
                    return f"the key {name} is gone: it was evicted, expired or lost in a restart"
                if len(data) != (length := sum(length for _, length in extents)):
                    return f"the key {name} holds {len(data)} bytes, and {length} were put"
                arena.fill(extents, memoryview(data))
        case Delete(names):
            store().delete(names)
    return None


def _joined(arena: Arena, extents: Extents) -> memoryview:
    pieces = arena.pieces(extents)
    return pieces[0] if len(pieces) == 1 else memoryview(b"".join(pieces))
