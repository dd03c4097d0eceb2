"""An engine is killed at every line of its blocks' lives, and a successor serves from what is left.

The scheduler, the pool and the checksums are real. A token's KV is a hash of all the tokens up to
it, so a block's right content is known. There are two ranks, and they commit in either order.
"""

import sys
import zlib

import pytest
import torch

from actors.engine_core.kept import pool as pool_module
from actors.engine_core.kept.pool import ENTRY_BYTES, KeptPool
from actors.engine_core.kept.tails import Tails
from actors.engine_core.scheduler import Limits, Scheduler
from actors.messages import Request
from npu.backends.reference import ReferenceBackend
from npu.batch import Sampling
from npu.kept import checksums as checksums_module
from npu.kept.checksums import BlockChecksums
from npu.kept.memory import Memory
from tests.seeded import seeded

BLOCKS, SIZE, LAYERS, RANKS = 9, 2, 2, 2
TRACED = (__file__, pool_module.__file__, checksums_module.__file__)


class Kept(Memory):
    def __init__(self, tensors=()):
        self.tensors = {name: tensor.clone() for name, tensor in dict(tensors).items()}

    def allocate(self, name, shape, dtype, device=None):
        return self.tensors.setdefault(name, torch.zeros(shape, dtype=dtype))


def kv_of(tokens, position, layer):
    return zlib.crc32(bytes([layer, *tokens[: position + 1]])) >> 1


