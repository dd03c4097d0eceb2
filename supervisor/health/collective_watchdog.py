"""Finds who holds up a group whose members wait for each other. Pure: no clock and no I/O."""

from collections.abc import Mapping

from supervisor.health.watchdog import Stride, Verdict
from supervisor.tree.spec import GroupSpec, actors


class Lockstep:
    """Watches one `one_for_all` group.

    A member that hangs in its own work is its own watchdog's case. This is for the rest: one that
    hangs inside a collective, or never sets out for it.
    """

    def __init__(self, group: GroupSpec) -> None:
        self._members = [spec.name for spec in actors(group)]
        self._limit_s = max(spec.timeouts.stall_timeout_s for spec in actors(group))
        self._still_s = 0.0

    def observe(
        self, strides: Mapping[str, Stride], verdicts: Mapping[str, Verdict | None]
    ) -> dict[str, Verdict]:
        """Takes the running actors' strides and own verdicts, by name. Adds one verdict at most."""
        members = {name: strides.get(name, Stride()) for name in self._members}
        waits = [stride.collective for stride in members.values() if stride.waiting]
        if not waits or any(stride.moved for stride in members.values()):
            self._still_s = 0.0
            return {}
        lowest = min(map(_position, members.values()))
        behind = {name: each for name, each in members.items() if _position(each) == lowest}
        self._still_s += min(stride.charge_s for stride in behind.values())
        if self._still_s < self._limit_s or any(map(verdicts.get, members)):
            return {}
        (name, stride), *tied = behind.items()
        detail = f"no progress for {self._still_s:.1f} s "
        if stride.waiting:
            detail += f"in collective {stride.collective}, after {stride.where}"
        else:
            detail += f"short of collective {min(waits)}, where others wait"
        if tied:
            detail += f"; {', '.join(behind)} are equally far"
        return {name: Verdict("stalled", detail, on_group=bool(tied), after_s=self._still_s)}


def _position(stride: Stride) -> tuple[int, bool]:
    return stride.collective, not stride.waiting
