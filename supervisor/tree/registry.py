"""The shape of the tree, and the incarnations that fill it now."""

import itertools
from collections import Counter, defaultdict, deque

from supervisor.ipc.messages import Identity
from supervisor.tree.incarnation import Incarnation
from supervisor.tree.replica_set import ReplicaSet
from supervisor.tree.spec import GroupSpec, actors, dependencies, replicas

# A dispatcher may report on a dead incarnation after its successor has started.
_REMEMBERED = 64


class Registry:
    def __init__(self, root: GroupSpec) -> None:
        # By replica. The policy restarts these.
        self.replica_sets: dict[str, ReplicaSet] = {}
        # The replica sets that are being replaced or stopped. They are watched, but never
        # restarted.
        self.relieved: list[ReplicaSet] = []
        # The replicas that are being scaled away.
        self.dismissed: set[str] = set()
        # A name that returns after scaling keeps its count, since monitors remember its Down.
        self._incarnations: defaultdict[str, itertools.count[int]] = defaultdict(itertools.count)
        # What each actor has saved for its successors, by name.
        self.saved_states: dict[str, bytes] = {}
        self._past: deque[Incarnation] = deque(maxlen=_REMEMBERED)
        # The incarnations that have a process, which may outlast their replica set.
        self.unreaped: set[Incarnation] = set()
        self.reshape(root)

    def reshape(self, root: GroupSpec) -> None:
        self.root = root
        self.specs = {spec.name: spec for spec in actors(root)}
        self.replicas = replicas(root)
        self.members = {k: [spec.name for spec in actors(v)] for k, v in self.replicas.items()}
        self.replica_of = {name: k for k, names in self.members.items() for name in names}
        self.replica_sets = {
            k: self.replica_sets.get(k) or ReplicaSet(v) for k, v in self.replicas.items()
        }
        self.dismissed &= self.replicas.keys()
        # By name: the actors of other replicas that end with it, if they run on its host.
        self.dependents: dict[str, list[str]] = {}
        for owner, dependent, _ in dependencies(root):
            self.dependents.setdefault(owner.name, []).append(dependent.name)

    def all_replica_sets(self) -> list[ReplicaSet]:
        return [*self.relieved, *self.replica_sets.values()]

    def everyone(self) -> list[Incarnation]:
        return [
            incarnation
            for replica_set in self.all_replica_sets()
            for incarnation in replica_set.everyone()
        ]

    def serving(self) -> list[Incarnation]:
        return [incarnation for incarnation in self.everyone() if incarnation.serving]

    def incarnations_of(self, name: str) -> list[Incarnation]:
        """The incarnations of `name`, with a predecessor that is still there first."""
        replica_sets = *self.relieved, self.replica_sets[self.replica_of[name]]
        return [
            replica_set.incarnations[name]
            for replica_set in replica_sets
            if name in replica_set.incarnations
        ]

    def find(self, who: Identity) -> Incarnation | None:
        return next(
            (
                incarnation
                for incarnation in (*self.everyone(), *self._past)
                if incarnation.who == who
            ),
            None,
        )

    def replica_set_of(self, incarnation: Incarnation) -> ReplicaSet:
        """The set that holds `incarnation`, which must not be gone."""
        return next(
            each
            for each in self.all_replica_sets()
            if each.peers_of(incarnation).get(incarnation.who.name) is incarnation
        )

    def leads(self, name: str) -> bool:
        return self.members[self.replica_of[name]][0] == name

    def role(self, replica: str) -> str:
        return self.specs[self.members[replica][0]].role

    def wanted(self) -> Counter[str]:
        """The number of replicas, by role, that should be available to the dispatchers."""
        firsts = (self.specs[v[0]] for k, v in self.members.items() if k not in self.dismissed)
        stages = (spec for spec in firsts if spec.name not in self.dependents)
        return Counter(spec.role for spec in stages if not spec.dispatches)

    def why_down(self) -> dict[str, str]:
        """By role: the last verdict on a replica that does not serve, with the actor's message."""
        causes = {}
        for name, replica_set in self.replica_sets.items():
            down = replica_set.last_down
            if down is not None and not self.is_serving(replica_set):
                origin = down.origin
                verb = "is down" if replica_set.died_serving else "cannot start"
                causes[self.role(name)] = cause = f"{origin.who.name} {verb}: {origin.detail}"
                for dependent in self.dependents.get(name, ()):
                    if not self.is_serving(self.replica_sets[self.replica_of[dependent]]):
                        causes.setdefault(self.specs[dependent].role, cause)
        return causes

    def loading_s(self, now: float) -> dict[str, float]:
        """By role: the age of its oldest start that the watchdog finds to be making progress.

        The wait for a predecessor's process to end is bounded, and counts as a start of age 0.
        """
        ages: dict[str, float] = {}
        for each in self.everyone():
            if each.process is None or each.serving or each.gone or each.reported:
                continue
            if each.is_standby:
                continue
            age_s = now - each.born_at if each.down is None else 0.0
            # An owner's start is the first part of its dependents'.
            waiting = (self.specs[name] for name in self.dependents.get(each.who.name, ()))
            for spec in (each.spec, *waiting):
                ages[spec.role] = max(age_s, ages.get(spec.role, 0.0))
        return ages

    def is_serving(self, replica_set: ReplicaSet) -> bool:
        serving = sum(incarnation.serving for incarnation in replica_set.incarnations.values())
        return serving == len(self.members[replica_set.name])

    def enrol(
        self, name: str, now: float, *, standby: bool = False
    ) -> tuple[ReplicaSet, Incarnation]:
        replica_set = self.replica_sets[self.replica_of[name]]
        incarnation = Incarnation(self.specs[name], next(self._incarnations[name]), now)
        incarnation.lineage, incarnation.is_standby = replica_set.lineage, standby
        self._seat(replica_set, incarnation)
        return replica_set, incarnation

    def promote(self, name: str, now: float) -> Incarnation | None:
        """Makes the standby of `name` its incarnation, if it has one that is alive."""
        replica_set = self.replica_sets[self.replica_of[name]]
        if (standby := replica_set.standbys.get(name)) is None or standby.down is not None:
            return None
        del replica_set.standbys[name]
        standby.is_standby, standby.up, standby.born_at = False, None, now
        self._seat(replica_set, standby)
        return standby

    def _seat(self, replica_set: ReplicaSet, incarnation: Incarnation) -> None:
        peers, name = replica_set.peers_of(incarnation), incarnation.who.name
        if name in peers:
            self._past.append(peers[name])
        peers[name] = incarnation

    def relieve(self, replica: str, by: ReplicaSet | None = None) -> ReplicaSet:
        """Returns the replica's current set, and replaces it with `by` or with a new set."""
        self.relieved.append(replica_set := self.replica_sets[replica])
        self.replica_sets[replica] = by or ReplicaSet(self.replicas[replica])
        if by is not None:
            self.relieved.remove(by)
        return replica_set

    def discharge(self, replica_set: ReplicaSet) -> None:
        self.relieved.remove(replica_set)
        self._past.extend(replica_set.incarnations.values())
