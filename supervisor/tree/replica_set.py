"""The supervisor's record of the lives that serve together as one replica."""

from supervisor.health.collective_watchdog import Lockstep
from supervisor.health.watchdog import Verdict
from supervisor.ipc.messages import Down
from supervisor.tree.incarnation import Life
from supervisor.tree.spec import GroupSpec, Node


class Shift:
    """A replica's latest lives. A planned restart begins a new shift, and two may overlap."""

    def __init__(self, node: Node) -> None:
        self.name = node.name
        self.lives: dict[str, Life] = {}
        # The latest verdict on any of its lives.
        self.last_down: Down | None = None
        # A successor is not restarted while it is open whether its predecessor stays instead.
        self.on_trial = False
        in_step = isinstance(node, GroupSpec) and node.strategy == "one_for_all"
        self._lockstep = Lockstep(node) if isinstance(node, GroupSpec) and in_step else None

    @property
    def gone(self) -> bool:
        return all(life.gone for life in self.lives.values())

    def examine(self, elapsed_s: float) -> dict[str, Verdict | None]:
        lives = self.lives.items()
        verdicts = {name: life.examine(elapsed_s) for name, life in lives}
        if self._lockstep is not None:
            strides = {name: life.watchdog.stride for name, life in lives if life.running}
            verdicts |= self._lockstep.observe(strides, verdicts)
        return verdicts
