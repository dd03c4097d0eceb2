"""An engine that launches a step before it collects the one ahead, against one that does not.

Both run an accelerator's path in plain torch, so their tokens must be the same.
"""

import asyncio
import threading
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from actors.engine_core.kv_transfer.transfer_state import TransferState
from actors.engine_core.request_state import EngineRequest
from actors.engine_core.structured import mask_pool
from actors.engine_core.structured.matcher import GrammarCursor
from actors.grammar_tokens import grammar_tokenizer
from actors.messages import Abort, Failed, Isolation, Preempted, Token
from npu.backends import opening
from npu.backends.accelerator import Accelerator
from npu.batch import SampledToken, Sampling
from npu.config.spec import read_spec
from npu.runner import warm_up
from npu.runner.language import LanguageRunner
from tests.actors.engine_core.harness import Engine

LENGTH = 20
# With few tokens to choose from, one wrong count changes the output.
LIKED = dict.fromkeys(range(300, 306), 30.0)
PENALIZED = Sampling(0.8, seed=3, frequency_penalty=0.7, repetition_penalty=1.1, logit_bias=LIKED)
# Each request's prompt is 9 tokens, so it needs a second block after 7 more.
KINDS = {
    "greedy": {},
    "penalties": {"sampling": PENALIZED},
    "stop": {"sampling": PENALIZED, "stop_tokens": (301, 302), "min_tokens": 13},
    "grammar": {
        "sampling": Sampling(0.9, seed=5, presence_penalty=2),
        "grammar": "start: /([a-z]{2,5} ){5}[0-9]{3}/",
    },
}
PROMPTS = {kind: [1000 + 10 * n + i for i in range(9)] for n, kind in enumerate(KINDS)}


@pytest.fixture(scope="module")
def spec(tiny_model):
    spec = read_spec(tiny_model, "float32")
    tokenizer = grammar_tokenizer(spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mask_pool, "grammar_tokenizer", lambda model: tokenizer)
        patch.setattr(warm_up, "run_largest_steps", lambda *_: None)
        patch.setattr(
            opening, "open_backend", lambda *_: Accelerator(torch.device("cpu"), "float32", len)
        )
        yield replace(spec, device="cuda")


@asynccontextmanager
async def started(spec, **options):
    """`engine.model` has each launch, and hooks that run on the model's thread."""
    engine = Engine(spec, max_sequences=8, **options)
    await engine.core.start()
    runner, running = engine.core._model_worker.runner, []
    model = engine.model = SimpleNamespace(launches=[], launched=id, collected=lambda *_: None)

    def launch(batch, real=runner.launch):
        requests = {slot: request.id for request, slot in list(engine.core._slots.of.items())}
        ids = [requests.get(slot) for slot in batch.slots]
        step = SimpleNamespace(batch=batch, ids=ids, ahead_of=list(running))
        model.launches.append(step)
        step.handle = real(batch)
        model.launched(step)
        running.append(step)
        return step

    def collect(step, real=runner.collect):
        assert running.pop(0) is step
        drawn = real(step.handle)
        model.collected(step, drawn)
        return drawn

    runner.launch, runner.collect = launch, collect
    try:
        yield engine
        await asyncio.sleep(0)
        assert not engine.core._slots.of
        assert engine.core.load().counters["kv_blocks_used"] == 0
    finally:
        await engine.stop()


@pytest.fixture
async def engine(spec):
    async with started(spec) as engine:
        yield engine


@pytest.fixture
def punctual_masks(monkeypatch):
    """A draw waits for a mask that is under way, so a slow thread changes no step's requests."""

    def next_mask(request, real=EngineRequest.next_mask):
        mask = real(request)

        def awaited():
            deadline = time.monotonic() + 30
            while mask() is None and request.cursor.mask() is None:
                assert time.monotonic() < deadline
                time.sleep(0.001)
            return mask()

        return awaited

    monkeypatch.setattr(EngineRequest, "next_mask", next_mask)


@pytest.fixture(scope="module")
def expected(spec):
    async def generate():
        async with started(spec) as engine:
            tokens = await finish(engine, submit(engine))
            assert not any(step.ahead_of for step in engine.model.launches)
            return tokens

    with pytest.MonkeyPatch.context() as patch, asyncio.Runner() as runner:
        patch.setattr(LanguageRunner, "is_asynchronous", False)
        tokens = runner.run(generate())
    assert 13 < len(tokens["stop"]) < LENGTH
    return tokens


def submit(engine, kinds=KINDS, **fields):
    return {
        kind: engine.submit(PROMPTS[kind], max_tokens=LENGTH, **KINDS[kind], **fields)
        for kind in kinds
    }


