"""The agent on another host: launches, observes and kills processes for the supervisor.

`python -m` runs it, with an Invitation on its standard input. The agent makes one decision itself:
when its link to the supervisor is down, it kills its actors and reconnects.
"""

import asyncio
import logging
import os
import pkgutil
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

import msgspec
import uvloop

from supervisor.cluster import messages as m
from supervisor.cluster.relay import Relay
from supervisor.ipc.tcp import TcpLink
from supervisor.process.host import LaunchError
from supervisor.process.linux import GROUP_SIGNALS, die_with_parent, raise_file_limit, set_title
from supervisor.process.local_host import LocalHost
from supervisor.process.local_process import LocalProcess
from supervisor.runtime.actor import CannotStart
from supervisor.runtime.clock import AwakeClock
from supervisor.runtime.progress import Vitals
from supervisor.telemetry import logs

log = logging.getLogger("supervisor.cluster.agent")

_CALL_AGAIN_S = 0.5
# After this long with no supervisor the agent exits, which gives its cards back to Ray.
_PATIENCE_S = 120.0
_REAP_S = 10.0
# When a whole node is killed, an actor may die just before its agent. This delay keeps the actor
# from being reported as the cause.
_EXIT_REPORT_DELAY_S = 0.05
_LONGEST_LINE_BYTES = 1 << 20
_CARD_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")


class Agent:
    def __init__(self, invitation: m.Invitation) -> None:
        self.site = invitation.site
        self.clock = AwakeClock()
        self.host = LocalHost(self.clock, self.site, owner=f"agent-{self.site.host}")
        self._supervisor = invitation.supervisor
        self._session: _Session | None = None
        self._providing: dict[m.Welcome, asyncio.Task[bytes]] = {}

    async def run(self) -> str:
        """Keeps reconnecting to the supervisor. Returns the reason when it gives up."""
        heard_at = self.clock.now()
        try:
            while self.clock.now() - heard_at < _PATIENCE_S:
                session = _Session(self)
                try:
                    await session.link.dial(self._supervisor)
                except ConnectionRefusedError:
                    return f"no supervisor listens at {self._supervisor}"
                except OSError:
                    pass  # the network is down, and the loop's condition bounds that
                else:
                    if session.link.proven:
                        self._session = session
                        await session.serve()
                        if session.dismissal is not None:
                            return session.dismissal
                        heard_at = self.clock.now()
                    elif not session.link.timed_out:
                        return f"another tree's supervisor listens at {self._supervisor}"
                await asyncio.sleep(_CALL_AGAIN_S)
            return f"the supervisor at {self._supervisor} was out of reach for {_PATIENCE_S:g} s"
        finally:
            await self.host.close()

    async def provide(self, welcome: m.Welcome) -> bytes:
        """Prepares this host. The work, such as a download, continues while the link is down."""

        async def provide() -> bytes:
            try:
                function = await asyncio.to_thread(pkgutil.resolve_name, welcome.entry)
                with logs.own_output_logged():
                    return bytes(await function(welcome.args, self.clock))
            finally:
                del self._providing[welcome]

        if not welcome.entry:
            return b""
        if welcome not in self._providing:
            self._providing[welcome] = asyncio.create_task(provide())
        return await asyncio.shield(self._providing[welcome])

    def forward(self, line: bytes) -> bool:
        if self._session is None or self._session.link.closed:
            return False
        self._session.link.post(m.Output(line))
        return True


