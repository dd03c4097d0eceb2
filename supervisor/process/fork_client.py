"""The host agent's side of one fork server: starts it, and asks it for processes."""

import os
import signal
import socket
import sys
from collections.abc import Mapping

import msgspec

from supervisor.ipc.link import receive_fds
from supervisor.process.fork_server import GROUP_SIGNALS
from supervisor.process.host import LaunchError
from supervisor.process.local_process import Pid
from supervisor.process.module_path import with_our_modules
from supervisor.runtime.bootstrap import BootArgs
from supervisor.runtime.clock import AwakeClock
from supervisor.telemetry import logs
from supervisor.tree.spec import ActorSpec, Environment

_FORK_S = 5.0


class ServerLost(LaunchError):
    """The fork server died or froze, which says nothing about the actor."""


class ForkClient:
    def __init__(self, environment: Environment, inherited: Mapping[str, str]) -> None:
        self.is_spare = environment.spawn
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._requests.setblocking(False)
        self.has_served = False
        mode = "spare" if self.is_spare else "fork"
        command = [sys.executable, "-P", "-m", "supervisor.process.fork_server", mode]
        with theirs, open(logs.relay("fork-server"), "wb") as output:
            theirs.set_inheritable(True)
            pid = os.posix_spawn(
                sys.executable,
                [*command, str(os.getpid()), str(theirs.fileno()), *environment.preload],
                with_our_modules({**os.environ, **inherited, **dict(environment.variables)}),
                file_actions=[(os.POSIX_SPAWN_DUP2, output.fileno(), fd) for fd in (1, 2)],
                setsigmask=GROUP_SIGNALS,
            )
        self.process = Pid(pid)

    async def fork(
        self, spec: ActorSpec, boot_args: BootArgs, fds: list[int], clock: AwakeClock
    ) -> Pid:
        try:
            if not self.has_served:
                await self._reply(clock, spec.timeouts.load_timeout_s)
                self.has_served = True
            socket.send_fds(self._requests, [msgspec.msgpack.encode(boot_args)], fds)
            pid = await self._reply(clock, _FORK_S)
        except OSError as error:
            raise ServerLost(f"its fork server died: {error}") from None
        if not self.is_spare:
            return Pid(pid)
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
            kind = ServerLost if self.has_served else LaunchError  # or else an import hangs
            raise kind(f"its fork server gave no answer in {timeout_s:g} s") from None
        if not reply:
            raise ServerLost("its fork server died")
        if not reply.isdigit():
            raise LaunchError(reply.decode(errors="replace"))
        return int(reply)
