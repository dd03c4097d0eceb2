"""The order in which encoders and the tensor store serve requests: start-time fair queueing. Pure.

Virtual time is counted in image tokens. A request starts where the waiting requests of its API key
end. So one key's requests keep their order, and another key's request waits for only one of them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from actors.api.lifecycle.request_state import RequestState

# Arrival breaks ties, since the audit excuses a wait only behind a request with a lower number.
_ARRIVAL_BITS = 20


class FairQueue:
    def __init__(self) -> None:
        self._now = 0
        # Both by the first choice of an HTTP request.
        self._starts = WeakKeyDictionary[RequestState, int]()
        self._ends: dict[RequestState, int] = {}

    @contextmanager
    def place(self, state: RequestState, image_tokens: int) -> Iterator[int]:
        """Yields the request's place. Its images count against its API key until the block ends.

        Later attempts and the other choices of the request keep the same place.
        """
        first = state.siblings[0]
        is_charged = image_tokens > 0 and first not in self._starts
        if is_charged:
            own = (end for each, end in self._ends.items() if each.tenant == state.tenant)
            self._starts[first] = max(own, default=self._now)
            self._ends[first] = self._starts[first] + image_tokens
        start = self._starts.setdefault(first, self._now)
        try:
            yield start << _ARRIVAL_BITS | state.arrival % (1 << _ARRIVAL_BITS)
        finally:
            if is_charged:
                end = self._ends.pop(first)
                self._now = min((self._starts[each] for each in self._ends), default=end)
