"""Who hears of whom."""

from collections.abc import Callable, Iterable

from supervisor.ipc.messages import Leaving, Notice
from supervisor.tree.incarnation import Life
from supervisor.tree.replica_set import Shift
from supervisor.tree.spec import GroupSpec, actors, walk


class Monitors:
    def __init__(self, root: GroupSpec, shifts: Callable[[], Iterable[Shift]]) -> None:
        self._shifts = shifts
        # The last of each name to have gone down after it was up, for monitors that start later.
        self._last_dead: dict[str, tuple[Shift, Life]] = {}
        self.reshape(root)

    def reshape(self, root: GroupSpec) -> None:
        members = {node.name: {spec.name for spec in actors(node)} for node in walk(root)}
        self._monitored: dict[str, set[str]] = {
            spec.name: set().union(*(members[target] for target in spec.monitors))
            for spec in actors(root)
        }
        self._last_dead = {name: last for name, last in self._last_dead.items() if name in members}

    def broadcast(self, shift: Shift, about: Life, notice: Notice) -> None:
        if about.up is None:  # nobody has heard of it
            return
        if notice is about.down:
            self._last_dead[about.who.name] = shift, about
        for monitor in self._of(shift, about):
            monitor.tell(notice)

    def catch_up(self, shift: Shift, monitor: Life) -> None:
        """Tells a new life who is up, and of the last death of those that are not."""
        up = [(each, life) for each, life in self._everyone() if life.serving]
        names = {life.who.name for _, life in up}
        for theirs, life in (*(v for k, v in self._last_dead.items() if k not in names), *up):
            if self._hears(shift, monitor, theirs, life):
                assert life.up is not None
                monitor.tell(life.down or life.up)
                if monitor.spec.dispatches and life.serving and life.released_by is not None:
                    monitor.tell(Leaving(life.who))

    def announce_leaving(self, shift: Shift, life: Life) -> None:
        life.released_by = set()
        for dispatcher in self._dispatchers(shift, life):
            dispatcher.tell(Leaving(life.who))

    def has_work(self, shift: Shift, life: Life) -> bool:
        """Of one that is leaving. A dispatcher that has died has none left anywhere."""
        released_by = life.released_by or ()
        return any(each.who not in released_by for each in self._dispatchers(shift, life))

    def _dispatchers(self, shift: Shift, about: Life) -> list[Life]:
        if not about.serving:
            return []
        return [life for life in (about, *self._of(shift, about)) if life.spec.dispatches]

    def _of(self, shift: Shift, about: Life) -> list[Life]:
        running = (pair for pair in self._everyone() if pair[1].link and pair[1].down is None)
        return [life for each, life in running if self._hears(each, life, shift, about)]

    def _hears(self, own: Shift, monitor: Life, theirs: Shift, about: Life) -> bool:
        # Two shifts of one group must not take each other's members for their own.
        if monitor.who.name == about.who.name or (own.name == theirs.name and own is not theirs):
            return False
        return about.who.name in self._monitored.get(monitor.who.name, ())

    def _everyone(self) -> list[tuple[Shift, Life]]:
        return [(shift, life) for shift in self._shifts() for life in shift.lives.values()]
