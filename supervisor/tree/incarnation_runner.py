"""Runs one incarnation: launches it, handles its messages, takes its last stacks and reaps it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Protocol

import msgspec

from supervisor.health.integrity import IntegrityRecords
from supervisor.health.watchdog import Verdict
from supervisor.ipc.link import Link
from supervisor.ipc.messages import (
    Accuse,
    Answer,
    AskBaseline,
    AuxiliaryStatus,
    Boot,
    Checked,
    Corrupt,
    Cost,
    Drained,
    Failures,
    FromActor,
    Implicate,
    Load,
    Note,
    Ready,
    Reaped,
    Reason,
    Released,
    Resumed,
    SaveState,
    StandingBy,
    Stop,
    Stranded,
    Suspects,
    Working,
)
from supervisor.process.host import Ending, HostAgent, HostLost, LaunchError, Process
from supervisor.runtime.clock import AwakeClock
from supervisor.telemetry.auxiliaries import AuxiliaryTable
from supervisor.telemetry.counters import Counters
from supervisor.telemetry.events import Events
from supervisor.tree.incarnation import Incarnation
from supervisor.tree.monitors import Monitors
from supervisor.tree.registry import Registry
from supervisor.tree.replica_set import ReplicaSet
from supervisor.tree.tasks import Job

# How long to wait for the exit of an actor that was told to stop, or whose link has closed.
EXIT_S = 2.0
# A process in a driver's uninterruptible call outlives SIGKILL, perhaps until the next reboot.
KILL_S = 10.0


class Parent(Protocol):
    """What a runner needs from the supervisor: its records and its decisions."""

    host: HostAgent
    clock: AwakeClock
    registry: Registry
    monitors: Monitors
    events: Events
    counters: Counters
    integrity: IntegrityRecords
    auxiliaries: AuxiliaryTable
    explain_crash: Callable[[str], Awaitable[str]] | None

    def spawn(self, coroutine: Job) -> asyncio.Task[None]: ...

    def ready(self, incarnation: Incarnation, address: str) -> None: ...

    def refused(self, incarnation: Incarnation, ending: Ending) -> bool: ...

    def lost_host(self, incarnation: Incarnation, detail: str) -> None: ...

    def judge(self, incarnation: Incarnation, verdict: Verdict) -> None: ...

    def condemn(
        self, incarnation: Incarnation, reason: Reason, detail: str, *, external: bool = False
    ) -> None: ...


class IncarnationRunner:
    def __init__(
        self, supervisor: Parent, replica_set: ReplicaSet, incarnation: Incarnation
    ) -> None:
        self._supervisor = supervisor
        self._events = supervisor.events
        self._clock = supervisor.clock
        self._replica_set = replica_set
        self._incarnation = incarnation

    async def run(self) -> None:
        """Returns when a successor may start."""
        incarnation = self._incarnation
        if (process := await self._launch()) is None:
            incarnation.examined.set()
            return
        incarnation.process, incarnation.host = process, process.host
        self._supervisor.registry.unreaped.add(incarnation)
        try:
            await self._boot(process)
            await self._take_last_stacks(process)
        finally:
            process.kill()
            incarnation.examined.set()
        try:
            async with self._clock.timeout(KILL_S):
                await self._reap(process)
        except TimeoutError:
            detail = f"pid {process.pid} lives on {KILL_S:g} s after SIGKILL, with all it holds"
            self._events.record("unkillable", incarnation.who.name, detail)
            self._replica_set.disinherit()
            self._supervisor.spawn(self._reap(process))

    async def _launch(self) -> Process | None:
        incarnation, host = self._incarnation, self._supervisor.host
        reachable = self._supervisor.spawn(host.reachable(incarnation.spec))
        either: list[asyncio.Future[Any]] = [reachable, incarnation.verdict]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        reachable.cancel()
        try:
            return await host.launch(incarnation.spec) if incarnation.down is None else None
        except HostLost as error:
            self._supervisor.lost_host(incarnation, f"could not be launched: {error}")
        except LaunchError as error:
            self._supervisor.condemn(incarnation, "crashed", f"could not be launched: {error}")
        return None

    async def _boot(self, process: Process) -> None:
        incarnation, spec, supervisor = self._incarnation, self._incarnation.spec, self._supervisor
        kind = "restart" if supervisor.counters.restarts(incarnation.label) else "start"
        where = f" on {process.host}" if spec.hosts else ""
        self._events.record(kind, incarnation.label, f"pid {process.pid}{where}")

        def closed(cause: str) -> None:
            supervisor.spawn(self._lost_link(process, cause))

        link = Link(FromActor, self._receive, closed)
        await link.attach(process.control)
        incarnation.link = link
        args = msgspec.msgpack.encode(process.args)
        saved_state = supervisor.registry.saved_states.get(spec.name, b"")
        integrity = supervisor.integrity
        doubts = integrity.is_distrusted(self._replica_set.name), dict(integrity.corruptions)
        succession = saved_state, *doubts, incarnation.lineage, incarnation.is_standby
        incarnation.tell(Boot(incarnation.who, spec.entry, args, spec.timeouts, *succession))
        supervisor.monitors.catch_up(self._replica_set, incarnation)
        supervisor.spawn(self._await_exit(process))

    async def _take_last_stacks(self, process: Process) -> None:
        """Takes the last stacks. The monitors got their Down first, so no client waits for this."""
        verdict = await self._incarnation.verdict
        if verdict.reason in ("silent", "stalled"):
            self._events.add_stack(verdict, await process.stacks(wake=True))
        elif verdict.reason == "sibling":
            # not logged, since this actor is not the cause
            verdict.stack = await process.stacks(wake=True)
        elif verdict.reason == "requested":
            self._incarnation.tell(Stop(verdict.detail))
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), EXIT_S)

    async def _reap(self, process: Process) -> None:
        await process.wait()
        self._supervisor.registry.unreaped.remove(self._incarnation)
        self._supervisor.monitors.broadcast(
            self._replica_set, self._incarnation, Reaped(self._incarnation.who)
        )

    async def _await_exit(self, process: Process) -> None:
        incarnation, ending = self._incarnation, await process.wait()
        if ending.lost:
            self._supervisor.lost_host(incarnation, ending.detail)
        elif incarnation.down is None and not (
            ending.refused and self._supervisor.refused(incarnation, ending)
        ):
            detail, explain = ending.detail, self._supervisor.explain_crash
            if explain and process.host == self._supervisor.host.name:
                try:
                    detail = await explain(detail)
                except Exception as error:  # this only informs, so it must not end the tree
                    detail += f" (no more could be learnt: {error!r})"
            self._supervisor.condemn(incarnation, "crashed", detail, external=ending.external)
            self._events.add_stack(incarnation.verdict.result(), ending.stack)

    async def _lost_link(self, process: Process, cause: str) -> None:
        try:
            # An exit closes the link a moment before its status, the better reason, is known.
            async with self._clock.timeout(EXIT_S):
                await process.wait()
        except TimeoutError:
            detail = f"its link to the supervisor broke: {cause}"
            self._supervisor.condemn(self._incarnation, "crashed", detail)

    def _receive(self, message: FromActor) -> None:
        incarnation, supervisor = self._incarnation, self._supervisor
        if incarnation.down is not None:
            return
        match message:
            case Ready(address, faults):
                incarnation.faults = faults
                supervisor.ready(incarnation, address)
            case StandingBy(address) if incarnation.is_standby:
                supervisor.ready(incarnation, address)
            case Implicate(why):
                incarnation.implicates = why
                self._replica_set.excused &= bool(why)
            case Load():
                incarnation.load = message
            case AuxiliaryStatus():
                number = incarnation.who.incarnation
                supervisor.auxiliaries.update(incarnation.host, message, number)
            case Working(batch):
                incarnation.batch = batch
            case SaveState(state):
                supervisor.registry.saved_states[incarnation.who.name] = state
            case Drained():
                incarnation.drained.set()
            case Released(who):
                if (leaver := supervisor.registry.find(who)) and leaver.released_by is not None:
                    leaver.released_by.add(incarnation.who)
            case Cost(who, requests, count):
                if (dead := supervisor.registry.find(who)) and dead.verdict.done():
                    dead.cost |= requests
                    (dead.fell_with or dead).verdict.result().add_requests(requests.values(), count)
            case Resumed(who, names, count):
                if (dead := supervisor.registry.find(who)) and dead.verdict.done():
                    (dead.fell_with or dead).verdict.result().add_resumed(names, count)
            case Failures():
                self._events.record_failures(message)
            case Answer(ticket, json):
                incarnation.answered(ticket, json)
            case Note(event, actor, detail):
                self._events.record(event, actor, detail)
            case Accuse(who, reason, detail):
                if (accused := supervisor.registry.find(who)) is not None:
                    supervisor.judge(accused, Verdict(reason, detail, external=True))
            case Stranded(detail):
                supervisor.spawn(self._await_cause(detail))
            case AskBaseline():
                incarnation.tell(supervisor.integrity.baseline(self._replica_set.name, message))
            case Checked(age_s):
                self._passed_checks(age_s)
            case Corrupt(member, detail):
                self._condemn_as_corrupt(member, detail)
            case Suspects(who, names):
                if (dead := supervisor.registry.find(who)) and dead.down is not None:
                    since = dead.verdict.result().time - dead.down.suspect_s
                    (dead.fell_with or dead).verdict.result().add_suspects(names, since)

    def _passed_checks(self, age_s: float) -> None:
        own, integrity = self._incarnation, self._supervisor.integrity
        integrity.passed(self._replica_set.name, time.monotonic() - age_s)
        running = (
            (replica_set.name, (each.host, each.spec.devices))
            for replica_set in self._supervisor.registry.all_replica_sets()
            for each in replica_set.incarnations.values()
            if each.down is None
        )
        own.tell(integrity.sharers((own.host, own.spec.devices), running))

    def _condemn_as_corrupt(self, member: str | None, detail: str) -> None:
        members = self._replica_set.peers_of(self._incarnation)
        accused = list(members.values()) if member is None else [members[member]]
        devices = dict.fromkeys(device for each in accused for device in each.spec.devices)
        host = f" of {accused[0].host}" if accused[0].spec.hosts else ""
        detail += f", on {' or '.join(devices)}{host}" if devices else ""
        integrity = self._supervisor.integrity
        integrity.accused(accused[0].host, devices)
        after_s = integrity.suspect_s(self._replica_set.name, time.monotonic())
        self._supervisor.judge(accused[0], Verdict("corrupt", detail, member is None, after_s))
        event = accused[0].verdict.result()
        event.add_suspects((), event.time - after_s)

    async def _await_cause(self, detail: str) -> None:
        """Waits for the cause of a broken collective, which is nearly always a member's exit."""
        await self._clock.sleep(EXIT_S)
        detail = f"{self._incarnation.who.name}: {detail}"
        self._supervisor.judge(self._incarnation, Verdict("unreachable", detail, on_group=True))
