"""How long a replica waits between two rounds of checks. Pure: it is told what rounds cost."""

from collections import deque
from dataclasses import dataclass
from statistics import median_low

from supervisor.ipc.messages import Sharers

# The share of a device's time for the checks of all its workers, while they serve.
BUSY_SHARE = 0.024
# The share of one core for the checks of a whole tree that is idle.
IDLE_SHARE = 0.01
_IDLE_INTERVALS = 6
# One round that met a stall must not delay the next.
_ROUNDS_REMEMBERED = 3


@dataclass
class Cost:
    # The time in which the device could run no step.
    device_s: float = 0.0
    # The time of all the cores that worked on it.
    core_s: float = 0.0


class Schedule:
    def __init__(self, interval_s: float) -> None:
        self._interval_s, self._sharers = interval_s, Sharers()
        self._costs = deque[Cost](maxlen=_ROUNDS_REMEMBERED)

    def observe(self, cost: Cost, sharers: Sharers) -> None:
        self._sharers = sharers
        self._costs.append(cost)

    @property
    def busy_s(self) -> float:
        """From the first work after a round's beginning to the next round."""
        cost_s = median_low([each.device_s for each in self._costs] or [0.0])
        return max(self._interval_s, cost_s * self._sharers.on_device / BUSY_SHARE)

    @property
    def idle_s(self) -> float:
        """Between two rounds, with no work."""
        cost_s = median_low([each.core_s for each in self._costs] or [0.0])
        return max(_IDLE_INTERVALS * self.busy_s, cost_s * self._sharers.in_tree / IDLE_SHARE)
