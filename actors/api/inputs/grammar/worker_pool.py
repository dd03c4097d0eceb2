"""The API's side of the processes that compile grammars."""

import asyncio
import os
import subprocess
import sys
from socket import socketpair

import msgspec

from actors.api.inputs.grammar.worker import Compiled, Ready, Refused, Setup
from supervisor.process.module_path import with_our_modules

_MAX_LINE_BYTES = 64 * 2**20
_REAP_POLL_S = 0.005
_DECODER: msgspec.json.Decoder[Ready | Compiled | Refused] = msgspec.json.Decoder(
    Ready | Compiled | Refused
)


class WorkerDied(Exception):
    def __init__(self, status: int, *, compiling: bool) -> None:
        super().__init__(f"killed by signal {-status}" if status < 0 else f"exit status {status}")
        self.signal = -status
        self.compiling = compiling


class WorkerPool:
    """Up to `width` workers with the same limits, each started when it is first needed.

    The caller bounds every wait. Cancelling a compile kills its worker, as nothing else stops one.
    """

    def __init__(self, setup: Setup, width: int) -> None:
        self._setup = setup
        self._turns = asyncio.Semaphore(width)
        self._workers: list[_Worker] = []
        self._reapers: set[asyncio.Task[int]] = set()

    async def compile(self, constraint: bytes) -> Compiled | Refused:
        """Waits its turn. Raises WorkerDied, or OSError if no process can be started."""
        async with self._turns:
            worker = self._idle_worker()
            worker.taken = True
            try:
                return await worker.compile(constraint)
            finally:
                worker.taken = False
                # One that was only starting is kept, or impatient clients would keep all cold.
                if worker.spent:
                    self._retire(worker)

    def pids(self) -> list[int]:
        return [worker.process.pid for worker in self._workers]

    async def close(self) -> None:
        for worker in self._workers.copy():
            self._retire(worker)
        await asyncio.gather(*self._reapers)

    def _idle_worker(self) -> "_Worker":
        for worker in [each for each in self._workers if not each.taken]:
            if worker.process.poll() is None:
                return worker
            self._retire(worker)
        self._workers.append(_Worker(self._setup))
        return self._workers[-1]

    def _retire(self, worker: "_Worker") -> None:
        if worker in self._workers:
            self._workers.remove(worker)
            worker.kill()
            self._reapers.add(reaper := asyncio.create_task(worker.status()))
            reaper.add_done_callback(self._reapers.discard)


class _Worker:
    def __init__(self, setup: Setup) -> None:
        """Call it on the event loop: a child dies with the thread that started it."""
        self.taken = False
        self.spent = False  # It owes an answer, or will give no more.
        self._ready = False
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._socket, theirs = socketpair()
        with theirs:
            # Not asyncio's, which under uvloop resets the signals that the API ignores.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "actors.api.inputs.grammar.worker"],
                stdin=theirs.fileno(),
                env=with_our_modules(os.environ),
            )
        self._setup = setup

    async def compile(self, constraint: bytes) -> Compiled | Refused:
        if self._streams is None:
            self.spent = True  # Cancelled here, asyncio closes the socket.
            self._streams = await asyncio.open_connection(sock=self._socket, limit=_MAX_LINE_BYTES)
            self.spent = False
            self._streams[1].write(msgspec.json.encode(self._setup) + b"\n")
        reader, writer = self._streams
        if not self._ready:
            if isinstance(greeting := await self._read(reader), Refused):
                self.spent = True
                return greeting
            self._ready = True
        self.spent = True
        writer.write(constraint + b"\n")
        outcome = await self._read(reader)
        assert not isinstance(outcome, Ready)
        self.spent = False
        return outcome

    def kill(self) -> None:
        """Popen signals no id that it has reaped, so this cannot hit another process."""
        self.process.kill()
        if self._streams is None:
            self._socket.close()
        else:
            self._streams[1].transport.abort()

    async def status(self) -> int:
        """For a process that is on its way out."""
        while (status := self.process.poll()) is None:  # noqa: ASYNC110 - old kernels lack pidfd
            await asyncio.sleep(_REAP_POLL_S)
        return status

    async def _read(self, reader: asyncio.StreamReader) -> Ready | Compiled | Refused:
        try:
            return _DECODER.decode(await reader.readuntil())
        except (asyncio.IncompleteReadError, ConnectionError):
            self.spent = True
            raise WorkerDied(await self.status(), compiling=self._ready) from None
