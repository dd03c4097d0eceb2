"""Sends each actor the notices about the actors that it monitors."""

from collections.abc import Callable, Iterable

from supervisor.ipc.messages import Leaving, Notice
from supervisor.tree.incarnation import Incarnation
from supervisor.tree.replica_set import ReplicaSet
from supervisor.tree.spec import GroupSpec, actors, walk


class Monitors:
    def __init__(self, root: GroupSpec, replica_sets: Callable[[], Iterable[ReplicaSet]]) -> None:
        self._replica_sets = replica_sets
        # By name: the last incarnation that went down after being up, for monitors that start
        # later.
        self._last_dead: dict[str, tuple[ReplicaSet, Incarnation]] = {}
        self.reshape(root)

    def reshape(self, root: GroupSpec) -> None:
        members = {node.name: {spec.name for spec in actors(node)} for node in walk(root)}
        self._monitored: dict[str, set[str]] = {
            spec.name: set().union(*(members[target] for target in spec.monitors))
            for spec in actors(root)
        }
        self._last_dead = {name: last for name, last in self._last_dead.items() if name in members}

    def broadcast(self, replica_set: ReplicaSet, about: Incarnation, notice: Notice) -> None:
        if about.up is None:  # it was never announced
            return
        if notice is about.down and not about.is_standby:
            self._last_dead[about.who.name] = replica_set, about
        for monitor in self._of(replica_set, about):
            monitor.tell(notice)

    def catch_up(self, replica_set: ReplicaSet, monitor: Incarnation) -> None:
        """Tells a new incarnation which actors are up, and the last death of each that is not."""
        up = [(each, incarnation) for each, incarnation in self._everyone() if incarnation.is_up]
        names = {incarnation.who.name for _, incarnation in up if incarnation.serving}
        for theirs, incarnation in (
            *(v for k, v in self._last_dead.items() if k not in names),
            *up,
        ):
            if self._hears(replica_set, monitor, theirs, incarnation):
                assert incarnation.up is not None
                monitor.tell(incarnation.down or incarnation.up)
                if (
                    monitor.spec.dispatches
                    and incarnation.serving
                    and incarnation.released_by is not None
                ):
                    monitor.tell(Leaving(incarnation.who))

    def announce_leaving(self, replica_set: ReplicaSet, incarnation: Incarnation) -> None:
        incarnation.released_by = set()
        for dispatcher in self._dispatchers(replica_set, incarnation):
            dispatcher.tell(Leaving(incarnation.who))

    def has_work(self, replica_set: ReplicaSet, incarnation: Incarnation) -> bool:
        """Whether a dispatcher still has work on a leaving incarnation.

        Dead dispatchers have none.
        """
        released_by = incarnation.released_by or ()
        return any(
            each.who not in released_by for each in self._dispatchers(replica_set, incarnation)
        )

    def _dispatchers(self, replica_set: ReplicaSet, about: Incarnation) -> list[Incarnation]:
        if not about.serving:
            return []
        return [
            incarnation
            for incarnation in (about, *self._of(replica_set, about))
            if incarnation.spec.dispatches
        ]

    def _of(self, replica_set: ReplicaSet, about: Incarnation) -> list[Incarnation]:
        running = (pair for pair in self._everyone() if pair[1].link and pair[1].down is None)
        return [
            incarnation
            for each, incarnation in running
            if self._hears(each, incarnation, replica_set, about)
        ]

    def _hears(
        self, own: ReplicaSet, monitor: Incarnation, theirs: ReplicaSet, about: Incarnation
    ) -> bool:
        # Two replica sets of one group must not take each other's members for their own.
        if monitor.who.name == about.who.name or (own.name == theirs.name and own is not theirs):
            return False
        # Standbys hear of one another in place of those that they stand by for.
        if about.is_standby != (monitor.is_standby and own is theirs):
            return False
        return about.who.name in self._monitored.get(monitor.who.name, ())

    def _everyone(self) -> list[tuple[ReplicaSet, Incarnation]]:
        return [
            (replica_set, incarnation)
            for replica_set in self._replica_sets()
            for incarnation in replica_set.everyone()
        ]
