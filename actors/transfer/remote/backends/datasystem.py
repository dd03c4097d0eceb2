"""The openYuanrong data system.

Its client holds the GIL in every call, and takes a minute to close if its worker is dead.
"""

import os
import re
import socket
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from yr.datasystem import KVClient  # type: ignore[import-untyped,import-not-found,unused-ignore]

from actors.transfer.remote.backends.base import StoreFault
from conf.hosts import split_address
from conf.schema import TransferConf

T = TypeVar("T")

# When its worker returns, the client reconnects and loses the answer to a running call.
_TRIES = 2
# Without these, each store client leaves its own log files, with a line for every call.
_QUIET = {
    "DATASYSTEM_CLIENT_LOG_WITHOUT_PID": "true",
    "DATASYSTEM_LOG_MONITOR_ENABLE": "false",
    "DATASYSTEM_MIN_LOG_LEVEL": "2",
}


class Client:
    def __init__(self, conf: TransferConf, timeout_s: float) -> None:
        assert conf.address is not None
        host, port = split_address(conf.address)
        os.environ.update(_QUIET | os.environ)
        try:
            ip = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][4][0]
        except OSError as error:
            raise StoreFault(str(error)) from None
        try_ms = round(timeout_s * 1000 / _TRIES)
        self._connect = partial(_connect, ip, port, try_ms)
        self._worker = _call(self._connect)

    def put(self, segments: Mapping[str, memoryview], expiry_s: int) -> None:
        """One at a time, since the client's batch call takes only values under 500 KB."""
        for name, data in segments.items():
            self._call(partial(self._set, name, data, expiry_s))

    def get(self, names: Sequence[str]) -> list[bytes | None]:
        return self._call(lambda: self._find(names))

    def delete(self, names: Sequence[str]) -> None:
        if kept := self._call(lambda: self._worker.delete(list(names))):
            raise StoreFault(f"{len(kept)} of {len(names)} keys could not be deleted")

    def _call(self, call: Callable[[], T]) -> T:
        """A worker that has restarted refuses a client until that client connects again."""
        try:
            return _call(call)
        except StoreFault as fault:
            if not str(fault).startswith("Client and Worker disconnect"):
                raise
        self._worker = _call(self._connect)
        return _call(call)

    def _set(self, name: str, data: memoryview, expiry_s: int) -> None:
        self._worker.set(name, data, ttl_second=expiry_s)

    def _find(self, names: Sequence[str]) -> list[bytes | None]:
        try:
            data: list[bytes | None] = self._worker.get(list(names))
        except RuntimeError as error:
            if str(error).startswith("code: [Key not found]"):
                return [None] * len(names)
            raise
        return data


def _connect(ip: object, port: int, timeout_ms: int) -> Any:
    worker = KVClient(ip, port, timeout_ms, req_timeout_ms=timeout_ms)
    worker.init()
    return worker


def _call(call: Callable[[], T]) -> T:
    reasons = []
    for _ in range(_TRIES):
        try:
            return call()
        except RuntimeError as error:
            reasons.append(_gist(" ".join(str(error).split())))
            if "RPC_RECV_TIMEOUT" not in str(error):
                raise StoreFault(reasons[-1]) from None
    raise StoreFault(max(reasons, key=len), spent=True)


def _gist(error: str) -> str:
    """The error without its trace. Retries stay, since a full store often shows only there."""
    parts = re.match(r"code: \[(.*?)\], msg: \[(.*?)(?:,? traceId|\. Detail|\. RPC|\]$)", error)
    if parts is None:
        return error
    retries = re.search(r"Retry detail: \[ (.*?) \]", error)
    return f"{parts[1]}: {parts[2]}" + (f" (its tries: {retries[1]})" if retries else "")
