"""Finds the requests that wait for nothing that is coming. Pure: rosters and elapsed time.

Every request is judged, so a wait behind another request is excused by that one's mere presence:
if the other is stuck, it is found first, and then the excuse is gone.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from actors.messages import RequestStatus, StatusReport, Wait
from supervisor.ipc.messages import Identity

_ROOM = (Wait.KV_BLOCKS, Wait.STORE_ROOM)


@dataclass(frozen=True)
class Starved:
    id: str
    # None if every actor that holds it says that the next move is another's.
    actor: Identity | None
    wait: Wait
    still_s: float


@dataclass(slots=True)
class _Seen:
    request_status: RequestStatus
    # The roster since which it has not changed.
    since_status_report: int
    holding_since_status_report: int
    # The rosters since then that showed new steps. Not the steps themselves: between two rosters,
    # an earlier request may have come, rightly had several, and gone.
    missed: int = 0


class _View:
    """What one actor's rosters have shown."""

    def __init__(self) -> None:
        self.seen: dict[str, _Seen] = {}
        self.excused: set[str] = set()
        self._status_reports = 0
        self._steps = 0

    def update(self, status_report: StatusReport) -> None:
        self._status_reports += 1
        stepped, self._steps = status_report.steps != self._steps, status_report.steps
        now, before, self.seen = self._status_reports, self.seen, {}
        for request_status in status_report.statuses:
            seen = self.seen[request_status.id] = _Seen(request_status, now, now)
            if (old := before.get(request_status.id)) is not None:
                if old.request_status.holds_room:
                    seen.holding_since_status_report = old.holding_since_status_report
                if (old.request_status.wait, old.request_status.progress) == (
                    request_status.wait,
                    request_status.progress,
                ):
                    seen.since_status_report, seen.missed = (
                        old.since_status_report,
                        old.missed + stepped,
                    )

        holders = [seen for seen in self.seen.values() if seen.request_status.holds_room]
        first_holder = min((seen.request_status.arrival for seen in holders), default=math.inf)
        held_since = min((seen.holding_since_status_report for seen in holders), default=math.inf)
        in_turn = (each.arrival for each in status_report.statuses if each.wait is Wait.TURN)
        first_in_turn = min(in_turn, default=math.inf)

        def is_excused(seen: _Seen) -> bool:
            request_status = seen.request_status
            if request_status.working or seen.since_status_report == now:
                return True
            if request_status.wait in _ROOM:
                # Room that later requests were given over its head is not coming.
                return (
                    first_holder < request_status.arrival or held_since <= seen.since_status_report
                )
            if request_status.wait is Wait.TURN and first_in_turn < request_status.arrival:
                seen.missed = 0  # these steps were not its to miss
                return True
            # It may have missed the round that was running when it came, and be late in the next.
            return request_status.wait is not Wait.PEER and status_report.busy and seen.missed <= 1

        self.excused = {id for id, seen in self.seen.items() if is_excused(seen)}


class StarvationWatch:
    def __init__(self) -> None:
        self._views: dict[Identity, _View] = {}
        self._fresh: set[Identity] = set()
        self._still_s: dict[str, float] = {}

    def heard(self, actor: Identity, status_report: StatusReport) -> None:
        self._views.setdefault(actor, _View()).update(status_report)
        self._fresh.add(actor)

    def forget(self, actor: Identity) -> None:
        self._views.pop(actor, None)
        self._fresh.discard(actor)

    def judge(
        self, holders: Mapping[str, Collection[Identity]], elapsed_s: float, limit_s: float
    ) -> list[Starved]:
        """`holders` has each request that waits on actors. Returns those still for `limit_s`."""
        fresh, self._fresh = self._fresh, set()
        before, self._still_s = self._still_s, {}
        starved = []
        for id, actors in holders.items():
            views = {actor: self._views[actor] for actor in actors if actor in fresh}
            if any(id in view.excused or id not in view.seen for view in views.values()):
                continue
            # An actor that does not answer is the supervisor's case, and so are its victims.
            charged_s = elapsed_s if len(views) == len(actors) else 0.0
            still_s = self._still_s[id] = before.get(id, 0.0) + charged_s
            if charged_s and still_s >= limit_s:
                waits = (
                    (actor, view.seen[id].request_status.wait) for actor, view in views.items()
                )
                guilty = (each for each in waits if each[1] is not Wait.PEER)
                actor, wait = next(guilty, (None, Wait.PEER))
                starved.append(Starved(id, actor, wait, still_s))
        return starved
