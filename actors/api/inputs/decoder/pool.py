"""The API's side of the decoder processes.

PDFium and FFmpeg are native code that reads a stranger's file. Each process has one file at a
time, so a crash or a hang costs that request alone.
"""

import asyncio
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from actors.api.errors import ApiError
from actors.api.inputs.decoder.messages import BadFile, Job, Next, Opened, Picture, Refused, Setup
from actors.api.inputs.tenancy import FairSemaphore
from supervisor.ipc.memfd import memfd_create
from supervisor.process.auxiliary import Auxiliaries, Auxiliary
from supervisor.process.auxiliary_process import AuxiliaryLost, AuxiliaryProcess, AuxiliarySpec

WIDTH = 4

# Named, not imported: the API itself never loads a decoder's library.
_ENTRY = "actors.api.inputs.decoder.worker:serve"
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
# PDFium traps when it runs out of memory.
_LIMIT_SIGNALS = (signal.SIGPROF, signal.SIGVTALRM, signal.SIGTRAP, *_CRASHES)


class OpenFile:
    """A file in a decoder process. `DecoderPool.open` turns what this raises into ApiError."""

    opened: Opened

    def __init__(self, process: AuxiliaryProcess) -> None:
        self._process = process
        # Whether the decoder is working, and whether it waits for Next.
        self._busy = self._paused = False

    async def start(self, job: Job, fd: int) -> None:
        self.opened = await self._ask(job, Opened, fd)

    async def next_picture(self) -> bytes:
        picture: Picture = await self._ask(Next(), Picture)
        return picture.png

    async def close(self) -> None:
        if self._busy:
            self._process.kill("requested", "nobody waits for its file any more")
        elif self._paused:
            await self._process.send(Next(wanted=False))

    async def _ask(self, message: Job | Next, kind: Any, *fds: int) -> Any:
        self._busy = True
        await self._process.send(message, fds)
        answer = await self._process.receive(kind | Refused)
        self._busy, self._paused = False, not isinstance(answer, Refused)
        if isinstance(answer, Refused):
            raise BadFile(answer.words)
        return answer


class DecoderPool:
    """Up to WIDTH processes, each started when it is first needed.

    The caller bounds every wait. Cancelling a busy decoder kills it, as nothing else stops one.
    """

    def __init__(self, auxiliaries: Auxiliaries, setup: Setup | None = None) -> None:
        self._auxiliaries = auxiliaries
        self._setup = setup = setup or Setup()
        self._slots = FairSemaphore(WIDTH)
        self._idle: list[Auxiliary] = []
        self._unstarted = (
            AuxiliarySpec(
                f"decoder-{index}", "media_decoder", _ENTRY, setup, limit_signals=_LIMIT_SIGNALS
            )
            for index in range(WIDTH)
        )

    @asynccontextmanager
    async def open(self, job: Job, data: bytes, param: str, tenant: str) -> AsyncIterator[OpenFile]:
        """Waits for a free process. Raises ApiError, also for the file's errors in the block."""
        try:
            async with self._process(tenant) as process:
                file = OpenFile(process)
                try:
                    with open(memfd_create("vigil-media"), "wb") as memory:  # noqa: ASYNC230 - not on a disk
                        await asyncio.to_thread(memory.write, data)
                        memory.flush()
                        await file.start(job, memory.fileno())
                    yield file
                finally:
                    await file.close()
        except BadFile as error:
            raise _bad_file(param, str(error)) from None
        except (AuxiliaryLost, OSError) as error:
            raise self._failure(error, param) from None

    @asynccontextmanager
    async def _process(self, tenant: str) -> AsyncIterator[AuxiliaryProcess]:
        async with self._slots.hold(tenant):
            if not self._idle:
                self._idle.append(self._auxiliaries.start(next(self._unstarted)))
            decoder = self._idle.pop()
            try:
                await (process := decoder.process()).ready()
                yield process
            finally:
                self._idle.append(decoder)

    def _failure(self, error: AuxiliaryLost | OSError, param: str) -> ApiError:
        setup = self._setup
        if not isinstance(error, AuxiliaryLost) or error.last_exit.reason != "requested":
            return ApiError(503, f"The API's media decoder failed: {error}", code="actor_crashed")
        match error.signal:
            case signal.SIGPROF:
                cost = f"one page or frame takes over {setup.step_cpu_s:g} s of CPU time"
            case signal.SIGVTALRM:
                cost = f"it takes over {setup.file_cpu_s:g} s of CPU time"
            case _:
                cost = f"it crashed the decoder, which has {setup.memory_bytes >> 20:,} MiB"
        return _bad_file(param, f"is damaged or too complex: {cost}")


def _bad_file(param: str, words: str) -> ApiError:
    return ApiError(400, f"{param} {words}", code="invalid_file", param=param)
