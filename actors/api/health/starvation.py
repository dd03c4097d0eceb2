"""Finds the requests that wait for something that is not coming. Pure: status reports and time.

A request that waits behind another is not counted as starved while that other one exists. Every
request is judged, so if the other is stuck it is found first, and the excuse ends. An engine that
lets a later request go first on purpose reports that as progress of the earlier one.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from actors.messages import RequestStatus, StatusReport, Wait
from supervisor.ipc.messages import Identity

_MEMORY_WAITS = (Wait.KV_BLOCKS, Wait.STORE_SPACE)


@dataclass(frozen=True)
class Starved:
    id: str
    # None if every actor that holds the request says that it is waiting for another actor.
    actor: Identity | None
    wait: Wait
    still_s: float


@dataclass(slots=True)
class _Seen:
    status: RequestStatus
    # The numbers of the reports since which the request has not changed, and has held memory.
    still_since: int
    holding_since: int
    # The number of reports since `still_since` that showed new steps. Steps are not counted, since
    # between two reports an earlier request may have come, rightly taken several, and gone.
    missed: int = 0


class _View:
    """What one actor's status reports have shown."""

    def __init__(self) -> None:
        self.seen: dict[str, _Seen] = {}
        self.excused: set[str] = set()
        self._reports = 0
        self._steps = 0

    def update(self, report: StatusReport) -> None:
        self._reports += 1
        stepped, self._steps = report.steps != self._steps, report.steps
        now, before, self.seen = self._reports, self.seen, {}
        for status in report.statuses:
            seen = self.seen[status.id] = _Seen(status, now, now)
            if (old := before.get(status.id)) is not None:
                if old.status.holds_memory:
                    seen.holding_since = old.holding_since
                if (old.status.wait, old.status.progress) == (status.wait, status.progress):
                    seen.still_since, seen.missed = old.still_since, old.missed + stepped

        holders = [seen for seen in self.seen.values() if seen.status.holds_memory]
        first_holder = min((seen.status.arrival for seen in holders), default=math.inf)
        held_since = min((seen.holding_since for seen in holders), default=math.inf)
        in_turn = (each.arrival for each in report.statuses if each.wait is Wait.TURN)
        first_in_turn = min(in_turn, default=math.inf)

        def is_excused(seen: _Seen) -> bool:
            status = seen.status
            if status.working or seen.still_since == now:
                return True
            if status.wait in _MEMORY_WAITS:
                # Memory that later requests took while this one waited does not excuse the wait.
                return first_holder < status.arrival or held_since <= seen.still_since
            if status.wait is Wait.TURN and first_in_turn < status.arrival:
                seen.missed = 0  # an older request was entitled to these steps
                return True
            # Allow two steps: the request may have arrived just after one began.
            return status.wait is not Wait.PEER and report.busy and seen.missed <= 1

        self.excused = {id for id, seen in self.seen.items() if is_excused(seen)}


class StarvationWatch:
    def __init__(self) -> None:
        self._views: dict[Identity, _View] = {}
        self._fresh: set[Identity] = set()
        self._still_s: dict[str, float] = {}

    def heard(self, actor: Identity, report: StatusReport) -> None:
        self._views.setdefault(actor, _View()).update(report)
        self._fresh.add(actor)

    def forget(self, actor: Identity) -> None:
        self._views.pop(actor, None)
        self._fresh.discard(actor)

    def judge(
        self, holders: Mapping[str, Collection[Identity]], elapsed_s: float, limit_s: float
    ) -> list[Starved]:
        """Returns the requests with no progress for `limit_s`. `holders` has those at actors."""
        fresh, self._fresh = self._fresh, set()
        before, self._still_s = self._still_s, {}
        starved = []
        for id, actors in holders.items():
            views = {actor: self._views[actor] for actor in actors if actor in fresh}
            if any(id in view.excused or id not in view.seen for view in views.values()):
                continue
            # If an actor does not answer, the supervisor will judge it, so no time is charged.
            charged_s = elapsed_s if len(views) == len(actors) else 0.0
            still_s = self._still_s[id] = before.get(id, 0.0) + charged_s
            if charged_s and still_s >= limit_s:
                waits = ((actor, view.seen[id].status.wait) for actor, view in views.items())
                guilty = (each for each in waits if each[1] is not Wait.PEER)
                actor, wait = next(guilty, (None, Wait.PEER))
                starved.append(Starved(id, actor, wait, still_s))
        return starved
