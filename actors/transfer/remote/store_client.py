"""The transfer actor's side of a process that talks to the outside store."""

import asyncio
import math
import os
import subprocess
import sys
from socket import socket, socketpair

import msgspec

from actors.transfer.remote.store_calls import DEADLINE_S, Outcome, Report, Setup, StoreCall
from conf.hosts import split_address
from conf.schema import TransferConf
from supervisor.process.module_path import with_our_modules
from supervisor.runtime.clock import AwakeClock

_START_S = 20.0
# A client that fails for this long may itself be what is wrong.
_FAILING_S = 5.0
_REAP_S = 2.0
_REAP_POLL_S = 0.002
# Or else glibc hands back a parcel's buffers after each call, and the page faults triple its time.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(8 << 20), "MALLOC_TRIM_THRESHOLD_": str(32 << 20)}
_decode = msgspec.json.Decoder(Report).decode


class StoreClient:
    """Runs one errand at a time. Make it on the event loop: a child dies with its thread."""

    process: subprocess.Popen[bytes]
    _socket: socket
    # None until the process has said that it is ready.
    _streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None
    _failing_since: float

    def __init__(self, conf: TransferConf, arena_fd: int, clock: AwakeClock) -> None:
        assert conf.address is not None
        self._setup = Setup(os.getpid(), arena_fd, conf.backend, *split_address(conf.address))
        self._clock = clock
        self._launch()

    async def run(self, store_call: StoreCall) -> Outcome:
        """Once this returns, the errand will touch the arena no more, however it went."""
        if self.process.poll() is not None:
            await self._replace()
        if self._streams is None:
            self._streams = await asyncio.open_connection(sock=self._socket)
            if (failure := (await self._report(_START_S)).failure) is not None:
                await self._replace()
                return failure
        self._streams[1].write(msgspec.json.encode(store_call) + b"\n")
        report = await self._report(DEADLINE_S)
        failure, now = report.failure, self._clock.now()
        self._failing_since = math.inf if failure is None else min(self._failing_since, now)
        if report.spent or now - self._failing_since > _FAILING_S:
            await self._replace()
        return failure

    async def close(self) -> None:
        """Raises TimeoutError if it will not die. Only a new arena is safe from it then."""
        self.process.kill()
        if self._streams is None:
            self._socket.close()
        else:
            self._streams[1].transport.abort()
        await self._reap()

    async def _report(self, deadline_s: float) -> Report:
        assert self._streams is not None
        try:
            async with self._clock.timeout(deadline_s):
                return _decode(await self._streams[0].readuntil())
        except TimeoutError:
            return Report(f"no answer came within {deadline_s:g} s", spent=True)
        except (asyncio.IncompleteReadError, ConnectionError):
            status = await self._reap()
            return Report(f"its client's process ended with status {status}", spent=True)

    async def _reap(self) -> int:
        async with self._clock.timeout(_REAP_S):
            while (status := self.process.poll()) is None:  # noqa: ASYNC110 - no pidfd needed
                await asyncio.sleep(_REAP_POLL_S)
        return status

    async def _replace(self) -> None:
        await self.close()
        self._launch()

    def _launch(self) -> None:
        self._streams, self._failing_since = None, math.inf
        self._socket, theirs = socketpair()
        setup = msgspec.json.encode(self._setup).decode()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "actors.transfer.remote.store_process", setup],
                stdin=theirs.fileno(),
                pass_fds=[self._setup.arena_fd],
                env=with_our_modules(_KEEP_MEMORY | os.environ),
            )
