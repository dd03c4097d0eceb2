"""The openYuanrong data system.

Its client holds the GIL in every call, and takes a minute to close if its worker is dead.
"""

import os
import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from yr.datasystem import KVClient  # type: ignore[import-untyped,import-not-found,unused-ignore]

from actors.transfer.backends.base import StoreFault

# Or else each porter leaves log files of its own, with a line for every call.
_QUIET = {
    "DATASYSTEM_CLIENT_LOG_WITHOUT_PID": "true",
    "DATASYSTEM_LOG_MONITOR_ENABLE": "false",
    "DATASYSTEM_MIN_LOG_LEVEL": "2",
}


class Client:
    def __init__(self, host: str, port: int, timeout_s: float) -> None:
        os.environ.update(_QUIET | os.environ)
        timeout_ms = round(timeout_s * 1000)
        with _faults():
            ip = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][4][0]
            self._worker = KVClient(ip, port, timeout_ms, req_timeout_ms=timeout_ms)
            self._worker.init()

    def put(self, name: str, data: memoryview, expiry_s: int) -> None:
        with _faults():
            self._worker.set(name, data, ttl_second=expiry_s)

    def get(self, name: str) -> bytes | None:
        with _faults():
            try:
                data: bytes | None = self._worker.get([name])[0]
            except RuntimeError as error:
                if str(error).startswith("code: [Key not found]"):
                    return None
                raise
        return data

    def delete(self, names: Sequence[str]) -> None:
        with _faults():
            if kept := self._worker.delete(list(names)):
                raise StoreFault(f"{len(kept)} of {len(names)} keys could not be deleted")


@contextmanager
def _faults() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:
        raise StoreFault(_gist(" ".join(str(error).split()))) from None


def _gist(error: str) -> str:
    """Without the trace. A full store often shows only among the retries, so those stay."""
    parts = re.match(r"code: \[(.*?)\], msg: \[(.*?)(?:,? traceId|\. Detail|\. RPC|\]$)", error)
    if parts is None:
        return error
    retries = re.search(r"Retry detail: \[ (.*?) \]", error)
    return f"{parts[1]}: {parts[2]}" + (f" (its tries: {retries[1]})" if retries else "")
