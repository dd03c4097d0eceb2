"""Planned changes to a running tree: restart, stop, start and scale. None loses a request."""

import asyncio
from collections.abc import Collection, Coroutine, Mapping
from typing import Any, Protocol

from supervisor.tree.replica_set import Shift
from supervisor.tree.spec import GroupSpec, replicas
from supervisor.tree.supervisor import Supervisor

# Resolves when the change is complete: to None, or to why it did not come about.
Outcome = asyncio.Future[str | None]


class Impossible(Exception):
    """No state of the tree would allow it."""


class Conflict(Exception):
    """The tree's present state does not allow it."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Blueprint(Protocol):
    # The stages that can be scaled, each with the number of replicas that it began with.
    counts: Mapping[str, int]

    def tree(self, counts: Mapping[str, int]) -> GroupSpec:
        """Raises Impossible."""

    def adopt(self, counts: Mapping[str, int]) -> None:
        """That tree now runs. One that was only considered has no claim on any card."""

    def has_room(self, counts: Mapping[str, int], doubled: Collection[str]) -> bool:
        """Whether memory holds that tree, with a second copy of the replicas in `doubled`."""


class Changes:
    """Each method raises Impossible or Conflict having changed nothing, or else has begun.

    `replica` is a key of `Roll.replicas`. One replica undergoes one change at a time.
    """

    def __init__(self, supervisor: Supervisor, blueprint: Blueprint, drain_s: float) -> None:
        self._supervisor = supervisor
        self._roll = supervisor.roll
        self._blueprint = blueprint
        self._drain_s = drain_s
        self._counts = dict(blueprint.counts)
        self._doubled: set[str] = set()

    def restart(self, replica: str, force: bool = False) -> Outcome:
        self._require_idle(replica)
        if self._roll.is_serving(self._roll.shifts[replica]):
            if self._blueprint.has_room(self._counts, {*self._doubled, replica}):
                self._doubled.add(replica)
                old = self._relieve(replica, "restart, with its successor started first")
                self._roll.shifts[replica].on_trial = True
                self._release(replica)
                return self._begin(replica, self._replace(old, force))
            if not force and not self._has_stand_in(replica):
                raise Conflict(
                    "last_replica",
                    f"{replica} is the last of its stage that serves, and there is no memory to "
                    'start its successor first; {"force": true} restarts it all the same',
                )
        return self._begin(replica, self._cycle(self._relieve(replica, "restart"), force))

    def stop(self, replica: str, force: bool = False) -> Outcome:
        self._require_idle(replica)
        if not force and self._roll.specs[self._roll.members[replica][0]].listener is not None:
            raise Conflict(
                "last_replica",
                f"without {replica}, clients would connect and get no answer; "
                '{"force": true} stops it all the same',
            )
        old = self._relieve(replica, "stop")
        return self._begin(replica, self._retire(old, "the operator stopped it", force))

    def start(self, replica: str) -> Outcome:
        self._require_idle(replica)
        if self._state(replica) in ("stopped", "failed"):
            return self._begin(replica, self._cycle(self._relieve(replica, "start"), force=False))
        return self._begin(replica, self._await_ready(replica))

    def scale(self, stage: str, count: int, force: bool = False) -> Outcome:
        if stage not in self._counts:
            raise Impossible(f"the stages are {', '.join(self._counts)}; not {stage!r}")
        roll, counts = self._roll, self._counts | {stage: count}
        root = self._blueprint.tree(counts)
        added = [name for name in replicas(root) if name not in roll.replicas]
        removed = sorted(roll.replicas.keys() - replicas(root).keys())
        self._require_idle(*removed, *(name for name in roll.dismissed if roll.role(name) == stage))
        if added and not force and not self._blueprint.has_room(counts, self._doubled):
            raise Conflict(
                "no_room",
                f"the memory plan has no room for {count} {stage} replicas with the KV caches "
                'that the engines have now; {"force": true} starts them all the same',
            )
        if count and not force and self._are_the_last(stage, removed):
            raise Conflict(
                "last_replica",
                f"no {stage} replica that would stay is ready; "
                '{"force": true} removes the others all the same',
            )
        self._note(stage, f"scale from {self._counts[stage]} to {count}")
        if removed:
            roll.dismissed.update(removed)
            shifts = [self._relieve(name, "scaled away") for name in removed]
            return self._begin(stage, self._shrink(shifts, stage, count, force))
        self._adopt(stage, count)
        return self._begin(stage, self._await_ready(*added))

    async def _replace(self, old: Shift, force: bool) -> str | None:
        roll, replica, policy = self._roll, old.name, self._supervisor.policy
        new = roll.shifts[replica]
        try:
            await self._supervisor.until(
                lambda: roll.is_serving(new) or new.last_down or not roll.is_serving(old)
            )
            new.on_trial = False
            if (death := new.last_down) is not None and roll.is_serving(old):
                # It has not been told to leave yet, so it simply stays.
                policy.hold(roll.members[replica][0])
                policy.release(roll.members[replica][0])
                for name in roll.members[replica]:
                    policy.ready(name, self._supervisor.clock.now())
                await self._retire(roll.relieve(replica, by=old), "its predecessor stays", force)
                return f"{replica} goes on as it was, since its successor died: {death.detail}"
            await self._retire(old, "the operator restarted it", force)
        finally:
            self._doubled.remove(replica)
        return await self._await_ready(replica)

    async def _cycle(self, old: Shift, force: bool) -> str | None:
        await self._retire(old, "the operator restarted it", force)
        self._release(old.name)
        return await self._await_ready(old.name)

    async def _shrink(self, shifts: list[Shift], stage: str, count: int, force: bool) -> None:
        await asyncio.gather(*(self._retire(each, "it was scaled away", force) for each in shifts))
        self._adopt(stage, count)

    def _adopt(self, stage: str, count: int) -> None:
        self._counts[stage] = count
        self._blueprint.adopt(self._counts)
        self._supervisor.reshape(self._blueprint.tree(self._counts))

    async def _retire(self, shift: Shift, why: str, force: bool) -> None:
        """Stops it once its requests have ended. Each has detectors and limits that end it.

        After `drain_s` they are moved instead, if they can be: a dispatcher's own cannot.
        """
        supervisor, clock = self._supervisor, self._supervisor.clock
        serving = [life for life in shift.lives.values() if life.serving]
        for life in serving:
            supervisor.monitors.announce_leaving(shift, life)
        deadline = clock.now() + self._drain_s
        movable = not any(life.spec.dispatches for life in serving)

        def may_stop() -> bool:
            if not any(supervisor.monitors.has_work(shift, life) for life in serving):
                return True
            late = clock.now() >= deadline
            return late and (force or (movable and self._has_stand_in(shift.name, itself=True)))

        await supervisor.until(may_stop)
        if serving:  # for its last Load, whose counts would be lost
            await clock.sleep(1.2 * serving[0].spec.timeouts.heartbeat_interval_s)
        for life in shift.lives.values():
            supervisor.condemn(life, "requested", why)
        await supervisor.until(lambda: shift.gone)
        self._roll.discharge(shift)

    async def _await_ready(self, *names: str) -> str | None:
        roll = self._roll
        for shift in [roll.shifts[name] for name in names]:

            def settled(shift: Shift = shift) -> bool:
                overtaken = roll.shifts.get(shift.name) is not shift
                return overtaken or roll.is_serving(shift) or self._state(shift.name) == "failed"

            await self._supervisor.until(settled)
            if roll.shifts.get(shift.name) is not shift:
                return f"another change came to {shift.name} before it was ready"
            if not roll.is_serving(shift):
                cause = f": {shift.last_down.detail}" if shift.last_down else ""
                return f"{shift.name} has failed to start{cause}"
        return None

    def _begin(self, subject: str, change: Coroutine[Any, Any, str | None]) -> Outcome:
        """The change is the supervisor's task, so it goes on if whoever asked for it leaves."""
        outcome = Outcome()

        async def run() -> None:
            failure: str | None = "the server stopped"
            try:
                if (failure := await change) is not None:
                    self._supervisor.events.record("change_failed", subject, failure)
            finally:
                outcome.set_result(failure)

        self._supervisor.spawn(run())
        return outcome

    def _relieve(self, replica: str, what: str) -> Shift:
        self._note(replica, what)
        self._supervisor.policy.hold(self._roll.members[replica][0])
        return self._roll.relieve(replica)

    def _release(self, replica: str) -> None:
        self._supervisor.policy.release(self._roll.members[replica][0])
        self._supervisor.start_due()

    def _require_idle(self, *names: str) -> None:
        if self._supervisor.draining:
            raise Conflict("shutting_down", "the server is shutting down")
        changing = self._roll.dismissed.union(shift.name for shift in self._roll.relieved)
        if busy := sorted(changing.intersection(names)):
            raise Conflict("change_under_way", f"{busy[0]} is still draining")

    def _has_stand_in(self, replica: str, *, itself: bool = False) -> bool:
        """Whether another replica of its stage serves; or, with `itself`, its own successor."""
        stage = self._roll.role(replica)
        serving = self._serving(stage)
        if stage not in self._counts:  # each of these serves its own host
            serving &= {replica}
        return bool(serving if itself else serving - {replica})

    def _are_the_last(self, stage: str, replicas: Collection[str]) -> bool:
        serving = self._serving(stage)
        return bool(serving) and serving.issubset(replicas)

    def _serving(self, stage: str) -> set[str]:
        """The replicas that take new work, as one does while its successor is on trial."""
        roll = self._roll
        staying = (each for each in roll.relieved if roll.shifts[each.name].on_trial)
        shifts = (each for each in (*roll.shifts.values(), *staying) if roll.is_serving(each))
        return {each.name for each in shifts if roll.role(each.name) == stage}

    def _state(self, replica: str) -> str:
        return self._supervisor.policy.state(self._roll.members[replica][0])

    def _note(self, subject: str, what: str) -> None:
        self._supervisor.events.record("change", subject, what)
