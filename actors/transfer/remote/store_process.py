"""A process that carries bytes between the arena and an outside store, and may be killed any time.

Its standard input is a socket, and a message is one line of JSON. It answers its Setup, which is
its argument, and then each Errand with a Report.
"""

import importlib
import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

import msgspec
from setproctitle import setproctitle

from actors.transfer.arena import Arena, content_checksum
from actors.transfer.remote.backends.base import Backend, StoreFault
from actors.transfer.remote.store_calls import (
    CLIENT_TIMEOUT_S,
    Connect,
    Delete,
    Download,
    Outcome,
    Report,
    Setup,
    StoreCall,
    Upload,
    Verify,
)
from supervisor.process.linux import die_with_parent


def serve(actor: socket.socket, setup: Setup) -> None:
    def answer(failure: Outcome, spent: bool = False) -> None:
        actor.sendall(msgspec.json.encode(Report(failure, spent)) + b"\n")

    setproctitle(f"vigil {setup.backend} porter")
    try:
        client = importlib.import_module(f"actors.transfer.remote.backends.{setup.backend}").Client
    except ImportError as error:
        answer(f"its client is missing ({error}); install Vigil with the extra {setup.backend}")
    else:
        answer(None)
        store = partial(_connected, client, setup)
        arena, decoder = Arena(setup.arena_fd), msgspec.json.Decoder[StoreCall](StoreCall)
        for line in actor.makefile("rb"):
            try:
                answer(run_store_call(decoder.decode(line), arena, store))
            except StoreFault as fault:
                answer(str(fault), fault.spent)


@cache
def _connected(client: type[Backend], setup: Setup) -> Backend:
    return client(setup.host, setup.port, CLIENT_TIMEOUT_S)


def run_store_call(store_call: StoreCall, arena: Arena, store: Callable[[], Backend]) -> Outcome:
    match store_call:
        case Connect():
            store()
        case Verify(key, extents, checksum):
            if content_checksum(key, arena.pieces(extents)) != checksum:
                return "the data does not match its checksum"
        case Upload(name, extents, expiry_s):
            pieces = arena.pieces(extents)
            whole = pieces[0] if len(pieces) == 1 else memoryview(b"".join(pieces))
            store().put(name, whole, expiry_s)
        case Download(name, extents):
            if (data := store().get(name)) is None:
                return f"the key {name} is gone: it was evicted, or expired, or lost in a restart"
            if len(data) != (length := sum(length for _, length in extents)):
                return f"the key {name} holds {len(data)} bytes, and {length} were put"
            arena.fill(extents, memoryview(data))
        case Delete(names):
            store().delete(names)
    return None


def main() -> None:
    setup = msgspec.json.decode(sys.argv[1], type=Setup)
    die_with_parent(setup.parent)
    with suppress(ConnectionError):  # its actor has died, and that is reported by its own Down
        serve(socket.socket(fileno=0), setup)
    os._exit(0)  # a client may hang while it closes


if __name__ == "__main__":
    main()
