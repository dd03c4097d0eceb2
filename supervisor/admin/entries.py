"""How the admin port describes an actor."""

from typing import Literal

import msgspec

from supervisor.runtime.progress import LaneState
from supervisor.tree.incarnation import Life
from supervisor.tree.spec import parents
from supervisor.tree.supervisor import Supervisor

Symptom = Literal["silent", "stalled", "waiting"]
# A gap is a symptom once it has used this share of the time-out that would end it.
_SYMPTOM_SHARE = 1 / 3


class LastExit(msgspec.Struct):
    reason: str | None
    detail: str
    stack: str


class ActorEntry(msgspec.Struct):
    name: str
    kind: str
    role: str
    parent: str
    state: str
    host: str
    devices: tuple[str, ...]
    pid: int | None = None
    restarts: int = 0
    last_exit: LastExit | None = None
    heartbeat_age_s: float | None = None
    # Where its slowest thread is at work, if any is, and since when it has not moved on.
    activity: str | None = None
    progress_age_s: float | None = None
    symptom: Symptom | None = None
    longest_heartbeat_gap_s: float | None = None
    longest_progress_gap_s: float | None = None
    mailbox_depth: int = 0
    in_flight: int = 0
    counters: dict[str, int] = {}


def describe(supervisor: Supervisor) -> dict[str, ActorEntry]:
    groups = parents(supervisor.roll.root)
    entries = {}
    for name, spec in supervisor.roll.specs.items():
        entry = entries[name] = ActorEntry(
            name=name,
            kind=spec.kind,
            role=spec.role,
            parent=groups[name].name,
            state=supervisor.state(name),
            host=spec.hosts[0] if spec.hosts else supervisor.host.name,
            devices=spec.devices,
            restarts=supervisor.ledger.restarts(name),
        )
        if (last := supervisor.last_exits.get(name)) is not None:
            entry.last_exit = LastExit(last.reason, last.detail, last.stack)
        # During a planned restart, the predecessor until it has gone.
        life = next((each for each in supervisor.roll.lives_of(name) if each.running), None)
        if life is not None and life.process is not None:
            watchdog, load = life.watchdog, life.load
            entry.pid, entry.host = life.process.pid, life.host
            entry.heartbeat_age_s = round(watchdog.heartbeat_gap_s, 2)
            entry.longest_heartbeat_gap_s = round(watchdog.longest_heartbeat_gap_s, 2)
            entry.longest_progress_gap_s = round(watchdog.longest_progress_gap_s, 2)
            entry.mailbox_depth, entry.in_flight = load.mailbox_depth, load.in_flight
            entry.counters, entry.symptom = load.counters, symptom(life)
            if (slowest := watchdog.slowest_lane()) is not None:
                entry.activity, entry.progress_age_s = _activity(slowest[0]), round(slowest[1], 2)
    return entries


def symptom(life: Life) -> Symptom | None:
    """What looks wrong with a serving actor ahead of any verdict, by the conf's time-outs."""
    if not life.serving:
        return None
    timeouts = life.spec.timeouts

    def is_long(gap_s: float, timeout_s: float) -> bool:
        return gap_s >= max(_SYMPTOM_SHARE * timeout_s, 1.5 * timeouts.heartbeat_interval_s)

    if is_long(life.watchdog.heartbeat_gap_s, timeouts.heartbeat_timeout_s):
        return "silent"
    if (slowest := life.watchdog.slowest_lane()) is not None:
        lane, gap_s = slowest
        if is_long(gap_s, lane.allowance_s or 0):
            return "waiting" if lane.waiting else "stalled"
    return None


def _activity(lane: LaneState) -> str:
    where = f"collective {lane.collective}, after {lane.where}" if lane.waiting else lane.where
    return f"{lane.phase.replace('_', '-')}, {where}" if lane.phase else where
