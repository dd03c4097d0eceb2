"""Valkey, or any server that speaks its protocol, such as Redis."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import valkey

from actors.transfer.remote.backends.base import StoreFault

_READ_BYTES = 256 << 10


class Client:
    def __init__(self, host: str, port: int, timeout_s: float) -> None:
        # The pool replaces a connection that the server has closed, before it is next used.
        pool = valkey.ConnectionPool(
            host=host, port=port, socket_timeout=timeout_s, socket_read_size=_READ_BYTES
        )
        self._server = valkey.Valkey(connection_pool=pool)
        with _faults():
            self._server.ping()

    def put(self, name: str, data: memoryview, expiry_s: int) -> None:
        with _faults():
            self._server.set(name, data, ex=expiry_s)

    def get(self, name: str) -> bytes | None:
        with _faults():
            return cast(bytes | None, self._server.get(name))

    def delete(self, names: Sequence[str]) -> None:
        with _faults():
            self._server.delete(*names)


@contextmanager
def _faults() -> Iterator[None]:
    try:
        yield
    except valkey.exceptions.OutOfMemoryError as error:
        raise StoreFault(f"OOM {error}") from None  # the client takes the code off
    except valkey.ValkeyError as error:
        raise StoreFault(" ".join(str(error).split())) from None
