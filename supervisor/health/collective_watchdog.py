"""Finds the member that holds up a group's collectives. Pure: no clock and no I/O."""

from collections.abc import Mapping

from supervisor.health.watchdog import RankProgress, Verdict
from supervisor.tree.spec import GroupSpec, actors


class CollectiveWatchdog:
    """Watches one `one_for_all` group.

    A member that hangs in its own work is found by its own watchdog. This class finds a member that
    hangs inside a collective, or never enters it.
    """

    def __init__(self, group: GroupSpec) -> None:
        self._members = [spec.name for spec in actors(group)]
        self._limit_s = max(spec.timeouts.stall_timeout_s for spec in actors(group))
        self._still_s = 0.0

    def observe(
        self, progress_by_rank: Mapping[str, RankProgress], verdicts: Mapping[str, Verdict | None]
    ) -> dict[str, Verdict]:
        """Takes each running actor's progress and own verdict, by name.

        Adds one verdict at most.
        """
        members = {name: progress_by_rank.get(name, RankProgress()) for name in self._members}
        waits = [
            rank_progress.collective for rank_progress in members.values() if rank_progress.waiting
        ]
        if not waits or any(rank_progress.moved for rank_progress in members.values()):
            self._still_s = 0.0
            return {}
        lowest = min(map(_position, members.values()))
        behind = {name: each for name, each in members.items() if _position(each) == lowest}
        self._still_s += min(rank_progress.charge_s for rank_progress in behind.values())
        if self._still_s < self._limit_s or any(map(verdicts.get, members)):
            return {}
        (name, rank_progress), *tied = behind.items()
        detail = f"no progress for {self._still_s:.1f} s "
        if rank_progress.waiting:
            detail += f"in collective {rank_progress.collective}, after {rank_progress.where}"
        else:
            detail += f"short of collective {min(waits)}, where others wait"
        if tied:
            detail += f"; {', '.join(behind)} are equally far"
        return {name: Verdict("stalled", detail, on_group=bool(tied), after_s=self._still_s)}


def _position(rank_progress: RankProgress) -> tuple[int, bool]:
    return rank_progress.collective, not rank_progress.waiting
