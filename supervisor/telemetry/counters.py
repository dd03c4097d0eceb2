"""What is counted across the incarnations of each actor. Pure: no clock and no I/O."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from operator import add

from msgspec.structs import replace

from supervisor.ipc.messages import Census, Load, Reason, Row
from supervisor.tree.spec import ActorSpec

DETECTION_BOUNDS_S = (0.1, 0.25, 0.5, 1.0, 2.5, 4.0, 10.0, 30.0, 120.0)


@dataclass
class _Account:
    restarts: Counter[str] = field(default_factory=Counter)
    # The counters of the incarnations that have ended.
    past: Counter[str] = field(default_factory=Counter)


@dataclass
class _Detections:
    counts: list[int] = field(default_factory=lambda: [0] * (len(DETECTION_BOUNDS_S) + 1))
    sum_s: float = 0.0


class Counters:
    def __init__(self) -> None:
        self._accounts: defaultdict[str, _Account] = defaultdict(_Account)
        # By role: the totals of the actors that the tree no longer has.
        self._departed: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._detections: defaultdict[tuple[str, str], _Detections] = defaultdict(_Detections)

    def restarts(self, name: str) -> int:
        return self._accounts[name].restarts.total()

    def restarted(self, name: str, reason: str) -> None:
        self._accounts[name].restarts[reason] += 1

    def ended(self, name: str, last: Load) -> None:
        self._accounts[name].past.update(last.counters)

    def detected(self, role: str, reason: Reason, after_s: float) -> None:
        detections = self._detections[role, reason]
        detections.counts[bisect_left(DETECTION_BOUNDS_S, after_s)] += 1
        detections.sum_s += after_s

    def close(self, spec: ActorSpec, *, leads: bool) -> None:
        account = self._accounts.pop(spec.name, _Account())
        if leads:
            self._departed[spec.role].update(account.past)

    def row(self, spec: ActorSpec, state: str, loads: Iterable[Load], *, leads: bool) -> Row:
        """`loads` has one entry for each running incarnation: two during a planned restart."""
        account, counters, in_flight, depth = self._accounts[spec.name], Counter[str](), 0, 0
        for load in loads:
            counters.update(load.counters)
            in_flight, depth = in_flight + load.in_flight, depth + load.mailbox_depth
        totals = account.past.copy()
        totals.update(counters)
        numbers = dict(counters), dict(totals), dict(account.restarts)
        return Row(spec.name, spec.role, state, leads, in_flight, depth, *numbers)

    def census(
        self,
        rows: list[Row],
        replicas: Mapping[str, int],
        starting: Iterable[str] = (),
        why_down: Mapping[str, str] = {},
    ) -> Census:
        totals = defaultdict(Counter, {role: sums.copy() for role, sums in self._departed.items()})
        for row in rows:
            if row.leads:
                totals[row.role].update(row.totals)
        detections = [
            (role, reason, list(accumulate(each.counts)), each.sum_s)
            for (role, reason), each in self._detections.items()
        ]
        sums = {role: dict(each) for role, each in totals.items()}
        return Census(rows, dict(replicas), sums, detections, sorted(starting), dict(why_down))


def continued(census: Census, before: Census) -> Census:
    """`census` with the totals of another tree added, whose actors of the same names it follows."""

    def plus(one: Mapping[str, int], other: Mapping[str, int]) -> dict[str, int]:
        return {key: one.get(key, 0) + other.get(key, 0) for key in (*one, *other)}

    earlier = {row.name: row for row in before.actors}
    rows = [
        replace(row, totals=plus(row.totals, old.totals), restarts=plus(row.restarts, old.restarts))
        if (old := earlier.get(row.name))
        else row
        for row in census.actors
    ]
    totals = {
        role: plus(census.totals.get(role, {}), before.totals.get(role, {}))
        for role in (*census.totals, *before.totals)
    }
    found: dict[tuple[str, str], tuple[list[int], float]] = {}
    for role, reason, counts, sum_s in (*before.detections, *census.detections):
        old_counts, old_s = found.get((role, reason), ([0] * len(counts), 0.0))
        found[role, reason] = list(map(add, counts, old_counts)), sum_s + old_s
    detections = [(*key, *values) for key, values in found.items()]
    return replace(census, actors=rows, totals=totals, detections=detections)
