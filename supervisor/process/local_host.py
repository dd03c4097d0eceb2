"""The host agent for this host's processes: keeps the fork servers, and launches through them."""

import asyncio
import logging
import os
import socket
from collections import defaultdict

from supervisor.ipc.memfd import memfd_create
from supervisor.ipc.tcp import Site
from supervisor.process.fork_client import ForkClient, ServerLost
from supervisor.process.linux import adopt_orphans, reap_orphans
from supervisor.process.local_process import LocalProcess, Pid
from supervisor.runtime.bootstrap import BootArgs
from supervisor.runtime.clock import AwakeClock
from supervisor.runtime.progress import ProgressPage
from supervisor.telemetry import logs
from supervisor.tree.spec import ActorSpec, Environment

log = logging.getLogger(__name__)

_STDERR = 2
_REAP_S = 5.0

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
        self._servers: dict[_Key, ForkClient] = {}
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
            reap_orphans(Pid.watched)
        async with self._turns[_key(spec)]:
            try:
                process = await self._launch(spec)
            except ServerLost as error:
                log.warning("launching %s again: %s", spec.name, error)
                process = await self._launch(spec)
        process.host, process.args = self.name, spec.args
        return process

    async def close(self) -> None:
        while self._servers:
            self._servers.popitem()[1].close()
        if self._exits:
            await asyncio.wait(self._exits, timeout=_REAP_S)

    async def _launch(self, spec: ActorSpec) -> LocalProcess:
        server = self._server(key := _key(spec))
        control, theirs = socket.socketpair()
        page, last_words = memfd_create("vigil-page"), memfd_create("vigil-stacks")
        output = logs.relay(spec.name)
        fds = [theirs.fileno(), page, last_words, _STDERR, output]
        if spec.listener is not None:
            fds.append(spec.listener.fileno())
        try:
            pid = await server.fork(spec, BootArgs(spec.name, self._site), fds, self._clock)
            self._exits.add(pid.status)
            pid.status.add_done_callback(self._exits.discard)
            if server.is_spare and self._servers.pop(key, None) is not None:
                self._server(key)
            return LocalProcess(pid, control, ProgressPage(page), last_words)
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

    def _server(self, key: _Key) -> ForkClient:
        if key not in self._servers:
            server = self._servers[key] = ForkClient(key[0], self.variables)
            self._exits.add(server.process.status)
            server.process.status.add_done_callback(lambda _: self._replace(key, server))
        return self._servers[key]

    def _replace(self, key: _Key, server: ForkClient) -> None:
        """Keeps the next restart fast. One that died importing, or in use, is left to `launch`."""
        self._exits.discard(server.process.status)
        is_idle = server.has_served and not self._turns[key].locked()
        if is_idle and self._servers.get(key) is server:
            log.warning("a fork server died; starting another")
            self._servers.pop(key).close()
            self._server(key)
