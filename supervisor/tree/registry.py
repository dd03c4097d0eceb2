"""The shape of the tree, and the lives that fill it now."""

import itertools
from collections import Counter, defaultdict, deque

from supervisor.ipc.messages import Identity
from supervisor.tree.incarnation import Life
from supervisor.tree.replica_set import Shift
from supervisor.tree.spec import GroupSpec, actors, replicas

# A dispatcher's word about the dead may come after their successors have started.
_REMEMBERED = 64


class Roll:
    def __init__(self, root: GroupSpec) -> None:
        # By replica. The policy restarts these.
        self.shifts: dict[str, Shift] = {}
        # On their way out. They are still watched, and never restarted.
        self.relieved: list[Shift] = []
        # The replicas that are being scaled away.
        self.dismissed: set[str] = set()
        # A name that comes back after scaling goes on counting, since monitors remember its Down.
        self._incarnations: defaultdict[str, itertools.count[int]] = defaultdict(itertools.count)
        self._past: deque[Life] = deque(maxlen=_REMEMBERED)
        self.reshape(root)

    def reshape(self, root: GroupSpec) -> None:
        self.root = root
        self.specs = {spec.name: spec for spec in actors(root)}
        self.replicas = replicas(root)
        self.members = {k: [spec.name for spec in actors(v)] for k, v in self.replicas.items()}
        self.replica_of = {name: k for k, names in self.members.items() for name in names}
        self.shifts = {k: self.shifts.get(k) or Shift(v) for k, v in self.replicas.items()}
        self.dismissed &= self.replicas.keys()

    def all_shifts(self) -> list[Shift]:
        return [*self.relieved, *self.shifts.values()]

    def everyone(self) -> list[Life]:
        return [life for shift in self.all_shifts() for life in shift.lives.values()]

    def serving(self) -> list[Life]:
        return [life for life in self.everyone() if life.serving]

    def lives_of(self, name: str) -> list[Life]:
        """A predecessor that is still there comes first."""
        shifts = *self.relieved, self.shifts[self.replica_of[name]]
        return [shift.lives[name] for shift in shifts if name in shift.lives]

    def find(self, who: Identity) -> Life | None:
        return next((life for life in (*self.everyone(), *self._past) if life.who == who), None)

    def shift_of(self, life: Life) -> Shift:
        """Of one that is not gone."""
        return next(each for each in self.all_shifts() if each.lives.get(life.who.name) is life)

    def leads(self, name: str) -> bool:
        return self.members[self.replica_of[name]][0] == name

    def role(self, replica: str) -> str:
        return self.specs[self.members[replica][0]].role

    def wanted(self) -> Counter[str]:
        """The number of replicas, by role, that the dispatchers ought to have at their call."""
        firsts = (self.specs[v[0]] for k, v in self.members.items() if k not in self.dismissed)
        return Counter(spec.role for spec in firsts if not spec.dispatches)

    def is_serving(self, shift: Shift) -> bool:
        serving = sum(life.serving for life in shift.lives.values())
        return serving == len(self.members[shift.name])

    def enrol(self, name: str, now: float) -> tuple[Shift, Life]:
        shift = self.shifts[self.replica_of[name]]
        if name in shift.lives:
            self._past.append(shift.lives[name])
        shift.lives[name] = Life(self.specs[name], next(self._incarnations[name]), now)
        return shift, shift.lives[name]

    def relieve(self, replica: str, by: Shift | None = None) -> Shift:
        """Returns the replica's shift, whose place goes to a new one, or back to `by`."""
        self.relieved.append(shift := self.shifts[replica])
        self.shifts[replica] = by or Shift(self.replicas[replica])
        if by is not None:
            self.relieved.remove(by)
        return shift

    def discharge(self, shift: Shift) -> None:
        self.relieved.remove(shift)
        self._past.extend(shift.lives.values())
