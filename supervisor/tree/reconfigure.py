"""Planned changes to a running tree: restart, stop, start and scale. None loses a request."""

import asyncio
from collections.abc import Collection, Coroutine, Mapping
from typing import Any, Protocol

from supervisor.tree.replica_set import ReplicaSet
from supervisor.tree.spec import GroupSpec, replicas
from supervisor.tree.supervisor import Supervisor

# Resolves when the change is over: to None, or to the reason why it failed.
Outcome = asyncio.Future[str | None]


class Impossible(Exception):
    """The change is not allowed in any state of the tree."""


class Conflict(Exception):
    """The change is not allowed in the tree's current state."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Blueprint(Protocol):
    # The stages that can be scaled, each with the number of replicas that it began with.
    counts: Mapping[str, int]

    def tree(self, counts: Mapping[str, int]) -> GroupSpec:
        """The tree with these numbers of replicas. Raises Impossible."""

    def adopt(self, counts: Mapping[str, int]) -> None:
        """Records that this tree now runs. A tree that was only considered claims no card."""

    def fits(self, counts: Mapping[str, int], doubled: Collection[str]) -> bool:
        """Whether memory holds that tree, with a second copy of the replicas in `doubled`."""


class Changes:
    """Carries out planned changes, one at a time for each replica.

    Each method either begins its change, or changes nothing and raises Impossible or Conflict.
    `replica` is a key of `Registry.replicas`.
    """

    def __init__(self, supervisor: Supervisor, blueprint: Blueprint, drain_s: float) -> None:
        self._supervisor = supervisor
        self._registry = supervisor.registry
        self._blueprint = blueprint
        self._drain_s = drain_s
        self.counts = dict(blueprint.counts)
        self._doubled: set[str] = set()
        # The replica or the stage of each change that has not ended.
        self.under_way: list[str] = []

    def restart(self, replica: str, force: bool = False) -> Outcome:
        self._require_idle(replica)
        if self._registry.is_serving(self._registry.replica_sets[replica]):
            if self._blueprint.fits(self.counts, {*self._doubled, replica}):
                self._doubled.add(replica)
                old = self._relieve(replica, "restart, with its successor started first")
                self._registry.replica_sets[replica].on_trial = True
                self._release(replica)
                return self._begin(replica, self._replace(old, force))
            if not force and not self.has_stand_in(replica):
                raise Conflict(
                    "last_replica",
                    f"{replica} is the last of its stage that serves, and there is no memory to "
                    'start its successor first; {"force": true} restarts it all the same',
                )
        return self._begin(replica, self._cycle(self._relieve(replica, "restart"), force))

    def stop(self, replica: str, force: bool = False) -> Outcome:
        self._require_idle(replica)
        if (
            not force
            and self._registry.specs[self._registry.members[replica][0]].listener is not None
        ):
            raise Conflict(
                "last_replica",
                f"without {replica}, clients would connect and get no answer; "
                '{"force": true} stops it all the same',
            )
        old = self._relieve(replica, "stop")
        return self._begin(replica, self._retire(old, "the operator stopped it", force))

    def retire(self, replica: str, why: str, force: bool) -> Outcome:
        """As `stop`, for a replica whose work another tree takes over."""
        self._require_idle(replica)
        return self._begin(replica, self._retire(self._relieve(replica, "stop"), why, force))

    def start(self, replica: str) -> Outcome:
        self._require_idle(replica)
        if self._state(replica) in ("stopped", "failed"):
            return self._begin(replica, self._cycle(self._relieve(replica, "start"), force=False))
        return self._begin(replica, self._await_ready(replica))

    def scale(self, stage: str, count: int, force: bool = False) -> Outcome:
        if stage not in self.counts:
            raise Impossible(f"the stages are {', '.join(self.counts)}; not {stage!r}")
        registry, counts = self._registry, self.counts | {stage: count}
        root = self._blueprint.tree(counts)
        added = [name for name in replicas(root) if name not in registry.replicas]
        removed = sorted(registry.replicas.keys() - replicas(root).keys())
        self._require_idle(
            *removed, *(name for name in registry.dismissed if registry.role(name) == stage)
        )
        if added and not force and not self._blueprint.fits(counts, self._doubled):
            raise Conflict(
                "no_room",
                f"the memory plan has no room for {count} {stage} replicas with the caches "
                'that the running ones have; {"force": true} starts them all the same',
            )
        if count and not force and self._are_the_last(stage, removed):
            raise Conflict(
                "last_replica",
                f"no {stage} replica that would stay is ready; "
                '{"force": true} removes the others all the same',
            )
        self._note(stage, f"scale from {self.counts[stage]} to {count}")
        if removed:
            registry.dismissed.update(removed)
            replica_sets = [self._relieve(name, "scaled away") for name in removed]
            return self._begin(stage, self._shrink(replica_sets, stage, count, force))
        self._adopt(stage, count)
        return self._begin(stage, self._await_ready(*added))

    async def _replace(self, old: ReplicaSet, force: bool) -> str | None:
        registry, replica, policy = self._registry, old.name, self._supervisor.policy
        new = registry.replica_sets[replica]
        try:
            await self._supervisor.until(
                lambda: registry.is_serving(new) or new.last_down or not registry.is_serving(old)
            )
            new.on_trial = False
            if (death := new.last_down) is not None and registry.is_serving(old):
                # The predecessor has not been told to leave yet, so it simply stays.
                policy.hold(registry.members[replica][0])
                policy.release(registry.members[replica][0])
                for name in registry.members[replica]:
                    policy.ready(name, self._supervisor.clock.now())
                await self._retire(
                    registry.relieve(replica, by=old), "its predecessor stays", force
                )
                return f"{replica} goes on as it was, since its successor died: {death.detail}"
            await self._retire(old, "the operator restarted it", force)
        finally:
            self._doubled.remove(replica)
        return await self._await_ready(replica)

    async def _cycle(self, old: ReplicaSet, force: bool) -> str | None:
        await self._retire(old, "the operator restarted it", force)
        self._release(old.name)
        return await self._await_ready(old.name)

    async def _shrink(
        self, replica_sets: list[ReplicaSet], stage: str, count: int, force: bool
    ) -> None:
        owners = [each for each in replica_sets if each.name in self._registry.dependents]
        for group in ([each for each in replica_sets if each not in owners], owners):
            await asyncio.gather(*(self._retire(it, "it was scaled away", force) for it in group))
        self._adopt(stage, count)

    def _adopt(self, stage: str, count: int) -> None:
        self.counts[stage] = count
        self._blueprint.adopt(self.counts)
        self._supervisor.reshape(self._blueprint.tree(self.counts))

    async def _retire(self, replica_set: ReplicaSet, why: str, force: bool) -> None:
        """Stops a replica set once its requests have ended, which their own limits guarantee.

        After `drain_s` the requests are moved instead. A dispatcher's own requests cannot be moved.
        """
        supervisor, clock = self._supervisor, self._supervisor.clock
        serving = [
            incarnation for incarnation in replica_set.incarnations.values() if incarnation.serving
        ]
        for incarnation in serving:
            supervisor.monitors.announce_leaving(replica_set, incarnation)
        deadline = clock.now() + self._drain_s
        movable = not any(incarnation.spec.dispatches for incarnation in serving)

        def may_stop() -> bool:
            if not any(
                supervisor.monitors.has_work(replica_set, incarnation) for incarnation in serving
            ):
                return True
            late = clock.now() >= deadline
            return late and (
                force or (movable and self.has_stand_in(replica_set.name, itself=True))
            )

        await supervisor.until(may_stop)
        if serving:  # wait for its last Load, or those counts would be lost
            await clock.sleep(1.2 * serving[0].spec.timeouts.heartbeat_interval_s)
        for incarnation in replica_set.incarnations.values():
            supervisor.condemn(incarnation, "requested", why)
        await supervisor.until(lambda: replica_set.gone)
        self._registry.discharge(replica_set)

    async def _await_ready(self, *names: str) -> str | None:
        registry = self._registry
        for replica_set in [registry.replica_sets[name] for name in names]:

            def settled(replica_set: ReplicaSet = replica_set) -> bool:
                overtaken = registry.replica_sets.get(replica_set.name) is not replica_set
                return (
                    overtaken
                    or registry.is_serving(replica_set)
                    or self._state(replica_set.name) == "failed"
                )

            await self._supervisor.until(settled)
            if registry.replica_sets.get(replica_set.name) is not replica_set:
                return f"another change came to {replica_set.name} before it was ready"
            if not registry.is_serving(replica_set):
                cause = f": {replica_set.last_down.detail}" if replica_set.last_down else ""
                return f"{replica_set.name} has failed to start{cause}"
        return None

    def _begin(self, subject: str, change: Coroutine[Any, Any, str | None]) -> Outcome:
        """Runs the change as the supervisor's task, so it continues if its client disconnects."""
        outcome = Outcome()
        self.under_way.append(subject)

        async def run() -> None:
            failure: str | None = "the server stopped"
            try:
                if (failure := await change) is not None:
                    self._supervisor.events.record("change_failed", subject, failure)
            finally:
                self.under_way.remove(subject)
                outcome.set_result(failure)

        self._supervisor.spawn(run())
        return outcome

    def _relieve(self, replica: str, what: str) -> ReplicaSet:
        self._note(replica, what)
        self._supervisor.policy.hold(self._registry.members[replica][0])
        return self._registry.relieve(replica)

    def _release(self, replica: str) -> None:
        self._supervisor.policy.release(self._registry.members[replica][0])
        self._supervisor.start_due()

    def _require_idle(self, *names: str) -> None:
        if self._supervisor.draining:
            raise Conflict("shutting_down", "the server is shutting down")
        changing = self._registry.dismissed.union(
            replica_set.name for replica_set in self._registry.relieved
        )
        if busy := sorted(changing.intersection(names)):
            raise Conflict("change_under_way", f"{busy[0]} is still draining")

    def has_stand_in(self, replica: str, *, itself: bool = False) -> bool:
        """Whether another replica of the stage serves. With `itself`, a successor counts too."""
        stage = self._registry.role(replica)
        serving = self._serving(stage)
        if stage not in self.counts:  # each replica of such a stage serves only its own host
            serving &= {replica}
        return bool(serving if itself else serving - {replica})

    def _are_the_last(self, stage: str, replicas: Collection[str]) -> bool:
        serving = self._serving(stage)
        return bool(serving) and serving.issubset(replicas)

    def _serving(self, stage: str) -> set[str]:
        """The replicas that take new work. That includes one whose successor is on trial."""
        registry = self._registry
        staying = (each for each in registry.relieved if registry.replica_sets[each.name].on_trial)
        replica_sets = (
            each
            for each in (*registry.replica_sets.values(), *staying)
            if registry.is_serving(each)
        )
        return {each.name for each in replica_sets if registry.role(each.name) == stage}

    def _state(self, replica: str) -> str:
        return self._supervisor.policy.state(self._registry.members[replica][0])

    def _note(self, subject: str, what: str) -> None:
        self._supervisor.events.record("change", subject, what)