async def finish(engine, ids):
    return {kind: await engine.finish(id) for kind, id in ids.items()}


def once(engine, when, act, id, tokens=5):
    """Acts in the first overlapped step that has `id` with so many tokens of output.

    `when` is after its launch, with the step before it in flight, or as it is collected.
    """
    done = []

    def hook(step, *drawn):
        position = dict(zip(step.ids, step.batch.positions, strict=True)).get(id, 0)
        if not done and step.ahead_of and position >= 8 + tokens:
            done.append(step)
            act(step, *drawn)

    setattr(engine.model, when, hook)
    return done


def fail(*_):
    raise MemoryError


async def test_each_decode_step_is_launched_before_the_last_is_collected(engine, expected):
    assert await engine.generate(PROMPTS["greedy"], max_tokens=LENGTH) == expected["greedy"]
    _, first, *later = engine.model.launches
    assert [len(step.ahead_of) for step in (first, *later)] == [0] + [1] * (LENGTH - 2)
    assert not any(step.batch.assigned for step in later)
    assert sum(len(step.batch.grown) for step in later) == 1


async def test_stop_tokens_penalties_and_grammars_give_the_same_tokens(engine, expected):
    ids = submit(engine)
    assert await finish(engine, ids) == expected
    for kind, id in ids.items():
        assert sum(bool(step.ahead_of) for step in engine.model.launches if id in step.ids) > 5
        assert len(engine.of(id, Token)) == len(expected[kind])


async def test_the_step_past_a_stop_token_leaves_nothing_in_the_slot_or_the_cache(engine, expected):
    [id] = submit(engine, ["stop"]).values()
    output = await engine.finish(id)
    again = submit(engine, ["penalties"])
    assert await finish(engine, again) == {"penalties": expected["penalties"]}
    assert sum(step.batch.positions == [8 + len(output)] for step in engine.model.launches) == 2
    prompt = PROMPTS["stop"] + output + [7] * 16
    cached = await engine.generate(prompt, max_tokens=4)
    assert cached == await engine.generate(prompt, max_tokens=4, cache_scope="another")


async def test_a_mask_is_worked_out_during_its_own_steps_forward_pass(
    engine, expected, monkeypatch
):
    monkeypatch.setattr("npu.sampling.head._MASK_POLLS", 60_000)
    assert await finish(engine, submit(engine, ["grammar"])) == {"grammar": expected["grammar"]}
    assert engine.core.load().counters["late_masks"] == 0
    assert all(step.ahead_of for step in engine.model.launches[2:])


@pytest.mark.parametrize("steps_late", [1, 2, 4])
async def test_a_late_mask_voids_the_step_behind_it_too(engine, expected, monkeypatch, steps_late):
    catch_up, opened, waits = GrammarCursor.catch_up, threading.Event(), []

    def held(cursor, *args):
        if len(cursor.output) == 3:
            waits.append(len(engine.model.launches))
            assert opened.wait(30)
        catch_up(cursor, *args)

    def open_later(step):
        if waits and len(engine.model.launches) >= waits[0] + steps_late - 1:
            opened.set()

    monkeypatch.setattr(GrammarCursor, "catch_up", held)
    engine.model.launched = open_later
    beside = engine.submit(max_tokens=400)
    ids = submit(engine)
    # If a starved mask outlasts `beside`, no launch is left to open it.
    await engine.until(lambda: opened.is_set() or beside not in engine.core._requests)
    opened.set()
    assert await finish(engine, ids) == expected
    assert engine.core.load().counters["late_masks"]
    engine.send(Abort(beside))


@pytest.mark.parametrize("when", ["launched", "collected"])
@pytest.mark.parametrize("kind", ["penalties", "grammar"])
@pytest.mark.usefixtures("punctual_masks")
async def test_a_failed_step_is_retried_and_counts_no_token_twice(engine, expected, when, kind):
    ids = submit(engine)
    failed = once(engine, when, fail, ids[kind], tokens=4)
    assert await finish(engine, ids) == expected
    assert failed and engine.core.load().counters["step_retries"] == 1


async def test_an_injected_oom_fails_one_request_and_changes_no_other(engine, expected):
    ids = submit(engine, ["penalties", "stop", "greedy"])
    once(engine, "launched", lambda _: engine.core.context.faults.arm("oom"), ids["greedy"])
    await engine.until(lambda: engine.of(ids["greedy"], Failed))
    del ids["greedy"]
    assert await finish(engine, ids) == {kind: expected[kind] for kind in ids}