class Engine:
    def __init__(self, memory):
        self.pool = KeptPool(BLOCKS, has_checks=True)
        self.scheduler = Scheduler(Limits(BLOCKS, SIZE, 4, 2), decodes=True, pool=self.pool)
        shape = (LAYERS, BLOCKS, SIZE)
        pages = [memory.allocate(f"kv {rank}", shape, torch.int32) for rank in range(RANKS)]
        self.pages = [each.numpy() for each in pages]
        self.checksums = [
            BlockChecksums(str(rank), [each], ReferenceBackend(len), memory)
            for rank, each in enumerate(pages)
        ]
        self.pool.inherit(
            memory.allocate("index", [BLOCKS * ENTRY_BYTES], torch.uint8).numpy().data
        )
        self.tails = Tails(self.scheduler, self.pool, SIZE)

    def serve(self, prompt, answer, random, *, spoils=False):
        """Returns the tokens that the cache served. Each step reads only KV that is right."""
        scheduler, pool = self.scheduler, self.pool
        limit = len(prompt) + answer
        sequence = scheduler.add(Request("", 0, prompt, (), Sampling(), limit, (), generated=1))
        hashes = [scheduler.hash_of(sequence, index) for index in range(len(prompt) // SIZE)]
        if blocks := pool.tagged(pool.unverified_among([*hashes, *self.tails.hashes(sequence)])):
            pool.settle(blocks, [each for rank in self.checksums for each in rank.damaged(blocks)])
        assert scheduler.admit() == [sequence]
        self.tails.adopt(sequence)
        scheduler.begin_prompt(sequence)
        finish = None
        while finish is None:
            [(_, count)] = scheduler.plan().batch
            self._compute(sequence, count)
            scheduler.advance(sequence, count)
            if not sequence.left:
                finish = scheduler.drew(sequence, sum(sequence.tokens) % 3)
            if random.random() < 0.6:
                self.commit(random)
        if spoils:
            self.pages[0][0, sequence.blocks[0]] = -1
        scheduler.remove(sequence, spoiled=spoils)
        self.last_tokens = sequence.tokens
        return sequence.cached

    def commit(self, random):
        for source, target in self.tails.copy():
            for pages in self.pages:
                for layer in range(LAYERS):
                    pages[layer, target] = pages[layer, source]
        if blocks := self.pool.take_uncommitted():
            steps = [self.checksums[0].commit, self.pool.commit]
            steps.insert(random.randrange(3), self.checksums[1].commit)
            for step in steps:
                step(blocks)
        self.tails.drop_replaced()

    def _compute(self, sequence, count):
        for position in range(sequence.computed + count):
            block, offset = sequence.blocks[position // SIZE], position % SIZE
            for pages in self.pages:
                for layer in range(LAYERS):
                    if position >= sequence.computed:
                        pages[layer, block, offset] = kv_of(sequence.tokens, position, layer)
                    assert pages[layer, block, offset] == kv_of(sequence.tokens, position, layer)


def states_left_by_a_kill(memory, work):
    """The kept memory as it is before each line of `work`, where that differs from the last."""
    arrays, states = [tensor.numpy() for tensor in memory.tensors.values()], {}

    def trace(frame, event, _):
        if frame.f_code.co_filename not in TRACED:
            return None
        if (key := b"".join(each.tobytes() for each in arrays)) not in states:
            states[key] = Kept(memory.tensors)
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)
    return list(states.values())


@seeded(4)
def test_a_successor_uses_no_block_that_is_uncommitted_stale_or_damaged(random):
    prompts = [[random.randrange(2) for _ in range(random.randint(3, 7))] for _ in range(5)]
    first, resumed = Engine(memory := Kept()), []

    def work():
        for index, prompt in enumerate(prompts):
            first.serve(prompt, 3, random, spoils=index == 2)
            resumed.extend(first.last_tokens[:end] for end in range(len(prompt), len(prompt) + 4))

    states, served = states_left_by_a_kill(memory, work), []
    assert len(states) > 100
    for state in states:
        if random.random() < 0.5:  # the dying worker also wrote somewhere that it should not
            victim = random.choice(list(state.tensors.values())).view(-1).view(torch.uint8)
            victim[random.randrange(len(victim))] ^= 1 << random.randrange(8)
        successor = Engine(state)
        served.append(successor.serve(random.choice(resumed), 1, random))
        successor.serve(random.choice(prompts), 2, random)
        assert successor.pool.free == BLOCKS
    assert sum(served) > len(states) // 2
    assert any(tokens % SIZE for tokens in served)  # from the copy of a partial block


@pytest.mark.parametrize("is_damaged", [False, True])
@seeded(1)
def test_every_committed_token_is_inherited_up_to_a_damaged_block(is_damaged, random):
    first, prompt = Engine(memory := Kept()), [1, 0, 1, 1, 0, 0, 1]
    first.serve(prompt, 1, random)
    first.commit(random)
    if is_damaged:
        first.pages[1][1, first.pool.find(list(first.pool._by_hash)[1]), 0] ^= 4
    successor = Engine(memory)
    assert successor.pool.committed() == []
    assert successor.serve(prompt, 1, random) == (2 if is_damaged else 6)


def test_the_blocks_that_were_in_use_at_the_death_are_evicted_last():
    index, pool = memoryview(bytearray(3 * ENTRY_BYTES)), KeptPool(3)
    pool.inherit(index)
    for block in (pool.allocate() for _ in range(3)):
        pool.remember(block, bytes([block + 1]) * 32)
    pool.commit(pool.take_uncommitted())
    for block in (2, 1):
        pool.release(block)
    (successor := KeptPool(3)).inherit(index)
    assert [successor.allocate() for _ in range(3)] == [2, 1, 0]


@seeded(1)
def test_a_block_that_no_good_round_has_followed_serves_only_until_it_is_withdrawn(random):
    first, prompt = Engine(memory := Kept()), [1, 0, 1, 1, 0, 0, 1, 1, 0]
    first.serve(prompt[:3], 1, random)
    first.commit(random)
    first.pool.begin_round()
    first.serve(prompt[:5], 1, random)
    first.commit(random)
    first.pool.pass_round()

    successor = Engine(memory)
    assert successor.serve(prompt, 1, random) == 4
    successor.commit(random)
    for engine in (successor, Engine(Kept(memory.tensors))):
        # A successor's rounds say nothing of that block, nor of the two computed from it.
        engine.pool.begin_round()
        engine.pool.pass_round()
        assert len(engine.pool.doubted) == 3
        engine.pool.withdraw_doubted()
        assert [engine.serve(prompt, 1, random) for _ in range(2)] == [2, 8]


def test_a_withdrawn_block_that_is_in_use_stays_committed_until_a_sound_one_replaces_it():
    pool, hash = KeptPool(2), bytes(32)
    pool.remember(doubted := pool.allocate(), hash, is_doubted=True)
    pool.commit(pool.take_uncommitted())
    pool.withdraw_doubted()
    pool.remember(doubted, hash, is_doubted=True)
    assert pool.find(hash) is None and pool.committed() == [doubted]
    pool.remember(sound := pool.allocate(), hash)
    assert pool.find(hash) == sound and not pool.doubted
