"""The pages of recurrent state, and the snapshots among them. Pure integers and hashes.

A recurrent state cannot be cut back to an earlier token. So a page holds one sequence's state after
one number of tokens, and never changes: a step reads one page and writes another. A step that fails
or is discarded has therefore spoiled nothing, and a snapshot is only a page that stays cached.

A sequence is sure of two pages. It takes others, for overlap or for snapshots, if they are spare.
"""

from collections.abc import Collection

from actors.engine_core.block_pool import BlockPool
from actors.engine_core.sequence import Batch, Sequence, State
from npu.batch import EMPTY_STATE, StatePages
from npu.config.cache_spec import PAGES_PER_SEQUENCE

# A template may end a prompt with an empty reasoning block, which the next turn's prompt lacks.
_DROPPED_TOKENS = 4
# An output leaves snapshots this far apart, since the checksum of one costs several tokens' work.
# It keeps two, since the latest may not be committed when its worker dies.
OUTPUT_INTERVAL, _KEPT_OF_OUTPUT = 128, 2


class StatePool:
    """A snapshot has the hash of the KV block at whose end it was taken."""

    def __init__(self, pool: BlockPool, block_size: int, end_tokens: Collection[int]) -> None:
        self.pool = pool
        self._block_size, self._end_tokens = block_size, end_tokens
        # Snapshots within prompts that have not given logits yet, as (position, page).
        self._unverified: dict[Sequence, list[tuple[int, int]]] = {}
        # The hashes of the snapshots within each sequence's output, the latest last.
        self._latest: dict[Sequence, list[bytes]] = {}

    def has_room(self, holders: list[Sequence]) -> bool:
        """Whether one more sequence can be admitted."""
        return self.spare(holders) >= PAGES_PER_SEQUENCE

    def can_overlap(self, holders: int) -> bool:
        """Whether each holder can have a third page, without keeping a newcomer out."""
        return holders * (PAGES_PER_SEQUENCE + 1) + PAGES_PER_SEQUENCE <= self.pool.size

    def usable_blocks(self, sequence: Sequence, cached: int, least: int = 0) -> int:
        """How many of the `cached` leading blocks have a snapshot at their end, or else `least`."""
        counts = range(cached, least, -1)
        find, hashes = self.pool.find, sequence.hashes
        return next((count for count in counts if find(hashes[count - 1]) is not None), least)

    def start(self, sequence: Sequence) -> None:
        """Takes the snapshot at `sequence.computed`, from which the sequence goes on."""
        self._drop(sequence, list(sequence.states))
        if blocks := sequence.computed // self._block_size:
            page = self.pool.find(sequence.hashes[blocks - 1])
            assert page is not None
            self.pool.share(page)
            sequence.states[sequence.computed] = page
            sequence.is_doubted |= page in self.pool.doubted

    def choose_snapshots(self, sequence: Sequence, branch: int) -> None:
        """Chooses the places at which a later prompt is likely to leave this one.

        They are the end of the prompt, the `branch` at which this one left an earlier one, the end
        of the first message, and the end of the last image. Spare pages go to them in that order.
        """
        tokens, size = sequence.tokens, self._block_size
        ends = [tokens.index(each) for each in self._end_tokens if each in tokens]
        images = [image.end for image in sequence.request.images[-1:]]
        last = len(tokens) - 1  # it is always computed, for its logits
        places = [last - _DROPPED_TOKENS, last, branch, min(ends, default=0), *images]
        sequence.snapshots = list(dict.fromkeys(place // size * size for place in places))

    def pages_for(self, batch: Batch, holders: list[Sequence]) -> StatePages:
        """Takes the pages for a step that follows those in flight. Drafts need `spare` ones."""
        sources, targets, within, row = [], [], [], 0
        for sequence, count in batch:
            states, start = sequence.states, sequence.computed + sequence.in_flight
            if len(states) > sequence.in_flight + bool(sequence.computed):
                self._drop(sequence, [position for position in states if position > start])
            sources.append(states[start] if start else EMPTY_STATE)
            states[start + count] = page = self._allocate()
            targets.append(page)
            if (
                count > 1 and sequence.state is State.DECODING
            ):  # any guess may be the last right one
                within += [(sequence, start + at + 1, row + at) for at in range(count - 1)]
            elif count > 1:
                places = (each for each in sequence.snapshots if start < each < start + count)
                within += [(sequence, place, row + place - start - 1) for place in places]
            row += count
        pages = StatePages(sources, targets)
        for sequence, position, row in within[: self.spare(holders)] if within else ():
            sequence.states[position] = page = self._allocate()
            pages.within.append((row, page))
        return pages

    def expect(self, sequence: Sequence) -> None:
        """Takes the page for the state after the whole prompt, which prefill hands over."""
        self._drop(sequence, list(sequence.states))
        sequence.states[len(sequence.tokens)] = self._allocate()

    def advance(self, sequence: Sequence) -> None:
        """Gives up the pages from before `sequence.computed`."""
        states = sequence.states
        for position in [each for each in states if each < sequence.computed]:
            page = states.pop(position)
            if position in sequence.snapshots:
                self._unverified.setdefault(sequence, []).append((position, page))
            else:
                self.pool.release(page)

    def discard(self, sequence: Sequence) -> None:
        """Gives up the pages of steps whose results are not used."""
        self._drop(sequence, [each for each in sequence.states if each > sequence.computed])

    def remember(self, sequence: Sequence) -> None:
        """Offers the sequence's snapshots to later requests, since its logits were finite."""
        pool, hashes, size = self.pool, sequence.hashes, self._block_size
        sequence.snapshots = []
        for position, page in self._unverified.pop(sequence, ()):
            pool.remember(page, hashes[position // size - 1], is_doubted=sequence.is_doubted)
            pool.release(page)
        blocks, beyond = divmod(sequence.computed, size)
        is_due = not (beyond or sequence.computed % OUTPUT_INTERVAL)
        if is_due and pool.find(hash := hashes[blocks - 1]) is None:
            pool.remember(sequence.states[sequence.computed], hash, is_doubted=sequence.is_doubted)
            if sequence.computed > len(sequence.request.tokens):
                (latest := self._latest.setdefault(sequence, [])).append(hash)
                if len(latest) > _KEPT_OF_OUTPUT:
                    self._forget(latest.pop(0))

    def remove(self, sequence: Sequence, *, spoiled: bool) -> None:
        """`spoiled` takes the snapshots of all its prefixes out: any of them may hold the NaN."""
        for hash in sequence.hashes if spoiled else ():
            self._forget(hash)
        for _, page in self._unverified.pop(sequence, ()):
            self.pool.release(page)
        self._latest.pop(sequence, None)
        self._drop(sequence, list(sequence.states))

    def spare(self, holders: list[Sequence]) -> int:
        """A sequence with a step in flight may yet take a page for the step that overlaps it."""
        taken = (max(PAGES_PER_SEQUENCE + bool(s.in_flight), len(s.states)) for s in holders)
        return self.pool.size - sum(taken)

    def _allocate(self) -> int:
        """Unverified snapshots count as spare pages, so they give way when no other is free."""
        while not self.pool.free:
            for _, page in self._unverified.popitem()[1]:
                self.pool.release(page)
        return self.pool.allocate()

    def _drop(self, sequence: Sequence, positions: list[int]) -> None:
        for position in positions:
            self.pool.release(sequence.states.pop(position))

    def _forget(self, hash: bytes) -> None:
        if (page := self.pool.find(hash)) is not None:
            self.pool.forget(page)