@pytest.mark.usefixtures("punctual_masks")
async def test_a_nan_ends_its_request_and_the_token_behind_it_is_never_sent(engine, expected):
    ids = submit(engine)

    def spoil(step, drawn):
        drawn[step.ids.index(spoiled)][0].logprob = float("nan")

    once(engine, "collected", spoil, spoiled := ids.pop("penalties"))
    assert await finish(engine, ids) == {kind: expected[kind] for kind in ids}
    assert [each.token for each in engine.of(spoiled, Token)] == expected["penalties"][:5]
    assert isinstance(engine.heard[spoiled][-1], Failed)


async def test_a_nan_in_both_steps_in_flight_counts_as_one_failure(engine, monkeypatch):
    def spoil(step, drawn):
        if step.ids:
            drawn[0][0].logprob = float("nan")

    failures, engine.model.collected = [], spoil
    monkeypatch.setattr(engine.core._executor._streak, "failed", lambda: failures.append(1))
    id = engine.submit()
    await engine.until(lambda: engine.of(id, Failed))
    await engine.generate(max_tokens=1)
    assert (len(engine.model.launches), len(failures)) == (4, 1)


async def test_an_aborted_requests_slot_and_blocks_serve_the_next_at_once(engine, expected):
    ids, loop, later = submit(engine), asyncio.get_running_loop(), {}
    aborted = ids.pop("penalties")

    async def swap():
        engine.send(Abort(aborted))
        later.update(submit(engine, ["penalties"], cache_scope="another"))
        later["heard"] = len(engine.heard[aborted])

    once(
        engine,
        "launched",
        lambda _: asyncio.run_coroutine_threadsafe(swap(), loop).result(),
        aborted,
    )
    await engine.until(lambda: later)
    assert await finish(engine, ids | {"penalties": later["penalties"]}) == expected
    assert len(engine.heard[aborted]) == later["heard"]


async def test_a_preempted_request_has_every_token_that_was_drawn_and_goes_on(spec, expected):
    async with started(spec, blocks=5) as engine:
        ids = submit(engine, ["greedy", "stop", "penalties"])
        preempted = 0
        for kind, id in ids.items():
            await engine.until(lambda id=id: id not in engine.core._requests)
            output = [each.token for each in engine.of(id, Token)]
            if engine.of(id, Preempted):
                preempted += 1
                steps = sum(id in step.ids for step in engine.model.launches)
                assert len(output) == 1 + steps
                rest = {"generated": len(output), "max_tokens": LENGTH - len(output)}
                output += await engine.generate(PROMPTS[kind] + output, **rest, **KINDS[kind])
            assert output == expected[kind]
        assert preempted


async def test_a_suspects_steps_have_the_card_to_themselves(engine, expected, monkeypatch):
    subjects = []
    monkeypatch.setattr(engine.core._model_worker.worker._slot, "work_on", subjects.append)
    engine.model.launched = lambda step: setattr(step, "subject", subjects[-1])
    ids = submit(engine, ["greedy"])
    ids |= submit(engine, ["penalties", "stop"], isolation=Isolation("pair", 6, 9))
    assert await finish(engine, ids) == {kind: expected[kind] for kind in ids}
    launches = engine.model.launches
    isolated = [step for step in launches if step.subject == "pair"]
    assert [step.batch.positions for step in isolated] == [[14, 14], [15, 15], [16, 16]]
    assert not any(step.ahead_of for step in isolated)
    assert not any(ahead.subject == "pair" for step in launches for ahead in step.ahead_of)
    before = launches[: next(at for at, step in enumerate(launches) if step is isolated[0])]
    assert before[-1].ahead_of and launches[-1].ahead_of


async def test_a_copy_beside_a_running_step_is_not_blamed_for_a_death(engine, monkeypatch):
    worker, subjects = engine.core._model_worker, []
    monkeypatch.setattr(worker.worker._slot, "work_on", subjects.append)

    async def subject_of_a_copy():
        return await worker.mover.run(TransferState("copied"), lambda: subjects[-1])

    id = engine.submit(max_tokens=400)
    await engine.until(lambda: len(engine.of(id, Token)) > 3)
    assert await subject_of_a_copy() == ""
    engine.send(Abort(id))
    await engine.generate(max_tokens=1)
    assert await subject_of_a_copy() == "copied"


async def test_several_tokens_for_a_sequence_are_sent_in_order_up_to_a_stop(spec, monkeypatch):
    def three_more(step, drawn):
        if step.ids:
            [position] = step.batch.positions
            drawn[0] = [SampledToken(position + more, -1.0) for more in (1, 2, 3)]

    monkeypatch.setattr(LanguageRunner, "is_asynchronous", False)
    async with started(spec) as engine:
        engine.model.collected = three_more
        _, *tokens = await engine.generate([1, 2], stop_tokens=(10,))
        assert tokens == list(range(3, 11))
        assert [step.batch.positions for step in engine.model.launches[1:]] == [[2], [5], [8]]
