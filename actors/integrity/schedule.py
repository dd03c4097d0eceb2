"""How long a replica waits between two rounds of checks. Pure: it is told what rounds cost."""

from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median_low

from actors.args import IntegrityArgs
from actors.planning.devices import Placement, replica_counts
from conf.schema import Conf
from npu.config.spec import ModelSpec

# The share of a device's time for the checks of all its workers, while they serve.
BUSY_SHARE = 0.024
# The share of one core for the checks of a whole tree that is idle.
IDLE_SHARE = 0.01
_IDLE_INTERVALS = 6
# One round that met a stall must not delay the next.
_ROUNDS_REMEMBERED = 3


def integrity_args(
    conf: Conf, model: ModelSpec, placements: Mapping[str, Placement]
) -> IntegrityArgs:
    counts = replica_counts(conf, model)
    ranks = {"prefill": conf.prefill.tensor_parallel, "decode": conf.decode.tensor_parallel}
    in_tree = sum(count * ranks.get(role, 1) for role, count in counts.items())
    on_device = max(Counter(placements.values()).values(), default=sum(counts.values()))
    return IntegrityArgs(conf.supervisor.integrity_interval_s, on_device, in_tree)


@dataclass
class Cost:
    # The time in which the device could run no step.
    device_s: float = 0.0
    # The time of all the cores that worked on it.
    core_s: float = 0.0


class Schedule:
    def __init__(self, args: IntegrityArgs) -> None:
        self._args = args
        self._costs = deque[Cost](maxlen=_ROUNDS_REMEMBERED)

    def observe(self, cost: Cost) -> None:
        self._costs.append(cost)

    @property
    def busy_s(self) -> float:
        """From the first work after a round's beginning to the next round."""
        cost_s = median_low([each.device_s for each in self._costs] or [0.0])
        return max(self._args.interval_s, cost_s * self._args.on_device / BUSY_SHARE)

    @property
    def idle_s(self) -> float:
        """Between two rounds, with no work."""
        cost_s = median_low([each.core_s for each in self._costs] or [0.0])
        return max(_IDLE_INTERVALS * self.busy_s, cost_s * self._args.in_tree / IDLE_SHARE)
