"""The supervisor's record of the incarnations that serve together as one replica."""

from supervisor.health.collective_watchdog import CollectiveWatchdog
from supervisor.health.watchdog import Verdict
from supervisor.ipc.messages import Down
from supervisor.tree.incarnation import Incarnation
from supervisor.tree.spec import GroupSpec, Node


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
        in_step = isinstance(node, GroupSpec) and node.strategy == "one_for_all"
        self._collective_watchdog = (
            CollectiveWatchdog(node) if isinstance(node, GroupSpec) and in_step else None
        )

    @property
    def gone(self) -> bool:
        return all(incarnation.gone for incarnation in self.incarnations.values())

    def examine(self, elapsed_s: float) -> dict[str, Verdict | None]:
        incarnations = self.incarnations.items()
        verdicts = {name: incarnation.examine(elapsed_s) for name, incarnation in incarnations}
        if self._collective_watchdog is not None:
            progress_by_rank = {
                name: incarnation.watchdog.rank_progress
                for name, incarnation in incarnations
                if incarnation.running
            }
            verdicts |= self._collective_watchdog.observe(progress_by_rank, verdicts)
        return verdicts
