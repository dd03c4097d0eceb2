"""How much of an engine each API key and each HTTP request holds, and so which goes first.

A client is an API key, or an HTTP request with its choices. Its share is the larger of its
fractions of the batch and of the KV cache, as in Dominant Resource Fairness. Shares only put
sequences in order, so a client that has the engine to itself may use all of it.
"""

from collections.abc import Collection, Generator
from dataclasses import dataclass

from actors.engine_core.sequence import Sequence

# A smaller share counts as none. So ordinary requests are served by priority and arrival alone,
# and the few choices of one request stay together.
_NEGLIGIBLE_SHARE = 1 / 16

# An API key's tenant, or the number of an HTTP request.
_Client = str | int


@dataclass(slots=True)
class _Usage:
    sequences: int = 0
    blocks: int = 0


class FairShare:
    def __init__(self, num_blocks: int, max_sequences: int) -> None:
        self.max_sequences = max_sequences
        self._num_blocks = num_blocks
        self._usage: dict[_Client, _Usage] = {}
        # For each sequence that has blocks, how many of them count against its clients.
        self._charged: dict[Sequence, int] = {}

    def charge(self, sequence: Sequence, blocks: int) -> None:
        is_new = sequence not in self._charged
        self._charged[sequence] = self._charged.get(sequence, 0) + blocks
        for client in _clients(sequence):
            usage = self._usage.setdefault(client, _Usage())
            usage.sequences += is_new
            usage.blocks += blocks

    def release(self, sequence: Sequence) -> int:
        """Returns the number of blocks that the sequence was charged."""
        blocks = self._charged.pop(sequence)
        for client in _clients(sequence):
            usage = self._usage[client]
            usage.sequences -= 1
            usage.blocks -= blocks
            if not usage.sequences:
                del self._usage[client]
        return blocks

    def order(self, sequence: Sequence) -> tuple[float, float, int, int]:
        """A sort key: the lowest is served first, and the highest is preempted first.

        Shares come before `priority`, so that no client can shut others out by asking for it.
        """
        request, own = sequence.request, sequence in self._charged
        return (
            self._weight(request.tenant, own),
            self._weight(_parent(sequence), own),
            request.priority,
            request.arrival,
        )

    def victims(
        self, waiter: Sequence, blocks: int, holders: Collection[Sequence]
    ) -> Generator[Sequence, None, None]:
        """The holders that `waiter` may preempt for its `blocks`, in the order to take them.

        Each victim's client keeps at least the share that the waiter's client will have, so the two
        cannot go on preempting each other. Close the generator before any other call.
        """
        ours = _clients(waiter)
        wanted = [self._share(client, 1, blocks) for client in ours]

        def has_more(holder: Sequence) -> bool:
            level = int(holder.request.tenant == waiter.request.tenant)
            theirs = _clients(holder)[level]
            if theirs == ours[level] or not self._weight(theirs, own=True):
                return False
            return self._share(theirs, -1, -self._charged[holder]) >= wanted[level]

        taken: dict[Sequence, int] = {}
        try:
            for holder in sorted(filter(has_more, holders), key=self.order, reverse=True):
                if has_more(holder):
                    taken[holder] = self.release(holder)
                    yield holder
        finally:
            for holder, charged in taken.items():
                self.charge(holder, charged)

    def _weight(self, client: _Client, own: bool) -> float:
        """A client's only sequence has no weight, so that a long one is not preempted for ever."""
        usage = self._usage.get(client)
        if usage is None or usage.sequences == own:
            return 0.0
        share = self._share(client)
        return share if share > _NEGLIGIBLE_SHARE else 0.0

    def _share(self, client: _Client, more_sequences: int = 0, more_blocks: int = 0) -> float:
        usage = self._usage.get(client) or _Usage()
        return max(
            (usage.sequences + more_sequences) / self.max_sequences,
            (usage.blocks + more_blocks) / self._num_blocks,
        )


def _clients(sequence: Sequence) -> tuple[_Client, _Client]:
    return sequence.request.tenant, _parent(sequence)


def _parent(sequence: Sequence) -> int:
    request = sequence.request
    return request.arrival if request.parent is None else request.parent
