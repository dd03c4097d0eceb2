"""One process of an auxiliary, as its owner sees it: its launch, messages and verdict."""

import asyncio
import mmap
import os
import signal
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from supervisor.ipc.memfd import memfd_create
from supervisor.ipc.messages import LastExit, Reason
from supervisor.process import auxiliary_main
from supervisor.process.auxiliary_main import BEAT_S, CAUSE, HEARTBEAT, LENGTH, frame
from supervisor.process.linux import GROUP_SIGNALS, UsageMeter
from supervisor.process.module_path import with_our_modules
from supervisor.process.pid import Pid, describe_exit
from supervisor.runtime.clock import AwakeClock
from supervisor.telemetry import logs

# A process that wants a CPU or reads from disk never counts as frozen, so this suits slow hosts.
FROZEN_S = 2.0


@dataclass(frozen=True)
class AuxiliarySpec:
    name: str
    # Such as "fork_server". It is also the title that `ps` shows.
    kind: str
    # "module:function". The function takes an `auxiliary_main.Owner`.
    entry: str
    # The process gets these as `Owner.args` and `Owner.fds`.
    args: object = None
    fds: tuple[int, ...] = ()
    # Added to the owner's environment.
    variables: Mapping[str, str] = field(default_factory=dict)
    # The signals by which the kernel enforces the process's limits. Such a death is no fault.
    limit_signals: tuple[int, ...] = ()


class AuxiliaryLost(Exception):
    """The process has exited or was killed. The message says how."""

    def __init__(self, last_exit: LastExit, signal: int | None) -> None:
        super().__init__(last_exit.detail)
        self.last_exit = last_exit
        # The signal that ended it, unless its owner sent that.
        self.signal = signal


class AuxiliaryProcess:
    """Methods that wait raise AuxiliaryLost. Callers must time out a process that stays busy."""

    def __init__(
        self, spec: AuxiliarySpec, name: str, clock: AwakeClock, changed: Callable[[], None]
    ) -> None:
        """Raises OSError. `changed` is called when the process is ready, and when it is lost."""
        self._spec = spec
        self._clock = clock
        self._changed = changed
        self._loop = asyncio.get_running_loop()
        self._socket, self._page, self.child = _launch(spec, name)
        self.pid = self.child.pid
        self.was_ready = False
        self._lost: tuple[LastExit, int | None] | None = None
        self._received = bytearray()
        self._inbox = list[bytearray]()
        self._news = asyncio.Event()
        self._meter = UsageMeter(self.pid)
        self._heartbeat, self._alive_at = 0, clock.now()
        self._timer = self._loop.call_later(BEAT_S, self._watch)
        self._loop.add_reader(self._socket.fileno(), self._read)
        self.child.status.add_done_callback(self._exited)

    @property
    def last_exit(self) -> LastExit | None:
        return self._lost[0] if self._lost else None

    async def ready(self) -> None:
        await self._until(lambda: self.was_ready)

    async def send(self, message: object, fds: Sequence[int] = ()) -> None:
        """If this is cancelled, kill the process: part of the message may have been sent."""
        data = memoryview(frame(message))
        while data and self._lost is None:
            try:
                data, fds = data[socket.send_fds(self._socket, [data], fds) :], ()
            except BlockingIOError:
                self._news.clear()
                self._loop.add_writer(self._socket.fileno(), self._writable)
                await self._news.wait()
            except ConnectionError:
                return  # `receive` raises once the exit status is known

    async def receive(self, kind: Any) -> Any:
        await self._until(lambda: self._inbox)
        return msgspec.msgpack.decode(self._inbox.pop(0), type=kind)

    def kill(self, reason: Reason, detail: str) -> None:
        if self._lost is None:
            self.child.signal(signal.SIGKILL)
            self._end(LastExit(reason, detail))

    def release(self) -> Pid:
        """Stops watching a process that has become something else. The caller now owns it."""
        if self._lost is None:
            self._end(LastExit("requested", "it was put to use"))
        return self.child

    async def reaped(self) -> None:
        await asyncio.shield(self.child.status)

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            if self._lost is not None:
                raise AuxiliaryLost(*self._lost)
            self._news.clear()
            await self._news.wait()

    def _writable(self) -> None:
        self._loop.remove_writer(self._socket.fileno())
        self._news.set()

    def _read(self) -> None:
        with suppress(BlockingIOError):
            with suppress(ConnectionError):
                while data := self._socket.recv(1 << 18):
                    self._received += data
            self._loop.remove_reader(self._socket.fileno())
        while len(self._received) >= LENGTH.size:
            end = LENGTH.size + LENGTH.unpack_from(self._received)[0]
            if len(self._received) < end:
                break
            body = self._received[LENGTH.size : end]
            del self._received[:end]
            if body:
                self._inbox.append(body)
            else:
                self.was_ready = True
                self._changed()
            self._news.set()

    def _watch(self) -> None:
        self._timer = self._loop.call_later(BEAT_S, self._watch)
        now, before, self._heartbeat = self._clock.now(), self._heartbeat, self._page[HEARTBEAT]
        if self._heartbeat != before:
            self._alive_at = now
            return
        usage = self._meter.measure()
        # Imports may sleep on a slow file system, so only a stop counts before it is ready.
        working = usage.cpu_share is not None or usage.reading_disk or not self.was_ready
        if working and not usage.stopped:
            self._alive_at = now
        elif (silent_s := now - self._alive_at) >= FROZEN_S:
            state = "; the process is stopped" if usage.stopped else ""
            self.kill("silent", f"no heartbeat for {silent_s:.1f} s{state}")

    def _exited(self, status: asyncio.Future[int]) -> None:
        if self._lost is not None:
            return
        self._read()
        number = -status.result() if status.result() < 0 else None
        cause = self._page[CAUSE:].rstrip(b"\0").decode(errors="replace")
        at_a_limit = self.was_ready and number in self._spec.limit_signals
        reason: Reason = "requested" if at_a_limit else "crashed"
        self._end(LastExit(reason, cause or describe_exit(status.result())), number)

    def _end(self, last_exit: LastExit, number: int | None = None) -> None:
        self._lost = last_exit, number
        self._timer.cancel()
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_writer(self._socket.fileno())
        self._socket.close()
        self._page.close()
        self._news.set()
        self._changed()


def _launch(spec: AuxiliarySpec, name: str) -> tuple[socket.socket, mmap.mmap, Pid]:
    with ExitStack() as always, ExitStack() as on_failure:
        ours, theirs = socket.socketpair()
        on_failure.enter_context(ours)
        always.enter_context(theirs)
        always.callback(os.close, page_fd := memfd_create("vigil-auxiliary"))
        always.callback(os.close, output := logs.relay(name))
        os.pwrite(page_fd, msgspec.msgpack.encode(spec.args), mmap.PAGESIZE)
        page = on_failure.enter_context(mmap.mmap(page_fd, mmap.PAGESIZE))
        ours.setblocking(False)
        socket.send_fds(ours, [frame(None)], [page_fd, *spec.fds])
        module = ["-P", "-m", auxiliary_main.__name__]
        streams = theirs.fileno(), output, output
        pid = os.posix_spawn(
            sys.executable,
            [sys.executable, *module, str(os.getpid()), spec.kind, spec.entry],
            with_our_modules({**os.environ, **spec.variables}),
            file_actions=[(os.POSIX_SPAWN_DUP2, fd, to) for to, fd in enumerate(streams)],
            setsigmask=GROUP_SIGNALS,  # until the process has begun to ignore them
        )
        on_failure.pop_all()
    return ours, page, Pid(pid)
