"""Which event leads to which restart. Pure: the time is an argument, and actions are returned."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from supervisor.tree.spec import (
    ActorSpec,
    GroupSpec,
    Intensity,
    Node,
    actors,
    dependencies,
    parents,
    replicas,
    walk,
)

MAX_FAILED_STARTS = 3
FIRST_BACKOFF_S = 1.0
LONGEST_BACKOFF_S = 60.0


@dataclass(frozen=True)
class Start:
    name: str


@dataclass(frozen=True)
class Kill:
    """`name` must be killed because its sibling `cause` went down."""

    name: str
    cause: str


@dataclass(frozen=True)
class Failed:
    name: str
    why: str
    retry_in_s: float


@dataclass(frozen=True)
class GiveUp:
    """`name` is the replica that failed last."""

    name: str
    why: str


Action = Start | Kill | Failed | GiveUp


class _Stage(Enum):
    WAITING = auto()
    STARTING = auto()
    READY = auto()
    DYING = auto()


@dataclass
class _Replica:
    """Actors that restart together, and so share an intensity."""

    name: str
    members: list[str]
    # A large model loads for minutes, so the window counts only time spent ready.
    ready_s: float = 0.0
    ready_since: float | None = None
    deaths: list[float] = field(default_factory=list)
    failed_starts: int = 0
    failed: bool = False
    failed_at: float = -math.inf
    why_failed: str = ""
    backoff_s: float = 0.0
    retry_at: float = -math.inf
    held: bool = False

    def has_failed_since(self, time: float) -> bool:
        return self.failed and (self.failed_at >= time or self.retry_at == math.inf)


class RestartPolicy:
    def __init__(self, root: GroupSpec, intensity: Intensity) -> None:
        self._intensity = intensity
        self._stages: dict[str, _Stage] = {}
        self._has_died: set[str] = set()
        self._provided: set[str | None] = {None}
        # By the name of each member.
        self._replicas: dict[str, _Replica] = {}
        # The vital nodes that have had a ready replica, and since when each has had none.
        self._proven: set[str] = set()
        self._down_since: dict[str, float] = {}
        self.reshape(root)

    @property
    def has_served(self) -> bool:
        """Whether every vital node has had a replica ready."""
        return self._vital.keys() <= self._proven

    def assume_served(self) -> None:
        """For the successor of a tree that has served: it backs off instead of giving up."""
        self._proven.update(self._vital)

    def reshape(self, root: GroupSpec) -> None:
        """Replicas that are new in `root` become due, and those that it lacks are forgotten."""
        self._vital = {node.name: _names(node) for node in walk(root) if node.vital}
        self._parents = parents(root)
        # By name: the actors of other replicas that must be ready before it starts.
        self._owners = defaultdict[str, list[ActorSpec]](list)
        for owner, dependent, is_ordered in dependencies(root):
            if is_ordered:
                self._owners[dependent.name].append(owner)
        self._specs = {spec.name: spec for spec in actors(root)}
        self._stages = {name: self._stages.get(name, _Stage.WAITING) for name in self._specs}
        self._has_died &= self._specs.keys()
        known, self._replicas = self._replicas, {}
        for node in replicas(root).values():
            members = _names(node)
            replica = known.get(members[0]) or _Replica(node.name, members)
            self._replicas |= dict.fromkeys(members, replica)

    def state(self, name: str) -> Literal["starting", "ready", "restarting", "stopped", "failed"]:
        if self._stages[name] is _Stage.READY:
            return "ready"
        if self._replicas[name].held:
            return "stopped"
        if self._replicas[name].failed or self._blocker(name, lambda it: it.failed or it.held):
            return "failed"
        return "restarting" if name in self._has_died else "starting"

    def hold(self, name: str) -> None:
        """Stops managing the replica of `name`, and clears its restart history."""
        old = self._replicas[name]
        self._replicas |= dict.fromkeys(old.members, _Replica(old.name, old.members, held=True))
        self._stages |= dict.fromkeys(old.members, _Stage.WAITING)
        self._has_died.update(old.members)
        for node in self._vital_above(old):
            self._down_since.pop(node, None)

    def release(self, name: str) -> None:
        """Ends `hold`. The replica's members become due, unless they are reported ready now."""
        self._replicas[name].held = False

    def retire(self, name: str, why: str, now: float) -> list[Action]:
        """The replica of `name`, which is down, is not tried again until `hold` and `release`."""
        replica = self._replicas[name]
        replica.failed, replica.failed_at, replica.why_failed = True, now, why
        replica.retry_at = math.inf
        return [self.give_up(now) or Failed(replica.name, why, math.inf)]

    def is_retired(self, name: str) -> bool:
        return self._replicas[name].retry_at == math.inf

    def provide(self, need: str) -> None:
        self._provided.add(need)

    def ready(self, name: str, now: float) -> None:
        self._stages[name] = _Stage.READY
        replica = self._replicas[name]
        if all(self._stages[member] is _Stage.READY for member in replica.members):
            replica.ready_since, replica.failed_starts, replica.failed = now, 0, False
            for node in self._vital_above(replica):
                self._proven.add(node)
                self._down_since.pop(node, None)

    def down(
        self, name: str, now: float, *, blameless: bool = False, bystander: bool = False
    ) -> list[Action]:
        """Records a verdict on `name`. The siblings that die with it are not reported again.

        An actor of another replica that dies with it is a `bystander`, and is not charged.
        """
        replica = self._replicas[name]
        was_ready = self._stages[name] is _Stage.READY
        # the group has started only once all its members have
        if self._parents[name].strategy == "one_for_all":
            was_ready = replica.ready_since is not None
        taken = [
            other
            for other in self._restarts_with(name)
            if other != name and self._stages[other] in (_Stage.STARTING, _Stage.READY)
        ]
        for each in (name, *taken):
            self._stages[each] = _Stage.DYING
            self._has_died.add(each)
        actions: list[Action] = [Kill(other, name) for other in taken]

        if replica.ready_since is not None:
            replica.ready_s += now - replica.ready_since
            replica.ready_since = None
        if blameless:
            return actions
        for node in self._vital_above(replica):
            if all(self._replicas[each].ready_since is None for each in self._vital[node]):
                self._down_since.setdefault(node, now)
        if bystander:
            return actions
        why = self._count_death(replica, was_ready)
        # A tree that has never served retries at once, so that a bad set-up ends it quickly.
        if why is None and (was_ready or not self.has_served):
            replica.backoff_s = 0.0
            return actions
        wait_s = self._back_off(replica, now)
        if why is None:
            return actions
        replica.failed, replica.failed_at, replica.why_failed = True, now, why
        return [*actions, self.give_up(now) or Failed(replica.name, why, wait_s)]

    def give_up(self, now: float) -> GiveUp | None:
        """Whether the tree should end. Call it periodically.

        A tree that has served ends only when every replica of a vital node has failed once more
        after the deadline. So a successor that loads for longer than the deadline is not cut off.
        """
        for node, members in self._vital.items():
            deadline = self._deadline(node) if self.has_served else -math.inf
            failed = [self._failure(self._replicas[name], deadline) for name in members]
            if now >= deadline and all(failed):
                last = max(filter(None, failed), key=lambda replica: replica.failed_at)
                why = f"{last.name} {last.why_failed}"
                if self.has_served:
                    why += f", and {node} could not serve for {now - self._down_since[node]:.0f} s"
                return GiveUp(last.name, why)
        return None

    def reaped(self, name: str) -> None:
        self._stages[name] = _Stage.WAITING

    def due(self, now: float) -> list[Start]:
        """The actors to start now. Call it after each event, and periodically."""
        starts = [
            Start(name)
            for name, stage in self._stages.items()
            if stage is _Stage.WAITING and self._may_start(self._specs[name], now)
        ]
        for start in starts:
            self._stages[start.name] = _Stage.STARTING
        return starts

    def _failure(self, replica: _Replica, since: float) -> _Replica | None:
        """The replica if it has failed since that time, or else an owner of its that has."""

        def has_failed(each: _Replica) -> bool:
            return each.has_failed_since(since)

        blockers = (self._blocker(name, has_failed) for name in replica.members)
        return replica if has_failed(replica) else next(filter(None, blockers), None)

    def _blocker(self, name: str, is_out: Callable[[_Replica], bool]) -> _Replica | None:
        """An owner that `is_out`, if every host that could run `name` has such an owner."""
        out = [each for each in self._owners[name] if is_out(self._replicas[each.name])]
        blocked = {place for each in out for place in each.places}
        return self._replicas[out[0].name] if blocked >= {*self._specs[name].places} else None

    def _back_off(self, replica: _Replica, now: float) -> float:
        """Sets the time of the next try, and returns the wait. One try falls on the deadline."""
        replica.backoff_s = min(2 * replica.backoff_s or FIRST_BACKOFF_S, LONGEST_BACKOFF_S)
        deadlines = (self._deadline(node) for node in self._vital_above(replica))
        replica.retry_at = min([now + replica.backoff_s, *(at for at in deadlines if at > now)])
        return round(replica.retry_at - now, 3)

    def _deadline(self, node: str) -> float:
        return self._down_since.get(node, math.inf) + self._intensity.give_up_after_s

    def _vital_above(self, replica: _Replica) -> list[str]:
        return [node for node, members in self._vital.items() if replica.members[0] in members]

    def _count_death(self, replica: _Replica, was_ready: bool) -> str | None:
        """Counts a death. Returns the reason if the replica has now failed."""
        if not was_ready:
            replica.failed_starts += 1
            if replica.failed or replica.failed_starts >= MAX_FAILED_STARTS:
                return f"failed to start ({replica.failed_starts} in a row)"
            return None
        window_s = self._intensity.window_s
        replica.deaths = [at for at in replica.deaths if replica.ready_s - at < window_s]
        replica.deaths.append(replica.ready_s)
        if replica.failed or len(replica.deaths) > self._intensity.max_restarts:
            return f"died {len(replica.deaths)} times within {window_s:g} s of service"
        return None

    def _may_start(self, spec: ActorSpec, now: float) -> bool:
        replica = self._replicas[spec.name]
        if replica.held or spec.needs not in self._provided or now < replica.retry_at:
            return False
        # A successor never runs beside a predecessor, which may still hold the device.
        if any(self._stages[member] is _Stage.DYING for member in replica.members):
            return False
        if self._blocker(spec.name, lambda owner: owner.ready_since is None):
            return False
        if self._parents[spec.name].strategy != "rest_for_one":
            return True
        earlier = replica.members[: replica.members.index(spec.name)]
        return all(self._stages[member] is _Stage.READY for member in earlier)

    def _restarts_with(self, name: str) -> list[str]:
        members = self._replicas[name].members
        if self._parents[name].strategy == "rest_for_one":
            return members[members.index(name) :]
        return members


def _names(node: Node) -> list[str]:
    return [spec.name for spec in actors(node)]
