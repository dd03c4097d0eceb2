"""Decides who gets blocks, and what each step computes. Pure Python over integers."""

from bisect import insort
from dataclasses import dataclass, field
from enum import Enum, auto

from actors.engine_core.block_pool import BlockPool, block_hash, root_hash
from actors.engine_core.step_size import StepSize
from actors.messages import FinishReason, Request

# Kernels may take a few rows by another path than many. A prompt's last chunk has at least this
# many, so that its answer does not depend on where the clock had it cut.
SHORTEST_TAIL = 24


class State(Enum):
    WAITING = auto()  # for blocks
    HELD = auto()  # it has them, and the next move is another actor's
    PROMPT = auto()
    DECODING = auto()
    GONE = auto()


@dataclass(eq=False)
class Sequence:
    request: Request
    tokens: list[int]
    state: State = State.WAITING
    blocks: list[int] = field(default_factory=list)
    # The leading tokens whose KV is in the blocks, and how many of them the cache gave.
    computed: int = 0
    cached: int = 0
    hashes: list[bytes] = field(default_factory=list)
    remembered_blocks: int = 0
    # It keeps its blocks and its place, but is in no step, until its grammar's mask is ready.
    paused: bool = False

    @property
    def generated(self) -> int:
        return self.request.generated + len(self.tokens) - len(self.request.tokens)

    @property
    def left(self) -> int:
        return len(self.tokens) - self.computed


# Sequences, each with the number of its tokens to compute.
Batch = list[tuple[Sequence, int]]


@dataclass(frozen=True)
class Limits:
    num_blocks: int
    block_size: int
    max_batch_tokens: int
    max_sequences: int
    prefix_cache: bool = True


