"""Compares the work that actors report with the work that the API gave them."""

from collections import defaultdict
from collections.abc import Collection

from actors.api.errors import Fault
from actors.api.health.starvation import StarvationWatch
from actors.api.lifecycle.attempt import Attempt, Replica
from actors.api.lifecycle.request_state import RequestState
from actors.args import ApiArgs
from actors.messages import Audit, Failed, StatusReport
from supervisor.ipc.messages import Accuse, Identity, Note
from supervisor.runtime.context import Context

# An actor that loses this many requests within the window is restarted.
_LOSSES = 3
_LOSS_WINDOW_S = 60.0
# A step that gives every request a token proves what an audit would, and spares the engine one.
_FULL_STEP_VALID_S = 0.9


class Auditor:
    def __init__(self, context: Context, args: ApiArgs) -> None:
        self._context = context
        self._limit_s = args.supervisor.stall_timeout_s
        self._only_report = args.supervisor.on_hang == "report"
        self._watch = StarvationWatch()
        self._unanswered: set[Replica] = set()
        self._losses: defaultdict[Identity, list[float]] = defaultdict(list)
        self._reported: set[str] = set()

    def round(
        self, replicas: Collection[Replica], requests: Collection[RequestState], elapsed_s: float
    ) -> None:
        attempts = (each.attempt for each in requests if each.attempt is not None)
        waiting = {each.id: each for each in attempts if each.waits_on_actors}
        holders = {id: [replica.who for replica in each.holds] for id, each in waiting.items()}
        starved = self._watch.judge(holders, elapsed_s, self._limit_s)
        for each in starved:
            attempt = waiting[each.id]
            state = attempt.request
            actor = each.actor or state.actor or self._context.who
            what = each.wait if each.actor else state.waiting_for
            detail = f"left the request waiting for {what} for {each.still_s:.1f} s, to no end"
            if not self._only_report:
                self._lost(attempt, actor, detail)
            elif each.id not in self._reported:
                self._context.tell_supervisor(Note("report", actor.name, _about(state, detail)))
        self._reported = {each.id for each in starved}

        for replica in replicas:
            replica.since_full_step_s += elapsed_s
            is_proven = replica.since_full_step_s < _FULL_STEP_VALID_S
            if replica.attempts and replica not in self._unanswered and not is_proven:
                self._unanswered.add(replica)
                replica.audited = {
                    id
                    for id, each in replica.attempts.items()
                    if replica in each.holds and not each.sending
                }
                replica.link.post(Audit(list(replica.attempts)))

    def heard(self, replica: Replica, status_report: StatusReport) -> None:
        self._unanswered.discard(replica)
        self._watch.heard(replica.who, status_report)
        missing = replica.audited.difference(
            request_status.id for request_status in status_report.statuses
        )
        replica.audited = set()
        for id in missing:
            self._lost(replica.attempts[id], replica.who, "took the request and no longer has it")

    def forget(self, replica: Replica) -> None:
        self._unanswered.discard(replica)
        self._watch.forget(replica.who)
        self._losses.pop(replica.who, None)

    def _lost(self, attempt: Attempt, actor: Identity, detail: str) -> None:
        state = attempt.request
        attempt.fail(Fault(Failed(attempt.id, "request_lost", f"{actor.name} {detail}")))
        self._context.tell_supervisor(Note("request_lost", actor.name, _about(state, detail)))
        now = self._context.clock.now()
        losses = [at for at in self._losses[actor] if now - at < _LOSS_WINDOW_S]
        self._losses[actor] = losses = [*losses, now]
        if len(losses) >= _LOSSES:
            verdict = f"lost {len(losses)} requests within {_LOSS_WINDOW_S:g} s"
            self._context.tell_supervisor(Accuse(actor, "stalled", verdict))


def _about(state: RequestState, detail: str) -> str:
    return f"{detail} (request {state.name!a})"
