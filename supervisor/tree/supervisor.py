"""The supervisor: carries out the policy's actions and the watchdogs' verdicts."""

import asyncio
import math
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from supervisor.health.watchdog import Verdict
from supervisor.ipc.messages import Census, Down, Drain, Identity, Reason, Up
from supervisor.process.host import Ending, HostAgent
from supervisor.runtime.clock import AwakeClock
from supervisor.telemetry.counters import Ledger
from supervisor.telemetry.events import Event, Events
from supervisor.telemetry.incidents import Incidents
from supervisor.telemetry.post_mortem import Aftermath, Devices
from supervisor.tree import incarnation_runner, restart_policy
from supervisor.tree.incarnation import Life
from supervisor.tree.incarnation_runner import Attendant
from supervisor.tree.monitors import Monitors
from supervisor.tree.registry import Roll
from supervisor.tree.replica_set import Shift
from supervisor.tree.spec import GroupSpec, Intensity, actors

_WATCH_S = 0.1
_CENSUS_S = 0.2


class GaveUp(Exception):
    """A vital part of the tree has failed."""


class StartRefused(GaveUp):
    """An actor can never start with what it was given."""


class Supervisor:
    def __init__(
        self,
        root: GroupSpec,
        host: HostAgent,
        clock: AwakeClock,
        intensity: Intensity,
        *,
        restart_hung: bool = True,
        devices: Devices | None = None,
        incidents: Incidents | None = None,
    ) -> None:
        self.host = host
        self.clock = clock
        self.roll = Roll(root)
        self.policy = restart_policy.Policy(root, intensity)
        self.monitors = Monitors(root, self.roll.all_shifts)
        self.events = Events()
        self.ledger = Ledger()
        self.last_exits: dict[str, Event] = {}
        self.all_ready = asyncio.Event()
        self.draining = False
        self._restart_hung = restart_hung
        self._aftermath = Aftermath(self.events, self.spawn, devices or Devices(), incidents)
        # Of the tree as it began, those that have never been ready.
        self._unproven = set(self.roll.specs)
        self._tasks: set[asyncio.Task[None]] = set()
        self._ended: asyncio.Future[BaseException | None] = asyncio.Future()
        self._moved = asyncio.Event()

    @property
    def lives(self) -> dict[str, Life]:
        """The latest of each name."""
        return {life.who.name: life for life in self.roll.everyone()}

    async def run(self) -> None:
        """Supervises until `stop`, or raises GaveUp. However it ends, no process is left."""
        for spec in self.roll.specs.values():
            self.host.prepare(spec)
        self.spawn(self._send_census())
        try:
            last = self.clock.now()
            while not self._ended.done():
                now = self.clock.now()
                self._watch(now - last)
                self.start_due()
                last = now
                await asyncio.wait([self._ended], timeout=_WATCH_S)
            if (error := self._ended.result()) is not None:
                raise error
        finally:
            self.stop()
            await self._stop_actors()

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs a task until the tree stops. If it raises, so does `run`."""

        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()) is not None:
                self.stop(error)

        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(done)
        return task

    async def until(self, condition: Callable[[], object]) -> None:
        """Looks again after each start and end, and ten times a second."""
        while not condition():
            await self._moved.wait()

    def provide(self, need: str) -> None:
        self.policy.provide(need)

    def reshape(self, root: GroupSpec) -> None:
        """Starts the actors that are new in `root`. Those that it lacks must be gone already."""
        names = {spec.name for spec in actors(root)}
        for spec in actors(root):
            if spec.name not in self.roll.specs:
                self.host.prepare(spec)
        for name in self.roll.specs.keys() - names:
            self.host.forget(self.roll.specs[name])
            self.ledger.close(self.roll.specs[name], leads=self.roll.leads(name))
            self.last_exits.pop(name, None)
        self._unproven &= names
        for part in (self.roll, self.policy, self.monitors):
            part.reshape(root)
        self.start_due()

    async def drain(self, timeout_s: float) -> None:
        """A successor that comes up meanwhile takes requests too, so it is drained as well."""
        self.draining = True
        for life in self.roll.serving():
            life.tell(Drain())
        try:
            async with self.clock.timeout(timeout_s):
                while busy := [life for life in self.roll.serving() if not life.drained.is_set()]:
                    await busy[0].drained.wait()
        except TimeoutError:
            self.events.record("drain_cut", self.roll.root.name, f"not done in {timeout_s:g} s")

    def stop(self, error: BaseException | None = None, *, at_once: bool = False) -> None:
        """Makes `run` stop the actors, and then return or raise `error`."""
        if not self._ended.done():
            self._ended.set_result(error)
        if at_once:
            for life in self.roll.everyone():
                self.condemn(life, "requested", "the tree is stopping at once")
                if life.process is not None:
                    life.process.kill()

    def state(self, name: str) -> str:
        if self._ended.done():
            return "stopped"
        if any(name in shift.lives for shift in self.roll.relieved):
            return "draining"
        state = self.policy.state(name)
        return "draining" if self.draining and state == "ready" else state

    def census(self) -> Census:
        roll, rows = self.roll, []
        for name, spec in roll.specs.items():
            loads = (life.load for life in roll.lives_of(name) if life.down is None)
            rows.append(self.ledger.row(spec, self.state(name), loads, leads=roll.leads(name)))
        starting = {roll.specs[name].role for name in self._unproven}
        return self.ledger.census(rows, roll.wanted(), starting)

    def start_due(self) -> None:
        self._moved.set()
        self._moved.clear()
        if self._ended.done():
            return
        for start in self.policy.due(self.clock.now()):
            name = start.name
            # The first life of a shift follows a stop that was asked for, or nothing.
            last = self.roll.shifts[self.roll.replica_of[name]].lives.get(name)
            if self.roll.lives_of(name) or name in self.last_exits:
                self.ledger.restarted(name, last.down.reason if last and last.down else "requested")
            shift, life = self.roll.enrol(name, self.clock.now())
            self.spawn(self._live(shift, life))

    def ready(self, life: Life, address: str) -> None:
        now, name, shift = self.clock.now(), life.who.name, self.roll.shift_of(life)
        life.up = Up(life.who, life.spec.role, address, life.host)
        self._unproven.discard(name)
        if self.draining:
            life.tell(Drain())
        if shift not in self.roll.relieved:
            self.policy.ready(name, now)
        self.events.record("ready", name, f"after {now - life.born_at:.1f} s")
        self.monitors.broadcast(shift, life, life.up)
        self.start_due()
        if all(self.policy.state(name) in ("ready", "stopped") for name in self.roll.specs):
            self.all_ready.set()

    def refused(self, life: Life, ending: Ending) -> bool:
        """It has said that it can never start. True if that ends the tree, as at a first start."""
        if life.who.name not in self._unproven:
            return False
        self.stop(StartRefused(f"{life.who.name} cannot start: {ending.detail}"))
        self.condemn(life, "requested", ending.detail)
        return True

    def lost_host(self, life: Life, detail: str) -> None:
        """It is not held against the replica, or a flapping link would end the tree."""
        life.blameless = True
        self.condemn(life, "unreachable", detail)

    def judge(self, life: Life, verdict: Verdict) -> None:
        if life.down is not None:
            return
        name = self.roll.replica_of[life.who.name] if verdict.on_group else life.who.name
        if self._restart_hung or verdict.reason == "unreachable":
            who = Identity(name, life.who.incarnation)
            down = Down(who, life.spec.role, verdict.reason, verdict.detail, life.subject())
            cause = down if verdict.on_group else None
            self.condemn(life, verdict.reason, verdict.detail, cause, verdict.after_s)
        elif not life.reported:
            life.reported = True
            event = self.events.record("report", name, verdict.detail, verdict.reason)
            self.spawn(self._aftermath.reported(event, self.roll.shift_of(life), life))

    def condemn(
        self,
        life: Life,
        reason: Reason,
        detail: str,
        cause: Down | None = None,
        after_s: float | None = None,
    ) -> None:
        """The verdict on `life`, unless it has one. `after_s` is as in `Verdict`."""
        if life.down is not None:
            return
        shift = self.roll.shift_of(life)
        shift.last_down = self._declare(shift, life, reason, detail, cause)
        if self._ended.done() or reason == "requested":
            return
        after_s = life.watchdog.heartbeat_gap_s if after_s is None else after_s
        self.ledger.detected(life.spec.role, reason, after_s)
        if shift in self.roll.relieved:
            others = (name for name, other in shift.lives.items() if other.down is None)
            self._act(shift, life, [restart_policy.Kill(name, life.who.name) for name in others])
        else:
            actions = self.policy.down(life.who.name, self.clock.now(), blameless=life.blameless)
            self._act(shift, life, actions)
        self._aftermath.condemned(shift, life)

    async def _live(self, shift: Shift, life: Life) -> None:
        await Attendant(self, shift, life).run()
        why = await self._aftermath.unfit(life)
        life.gone = True
        await self.until(lambda: not shift.on_trial)
        if shift is self.roll.shifts.get(shift.name):
            if why is not None:
                self._act(shift, life, self.policy.retire(life.who.name, why))
            self.policy.reaped(life.who.name)
        self.start_due()

    async def _send_census(self) -> None:
        while True:
            await asyncio.sleep(_CENSUS_S)
            census = self.census()
            for life in self.roll.serving():
                if life.spec.dispatches:
                    life.tell(census)

    def _watch(self, elapsed_s: float) -> None:
        for shift in self.roll.all_shifts():
            for name, verdict in shift.examine(elapsed_s).items():
                if verdict is None:
                    shift.lives[name].reported = False
                else:
                    self.judge(shift.lives[name], verdict)

    def _declare(
        self, shift: Shift, life: Life, reason: Reason, detail: str, cause: Down | None
    ) -> Down:
        name = life.who.name
        if cause is not None:
            detail = f"{cause.who.name}: {detail}"
        life.down = Down(life.who, life.spec.role, reason, detail, life.subject(), cause)
        self.monitors.broadcast(shift, life, life.down)
        self.ledger.ended(name, life.load)
        kind = "stop" if reason == "requested" else "verdict"
        self.last_exits[name] = self.events.record(kind, name, detail, reason)
        if reason != "requested":
            self.last_exits[name].add_requests(life.load.names, life.load.request_count)
        life.verdict.set_result(self.last_exits[name])
        life.drained.set()
        return life.down

    def _act(self, shift: Shift, dead: Life, actions: Iterable[restart_policy.Action]) -> None:
        down = dead.down
        assert down is not None
        for action in actions:
            match action:
                case restart_policy.Kill(name):
                    # A verdict on the group is on each member alike.
                    life, reason = shift.lives[name], down.reason if down.cause else "sibling"
                    life.fell_with = dead
                    self._declare(shift, life, reason, down.origin.detail, down.origin)
                case restart_policy.Failed(name, why, math.inf):
                    self.events.record("failed", name, f"{why}; it stays so until it is started")
                case restart_policy.Failed(name, why, retry_in_s):
                    self.events.record("failed", name, f"{why}; next try in {retry_in_s:g} s")
                case restart_policy.GiveUp(why):
                    self.stop(GaveUp(f"{why}; the last time: {down.detail}"))

    async def _stop_actors(self) -> None:
        """In the reverse of the order of the specs, as in OTP."""
        try:
            for life in [x for name in reversed(self.roll.specs) for x in self.roll.lives_of(name)]:
                await self._stop_actor(life)
            await self._aftermath.finish()
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await self.host.close()

    async def _stop_actor(self, life: Life) -> None:
        cause = f", because {error}" if (error := self._ended.result()) else ""
        self.condemn(life, "requested", f"the tree is stopping{cause}")
        if life.process is not None and not life.gone:
            try:
                await asyncio.wait_for(life.process.wait(), 2 * incarnation_runner.EXIT_S)
            except TimeoutError:
                self.events.record("unkillable", life.who.name, f"pid {life.process.pid} lives on")
