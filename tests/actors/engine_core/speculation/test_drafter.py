"""A draft model and an MTP head change no answer, and a good draft's guesses are accepted."""

import pytest
from msgspec.structs import replace

from actors.engine_core.speculation import estimates, ngram
from actors.messages import Abort
from actors.planning.speculation import with_speculation
from bench.checkpoints.builders import qwen2
from conf.schema import SpeculationConf
from npu.batch import SampledToken
from tests.actors.engine_core.speculation.scripted import (
    KINDS,
    Subject,
    counters,
    folders,  # noqa: F401
    on_device,
    submit,
)

DRAFT = SpeculationConf("draft", max_tokens=4)


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def device(request):
    with pytest.MonkeyPatch.context() as patch:
        on_device(patch, request.param)
        # The lengths of drafts are then the same on any machine, and none comes from a lookup.
        patch.setattr(estimates.Costs, "prices", lambda _: estimates.Prices(0.12, 0.05))
        patch.setattr(ngram.NgramLookup, "guess", lambda *_: None)
        yield request.param


@pytest.fixture(scope="module")
def subject(device, folders):  # noqa: F811
    return Subject(folders("attention"), device)


@pytest.fixture(scope="module")
def hybrid(device, folders):  # noqa: F811
    return Subject(folders("hybrid"), device)


def with_itself(subject, **options):
    return subject.started(replace(subject.spec, draft=subject.spec), speculation=DRAFT, **options)


def watch_draft(engine, collected=lambda batch, drawn: None):
    """The batches of the draft model from now on."""
    runner, batches = engine.core._model_worker.drafting_runner, []

    def launch(batch, real=runner.launch):
        batches.append(batch)
        return real(batch)

    def collect(handle, real=runner.collect):
        collected(batches[-1], drawn := real(handle))
        return drawn

    runner.launch, runner.collect = launch, collect
    return batches


async def test_a_draft_that_equals_the_model_is_always_right_at_any_temperature(subject):
    async with with_itself(subject) as engine:
        await subject.check(engine, submit(engine, ["greedy", "random"]))
        count = counters(engine)
        assert count["accepted_tokens"] == count["draft_tokens"] > 36
        await subject.check(engine, submit(engine))


async def test_a_draft_catches_up_on_a_prompt_in_chunks_and_keeps_it_for_the_next(subject):
    async with with_itself(subject) as engine:
        batches, prompt = watch_draft(engine), list(range(100))
        first = await engine.generate(prompt, max_tokens=30)
        assert [batch.rows for batch in batches[:6]] == [16] * 6
        batches.clear()
        assert await engine.generate(prompt, max_tokens=30) == first
        assert batches[0].prompts[0].start == 96
        assert counters(engine)["accepted_tokens"] == counters(engine)["draft_tokens"] > 30

        batches.clear()
        await engine.generate(list(range(100, 400)), max_tokens=5)
        assert not batches


async def test_blocks_that_others_have_used_are_computed_again(subject):
    async with with_itself(subject, blocks=6) as engine:
        for start in (0, 100, 0, 100):
            await engine.generate(list(range(start, start + 50)), max_tokens=30)
        assert counters(engine)["accepted_tokens"] == counters(engine)["draft_tokens"] > 60


@pytest.mark.parametrize("vocab", [-8, 40])
async def test_a_poor_draft_of_another_size_is_soon_left_idle(subject, tmp_path, vocab):
    vocab += subject.spec.text.vocab
    folder = qwen2(tmp_path, vocab_size=vocab, num_hidden_layers=1, eos_token_id=0, bos_token_id=0)
    spec = with_speculation(subject.spec, SpeculationConf(model=str(folder)), for_plan=False)
    async with subject.started(spec, speculation=DRAFT) as engine:
        await subject.check(engine, submit(engine, ["greedy", "random", "penalties"]))
        batches = watch_draft(engine)
        await engine.generate([subject.spec.text.vocab - 1, 5], max_tokens=200)
        assert 0 < len(batches) < 50


@pytest.mark.parametrize("fault", ["error", "nan", "abort"])
async def test_a_draft_that_fails_costs_only_its_guesses(subject, fault):
    async with with_itself(subject) as engine:
        loop = engine.core._executor._loop

        def collected(batch, drawn):
            if len(batches) == 3 and fault == "error":
                raise MemoryError
            if len(batches) == 3 and fault == "nan":
                drawn[0][:] = [SampledToken(1 << 20, float("nan"))]
            if len(batches) == 3 and fault == "abort":
                loop.call_soon_threadsafe(engine.send, Abort(ids.pop("greedy")))

        batches = watch_draft(engine, collected)
        ids = submit(engine, ["random", "greedy", "penalties"])
        await engine.finish(ids["random"])
        await subject.check(engine, ids)
        assert len(batches) >= 3


async def test_an_mtp_head_changes_no_answer(hybrid):
    subject, mtp = hybrid, SpeculationConf("mtp")
    spec = with_speculation(subject.spec, mtp, for_plan=False)
    async with subject.started(spec, speculation=mtp) as engine:
        await subject.check(engine, submit(engine, KINDS))
        assert 0 < counters(engine)["accepted_tokens"] < counters(engine)["draft_tokens"]