class Scheduler:
    def __init__(self, limits: Limits, *, decodes: bool) -> None:
        self.pool = BlockPool(limits.num_blocks)
        self._limits = limits
        self._decodes = decodes
        # Both in order of arrival.
        self.waiting: list[Sequence] = []
        self.holders: list[Sequence] = []

    def add(self, request: Request) -> Sequence:
        most = request.max_len if self._decodes else len(request.tokens)
        if self._blocks_for(most) > self.pool.size:
            raise ValueError(f"{most} tokens can never fit into {self.pool.size} blocks")
        sequence = Sequence(request, list(request.tokens))
        insort(self.waiting, sequence, key=_arrival)
        return sequence

    def admit(self) -> list[Sequence]:
        """Grants blocks for whole prompts, strictly in order of arrival."""
        admitted = []
        while self.waiting and len(self.holders) < self._limits.max_sequences:
            if not self._reserve(self.waiting[0]):
                break
            admitted.append(self.waiting.pop(0))
            admitted[-1].state = State.HELD
            insort(self.holders, admitted[-1], key=_arrival)
        return admitted

    def begin_prompt(self, sequence: Sequence) -> None:
        sequence.state = State.PROMPT

    def plan(self, step_size: StepSize | None = None) -> tuple[list[Batch], list[Sequence]]:
        """The batches of the next round, and the sequences that were preempted to make room.

        Every decoding sequence is in the round, and so is the earliest prompt, unless paused.
        """
        preempted = self._grow()
        active = [each for each in self.holders if not each.paused]
        counts = {each: 1 for each in active if each.state is State.DECODING}
        if prompts := [each for each in active if each.state is State.PROMPT]:
            most = self._limits.max_batch_tokens
            budget = max(most - len(counts), (most + 3) // 4)
            if step_size is not None:
                budget = min(budget, step_size.tokens(beside_streams=bool(counts)))
            for sequence in prompts:
                self._adopt_cached(sequence)
            counts |= _share_out([each for each in prompts if not each.request.alone], budget)
            counts |= {each: _cut(each, budget) for each in prompts if each.request.alone}
        shared = [work for work in counts.items() if not work[0].request.alone]
        alone = [[work] for work in counts.items() if work[0].request.alone]
        return ([shared, *alone] if shared else alone), preempted

    def drew(self, sequence: Sequence, token: int) -> FinishReason | None:
        """All of its KV is computed or received, and gave finite logits, so it may be cached."""
        self._remember(sequence)
        if not self._decodes:
            sequence.state = State.HELD
            return None
        sequence.tokens.append(token)
        sequence.state = State.DECODING
        if token in sequence.request.stop_tokens:
            return "stop"
        return "length" if len(sequence.tokens) >= sequence.request.max_len else None

    def remove(self, sequence: Sequence, *, spoiled: bool = False) -> None:
        """`spoiled` takes its blocks out of the prefix cache: any of them may hold the NaN."""
        if sequence.state is State.GONE:
            return
        (self.waiting if sequence.state is State.WAITING else self.holders).remove(sequence)
        # The tail goes first, since a prefix is of use without it but not the other way round.
        for block in reversed(sequence.blocks):
            if spoiled:
                self.pool.forget(block)
            self.pool.release(block)
        # A new list: a running step may still read the old one.
        sequence.state, sequence.blocks = State.GONE, []

    def _reserve(self, sequence: Sequence) -> bool:
        hits: list[int] = []
        while (block := self._cached_block(sequence, len(hits))) is not None:
            hits.append(block)
        fresh = self._blocks_for(len(sequence.tokens) + self._decodes) - len(hits)
        # A spare block for each holder keeps a newcomer from being preempted at once.
        spare = len(self.holders) if self._decodes else 0
        if fresh + spare + sum(not self.pool.in_use(block) for block in hits) > self.pool.free:
            return False
        for block in hits:
            self.pool.share(block)
        sequence.blocks = hits + [self.pool.allocate() for _ in range(fresh)]
        sequence.computed = sequence.cached = len(hits) * self._limits.block_size
        return True

    def _adopt_cached(self, sequence: Sequence) -> None:
        """Takes what others have computed since it was admitted."""
        size = self._limits.block_size
        while sequence.computed == sequence.cached:
            index = sequence.computed // size
            if (block := self._cached_block(sequence, index)) is None:
                return
            self.pool.share(block)
            self.pool.release(sequence.blocks[index])
            sequence.blocks[index] = block
            sequence.computed = sequence.cached = (index + 1) * size

    def _cached_block(self, sequence: Sequence, index: int) -> int | None:
        # The last token is always computed, for its logits.
        if (index + 1) * self._limits.block_size >= len(sequence.tokens):
            return None
        if sequence.request.score_prompt or not self._limits.prefix_cache:
            return None
        return self.pool.find(self._hash(sequence, index))

    def _remember(self, sequence: Sequence) -> None:
        full = sequence.computed // self._limits.block_size
        if self._limits.prefix_cache:
            for index in range(sequence.remembered_blocks, full):
                self.pool.remember(sequence.blocks[index], self._hash(sequence, index))
        sequence.remembered_blocks = full

    def _hash(self, sequence: Sequence, index: int) -> bytes:
        hashes, size = sequence.hashes, self._limits.block_size
        while len(hashes) <= index:
            start = len(hashes) * size
            parent = hashes[-1] if hashes else root_hash(sequence.request.cache_scope)
            tokens = sequence.tokens[start : start + size]
            hashes.append(block_hash(parent, tokens, start, sequence.request.images))
        return hashes[index]

    def _grow(self) -> list[Sequence]:
        """Gives each decoding sequence room for one more token, at the cost of the latest."""
        preempted = []
        decoding = [sequence for sequence in self.holders if sequence.state is State.DECODING]
        for sequence in decoding:
            while sequence.state is State.DECODING and self._is_short(sequence):
                if self.pool.free:
                    sequence.blocks.append(self.pool.allocate())
                else:
                    preempted.append(decoding.pop())
                    self.remove(preempted[-1])
        return preempted

    def _is_short(self, sequence: Sequence) -> bool:
        return len(sequence.blocks) < self._blocks_for(len(sequence.tokens))

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._limits.block_size)


def _share_out(prompts: list[Sequence], budget: int) -> dict[Sequence, int]:
    """In order of arrival, but far shorter prompts may pass one that needs more than this step.

    It then gets as much as they do, so it is slowed by half at most, and their step is short.
    """
    if not prompts:
        return {}
    first, *later = prompts
    shorter = [each for each in later if 2 * each.left <= first.left]
    if first.left > budget and (passing := _in_turn(shorter, budget // 2)):
        share = max(sum(passing.values()), min(SHORTEST_TAIL, budget // 2))
        return {first: _cut(first, share), **passing}
    return _in_turn(prompts, budget)


def _in_turn(prompts: list[Sequence], budget: int) -> dict[Sequence, int]:
    counts: dict[Sequence, int] = {}
    for sequence in prompts:
        if not budget:
            break
        counts[sequence] = _cut(sequence, budget)
        budget = max(0, budget - sequence.left)
    return counts


def _cut(sequence: Sequence, budget: int) -> int:
    if sequence.left <= budget:
        return sequence.left
    return min(budget, sequence.left - SHORTEST_TAIL) if budget >= 2 * SHORTEST_TAIL else budget


def _arrival(sequence: Sequence) -> int:
    return sequence.request.arrival
