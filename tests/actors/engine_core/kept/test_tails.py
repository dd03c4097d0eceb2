"""A real engine dies in mid-stream, and its successor goes on from the copy of a partial block."""

import math

import pytest
import torch

from actors.engine_core import actor
from actors.engine_core.kept import commits
from actors.engine_core.kept.pool import KeptPool
from actors.engine_core.kept.tails import Tails
from actors.engine_core.scheduler import Limits, Scheduler
from actors.keeper.client.memory import KeptMemory
from actors.messages import Request, Reserved, Started, Token
from conf.schema import SpeculationConf
from npu.batch import Sampling
from npu.config.spec import read_spec
from tests.actors.engine_core.harness import Engine

# It repeats itself, so that n-gram lookup makes guesses, and the model rejects some.
PROMPT = [1000, 1001, 1002, 1003, 1004] * 7
TOKENS = 60


@pytest.fixture(params=["none", "ngram"])
async def start(request, tiny_model, monkeypatch):
    """Starts engines that share their memory, and that copy their partial blocks at each step."""
    kept, engines, allocate = {}, [], KeptMemory.allocate

    def keep(memory, name, *layout):
        return kept.setdefault(name, allocate(memory, name, *layout))

    monkeypatch.setattr(KeptMemory, "allocate", keep)
    monkeypatch.setattr(actor, "keeps_tails", lambda _: True)
    monkeypatch.setattr(commits, "_SLOW_STEP_US", 0)
    monkeypatch.setattr(commits, "_TAILS_SHARE", math.inf)

    async def start():
        spec, speculation = read_spec(tiny_model, "float32"), SpeculationConf(request.param)
        engines.append(engine := Engine(spec, speculation=speculation, max_sequences=2))
        engine.core._commits._is_needed = True  # as with a keeper
        await engine.core.start()
        return engine

    start.kept = kept
    yield start
    for engine in engines:
        await engine.stop()


async def interrupted(start):
    """The whole answer, the part that a client had when the engine died, and the copy's block."""
    engine = await start()
    expected = await engine.generate(PROMPT, max_tokens=TOKENS, cache_scope="other")
    id = engine.submit(PROMPT, max_tokens=TOKENS)
    commit_if_due, pool = engine.core._commits.commit_if_due, engine.core._scheduler.pool

    async def die_in_mid_block(*args):
        await commit_if_due(*args)
        count = len(engine.of(id, Token))
        if count > 20 and (len(PROMPT) + count - 1) % 16 > 2:
            engine.post("died")
            await engine.until(lambda: False)

    engine.core._commits.commit_if_due = die_in_mid_block
    await engine.until(lambda: engine.of(None, str))
    await engine.stop()
    assert len(pool.short_lived) == 1  # each copy has replaced the one before it
    return expected, [each.token for each in engine.of(id, Token)], min(pool.short_lived)


def resume(engine, had):
    return engine.submit(PROMPT + had, max_tokens=TOKENS - len(had), generated=len(had))


async def test_one_resumed_request_takes_the_copy_and_every_answer_is_unchanged(start):
    expected, had, _ = await interrupted(start)
    successor, last = await start(), len(PROMPT + had) - 1
    ids = [resume(successor, had) for _ in range(2)]
    assert [had + await successor.finish(id) for id in ids] == [expected] * 2
    full = last - last % 16
    assert [successor.of(id, Started)[0].cached_tokens for id in ids] == [last, full]
    # Prefill, if the API asks it, is told to skip whole blocks.
    assert [successor.of(id, Reserved)[0].cached_tokens for id in ids] == [full, full]


async def test_a_damaged_copy_is_computed_again(start):
    expected, had, copy = await interrupted(start)
    start.kept["kv"][0, copy].view(torch.int32).view(-1)[0] ^= 1
    successor, last = await start(), len(PROMPT + had) - 1
    assert had + await successor.finish(id := resume(successor, had)) == expected
    assert successor.of(id, Started)[0].cached_tokens == last - last % 16
    assert successor.core.load().counters["blocks_damaged"] == 1


def test_doubt_passes_through_a_copy_and_withdrawn_copies_do_not_pile_up():
    pool = KeptPool(16)
    scheduler = Scheduler(Limits(16, 4, 64, 2), decodes=True, pool=pool)
    tails = Tails(scheduler, pool, 4)

    def admitted(tokens):
        sequence = scheduler.add(Request("", 0, tokens, (), Sampling(), 40, (), generated=1))
        scheduler.admit()
        tails.adopt(sequence)
        return sequence

    def step(sequence):
        scheduler.advance(sequence, sequence.left)
        scheduler.drew(sequence, 7)
        tails.copy()
        tails.drop_replaced()

    step(first := admitted([1] * 5))
    first.is_doubted = True  # its full block is not
    step(first)
    scheduler.remove(first)
    second = admitted(list(first.tokens))
    assert (second.cached, second.is_doubted) == (6, True)
    pool.withdraw_doubted()
    for _ in range(2):
        step(second)
        assert len(pool.short_lived) == bool(second.computed % 4)
