"""The supervisor's record of the incarnations that serve together as one replica."""

import itertools
from collections.abc import Iterator

from supervisor.health.collective_watchdog import CollectiveWatchdog
from supervisor.health.watchdog import Verdict
from supervisor.ipc.messages import Down
from supervisor.tree.incarnation import Incarnation
from supervisor.tree.spec import GroupSpec, Node

_lineages = itertools.count()


class ReplicaSet:
    """A replica's latest incarnations. A planned restart begins a new set, and two may overlap."""

    def __init__(self, node: Node) -> None:
        self.name = node.name
        self.incarnations: dict[str, Incarnation] = {}
        # The latest verdict on any of its incarnations, and whether that one had been ready.
        self.last_down: Down | None = None
        self.died_serving = False
        # A successor is not restarted until it is decided whether it replaces its predecessor.
        self.on_trial = False
        # See `Boot`.
        self.lineage = next(_lineages)
        # Whether the last death that implicated an owner was put down to a request.
        self.excused = False
        # The successors that have started in advance, and when the next ones may start.
        self.standbys: dict[str, Incarnation] = {}
        self.standby_at: float | None = None
        self.standby_backoff_s = 0.0
        in_step = isinstance(node, GroupSpec) and node.strategy == "one_for_all"
        # The first is for the incarnations that serve, and the second for their standbys.
        self._collective_watchdogs = [
            CollectiveWatchdog(node) if isinstance(node, GroupSpec) and in_step else None
            for _ in range(2)
        ]

    @property
    def gone(self) -> bool:
        return all(incarnation.gone for incarnation in self.everyone())

    def everyone(self) -> list[Incarnation]:
        return [*self.incarnations.values(), *self.standbys.values()]

    def peers_of(self, incarnation: Incarnation) -> dict[str, Incarnation]:
        """The incarnations that work together with this one, itself included."""
        return self.standbys if incarnation.is_standby else self.incarnations

    def disinherit(self) -> None:
        """Later incarnations get nothing that the earlier ones have written."""
        self.lineage = next(_lineages)

    def examine(self, elapsed_s: float) -> Iterator[tuple[Incarnation, Verdict | None]]:
        groups = (self.incarnations, self.standbys)
        for group, watchdog in zip(groups, self._collective_watchdogs, strict=True):
            verdicts = {name: each.examine(elapsed_s) for name, each in group.items()}
            if watchdog is not None:
                progress_by_rank = {
                    name: each.watchdog.rank_progress
                    for name, each in group.items()
                    if each.running
                }
                verdicts |= watchdog.observe(progress_by_rank, verdicts)
            yield from [(group[name], verdict) for name, verdict in verdicts.items()]
