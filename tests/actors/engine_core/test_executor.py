"""Steps that fail, in an engine with 256 sequences on a tiny model. Costs are counted in steps."""

from types import SimpleNamespace

import pytest

from actors.engine_core.step_size import RECOVERY_STEPS, StepSize
from actors.messages import Abort, Failed, Isolation, Preempted, Token
from npu.config.spec import read_spec
from tests.actors.engine_core.harness import Engine

LONG_PROMPT = list(range(2000, 2300))
CPU_REFUSAL = "[enforce fail at alloc_cpu.cpp:127] DefaultCPUAllocator: can't allocate memory"


@pytest.fixture
async def engine(tiny_model):
    engine = Engine(read_spec(tiny_model, "float32"), blocks=1024, max_batch_tokens=512)
    await engine.core.start()
    yield engine
    await engine.stop()


@pytest.fixture
def model(engine, monkeypatch):
    """Keeps the token counts of each attempt, and raises whatever `model.error` returns."""
    model = SimpleNamespace(attempts=[], error=lambda batch: None)
    runner = engine.core._model_worker.runner
    launch = runner.launch

    def failing_launch(batch):
        model.attempts.append([1] * len(batch.slots) + [len(each.tokens) for each in batch.prompts])
        handle = launch(batch)  # so that a failed attempt has written its KV and its slots
        if error := model.error(batch):
            raise error
        return handle

    monkeypatch.setattr(runner, "launch", failing_launch)
    return model


async def streams(engine, count, tokens=24, **fields):
    ids = [engine.submit([100 + n], max_tokens=tokens, **fields) for n in range(count)]
    await engine.until(lambda: all(engine.of(id, Token) for id in ids))
    return ids


async def endings(engine, ids):
    def ending(id):
        last = engine.heard[id][-1] if engine.heard[id] else None
        return type(last) if isinstance(last, Failed | Preempted) else getattr(last, "finish", None)

    await engine.until(lambda: all(map(ending, ids)))
    return list(map(ending, ids))


def retries(engine):
    return engine.core.load().counters["step_retries"]


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError(CPU_REFUSAL)], ids=["card", "cpu"])
async def test_a_refused_step_is_retried_without_its_prompt_and_nobody_fails(engine, model, error):
    ids = await streams(engine, 255)
    model.error = lambda batch: max(model.attempts[-1]) > 20 and error
    long = engine.submit(LONG_PROMPT, max_tokens=4, cache_scope="first")
    assert await endings(engine, [*ids, long]) == ["length"] * 256
    refused = next(at for at, counts in enumerate(model.attempts) if max(counts) > 20)
    assert len(model.attempts[refused]) == 256
    assert model.attempts[refused + 1] == [1] * 255
    assert retries(engine) <= 6

    model.error, engine.core._executor.step_size = lambda batch: None, StepSize()
    assert await engine.finish(long) == await engine.generate(LONG_PROMPT, max_tokens=4)
    assert await engine.finish(ids[7]) == await engine.generate([107], max_tokens=24)


async def test_streams_that_keep_not_fitting_are_preempted_from_the_latest_on(engine, model):
    ids = await streams(engine, 256)
    model.error = lambda batch: len(batch) > 200 and MemoryError()
    assert await endings(engine, ids) == ["length"] * 196 + [Preempted] * 60
    assert retries(engine) == 4


async def test_a_step_that_one_request_breaks_is_halved(engine, model):
    ids = await streams(engine, 256)
    broken = engine.core._slots.of[engine.core._requests[ids[77]]]
    model.error = lambda batch: broken in batch.slots and ValueError()
    assert await endings(engine, ids) == ["length"] * 77 + [Failed] + ["length"] * 178
    assert retries(engine) == 8
    assert len(model.attempts) == engine.status_report().steps + 16


@pytest.mark.parametrize("has_prompt", [False, True])
async def test_an_injected_oom_lasts_until_one_request_has_failed(engine, has_prompt):
    ids = await streams(engine, 256 - has_prompt)
    if has_prompt:
        ids.append(engine.submit(LONG_PROMPT))
        await engine.until(lambda: len(engine.heard[ids[-1]]) == 2)
    engine.core.context.faults.arm("oom")
    assert await endings(engine, ids) == ["length"] * 255 + [Failed]
    assert engine.core._executor.step_size.tokens(beside_streams=True) >= 48


async def test_a_request_that_ends_during_a_retry_is_in_no_later_part(engine, model, monkeypatch):
    ids = await streams(engine, 4)
    model.error = lambda batch: len(batch) == 4 and ValueError()
    post = engine.post

    def abort_after_first_half(message):
        post(message)
        if retries(engine):
            engine.send(Abort(ids[3]))

    monkeypatch.setattr(engine, "post", abort_after_first_half)
    await endings(engine, ids[:3])
    last = max(at for at, counts in enumerate(model.attempts) if len(counts) == 4)
    assert list(map(len, model.attempts[last : last + 4])) == [4, 2, 1, 3]


async def test_a_groups_step_has_its_name_as_the_subject_of_a_death(engine, monkeypatch):
    worker, subjects = engine.core._model_worker.worker, set()
    monkeypatch.setattr(worker._slot, "work_on", subjects.add)
    engine.core._commits._is_needed = True  # as with a keeper
    ids = await streams(engine, 2, isolation=Isolation("pair", 3, 6))
    await endings(engine, ids)
    assert subjects - set(ids) == {"", "pair", "its KV checksums"}


def test_the_limits_that_refusals_set_are_raised_again():
    step_size = StepSize()
    usual = step_size.tokens(beside_streams=True)
    for _ in range(3):
        step_size.refused([[1] * 255 + [12], [1] * 255])
    assert (step_size.tokens(beside_streams=True), step_size.most_sequences) == (6, 223)
    for _ in range(3 * RECOVERY_STEPS):
        step_size.fitted()
    assert step_size.tokens(beside_streams=True) == usual
    assert step_size.most_sequences >= 256
