"""The supervisor: carries out the policy's actions and the watchdogs' verdicts."""

import asyncio
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from typing import Any

import msgspec

from supervisor import policy
from supervisor.clock import AwakeClock
from supervisor.control import (
    Accuse,
    Answer,
    Boot,
    Down,
    Drain,
    Drained,
    FromActor,
    Identity,
    Load,
    Note,
    Notice,
    Ready,
    Reaped,
    Reason,
    Stop,
    Stranded,
    Up,
    Working,
)
from supervisor.events import Event, Events
from supervisor.host import HostAgent, LaunchError, Process
from supervisor.life import Life
from supervisor.link import Link
from supervisor.lockstep import Lockstep
from supervisor.spec import ActorSpec, GroupSpec, Intensity, actors, parents, walk
from supervisor.watchdog import Verdict

_WATCH_S = 0.1
_EXIT_S = 2.0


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
    ) -> None:
        self.root = root
        self.host = host
        self.events = Events()
        self.specs = {spec.name: spec for spec in actors(root)}
        self.lives: dict[str, Life] = {}
        self.last_exits: dict[str, Event] = {}
        self.all_ready = asyncio.Event()
        self._clock = clock
        self._restart_hung = restart_hung
        self._policy = policy.Policy(root, intensity)
        members = {node.name: {spec.name for spec in actors(node)} for node in walk(root)}
        self._monitored = {
            name: set().union(*(members[target] for target in spec.monitors))
            for name, spec in self.specs.items()
        }
        self._parents = parents(root)
        self._locksteps = [
            Lockstep(group)
            for group in walk(root)
            if isinstance(group, GroupSpec) and group.strategy == "one_for_all"
        ]
        # The last Up or Down of each actor, for monitors that start later.
        self._news: dict[str, Up | Down] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._ended: asyncio.Future[BaseException | None] = asyncio.Future()
        self._draining = False

    async def run(self) -> None:
        """Supervises until `stop`, or raises GaveUp. However it ends, no process is left."""
        for spec in self.specs.values():
            self.host.prepare(spec)
        try:
            last = self._clock.now()
            while not self._ended.done():
                now = self._clock.now()
                self._watch(now - last)
                self._start_due()
                last = now
                await asyncio.wait([self._ended], timeout=_WATCH_S)
            if (error := self._ended.result()) is not None:
                raise error
        finally:
            self.stop()
            await self._stop_actors()

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Runs a task until the tree stops. If it raises, so does `run`."""

        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()) is not None:
                self.stop(error)

        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(done)

    def provide(self, need: str) -> None:
        self._policy.provide(need)

    async def drain(self, timeout_s: float) -> None:
        self._draining = True
        serving = [life for life in self.lives.values() if life.serving]
        for life in serving:
            life.tell(Drain())
        try:
            async with self._clock.timeout(timeout_s):
                for life in serving:
                    await life.drained.wait()
        except TimeoutError:
            self.events.record("drain_cut", self.root.name, f"not done in {timeout_s:g} s")

    def stop(self, error: BaseException | None = None, *, at_once: bool = False) -> None:
        """Makes `run` stop the actors, and then return or raise `error`."""
        if not self._ended.done():
            self._ended.set_result(error)
        if at_once:
            for life in self.lives.values():
                self._condemn(life, "requested", "the tree is stopping at once")
                if life.process is not None:
                    life.process.kill()

    def state(self, name: str) -> str:
        if self._ended.done():
            return "stopped"
        state = self._policy.state(name)
        return "draining" if self._draining and state == "ready" else state

    def _start_due(self) -> None:
        if self._ended.done():
            return
        for start in self._policy.due(self._clock.now()):
            previous = self.lives.get(start.name)
            incarnation = previous.who.incarnation + 1 if previous else 0
            life = Life(self.specs[start.name], incarnation, self._clock.now())
            self.lives[start.name] = life
            self.spawn(self._live(life))

    async def _live(self, life: Life) -> None:
        """One incarnation, from its launch until the policy may start the next."""
        try:
            process = await self.host.launch(life.spec)
        except LaunchError as error:
            self._condemn(life, "crashed", f"could not be launched: {error}")
        else:
            life.process = process
            try:
                await self._boot(life, process)
                verdict = await life.verdict
                # The monitors have their Down by now, so no client waits for what follows.
                if verdict.reason in ("silent", "stalled"):
                    self.events.add_stack(verdict, await process.stacks(wake=True))
                elif verdict.reason == "requested":
                    life.tell(Stop(verdict.detail))
                    with suppress(TimeoutError):
                        await asyncio.wait_for(process.wait(), _EXIT_S)
            finally:
                process.kill()
            await process.wait()
            self._broadcast(life, Reaped(life.who))
        self._policy.reaped(life.who.name)
        self._start_due()

    async def _boot(self, life: Life, process: Process) -> None:
        spec = life.spec
        self.events.record(
            "restart" if life.who.incarnation else "start", spec.name, f"pid {process.pid}"
        )
        link = Link(
            FromActor,
            lambda message: self._receive(life, message),
            lambda cause: self.spawn(self._lost_link(life, process, cause)),
        )
        await link.attach(process.control)
        life.link = link
        life.tell(Boot(life.who, spec.entry, msgspec.msgpack.encode(spec.args), spec.timeouts))
        for name, news in self._news.items():
            if name in self._monitored[spec.name] and name != spec.name:
                life.tell(news)
        self.spawn(self._await_exit(life, process))

    async def _await_exit(self, life: Life, process: Process) -> None:
        ending = await process.wait()
        if life.down is not None:
            return
        if ending.refused and life.who.name not in self._news:
            self.stop(StartRefused(f"{life.who.name} cannot start: {ending.detail}"))
            self._condemn(life, "requested", ending.detail)
        else:
            self._condemn(life, "crashed", ending.detail)
            self.events.add_stack(life.verdict.result(), ending.stack)

    async def _lost_link(self, life: Life, process: Process, cause: str) -> None:
        try:
            # An exit closes the link a moment before its status, the better reason, is known.
            async with self._clock.timeout(_EXIT_S):
                await process.wait()
        except TimeoutError:
            self._condemn(life, "crashed", f"its link to the supervisor broke: {cause}")

    def _receive(self, life: Life, message: FromActor) -> None:
        if life.down is not None:
            return
        match message:
            case Ready(address, faults):
                now, name = self._clock.now(), life.who.name
                life.faults = faults
                life.up = self._news[name] = Up(life.who, life.spec.role, address)
                self._policy.ready(name, now)
                self.events.record("ready", name, f"after {now - life.born_at:.1f} s")
                self._broadcast(life, life.up)
                self._start_due()
                if all(self._policy.state(name) == "ready" for name in self.specs):
                    self.all_ready.set()
            case Load():
                life.load = message
            case Working(batch):
                life.batch = batch
            case Drained():
                life.drained.set()
            case Answer(ticket, json):
                life.answered(ticket, json)
            case Note(event, actor, detail):
                self.events.record(event, actor, detail)
            case Accuse(who, reason, detail):
                if (accused := self.lives[who.name]).who == who:
                    self._judge(accused, Verdict(reason, detail))
            case Stranded(detail):
                self.spawn(self._await_cause(life, detail))

    async def _await_cause(self, life: Life, detail: str) -> None:
        """Nearly always a member has died, and its exit is about to take `life` along."""
        await self._clock.sleep(_EXIT_S)
        self._judge(life, Verdict("unreachable", f"{life.who.name}: {detail}", on_group=True))

    def _watch(self, elapsed_s: float) -> None:
        verdicts = {name: life.examine(elapsed_s) for name, life in self.lives.items()}
        strides = {name: life.watchdog.stride for name, life in self.lives.items() if life.running}
        for lockstep in self._locksteps:
            verdicts |= lockstep.observe(strides, verdicts)
        for name, verdict in verdicts.items():
            if verdict is None:
                self.lives[name].reported = False
            else:
                self._judge(self.lives[name], verdict)

    def _judge(self, life: Life, verdict: Verdict) -> None:
        name = self._parents[life.who.name].name if verdict.on_group else life.who.name
        if self._restart_hung or verdict.reason == "unreachable":
            who = Identity(name, life.who.incarnation)
            down = Down(who, life.spec.role, verdict.reason, verdict.detail, life.subject())
            self._condemn(life, verdict.reason, verdict.detail, down if verdict.on_group else None)
        elif not life.reported and life.process is not None:
            life.reported = True
            event = self.events.record("report", name, verdict.detail, verdict.reason)
            self.spawn(self._report_stacks(event, life.process))

    async def _report_stacks(self, event: Event, process: Process) -> None:
        self.events.add_stack(event, await process.stacks(wake=False))

    def _condemn(self, life: Life, reason: Reason, detail: str, cause: Down | None = None) -> None:
        if life.down is None:
            down = self._declare(life, reason, detail, cause)
            if not self._ended.done():
                self._act(down, self._policy.down(life.who.name, self._clock.now()))

    def _declare(self, life: Life, reason: Reason, detail: str, cause: Down | None) -> Down:
        name = life.who.name
        if cause is not None:
            detail = f"{cause.who.name}: {detail}"
        life.down = Down(life.who, life.spec.role, reason, detail, life.subject(), cause)
        if life.up is not None:
            self._news[name] = life.down
        self._broadcast(life, life.down)
        kind = "stop" if reason == "requested" else "verdict"
        self.last_exits[name] = self.events.record(kind, name, detail, reason)
        life.verdict.set_result(self.last_exits[name])
        life.drained.set()
        return life.down

    def _act(self, down: Down, actions: Iterable[policy.Action]) -> None:
        for action in actions:
            match action:
                case policy.Kill(name):
                    # A verdict on the group is on each member alike.
                    reason = down.reason if down.cause else "sibling"
                    self._declare(self.lives[name], reason, down.origin.detail, down.origin)
                case policy.Failed(name, why, retry_in_s):
                    self.events.record("failed", name, f"{why}; next try in {retry_in_s:g} s")
                case policy.GiveUp(why):
                    self.stop(GaveUp(f"{why}; the last time: {down.detail}"))

    def _broadcast(self, about: Life, notice: Notice) -> None:
        if about.up is None:  # nobody has heard of it
            return
        for name, life in self.lives.items():
            if about.who.name in self._monitored[name] and life.down is None and life is not about:
                life.tell(notice)

    async def _stop_actors(self) -> None:
        """In the reverse of the order of the specs, as in OTP."""
        try:
            for spec in reversed(self.specs.values()):
                await self._stop_actor(spec)
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await self.host.close()

    async def _stop_actor(self, spec: ActorSpec) -> None:
        if (life := self.lives.get(spec.name)) is None:
            return
        cause = f", because {error}" if (error := self._ended.result()) else ""
        self._condemn(life, "requested", f"the tree is stopping{cause}")
        if life.process is not None:
            try:
                await asyncio.wait_for(life.process.wait(), 2 * _EXIT_S)
            except TimeoutError:
                self.events.record("unkillable", spec.name, f"pid {life.process.pid} lives on")
