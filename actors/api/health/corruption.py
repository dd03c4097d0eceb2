"""Follows a `corrupt` verdict to the requests and the caches that the replica may have spoiled.

A replica's results spread: an encoder's embeddings lie in every store, and a prefill's KV in every
decode's cache. So each such verdict begins a new epoch, which is a part of the names of whatever is
cached. All older entries are then out of reach at once, on every host.
"""

import time
from collections import defaultdict, deque
from collections.abc import Iterable

from actors.api.errors import Fault
from actors.api.lifecycle.request_state import RequestState
from actors.messages import Failed
from supervisor.ipc.messages import Down, Suspects
from supervisor.runtime.context import Context

MOST_SUSPECTS = 1000
# Allows for the time that a verdict takes to get here.
_DELIVERY_S = 0.5


class Corruption:
    def __init__(self, context: Context) -> None:
        self._context = context
        # By role. The supervisor counts them, so a new API never returns to an old epoch.
        self.epochs = dict(context.corruptions)
        # By source, as in `RequestState.sources`: when each ended request used it, and its name.
        self._ended = defaultdict[str, deque[tuple[float, str]]](
            lambda: deque(maxlen=MOST_SUSPECTS)
        )

    def ended(self, state: RequestState) -> None:
        if state.has_output:
            for source, used_at in state.sources.items():
                self._ended[source].append((used_at, state.name))

    def died(self, down: Down, requests: Iterable[RequestState]) -> None:
        """Call it after the dead replica's own attempts have been failed."""
        if down.corruptions <= self.epochs.get(down.role, 0):
            return  # no corruption, or one that an earlier API has dealt with
        self.epochs[down.role] = down.corruptions
        since, sources = time.monotonic() - down.suspect_s - _DELIVERY_S, (down.who.name, down.role)
        used = sorted(each for source in sources for each in self._ended[source])
        names = [name for used_at, name in used if used_at >= since]
        for state in requests:
            if state.has_output and _has_used(state, sources, since):
                state.spoil(Fault(Failed.by(down, "")))
                names.append(state.name)
            elif not state.has_output and state.attempt and _may_reach(state, down.role):
                state.attempt.reroute()  # to the new epoch, unseen by its client
        unique = list(dict.fromkeys(names))
        self._context.tell_supervisor(Suspects(down.who, unique[-MOST_SUSPECTS:]))


def _has_used(state: RequestState, sources: tuple[str, ...], since: float) -> bool:
    running_at = state.attempt.running_at if state.attempt else ()
    return any(replica.who.name in sources for replica in running_at) or any(
        source in sources and used_at >= since for source, used_at in state.sources.items()
    )


def _may_reach(state: RequestState, role: str) -> bool:
    """Whether the request may yet come upon the results of a replica that it never met."""
    if state.attempt is None or not state.attempt.generates:
        return False
    return role == "prefill" or (role == "encoder" and state.has_images)
