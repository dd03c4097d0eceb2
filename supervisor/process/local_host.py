"""The host agent for this host's processes: keeps the fork servers, and launches through them."""

import asyncio
import itertools
import logging
import os
import socket
from collections import defaultdict
from contextlib import ExitStack
from functools import partial

from supervisor.ipc.memfd import memfd_create
from supervisor.ipc.tcp import Site
from supervisor.process.auxiliary import Auxiliaries
from supervisor.process.fork_client import ForkClient, ServerLost
from supervisor.process.host import AuxiliaryReport, LaunchError
from supervisor.process.linux import adopt_orphans, reap_orphans
from supervisor.process.local_process import LocalProcess
from supervisor.process.pid import Pid
from supervisor.runtime.bootstrap import BootArgs
from supervisor.runtime.clock import AwakeClock
from supervisor.runtime.progress import ProgressPage
from supervisor.telemetry import logs
from supervisor.tree.spec import ActorSpec, Environment

log = logging.getLogger(__name__)

_STDERR = 2

# Actors with equal environments share a fork server. A spare is for the actor of one name.
_Key = tuple[Environment, str]


def _key(spec: ActorSpec) -> _Key:
    return spec.environment, spec.name if spec.environment.spawn else ""


class LocalHost:
    """Create it on the main thread, because children die with the thread that started them."""

    def __init__(
        self, clock: AwakeClock, site: Site | None = None, owner: str = "supervisor"
    ) -> None:
        adopt_orphans()
        self.name = site.host if site else socket.gethostname()
        # Environment variables for every process started from now on. A spec's own override them.
        self.variables: dict[str, str] = {}
        self._site = site
        self._auxiliaries = Auxiliaries(owner, clock)
        self._numbers = itertools.count()
        self._servers: dict[_Key, ForkClient] = {}
        # The names of the actors that each server is for.
        self._users: defaultdict[_Key, set[str]] = defaultdict(set)
        self._launch_locks: defaultdict[_Key, asyncio.Lock] = defaultdict(asyncio.Lock)

    def report_auxiliaries(self, report: AuxiliaryReport) -> None:
        self._auxiliaries.report_to(partial(report, self.name))

    def prepare(self, spec: ActorSpec) -> None:
        self._server(spec)

    def forget(self, spec: ActorSpec) -> None:
        key = _key(spec)
        self._users[key].discard(spec.name)
        if key in self._servers and not self._users[key] and not self._launch_locks[key].locked():
            self._servers.pop(key).close()

    async def reachable(self, spec: ActorSpec) -> None:
        pass

    async def launch(self, spec: ActorSpec) -> LocalProcess:
        # We adopt a dead actor's children. During a launch, an unknown child may be the new actor.
        if not any(lock.locked() for lock in self._launch_locks.values()):
            reap_orphans(Pid.watched)
        async with self._launch_locks[_key(spec)]:
            try:
                process = await self._launch(spec)
            except ServerLost as error:
                log.warning("launching %s again: %s", spec.name, error)
                process = await self._launch(spec)
        process.host, process.args = self.name, spec.args
        return process

    async def close(self) -> None:
        await self._auxiliaries.close()

    async def _launch(self, spec: ActorSpec) -> LocalProcess:
        try:
            # After a failure, a child that was forked all the same finds its link closed and exits.
            with ExitStack() as always, ExitStack() as on_failure:
                control, theirs = socket.socketpair()
                on_failure.enter_context(control)
                always.enter_context(theirs)
                on_failure.callback(os.close, stacks_fd := memfd_create("vigil-stacks"))
                always.callback(os.close, page_fd := memfd_create("vigil-page"))
                always.callback(os.close, output := logs.relay(spec.name))
                page = ProgressPage(page_fd)
                fds = [theirs.fileno(), page_fd, stacks_fd, _STDERR, output]
                if spec.listener is not None:
                    fds.append(spec.listener.fileno())
                server, boot_args = self._server(spec), BootArgs(spec.name, self._site)
                pid = await server.fork(boot_args, fds, spec.timeouts.load_timeout_s)
                on_failure.pop_all()
        except OSError as error:  # the host is out of descriptors, processes or memory
            raise LaunchError(str(error)) from None
        self._auxiliaries.await_at_close(pid.status)
        return LocalProcess(pid, control, page, stacks_fd)

    def _server(self, spec: ActorSpec) -> ForkClient:
        self._users[key := _key(spec)].add(spec.name)
        if key not in self._servers:
            environment, actor = key
            name = f"spare-{actor}" if actor else f"fork-server-{next(self._numbers)}"
            self._servers[key] = ForkClient(self._auxiliaries, name, environment, self.variables)
        return self._servers[key]
