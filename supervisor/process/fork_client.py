"""The host agent's side of a fork server: its spec, and how it is asked for a process."""

from collections.abc import Mapping

from supervisor.process.auxiliary import Auxiliaries
from supervisor.process.auxiliary_process import AuxiliaryLost, AuxiliarySpec
from supervisor.process.fork_server import Setup, serve
from supervisor.process.host import LaunchError
from supervisor.process.pid import Pid
from supervisor.runtime.bootstrap import BootArgs
from supervisor.tree.spec import Environment

_FORK_S = 5.0


class ServerLost(LaunchError):
    """The fork server was killed or froze, which says nothing about the actor."""


class ForkClient:
    def __init__(
        self,
        auxiliaries: Auxiliaries,
        name: str,
        environment: Environment,
        inherited: Mapping[str, str],
    ) -> None:
        self._clock = auxiliaries.clock
        self._is_spare = environment.spawn
        spec = AuxiliarySpec(
            name,
            "spare" if self._is_spare else "fork_server",
            f"{serve.__module__}:{serve.__name__}",
            Setup(environment.preload, self._is_spare),
            variables={**inherited, **dict(environment.variables)},
        )
        self._server = auxiliaries.start(spec)

    async def fork(self, boot_args: BootArgs, fds: list[int], import_timeout_s: float) -> Pid:
        """Forks an actor. Make one call at a time.

        Raises LaunchError, or OSError if no server can be started.
        """
        server, timeout_s = self._server.process(), import_timeout_s
        try:
            async with self._clock.timeout(timeout_s):
                await server.ready()
            async with self._clock.timeout(timeout_s := _FORK_S):
                await server.send(boot_args, fds)
                pid = await server.receive(int)
        except AuxiliaryLost as lost:
            if lost.last_exit.reason == "crashed" and not (server.was_ready or lost.signal):
                raise LaunchError(str(lost)) from None  # an import failed, and would again
            raise ServerLost(f"its fork server was lost: {lost}") from None
        except TimeoutError:
            server.kill("stalled", f"no answer in {timeout_s:g} s")
            kind = ServerLost if server.was_ready else LaunchError  # or else an import hangs
            raise kind(f"its fork server gave no answer in {timeout_s:g} s") from None
        except BaseException:
            # Its late answer would be taken for the next request's.
            server.kill("requested", "a launch was abandoned")
            raise
        return server.release() if self._is_spare else Pid(pid)

    def close(self) -> None:
        self._server.stop()
