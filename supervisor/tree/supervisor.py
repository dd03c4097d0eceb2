"""The supervisor: carries out the policy's actions and the watchdogs' verdicts."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from functools import partial
from typing import Any

from msgspec.structs import replace

from supervisor.health.integrity import IntegrityRecords
from supervisor.health.watchdog import Verdict
from supervisor.ipc.messages import Census, Down, Drain, Identity, Promote, Reason, Up
from supervisor.process.host import Ending, HostAgent
from supervisor.runtime.clock import AwakeClock
from supervisor.runtime.descriptors import DescriptorWatch
from supervisor.telemetry.auxiliaries import AuxiliaryTable
from supervisor.telemetry.counters import Counters
from supervisor.telemetry.events import Event, Events
from supervisor.telemetry.incidents import Incidents
from supervisor.tree import restart_policy, shutdown
from supervisor.tree.incarnation import Incarnation
from supervisor.tree.incarnation_runner import IncarnationRunner
from supervisor.tree.monitors import Monitors
from supervisor.tree.post_mortem import Devices, PostMortem
from supervisor.tree.registry import Registry
from supervisor.tree.replica_set import ReplicaSet
from supervisor.tree.spec import STANDBY, GroupSpec, Intensity, actors
from supervisor.tree.succession import standbys
from supervisor.tree.succession.dependents import Dependencies
from supervisor.tree.tasks import Tasks

_WATCH_S = 0.1
_CENSUS_S = 0.2


class GaveUp(Exception):
    """A vital part of the tree has failed."""


class StartRefused(GaveUp):
    """An actor can never start with its configuration."""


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
        explain_crash: Callable[[str], Awaitable[str]] | None = None,
        events: Events | None = None,
    ) -> None:
        self.host = host
        self.clock = clock
        # Adds what only the application knows to the cause of a crash on this host.
        self.explain_crash = explain_crash
        self.registry = Registry(root)
        self.policy = restart_policy.RestartPolicy(root, intensity)
        self.monitors = Monitors(root, self.registry.all_replica_sets)
        self.events = events or Events()
        self.tasks = Tasks(self.events, self.stop)
        self.counters = Counters()
        self.integrity = IntegrityRecords()
        self.auxiliaries = AuxiliaryTable(self.events)
        host.report_auxiliaries(self.auxiliaries.update)
        self.last_exits: dict[str, Event] = {}
        self.all_ready = asyncio.Event()
        self.draining = False
        self._restart_hung = restart_hung
        self._descriptors = DescriptorWatch()
        devices = devices or Devices()
        self._post_mortem = PostMortem(self.events, self.tasks, devices, incidents)
        self._dependencies = Dependencies(self.registry, devices.is_memory_fault)
        # The actors of the initial tree that have never been ready.
        self._unproven = set(self.registry.specs)
        self._last_load_s: dict[str, float] = {}  # by role
        self._ended: asyncio.Future[BaseException | None] = asyncio.Future()
        self._moved = asyncio.Event()

    async def run(self) -> None:
        """Supervises until `stop`, or raises GaveUp. However it ends, no process is left."""
        for spec in self.registry.specs.values():
            self.host.prepare(spec)
        self.tasks.permanent("the census", self._send_census)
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
        return self.tasks.vital(coroutine)

    async def until(self, condition: Callable[[], object]) -> None:
        """Waits for `condition`, checking after each start and end, and ten times a second."""
        while not condition():
            await self._moved.wait()

    def provide(self, need: str) -> None:
        self.policy.provide(need)

    def reshape(self, root: GroupSpec) -> None:
        """Starts the actors that are new in `root`. Those that it lacks must be gone already."""
        names = {spec.name for spec in actors(root)}
        for spec in actors(root):
            if spec.name not in self.registry.specs:
                self.host.prepare(spec)
        for name in self.registry.specs.keys() - names:
            self.host.forget(self.registry.specs[name])
            self.counters.close(self.registry.specs[name], leads=self.registry.leads(name))
            self.last_exits.pop(name, None)
        self._unproven &= names
        for part in (self.registry, self.policy, self.monitors):
            part.reshape(root)
        self.start_due()

    async def drain(self, timeout_s: float) -> None:
        """Drains every actor, including a successor that starts meanwhile and takes requests."""
        self.draining = True
        try:
            async with self.clock.timeout(timeout_s):
                await shutdown.drain(self.registry)
        except TimeoutError:
            self.events.record("drain_cut", self.registry.root.name, f"not done in {timeout_s:g} s")

    def stop(self, error: BaseException | None = None, *, at_once: bool = False) -> None:
        """Makes `run` stop the actors, and then return or raise `error`."""
        if not self._ended.done():
            self._ended.set_result(error)
        if at_once:
            for incarnation in self.registry.everyone():
                self.condemn(incarnation, "requested", "the tree is stopping at once")
                if incarnation.process is not None:
                    incarnation.process.kill()

    def state(self, name: str) -> str:
        if self._ended.done():
            return "stopped"
        if any(name in replica_set.incarnations for replica_set in self.registry.relieved):
            return "draining"
        state = self.policy.state(name)
        return "draining" if self.draining and state == "ready" else state

    def census(self) -> Census:
        registry, rows = self.registry, []
        for name, spec in registry.specs.items():
            loads = (
                incarnation.load
                for incarnation in registry.incarnations_of(name)
                if incarnation.down is None
            )
            rows.append(
                self.counters.row(spec, self.state(name), loads, leads=registry.leads(name))
            )
        starting = {registry.specs[name].role for name in self._unproven}
        census = self.counters.census(rows, registry.wanted(), starting, registry.why_down())
        loading_s = registry.loading_s(self.clock.now())
        return replace(census, loading_s=loading_s, last_load_s=dict(self._last_load_s))

    def start_due(self) -> None:
        self._moved.set()
        self._moved.clear()
        if (verdict := self.policy.give_up(self.clock.now())) is not None:
            self._give_up(verdict)
        if self._ended.done():
            return
        for standby, why in standbys.unwanted(self.registry):
            self.condemn(standby, "requested", why)
        self._dependencies.tell_owners(lambda name: self.state(name) == "stopped")
        for start in self.policy.due(self.clock.now()):
            name = start.name
            # A replica set's first incarnation follows a requested stop, or has no predecessor.
            last = self.registry.replica_sets[self.registry.replica_of[name]].incarnations.get(name)
            if self.registry.incarnations_of(name) or name in self.last_exits:
                self.counters.restarted(
                    name, last.down.reason if last and last.down else "requested"
                )
            if (promoted := self.registry.promote(name, self.clock.now())) is not None:
                self.events.record("restart", name, "its standby takes over")
                promoted.tell(Promote())
            else:
                self.spawn(self._run_incarnation(*self.registry.enrol(name, self.clock.now())))
        for replica_set in () if self.draining else standbys.due(self.registry, self.clock.now()):
            for name in self.registry.members[replica_set.name]:
                if name in replica_set.standbys and (down := replica_set.standbys[name].down):
                    self.counters.restarted(name + STANDBY, down.reason)
                enrolled = self.registry.enrol(name, self.clock.now(), standby=True)
                self.spawn(self._run_incarnation(*enrolled))

    def ready(self, incarnation: Incarnation, address: str) -> None:
        now, name, replica_set = (
            self.clock.now(),
            incarnation.who.name,
            self.registry.replica_set_of(incarnation),
        )
        incarnation.up = Up(incarnation.who, incarnation.spec.role, address, incarnation.host)
        if incarnation.is_standby:
            after = f"after {now - incarnation.born_at:.1f} s"
            self.events.record("standby", incarnation.label, after)
            self.monitors.broadcast(replica_set, incarnation, incarnation.up)
            return
        self._unproven.discard(name)
        self._last_load_s[incarnation.spec.role] = now - incarnation.born_at
        if self.draining:
            incarnation.tell(Drain())
        if replica_set not in self.registry.relieved:
            self.policy.ready(name, now)
        self.events.record("ready", name, f"after {now - incarnation.born_at:.1f} s")
        self.monitors.broadcast(replica_set, incarnation, incarnation.up)
        self.start_due()
        if all(self.policy.state(name) in ("ready", "stopped") for name in self.registry.specs):
            self.all_ready.set()

    def refused(self, incarnation: Incarnation, ending: Ending) -> bool:
        """Handles an actor that can never start.

        True if that ends the tree, as at a first start.
        """
        name = incarnation.who.name
        went_on_without_it = self.policy.has_served and self.policy.state(name) == "failed"
        if name not in self._unproven or went_on_without_it:
            return False
        self.stop(StartRefused(f"{name} cannot start: {ending.detail}"))
        self.condemn(incarnation, "requested", ending.detail)
        return True

    def lost_host(self, incarnation: Incarnation, detail: str) -> None:
        """Handles a lost host. The replica is not blamed, or a flapping link would end the tree."""
        incarnation.blameless = True
        self.condemn(incarnation, "unreachable", detail)

    def judge(self, incarnation: Incarnation, verdict: Verdict) -> None:
        if incarnation.down is not None:
            return
        name = (
            self.registry.replica_of[incarnation.who.name]
            if verdict.on_group
            else incarnation.who.name
        )
        if self._restart_hung or verdict.reason in ("unreachable", "corrupt"):
            who = Identity(name, incarnation.who.incarnation)
            down = Down(
                who, incarnation.spec.role, verdict.reason, verdict.detail, incarnation.subject()
            )
            cause = down if verdict.on_group else None
            self.condemn(
                incarnation,
                verdict.reason,
                verdict.detail,
                cause,
                verdict.after_s,
                external=verdict.external,
            )
        elif not incarnation.reported:
            incarnation.reported = True
            event = self.events.record("report", name, verdict.detail, verdict.reason)
            replica_set = self.registry.replica_set_of(incarnation)
            self._post_mortem.reported(event, replica_set, incarnation)

    def condemn(
        self,
        incarnation: Incarnation,
        reason: Reason,
        detail: str,
        cause: Down | None = None,
        after_s: float | None = None,
        *,
        external: bool = False,
    ) -> None:
        """Passes a verdict on `incarnation`, unless it has one. `Verdict` explains the rest."""
        if incarnation.down is not None:
            return
        is_planned = self._ended.done() or reason == "requested"
        self._take_down(incarnation, reason, detail, cause, external)
        if is_planned:
            return
        after_s = incarnation.watchdog.heartbeat_gap_s if after_s is None else after_s
        self.counters.detected(incarnation.spec.role, reason, after_s)
        for owner, why in self._dependencies.suspects(incarnation):
            assert incarnation.down is not None
            owner.fell_with = incarnation
            self._take_down(owner, "sibling", why, incarnation.down.origin)
        self._post_mortem.condemned(incarnation, self.registry.everyone())

    def _take_down(
        self,
        incarnation: Incarnation,
        reason: Reason,
        detail: str,
        cause: Down | None,
        external: bool = False,
    ) -> None:
        """Declares the verdict, and ends the incarnation's group and its dependents with it."""
        replica_set, name = self.registry.replica_set_of(incarnation), incarnation.who.name
        external |= name in self.registry.dependents  # no request reaches an owner
        down = self._declare(replica_set, incarnation, reason, detail, cause, external)
        if not incarnation.is_standby:
            replica_set.last_down, replica_set.died_serving = down, incarnation.up is not None
        if self._ended.done():
            return
        if down.origin.reason == "corrupt":
            replica_set.disinherit()
        if reason == "requested":
            actions: list[restart_policy.Action] = []
        elif incarnation.is_standby or replica_set in self.registry.relieved:
            peers = replica_set.peers_of(incarnation).items()
            actions = [restart_policy.Kill(k, name) for k, peer in peers if peer.down is None]
        else:
            blameless, bystander = incarnation.blameless, incarnation.fell_with is not None
            actions = self.policy.down(
                name, self.clock.now(), blameless=blameless, bystander=bystander
            )
        self._act(replica_set, incarnation, actions)
        for dependent in self._dependencies.dependents_of(incarnation):
            if incarnation.blameless and reason == "unreachable":  # the whole host is lost
                self.lost_host(dependent, detail)
            elif dependent.down is None:
                dependent.fell_with = incarnation.fell_with or incarnation
                dependent.blameless = reason == "requested"
                self._take_down(dependent, "sibling", down.origin.detail, down.origin)

    async def _run_incarnation(self, replica_set: ReplicaSet, incarnation: Incarnation) -> None:
        await IncarnationRunner(self, replica_set, incarnation).run()
        why = await self._post_mortem.unfit(incarnation, self.integrity)
        incarnation.gone = True
        await self.until(lambda: not replica_set.on_trial)
        is_current = replica_set is self.registry.replica_sets.get(replica_set.name)
        if is_current and not incarnation.is_standby:
            if why is not None and incarnation.who.name not in self.registry.dependents:
                actions = self.policy.retire(incarnation.who.name, why, self.clock.now())
                self._act(replica_set, incarnation, actions)
            self.policy.reaped(incarnation.who.name)
        self.start_due()

    async def _send_census(self) -> None:
        while True:
            await asyncio.sleep(_CENSUS_S)
            census = self.census()
            for incarnation in self.registry.serving():
                if incarnation.spec.dispatches:
                    incarnation.tell(census)

    def _watch(self, elapsed_s: float) -> None:
        if shortage := self._descriptors.new_shortage(self.clock.now()):
            self.events.record("descriptors_low", "supervisor", shortage)
        for replica_set in self.registry.all_replica_sets():
            for incarnation, verdict in replica_set.examine(elapsed_s):
                if verdict is None:
                    incarnation.reported = False
                else:
                    self.judge(incarnation, verdict)

    def _declare(
        self,
        replica_set: ReplicaSet,
        incarnation: Incarnation,
        reason: Reason,
        detail: str,
        cause: Down | None,
        external: bool = False,
    ) -> Down:
        name = incarnation.label
        if cause is not None:
            detail = f"{cause.who.name}: {detail}"
        who, role, subject = incarnation.who, incarnation.spec.role, incarnation.subject()
        down = Down(who, role, reason, detail, subject, cause, external)
        incarnation.down = self.integrity.declared(replica_set.name, down, time.monotonic())
        self.monitors.broadcast(replica_set, incarnation, incarnation.down)
        self.counters.ended(name, incarnation.load)
        self.auxiliaries.forget(who.name, incarnation.who.incarnation)
        kind = "stop" if reason == "requested" else "verdict"
        self.last_exits[name] = self.events.record(kind, name, detail, reason)
        if reason != "requested":
            self.last_exits[name].add_requests(
                incarnation.load.names, incarnation.load.request_count
            )
        incarnation.verdict.set_result(self.last_exits[name])
        incarnation.drained.set()
        return incarnation.down

    def _act(
        self, replica_set: ReplicaSet, dead: Incarnation, actions: Iterable[restart_policy.Action]
    ) -> None:
        down = dead.down
        assert down is not None
        for action in actions:
            match action:
                case restart_policy.Kill(name):
                    # A verdict on the group applies to each member alike.
                    incarnation, reason = (
                        replica_set.peers_of(dead)[name],
                        down.reason if down.cause else "sibling",
                    )
                    incarnation.fell_with = dead.fell_with or dead
                    self._declare(replica_set, incarnation, reason, down.origin.detail, down.origin)
                case restart_policy.Failed(name, why, math.inf):
                    self.events.record("failed", name, f"{why}; it stays so until it is started")
                case restart_policy.Failed(name, why, retry_in_s):
                    self.events.record("failed", name, f"{why}; next try in {retry_in_s:g} s")
                case restart_policy.GiveUp():
                    self._give_up(action)

    def _give_up(self, verdict: restart_policy.GiveUp) -> None:
        down = self.registry.replica_sets[verdict.name].last_down
        assert down is not None
        self.stop(GaveUp(f"{verdict.why}; the last time: {down.detail}"))

    async def _stop_actors(self) -> None:
        cause = f", because {error}" if (error := self._ended.result()) else ""
        condemn = partial(self.condemn, reason="requested", detail=f"the tree is stopping{cause}")
        try:
            await shutdown.stop_in_order(self.registry, self.events, condemn)
            await self._post_mortem.finish()
        finally:
            await self.tasks.cancel()
            await self.host.close()
