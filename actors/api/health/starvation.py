"""Finds the requests that wait for nothing that is coming. Pure: rosters and elapsed time.

Every request is judged, so a wait behind another request is excused by that one's mere presence:
if the other is stuck, it is found first, and then the excuse is gone.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from actors.messages import Roster, Standing, Wait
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
    standing: Standing
    # The roster since which it has not changed.
    since_roster: int
    holding_since_roster: int
    # The rosters since then that showed new steps. Not the steps themselves: between two rosters,
    # an earlier request may have come, rightly had several, and gone.
    missed: int = 0


class _View:
    """What one actor's rosters have shown."""

    def __init__(self) -> None:
        self.seen: dict[str, _Seen] = {}
        self.excused: set[str] = set()
        self._rosters = 0
        self._steps = 0

    def update(self, roster: Roster) -> None:
        self._rosters += 1
        stepped, self._steps = roster.steps != self._steps, roster.steps
        now, before, self.seen = self._rosters, self.seen, {}
        for standing in roster.standings:
            seen = self.seen[standing.id] = _Seen(standing, now, now)
            if (old := before.get(standing.id)) is not None:
                if old.standing.holds_room:
                    seen.holding_since_roster = old.holding_since_roster
                if (old.standing.wait, old.standing.progress) == (standing.wait, standing.progress):
                    seen.since_roster, seen.missed = old.since_roster, old.missed + stepped

        holders = [seen for seen in self.seen.values() if seen.standing.holds_room]
        first_holder = min((seen.standing.arrival for seen in holders), default=math.inf)
        held_since = min((seen.holding_since_roster for seen in holders), default=math.inf)
        in_turn = (each.arrival for each in roster.standings if each.wait is Wait.TURN)
        first_in_turn = min(in_turn, default=math.inf)

        def is_excused(seen: _Seen) -> bool:
            standing = seen.standing
            if standing.working or seen.since_roster == now:
                return True
            if standing.wait in _ROOM:
                # Room that later requests were given over its head is not coming.
                return first_holder < standing.arrival or held_since <= seen.since_roster
            if standing.wait is Wait.TURN and first_in_turn < standing.arrival:
                seen.missed = 0  # these steps were not its to miss
                return True
            # It may have missed the round that was running when it came, and be late in the next.
            return standing.wait is not Wait.PEER and roster.busy and seen.missed <= 1

        self.excused = {id for id, seen in self.seen.items() if is_excused(seen)}


class StarvationWatch:
    def __init__(self) -> None:
        self._views: dict[Identity, _View] = {}
        self._fresh: set[Identity] = set()
        self._still_s: dict[str, float] = {}

    def heard(self, actor: Identity, roster: Roster) -> None:
        self._views.setdefault(actor, _View()).update(roster)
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
                waits = ((actor, view.seen[id].standing.wait) for actor, view in views.items())
                guilty = (each for each in waits if each[1] is not Wait.PEER)
                actor, wait = next(guilty, (None, Wait.PEER))
                starved.append(Starved(id, actor, wait, still_s))
        return starved
