"""How the admin port describes actors and auxiliary processes."""

from typing import Literal

import msgspec

from supervisor.admin.trees import Trees
from supervisor.ipc.messages import LastExit
from supervisor.runtime.progress import SlotState
from supervisor.tree.incarnation import Incarnation
from supervisor.tree.spec import STANDBY, parents
from supervisor.tree.supervisor import Supervisor

Symptom = Literal["silent", "stalled", "waiting"]
# A gap is a symptom once it has used this share of the time-out that would end it.
_SYMPTOM_SHARE = 1 / 3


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
    # Where its slowest busy thread is, and for how long that thread has made no progress.
    activity: str | None = None
    progress_age_s: float | None = None
    symptom: Symptom | None = None
    longest_heartbeat_gap_s: float | None = None
    longest_progress_gap_s: float | None = None
    mailbox_depth: int = 0
    in_flight: int = 0
    counters: dict[str, int] = {}


def describe(supervisor: Supervisor) -> dict[str, ActorEntry]:
    registry = supervisor.registry
    groups, entries = parents(registry.root), {}
    for name, spec in registry.specs.items():
        # During a planned restart, the entry describes the predecessor until that has exited.
        running = (each for each in registry.incarnations_of(name) if each.running)
        rows = [(name, supervisor.state(name), next(running, None))]
        replica_set = registry.replica_sets[registry.replica_of[name]]
        if spec.standby and registry.is_serving(replica_set):
            standby = replica_set.standbys.get(name)
            state = "standby" if standby and standby.is_up else "starting"
            rows.append((name + STANDBY, state, standby if standby and standby.running else None))
        for label, state, incarnation in rows:
            entry = entries[label] = ActorEntry(
                name=label,
                kind=spec.kind,
                role=spec.role,
                parent=groups[name].name,
                state=state,
                host=spec.hosts[0] if spec.hosts else supervisor.host.name,
                devices=spec.devices,
                restarts=supervisor.counters.restarts(label),
            )
            if (last := supervisor.last_exits.get(label)) is not None:
                entry.last_exit = LastExit(last.reason, last.detail, last.stack)
            if incarnation is not None:
                _add_process(entry, incarnation)
    return entries


def _add_process(entry: ActorEntry, incarnation: Incarnation) -> None:
    assert incarnation.process is not None
    watchdog, load = incarnation.watchdog, incarnation.load
    entry.pid, entry.host = incarnation.process.pid, incarnation.host
    entry.heartbeat_age_s = round(watchdog.heartbeat_gap_s, 2)
    entry.longest_heartbeat_gap_s = round(watchdog.longest_heartbeat_gap_s, 2)
    entry.longest_progress_gap_s = round(watchdog.longest_progress_gap_s, 2)
    entry.mailbox_depth, entry.in_flight = load.mailbox_depth, load.in_flight
    entry.counters, entry.symptom = load.counters, symptom(incarnation)
    if (slowest := watchdog.slowest_slot()) is not None:
        entry.activity, entry.progress_age_s = _activity(slowest[0]), round(slowest[1], 2)


def describe_auxiliaries(supervisor: Supervisor) -> list[dict[str, object]]:
    statuses = sorted(supervisor.auxiliaries.by_host(), key=lambda each: each[1].name)
    return [msgspec.structs.asdict(status) | {"host": host} for host, status in statuses]


def describe_reload(trees: Trees) -> dict[str, object]:
    """The current generation's number, and during a reload its step and the other generation."""
    others = [
        {"generation": tree.events.generation, "actors": list(describe(tree).values())}
        for tree in trees.others
    ]
    reload = trees.under_way and {"step": trees.under_way.step, "others": others}
    return {"generation": trees.current.events.generation, "reload": reload}


def symptom(incarnation: Incarnation) -> Symptom | None:
    """The early sign of trouble in a serving actor, if a gap is nearing one of its time-outs."""
    if not incarnation.serving:
        return None
    timeouts = incarnation.spec.timeouts

    def is_long(gap_s: float, timeout_s: float) -> bool:
        return gap_s >= max(_SYMPTOM_SHARE * timeout_s, 1.5 * timeouts.heartbeat_interval_s)

    if is_long(incarnation.watchdog.heartbeat_gap_s, timeouts.heartbeat_timeout_s):
        return "silent"
    if (slowest := incarnation.watchdog.slowest_slot()) is not None:
        slot, gap_s = slowest
        if is_long(gap_s, slot.allowance_s or 0):
            return "waiting" if slot.waiting else "stalled"
    return None


def _activity(slot: SlotState) -> str:
    where = f"collective {slot.collective}, after {slot.where}" if slot.waiting else slot.where
    return f"{slot.phase.replace('_', '-')}, {where}" if slot.phase else where
