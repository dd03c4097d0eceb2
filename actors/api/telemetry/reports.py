"""Tells the supervisor which requests a fault cost, for its events and the status page."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Mapping

from actors.api.errors import ApiError
from actors.api.lifecycle.attempt import Attempt
from actors.api.lifecycle.request_state import RequestState
from supervisor.ipc.messages import MOST_NAMES, Cost, Failures, Identity, Resumed
from supervisor.runtime.context import Context

# Each of these follows a verdict, a `request_lost` event or a stop.
_HAVE_OWN_EVENT = (
    "actor_crashed",
    "actor_hung",
    "actor_unreachable",
    "request_lost",
    "shutting_down",
)
# An interrupted request has ended, or begun its next attempt, well within this time.
_SETTLE_S = 0.1


def request_names(requests: Iterable[RequestState]) -> list[str]:
    """One name for each HTTP request, however many choices it has."""
    return [first.name for first in dict.fromkeys(each.siblings[0] for each in requests)]


class Reports:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._names: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        self._details: dict[tuple[str, str], str] = {}

    def died_with(self, who: Identity, attempts: Mapping[str, Attempt]) -> None:
        """Reports the attempts that an actor held at its death, and soon after those resumed."""
        names = {id: each.request.name for id, each in attempts.items()}
        begun = {each.request: each.request.attempts_begun for each in attempts.values()}
        self._context.tell_supervisor(Cost(who, names, len(request_names(begun))))
        # Taken now, since a request that has ended no longer knows its siblings.
        firsts = {each: each.siblings[0] for each in begun}
        self._context.spawn(self._report_resumed(who, begun, firsts))

    def failed(self, name: str, error: ApiError) -> None:
        """Notes a request that failed by the server's fault. `flush` reports it."""
        key = error.actor or self._context.who.name, error.code or ""
        self._names[key].append(name)
        # The text of an internal error may quote the request.
        internal = error.code == "internal_error"
        self._details[key] = "a bug in the API; see the log" if internal else error.message

    def flush(self) -> None:
        for (actor, code), names in self._names.items():
            detail, known = self._details[actor, code], code in _HAVE_OWN_EVENT
            report = Failures(actor, code, detail, names[:MOST_NAMES], len(names), known)
            self._context.tell_supervisor(report)
        self._names.clear()
        self._details.clear()

    async def _report_resumed(
        self,
        who: Identity,
        begun: Mapping[RequestState, int],
        firsts: Mapping[RequestState, RequestState],
    ) -> None:
        await asyncio.sleep(_SETTLE_S)
        resumed = dict.fromkeys(
            firsts[each] for each, n in begun.items() if each.attempts_begun > n
        )
        if names := [first.name for first in resumed]:
            self._context.tell_supervisor(Resumed(who, names[:MOST_NAMES], len(names)))
