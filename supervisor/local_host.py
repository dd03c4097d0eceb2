"""The host agent of the supervisor's own host."""

import asyncio
import logging
import os
import signal
import socket
import sys
import threading
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

import msgspec

from supervisor import logs
from supervisor.child import CAUSE_MARK, REFUSED, Birth
from supervisor.clock import AwakeClock
from supervisor.fork_server import STOP_SIGNALS
from supervisor.host import Ending, LaunchError
from supervisor.link import receive_fds
from supervisor.linux import UsageMeter, adopt_orphans, reap_orphans
from supervisor.page import Page, Vitals
from supervisor.spec import ActorSpec, Environment
from supervisor.tcp import Site
from supervisor.watchdog import Usage

log = logging.getLogger(__name__)

_STDERR = 2
_STACKS_S = 0.5
_FORK_S = 5.0
_MAX_STACK_BYTES = 64 << 10


class _Pid:
    """A child of this process. Until we reap it its id cannot be reused, so signals are safe."""

    watched: ClassVar[set[int]] = set()

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.watched.add(pid)
        loop = asyncio.get_running_loop()
        self.status: asyncio.Future[int] = loop.create_future()

        def watch() -> None:
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
            if not loop.is_closed():
                loop.call_soon_threadsafe(reap)

        def reap() -> None:
            self.watched.remove(pid)
            self.status.set_result(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

        # Not a pidfd, which the 4.19 kernels of many Ascend hosts lack.
        threading.Thread(target=watch, name=f"wait-{pid}", daemon=True).start()

    def signal(self, number: int) -> None:
        if not self.status.done():
            os.kill(self.pid, number)


class LocalProcess:
    host: str
    args: msgspec.Struct | None

    def __init__(self, process: _Pid, control: socket.socket, page: Page, last_words: int) -> None:
        self.pid = process.pid
        self.control = control
        self._process = process
        self._page: Page | Vitals = page
        self._meter = UsageMeter(self.pid)
        # Where the process writes its stacks, or the traceback that ended it.
        self._last_words = os.fdopen(last_words, "rb", buffering=0)
        self._read_bytes = 0
        self._ending: Ending | None = None

    def vitals(self) -> Vitals:
        return self._page.read() if isinstance(self._page, Page) else self._page

    def usage(self) -> Usage:
        return self._meter.measure()

    async def stacks(self, *, wake: bool) -> str:
        self._read()  # what a stopped process dumped too late for an earlier call
        self._process.signal(signal.SIGUSR1)
        if wake:
            self._process.signal(signal.SIGCONT)
        text = ""
        for _ in range(round(_STACKS_S / 0.01)):
            await asyncio.sleep(0.01)
            more = self._read()
            if not more and (text or self._process.status.done()):
                break
            text += more
        return text

    def kill(self) -> None:
        self._process.signal(signal.SIGKILL)

    async def wait(self) -> Ending:
        status = await asyncio.shield(self._process.status)
        if self._ending is None:
            self._ending = _explain(status, self._read())
            self._last_words.close()
            self._page = self.vitals()  # the mapping holds a descriptor
        return self._ending

    def _read(self) -> str:
        if self._last_words.closed:
            return ""
        data = os.pread(self._last_words.fileno(), _MAX_STACK_BYTES, self._read_bytes)
        self._read_bytes += len(data)
        return data.decode(errors="replace")


def _explain(status: int, words: str) -> Ending:
    if status < 0:
        names = {number.value: number.name for number in signal.Signals}
        return Ending(f"killed by {names.get(-status, f'signal {-status}')}", words)
    if CAUSE_MARK not in words:
        return Ending(f"exited with status {status}", "")
    cause, _, stack = words.partition(CAUSE_MARK)[2].partition("\n")
    return Ending(cause, stack, refused=status == REFUSED)


def with_our_modules(variables: Mapping[str, str]) -> dict[str, str]:
    """With these and -P, a new Python finds this Vigil, whatever the current folder holds."""
    path = [str(Path(__file__).parents[1]), *filter(None, [variables.get("PYTHONPATH")])]
    return {**variables, "PYTHONPATH": os.pathsep.join(path)}


class _ServerLost(LaunchError):
    """The fork server died or froze, which says nothing about the actor."""


class _ForkServer:
    def __init__(self, environment: Environment, inherited: Mapping[str, str]) -> None:
        self.is_spare = environment.spawn
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._requests.setblocking(False)
        self.has_served = False
        mode = "spare" if self.is_spare else "fork"
        command = [sys.executable, "-P", "-m", "supervisor.fork_server", mode]
        with theirs, open(logs.relay("fork-server"), "wb") as output:
            theirs.set_inheritable(True)
            pid = os.posix_spawn(
                sys.executable,
                [*command, str(os.getpid()), str(theirs.fileno()), *environment.preload],
                with_our_modules({**os.environ, **inherited, **dict(environment.variables)}),
                file_actions=[(os.POSIX_SPAWN_DUP2, output.fileno(), fd) for fd in (1, 2)],
                setsigmask=STOP_SIGNALS,
            )
        self.process = _Pid(pid)

    async def fork(self, spec: ActorSpec, birth: Birth, fds: list[int], clock: AwakeClock) -> _Pid:
        try:
            if not self.has_served:
                await self._reply(clock, spec.timeouts.load_timeout_s)
                self.has_served = True
            socket.send_fds(self._requests, [msgspec.msgpack.encode(birth)], fds)
            pid = await self._reply(clock, _FORK_S)
        except OSError as error:
            raise _ServerLost(f"its fork server died: {error}") from None
        if not self.is_spare:
            return _Pid(pid)
        self._requests.close()
        return self.process

    def close(self) -> None:
        self.process.signal(signal.SIGKILL)
        self._requests.close()

    async def _reply(self, clock: AwakeClock, timeout_s: float) -> int:
        try:
            async with clock.timeout(timeout_s):
                reply, _ = await receive_fds(self._requests, 0)
        except TimeoutError:
            kind = _ServerLost if self.has_served else LaunchError  # or else an import hangs
            raise kind(f"its fork server gave no answer in {timeout_s:g} s") from None
        if not reply:
            raise _ServerLost("its fork server died")
        if not reply.isdigit():
            raise LaunchError(reply.decode(errors="replace"))
        return int(reply)


# Actors with equal environments share a fork server. A spare is for the actor of one name.
_Key = tuple[Environment, str]


def _key(spec: ActorSpec) -> _Key:
    return spec.environment, spec.name if spec.environment.spawn else ""


class LocalHost:
    """Make it on the main thread: children die with the thread that started them."""

    def __init__(self, clock: AwakeClock, site: Site | None = None) -> None:
        adopt_orphans()
        self.name = site.host if site else socket.gethostname()
        # For every process that is started from now on, under its spec's own.
        self.variables: dict[str, str] = {}
        self._site = site
        self._clock = clock
        self._servers: dict[_Key, _ForkServer] = {}
        self._turns: defaultdict[_Key, asyncio.Lock] = defaultdict(asyncio.Lock)
        # The exits of all our processes that are not yet reaped, replaced fork servers too.
        self._exits: set[asyncio.Future[int]] = set()

    def prepare(self, spec: ActorSpec) -> None:
        self._server(_key(spec))

    def forget(self, spec: ActorSpec) -> None:
        key = _key(spec)
        if spec.environment.spawn and key in self._servers and not self._turns[key].locked():
            self._servers.pop(key).close()

    async def reachable(self, spec: ActorSpec) -> None:
        pass

    async def launch(self, spec: ActorSpec) -> LocalProcess:
        # A dead actor's own children fall to us. During a launch, a stranger may be the new actor.
        if not any(turn.locked() for turn in self._turns.values()):
            reap_orphans(_Pid.watched)
        async with self._turns[_key(spec)]:
            try:
                process = await self._launch(spec)
            except _ServerLost as error:
                log.warning("launching %s again: %s", spec.name, error)
                process = await self._launch(spec)
        process.host, process.args = self.name, spec.args
        return process

    async def close(self) -> None:
        while self._servers:
            self._servers.popitem()[1].close()
        if self._exits:
            await asyncio.wait(self._exits, timeout=_FORK_S)

    async def _launch(self, spec: ActorSpec) -> LocalProcess:
        server = self._server(key := _key(spec))
        control, theirs = socket.socketpair()
        page, last_words = os.memfd_create("vigil-page"), os.memfd_create("vigil-stacks")
        output = logs.relay(spec.name)
        fds = [theirs.fileno(), page, last_words, _STDERR, output]
        if spec.listener is not None:
            fds.append(spec.listener.fileno())
        try:
            pid = await server.fork(spec, Birth(spec.name, self._site), fds, self._clock)
            self._exits.add(pid.status)
            pid.status.add_done_callback(self._exits.discard)
            if server.is_spare and self._servers.pop(key, None) is not None:
                self._server(key)
            return LocalProcess(pid, control, Page(page), last_words)
        except BaseException:
            # Its late answer would be taken for the next request's.
            self._servers.pop(key, None)
            server.close()
            # A child that was forked all the same finds its control link closed, and exits.
            control.close()
            os.close(last_words)
            raise
        finally:
            theirs.close()
            os.close(page)
            os.close(output)

    def _server(self, key: _Key) -> _ForkServer:
        if key not in self._servers:
            server = self._servers[key] = _ForkServer(key[0], self.variables)
            self._exits.add(server.process.status)
            server.process.status.add_done_callback(lambda _: self._replace(key, server))
        return self._servers[key]

    def _replace(self, key: _Key, server: _ForkServer) -> None:
        """Keeps the next restart fast. One that died importing, or in use, is left to `launch`."""
        self._exits.discard(server.process.status)
        is_idle = server.has_served and not self._turns[key].locked()
        if is_idle and self._servers.get(key) is server:
            log.warning("a fork server died; starting another")
            self._servers.pop(key).close()
            self._server(key)
