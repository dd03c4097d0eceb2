"""Another host and its processes, as the supervisor sees them through that host's agent."""

import asyncio
import itertools
import math
import socket
from dataclasses import replace

from supervisor.cluster import messages as m
from supervisor.cluster.relay import Relay
from supervisor.health.watchdog import Usage
from supervisor.ipc.messages import AuxiliaryStatus
from supervisor.ipc.tcp import TcpLink
from supervisor.process.host import Ending, HostLost, LaunchError
from supervisor.runtime.clock import AwakeClock
from supervisor.runtime.progress import SLOTS, SlotState, Vitals
from supervisor.telemetry import logs
from supervisor.tree.spec import ActorSpec

_STACKS_S = 1.0
# Vitals that are older than this many report intervals are not held against a process.
_STALE = 2.5


class RemoteHost:
    """One link to a host's agent. When the link ends, the agent kills the processes it launched."""

    def __init__(self, name: str, link: TcpLink, clock: AwakeClock, interval_s: float) -> None:
        self.name = name
        self.link = link
        self.clock = clock
        self.stale_s = _STALE * interval_s
        # What the agent reported after preparing its host. None until then.
        self.facts: bytes | None = None
        # The tree has served without this host, so a problem there must not end the tree.
        self.was_lost = False
        self.heard_at = clock.now()
        self.auxiliaries: dict[str, AuxiliaryStatus] = {}
        self._numbers = itertools.count()
        self._processes: dict[int, RemoteProcess] = {}
        self._awaited: dict[int, asyncio.Future[m.Provided]] = {}

    @property
    def silent_s(self) -> float:
        return self.clock.now() - self.heard_at

    async def provide(self, welcome: m.Welcome) -> bytes:
        """The host's facts for another welcome. Raises LaunchError. The agent bounds the work."""
        if self.link.closed:
            raise HostLost(f"its host {self.name} is out of reach")
        self._awaited[ticket := next(self._numbers)] = answer = asyncio.Future[m.Provided]()
        self.link.post(m.Provide(ticket, welcome))
        provided = await asyncio.shield(answer)
        if provided.why_not is not None:
            kind = HostLost if self.link.closed else LaunchError
            raise kind(f"the host {self.name} cannot serve it: {provided.why_not}")
        return provided.facts

    async def launch(self, spec: ActorSpec) -> "RemoteProcess":
        number = next(self._numbers)
        ours, theirs = socket.socketpair()
        process = RemoteProcess(self, number, spec, theirs)
        try:
            await process.relay.attach(ours)
            if self.link.closed:
                raise HostLost(f"its host {self.name} is out of reach")
            self._processes[number] = process
            self.link.post(m.Launch(number, m.Recipe.of(spec)))
            await process.settled.wait()
            if not process.pid:
                ending = await process.wait()
                raise (HostLost if ending.lost else LaunchError)(ending.detail)
        except BaseException:
            process.kill()
            process.relay.close()
            theirs.close()
            raise
        return process

    def receive(self, message: m.Report | m.Provided | m.Output | m.AboutProcess) -> None:
        self.heard_at = self.clock.now()
        match message:
            case m.Report(vitals):
                for number, latest in vitals.items():
                    self._processes[number].latest = latest
            case m.Provided(ticket):
                self._awaited.pop(ticket).set_result(message)
            case m.Output(line):
                logs.pass_on(line.decode(errors="backslashreplace").removesuffix("\n"))
            case _ if (process := self._processes.get(message.process)) is not None:
                process.receive(message)
                if isinstance(message, m.Exited | m.NotLaunched):
                    del self._processes[message.process]

    def lost(self, cause: str) -> None:
        ending = Ending(f"its host {self.name} is out of reach: {cause}", "", lost=True)
        for process in self._processes.values():
            process.end(ending)
        self._processes.clear()
        while self._awaited:
            ticket, answer = self._awaited.popitem()
            answer.set_result(m.Provided(ticket, why_not=cause))


class RemoteProcess:
    def __init__(self, host: RemoteHost, number: int, spec: ActorSpec, control: socket.socket):
        self.pid = 0
        self.host = host.name
        self.args = spec.args
        self.control = control
        self.relay = Relay(number, host.link)
        self.latest = Vitals(0, (SlotState(0, None),) * SLOTS)
        # Set when the process has been launched, or when its launch has failed.
        self.settled = asyncio.Event()
        self._host = host
        self._number = number
        self._usage, self._measured_at = Usage(), -math.inf
        self._ending: asyncio.Future[Ending] = asyncio.get_running_loop().create_future()
        self._dumps: asyncio.Queue[str] = asyncio.Queue()

    def vitals(self) -> Vitals:
        return self.latest

    def usage(self) -> Usage:
        host = self._host
        if host.silent_s > host.stale_s:
            # The vitals are stale because no report comes, which is the host's fault and not the
            # process's.
            return Usage(cpu_share=0.0)
        host.link.post(m.Measure(self._number))
        return self._usage if host.clock.now() - self._measured_at < 1.0 else Usage()

    async def stacks(self, *, wake: bool) -> str:
        if self._ending.done():
            return ""
        self._dumps = dumps = asyncio.Queue[str]()
        self._host.link.post(m.Dump(self._number, wake))
        try:
            async with self._host.clock.timeout(_STACKS_S):
                return await dumps.get()
        except TimeoutError:
            return ""

    def kill(self) -> None:
        if not self._ending.done():
            self._host.link.post(m.Kill(self._number))

    async def wait(self) -> Ending:
        return await asyncio.shield(self._ending)

    def receive(self, message: m.AboutProcess) -> None:
        match message:
            case m.Relayed(_, data):
                self.relay.deliver(data)
            case m.Launched(_, pid):
                self.pid = pid
                self.settled.set()
            case m.NotLaunched(_, why):
                self.end(Ending(why, ""))
            case m.Measured(_, usage):
                self._usage, self._measured_at = usage, self._host.clock.now()
            case m.Dumped(_, stacks):
                self._dumps.put_nowait(stacks)
            case m.Exited(_, ending, vitals):
                self.latest = vitals
                self.end(replace(ending, refused=False) if self._host.was_lost else ending)

    def end(self, ending: Ending) -> None:
        self._ending.set_result(ending)
        self.settled.set()
        self._dumps.put_nowait("")
        self.relay.close()