class _Session:
    """One connection to the supervisor. The processes that it launched are killed when it ends."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self.link = TcpLink(agent.site, agent.clock, m.ToAgent, self._receive, self._lost)
        self.dismissal: str | None = None
        self._tasks = asyncio.TaskGroup()
        self._providing: list[asyncio.Task[None]] = []
        self._processes: dict[int, LocalProcess] = {}
        self._relays: dict[int, Relay] = {}
        # The processes that are launched or launching, and that have had no Kill.
        self._wanted: set[int] = set()

    async def serve(self) -> None:
        """Returns once the link is down and the processes are gone."""
        with suppress(TimeoutError):  # an unkillable process must not block reconnecting
            async with asyncio.timeout(None) as reaping, self._tasks:
                self.link.post(m.Hello(self._agent.site.host, m.version()))
                await self._report()
                for task in self._providing:
                    task.cancel()
                reaping.reschedule(asyncio.get_running_loop().time() + _REAP_S)

    async def _report(self) -> None:
        reported: dict[int, Vitals] = {}
        while not self.link.closed:
            if not self.link.backed_up:
                now = {number: process.vitals() for number, process in self._processes.items()}
                self.link.post(m.Report({n: v for n, v in now.items() if v != reported.get(n)}))
                reported = now
            await asyncio.sleep(m.report_interval_s(self._agent.site))

    def _lost(self, cause: str) -> None:
        if self._wanted:
            log.warning("killing this host's actors: the link to the supervisor broke: %s", cause)
        self._wanted.clear()
        for process in self._processes.values():
            process.kill()

    def _receive(self, message: m.ToAgent) -> None:
        host, spawn = self._agent.host, self._tasks.create_task
        match message:
            case m.Welcome():
                host.report_auxiliaries(lambda _, status: self.link.post(status))
                self._providing.append(spawn(self._join(message)))
            case m.Provide(ticket, welcome):
                self._providing.append(spawn(self._provide(ticket, welcome)))
            case m.Dismiss(why):
                self.dismissal = why
                self.link.close()
            case m.Prepare(recipe):
                host.prepare(recipe.spec())
            case m.Forget(recipe):
                host.forget(recipe.spec())
            case m.Launch(number, recipe):
                self._wanted.add(number)
                spawn(self._run_process(number, recipe))
            case m.Relayed(number, data) if number in self._relays:
                self._relays[number].deliver(data)
            case m.Measure(number) if number in self._processes:
                self.link.post(m.Measured(number, self._processes[number].usage()))
            case m.Dump(number, wake) if number in self._processes:
                spawn(self._dump(number, self._processes[number], wake))
            case m.Kill(number):
                self._wanted.discard(number)
                if number in self._processes:
                    self._processes[number].kill()

    async def _join(self, welcome: m.Welcome) -> None:
        try:
            facts = await self._agent.provide(welcome)
        except CannotStart as error:
            self.link.post(m.Unfit(str(error)))
        else:
            cards = {name: os.environ[name] for name in _CARD_VARIABLES if name in os.environ}
            self.link.post(m.Joined(facts, cards))

    async def _provide(self, ticket: int, welcome: m.Welcome) -> None:
        try:
            self.link.post(m.Provided(ticket, await self._agent.provide(welcome)))
        except CannotStart as error:
            self.link.post(m.Provided(ticket, why_not=str(error)))

    async def _run_process(self, number: int, recipe: m.Recipe) -> None:
        try:
            process = await self._agent.host.launch(recipe.spec())
        except LaunchError as error:
            self._wanted.discard(number)
            self.link.post(m.NotLaunched(number, str(error)))
            return
        self._processes[number] = process
        relay = self._relays[number] = Relay(number, self.link)
        try:
            await relay.attach(process.control)
            self.link.post(m.Launched(number, process.pid))
            if number not in self._wanted:
                process.kill()
            ending = await process.wait()
            if number in self._wanted and ending.detail.endswith(signal.SIGKILL.name):
                await asyncio.sleep(_EXIT_REPORT_DELAY_S)
            self.link.post(m.Exited(number, ending, process.vitals()))
        finally:
            process.kill()
            relay.close()
            self._wanted.discard(number)
            del self._processes[number], self._relays[number]

    async def _dump(self, number: int, process: LocalProcess, wake: bool) -> None:
        self.link.post(m.Dumped(number, await process.stacks(wake=wake)))


def _capture_output(forward: Callable[[bytes], bool]) -> None:
    """Sends the output of this process and its children to `forward`.

    A line that `forward` declines goes to the original standard error.
    """
    loop, (reader, writer), old = asyncio.get_running_loop(), os.pipe(), os.dup(2)
    for fd in (1, 2):
        os.dup2(writer, fd)
    os.close(writer)

    def read() -> None:  # on a thread, since the event loop writes to this pipe too
        with open(reader, "rb") as pipe:
            while line := pipe.readline(_LONGEST_LINE_BYTES):
                loop.call_soon_threadsafe(lambda line: forward(line) or os.write(old, line), line)

    threading.Thread(target=read, name="output", daemon=True).start()


async def _main(invitation: m.Invitation) -> None:
    """Runs the agent. The last line of output says why it ended."""
    stderr, agent = os.dup(2), Agent(invitation)
    _capture_output(agent.forward)
    logs.configure(f"agent-{invitation.site.host}", invitation.log_format)
    try:
        why = await agent.run()
    except BaseException as error:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        why = f"its agent crashed: {type(error).__name__}: {error}"
    os.write(stderr, f"{why}\n".encode(errors="replace"))
    os._exit(1)  # a download's thread may still be running


if __name__ == "__main__":
    die_with_parent(int(sys.argv[1]))
    for stop_signal in GROUP_SIGNALS:
        signal.signal(stop_signal, signal.SIG_IGN)
    invited = msgspec.json.decode(sys.stdin.buffer.readline(), type=m.Invitation)
    set_title(f"agent {invited.site.host}")
    raise_file_limit()
    m.version()  # cache the loaded code's version before an upgrade changes the files
    uvloop.run(_main(invited))
