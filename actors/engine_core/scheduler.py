"""Decides who gets blocks, and what each step computes. Pure Python over integers."""

from bisect import insort
from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import dataclass, field, replace

from actors.engine_core.block_pool import BlockPool, block_hash, root_hash
from actors.engine_core.fair_share import FairShare
from actors.engine_core.isolation import (
    SHARED,
    GroupRotation,
    group_of,
    is_in_window,
    is_near_window,
)
from actors.engine_core.sequence import Batch, Sequence, State
from actors.engine_core.state_pool import StatePool
from actors.engine_core.step_size import StepSize, resumed_tails, share_out
from actors.messages import FinishReason, Request
from npu.config.cache_spec import PAGES_PER_SEQUENCE

# For what runs for every sequence in every step, since an enum's members are slow to look up.
_DECODING, _PROMPT, _HELD = State.DECODING, State.PROMPT, State.HELD


@dataclass(frozen=True)
class Limits:
    num_blocks: int
    block_size: int
    max_batch_tokens: int
    max_sequences: int
    prefix_cache: bool = True
    # Names the model in every block's hash.
    cache_key: str = ""
    # For a model with recurrent state: its pages, and the tokens that end a message.
    state_pages: int = 0
    end_tokens: tuple[int, ...] = ()


@dataclass(frozen=True)
class Step:
    batch: Batch = field(default_factory=list)
    # The group of suspects that has the step to itself, if any.
    group: str = SHARED


class Scheduler:
    def __init__(
        self,
        limits: Limits,
        *,
        decodes: bool,
        pool: BlockPool | None = None,
        pages: BlockPool | None = None,
    ) -> None:
        """`pool` and `pages` take the place of plain pools, for KV and for recurrent state."""
        self.pool = pool or BlockPool(limits.num_blocks)
        self.states: StatePool | None = None
        if limits.state_pages:
            pages = pages or BlockPool(limits.state_pages)
            self.states = StatePool(pages, limits.block_size, limits.end_tokens)
            most = min(limits.max_sequences, pages.size // PAGES_PER_SEQUENCE)
            limits = replace(limits, max_sequences=most)
        self._limits = limits
        self._decodes = decodes
        self._shares = FairShare(limits.num_blocks, limits.max_sequences)
        # Both in order of arrival.
        self.waiting: list[Sequence] = []
        self.holders: list[Sequence] = []
        # The next sequence to be admitted. It stays next while holders leave. Otherwise a client
        # that always has an earlier request waiting would retake each place that it has just given
        # up.
        self._next: Sequence | None = None
        # Whether `_next` has been refused, and nothing has happened since that could let it in.
        self._is_blocked = False
        self._preempted: list[Sequence] = []
        self._rotation = GroupRotation()

    def add(self, request: Request) -> Sequence:
        most = request.max_len if self._decodes else len(request.tokens)
        if self._blocks_for(most) > self.pool.size:
            raise ValueError(f"{most} tokens can never fit into {self.pool.size} blocks")
        sequence = Sequence(request, list(request.tokens))
        insort(self.waiting, sequence, key=_arrival)
        if self._next is not None:
            self._next = min(self._next, sequence, key=self._shares.order)
        self._is_blocked &= self._next is not sequence
        return sequence

    def admit(self) -> list[Sequence]:
        """Grants blocks for whole prompts, in fair order. None overtakes one that does not fit."""
        admitted = []
        while self.waiting and not self._is_blocked and not self._lacks_pages():
            sequence = self._next = self._next or min(self.waiting, key=self._shares.order)
            self._is_blocked = not self._reserve(sequence)
            if not self._is_blocked:
                place = self.waiting.index(sequence)
                _defer(self.waiting[:place])
                del self.waiting[place]
                sequence.state, self._next = State.HELD, None
                insort(self.holders, sequence, key=_arrival)
                admitted.append(sequence)
        return [each for each in admitted if each.state is State.HELD]

    def can_plan_ahead(self) -> bool:
        """Whether the next step may be launched before the results of the one in flight are known.

        A prompt's step may not, since its long launch would delay those results. Nor may a
        suspect's step, since a death must have one cause, or a step that preempts, since the
        results may free blocks.
        """
        for each in self.holders:
            if each.state is _PROMPT and not (each.paused or each.awaits_images):
                return False
            if each.request.isolation is not None and is_near_window(each):
                return False
        if self.states is not None and not self.states.can_overlap(len(self.holders)):
            return False
        return self.pool.free >= len(self.holders) or self.pool.free >= len(self._short())

    def plan(self, step_size: StepSize | None = None) -> Step:
        """The next step: every decoding sequence, and as much of the prompts as fits."""
        if step_size is not None:
            self._limit_sequences(step_size.most_sequences)
        self._grow()
        group, active = self._next_group()
        batch = [(each, 1) for each in active if each.state is _DECODING]
        if len(batch) < len(active):
            prompts = [each for each in active if each.state is _PROMPT]
            most = self._limits.max_batch_tokens
            budget = max(most - len(batch), (most + 3) // 4)
            if step_size is not None:
                tails = resumed_tails(prompts, self._limits.block_size)
                timed = step_size.tokens(
                    beside_streams=bool(batch), prompts=len(prompts), least=tails
                )
                budget = min(budget, timed)
            in_order = sorted(prompts, key=self._shares.order)
            _defer(prompts[: prompts.index(in_order[0])])
            for sequence, count in share_out(in_order, budget).items():
                if sequence.stop is not None:
                    count = min(count, sequence.stop - sequence.computed)
                # A suspect's last token is left for its group's step.
                is_cut = group == SHARED and count == sequence.left and is_in_window(sequence)
                batch.append((sequence, count - is_cut))
        return Step(batch, group)

    def most_draft_tokens(self, wanted: int) -> int:
        """In all of the next step. A recurrent state needs a page for each."""
        return wanted if self.states is None else min(wanted, self.states.spare(self.holders))

    def make_room(self, sequence: Sequence, draft: int) -> int:
        """Takes spare blocks for so many draft tokens. Returns how many of them fit."""
        length, size = len(sequence.tokens), self._limits.block_size
        end = min(length + draft, sequence.request.max_len - 1)
        while len(sequence.blocks) * size < end and self.pool.free > len(self.holders):
            sequence.blocks.append(self.pool.allocate())
            self._shares.charge(sequence, 1)
        return min(end, len(sequence.blocks) * size) - length

    def take_preempted(self) -> list[Sequence]:
        """The sequences that `admit` and `plan` have preempted since the last call."""
        preempted, self._preempted = self._preempted, []
        return preempted

    def begin_prompt(self, sequence: Sequence, stop: int | None = None) -> None:
        """The prompt may be computed as far as `stop`, until the next call."""
        sequence.state, sequence.stop = State.PROMPT, stop
        self._return_borrowed(sequence)

    def begin_hand_over(self, sequence: Sequence) -> None:
        """Prefill sends the state after the prompt, so cached KV beyond a snapshot can serve."""
        if self.states is not None:
            first, borrowed = sequence.computed // self._limits.block_size, sequence.borrowed
            self._replace_blocks(sequence, first, borrowed)
            sequence.computed += len(borrowed) * self._limits.block_size
            sequence.is_doubted |= not self.pool.doubted.isdisjoint(borrowed)
            self._return_borrowed(sequence)
            self.states.expect(sequence)

    def take_partial_block(self, sequence: Sequence, block: int, end: int) -> None:
        """Takes a block out of the cache, which has the KV from `computed` up to `end`."""
        self._replace_blocks(sequence, sequence.computed // self._limits.block_size, [block])
        sequence.is_doubted |= block in self.pool.doubted
        self.pool.forget(block)
        sequence.computed = sequence.cached = end

    def launched(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            sequence.in_flight += 1

    def landed(self, sequences: list[Sequence]) -> None:
        """Records that each sequence's oldest step in flight has ended, used or not."""
        for sequence in sequences:
            sequence.in_flight -= 1
            sequence.is_rewound = False

    def advance(self, sequence: Sequence, tokens: int) -> None:
        """Records that `tokens` more tokens have their KV in the blocks, computed or received."""
        sequence.computed += tokens
        if self.states is not None:
            self.states.advance(sequence)

    def missed_draw(self, sequence: Sequence, tokens: int, *, pause: bool) -> None:
        """In place of `advance`. The last token is computed again, after `resume` if it `pause`s.

        A recurrent state was not kept for that token, so all of the step's `tokens` are.
        """
        if self.states is None:
            sequence.computed += tokens - 1
        elif not sequence.in_flight:
            self.states.discard(sequence)
        sequence.paused, sequence.is_rewound = pause, sequence.in_flight > 0

    def resume(self, sequence: Sequence) -> None:
        sequence.paused = False

    def drew(self, sequence: Sequence, token: int) -> FinishReason | None:
        """Appends a sampled token. The KV before it gave finite logits, so it may be cached."""
        if sequence.computed // self._limits.block_size > sequence.remembered_blocks:
            self._remember(sequence)
        if sequence.state is not _DECODING:
            self._is_blocked = False  # the prompt's blocks are cached now: a waiter may need fewer
            sequence.state = State.DECODING if self._decodes else State.HELD
        if not self._decodes:
            return None
        sequence.tokens.append(token)
        if token in sequence.request.stop_tokens:
            return "stop"
        return "length" if len(sequence.tokens) >= sequence.request.max_len else None

    def remove(self, sequence: Sequence, *, spoiled: bool = False) -> None:
        """`spoiled` takes its blocks out of the prefix cache: any of them may hold the NaN."""
        if sequence.state is State.GONE:
            return
        if sequence.state is State.WAITING:
            self.waiting.remove(sequence)
        else:
            self.holders.remove(sequence)
            self._shares.release(sequence)
        if sequence is self._next:
            self._next = None
        self._is_blocked = False
        if self.states is not None:
            self.states.remove(sequence, spoiled=spoiled)
        self._return_borrowed(sequence)
        # Release the tail first, since a prefix is useful without its tail, but not the reverse.
        for block in reversed(sequence.blocks):
            if spoiled:
                self.pool.forget(block)
            self.pool.release(block)
        # A new list: a move of KV may still read the old one.
        sequence.state, sequence.blocks = State.GONE, []

    def _lacks_pages(self) -> bool:
        """Whether steps in flight hold the pages that a newcomer's free place stands for."""
        has_place = len(self.holders) < self._limits.max_sequences
        return self.states is not None and has_place and not self.states.has_room(self.holders)

    def _reserve(self, sequence: Sequence) -> bool:
        hits, branch = self._hits(sequence, 0)
        fresh = self._blocks_for(len(sequence.tokens) + self._decodes) - len(hits)
        victims = self._victims_for(sequence, fresh, hits)
        if victims is None:
            return False
        for victim in victims:
            self._preempt(victim)
        self._shares.charge(sequence, fresh + sum(not self.pool.users(block) for block in hits))
        for block in hits:
            self.pool.share(block)
        sequence.blocks = hits + [self.pool.allocate() for _ in range(fresh)]
        self._skip_to(sequence, len(hits), branch)
        if self.states is not None and self._decodes:
            self._borrow(sequence, len(hits))
        return True

    def _borrow(self, sequence: Sequence, first: int) -> None:
        """Holds the cached blocks from `first` on, until it is known who computes the prompt."""
        while (block := self._cached_block(sequence, first + len(sequence.borrowed))) is not None:
            if not self.pool.users(block) and self.pool.free <= len(self.holders) + 1:
                return
            self.pool.share(block)
            sequence.borrowed.append(block)

    def _return_borrowed(self, sequence: Sequence) -> None:
        while sequence.borrowed:
            self.pool.release(sequence.borrowed.pop())
            self._is_blocked = False

    def _replace_blocks(self, sequence: Sequence, first: int, cached: list[int]) -> None:
        for index, block in enumerate(cached, first):
            self.pool.share(block)
            self.pool.release(sequence.blocks[index])
            sequence.blocks[index] = block

    def _hits(self, sequence: Sequence, first: int) -> tuple[list[int], int]:
        """The cached blocks that can serve from block `first` on, and where the cached KV ends.

        With recurrent state, only the blocks up to a snapshot can serve.
        """
        hits: list[int] = []
        while (block := self._cached_block(sequence, first + len(hits))) is not None:
            hits.append(block)
        end = first + len(hits)
        if self.states is not None:
            del hits[self.states.usable_blocks(sequence, end, first) - first :]
        return hits, end * self._limits.block_size

    def _skip_to(self, sequence: Sequence, blocks: int, branch: int) -> None:
        sequence.computed = sequence.cached = blocks * self._limits.block_size
        sequence.is_doubted |= not self.pool.doubted.isdisjoint(sequence.blocks)
        if self.states is not None:
            self.states.start(sequence)
            if self._limits.prefix_cache:
                self.states.choose_snapshots(sequence, branch)

    def _victims_for(
        self, sequence: Sequence, fresh: int, hits: list[int]
    ) -> list[Sequence] | None:
        """The holders to preempt so that `sequence` fits, usually none. None if it has to wait."""
        needed = fresh + sum(not self.pool.users(block) for block in hits)
        # A spare block for each holder keeps a newcomer from being preempted at once.
        short = needed + len(self.holders) * self._decodes - self.pool.free
        surplus = len(self.holders) + 1 - self._shares.max_sequences
        victims: list[Sequence] = []
        kept, given_up = set(hits), Counter[int]()
        # A holder at prefill leaves soon enough by itself.
        holders = self.holders if self._decodes else []
        with closing(self._shares.victims(sequence, needed, holders)) as candidates:
            while short > 0 or len(victims) < surplus:
                if (victim := next(candidates, None)) is None:
                    return None
                victims.append(victim)
                given_up.update(blocks := [each for each in victim.blocks if each not in kept])
                short -= 1 + sum(given_up[block] == self.pool.users(block) for block in blocks)
        return victims

    def _next_group(self) -> tuple[str, list[Sequence]]:
        groups: defaultdict[str, list[Sequence]] = defaultdict(list)
        for sequence in self.holders:
            if sequence.state is _HELD or sequence.paused or sequence.is_rewound:
                continue
            request = sequence.request
            if sequence.state is _PROMPT:
                if sequence.stop is None:
                    self._adopt_cached(sequence)
                elif sequence.awaits_images:
                    continue
            elif len(sequence.tokens) + sequence.in_flight >= request.max_len:
                continue  # its last token is in flight
            groups[SHARED if request.isolation is None else group_of(sequence)].append(sequence)
        group = self._rotation.choose(groups)
        active = groups.pop(group, [])
        for others in groups.values():
            _defer(others)
        return group, active

    def _adopt_cached(self, sequence: Sequence) -> None:
        """Shares the blocks that others have computed since `sequence` was admitted."""
        if sequence.computed != sequence.cached:
            return
        first = sequence.computed // self._limits.block_size
        hits, branch = self._hits(sequence, first)
        if hits:
            self._replace_blocks(sequence, first, hits)
            self._skip_to(sequence, first + len(hits), branch)

    def _cached_block(self, sequence: Sequence, index: int) -> int | None:
        # The last token is always computed, for its logits.
        if (index + 1) * self._limits.block_size >= len(sequence.tokens):
            return None
        if sequence.request.score_prompt or not self._limits.prefix_cache:
            return None
        return self.pool.find(self.hash_of(sequence, index))

    def _remember(self, sequence: Sequence) -> None:
        full = sequence.computed // self._limits.block_size
        if self._limits.prefix_cache:
            for index in range(sequence.remembered_blocks, full):
                block, hash = sequence.blocks[index], self.hash_of(sequence, index)
                self.pool.remember(block, hash, is_doubted=sequence.is_doubted)
            if self.states is not None:
                self.states.remember(sequence)
        sequence.remembered_blocks = full

    def hash_of(self, sequence: Sequence, index: int) -> bytes:
        hashes, size = sequence.hashes, self._limits.block_size
        while len(hashes) <= index:
            start = len(hashes) * size
            scope = sequence.request.cache_scope
            parent = hashes[-1] if hashes else root_hash(self._limits.cache_key, scope)
            tokens = sequence.tokens[start : start + size]
            hashes.append(block_hash(parent, tokens, start, sequence.request.images))
        return hashes[index]

    def _grow(self) -> None:
        """Gives each decoding sequence space for one more token, preempting the last holder."""
        for sequence in self._short():
            while sequence.state is State.DECODING and not self.pool.free:
                self._preempt(max(self.holders, key=self._shares.order))
            if sequence.state is State.DECODING:
                sequence.blocks.append(self.pool.allocate())
                self._shares.charge(sequence, 1)

    def _short(self) -> list[Sequence]:
        """The decoding sequences whose next step needs one more block."""
        size = self._limits.block_size
        return [
            each
            for each in self.holders
            if len(each.blocks) * size < len(each.tokens) + each.in_flight < each.request.max_len
            and each.state is State.DECODING
        ]

    def _limit_sequences(self, most: int) -> None:
        most = min(most, self._limits.max_sequences)
        self._is_blocked &= most <= self._shares.max_sequences
        self._shares.max_sequences = most
        while len(self.holders) > most:
            self._preempt(max(self.holders, key=self._shares.order))

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self._preempted.append(sequence)

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._limits.block_size)


def _defer(sequences: list[Sequence]) -> None:
    for sequence in sequences:
        sequence.deferred += 1


def _arrival(sequence: Sequence) -> int:
    return sequence.request.arrival
