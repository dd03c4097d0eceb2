"""An engine that verifies drafts gives the answers of one that does not, whatever happens."""

import threading

import pytest

from actors.engine_core.speculation import ngram
from actors.engine_core.speculation.estimates import Costs
from actors.engine_core.speculation.speculator import MOST_SEQUENCES
from actors.engine_core.structured import mask_pool, matcher
from actors.engine_core.structured.matcher import GrammarCursor
from actors.messages import Failed, Preempted, Started
from conf.schema import SpeculationConf
from npu.batch import Sampling
from tests.actors.engine_core.harness import Engine
from tests.actors.engine_core.speculation.scripted import (
    KINDS,
    LENGTH,
    PROMPTS,
    Subject,
    answers,
    counters,
    folders,  # noqa: F401
    heard,
    on_device,
    submit,
)

NGRAM = SpeculationConf("ngram")


@pytest.fixture(
    scope="module", params=["attention-cpu", "attention-cuda", "hybrid-cpu", "hybrid-cuda"]
)
def subject(request, folders):  # noqa: F811
    model, device = request.param.split("-")
    with pytest.MonkeyPatch.context() as patch:
        on_device(patch, device)
        yield Subject(folders(model), device)


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    """The times of steps and masks decide what is drafted, and on a busy machine they are noise."""
    monkeypatch.setattr(Costs, "observe", lambda *_: None)
    monkeypatch.setattr(matcher, "_LOOK_AHEAD_CPU_S", matcher.MAX_MASK_CPU_S)
    monkeypatch.setattr(mask_pool, "QUICK_MASK_CPU_S", matcher.MAX_MASK_CPU_S)


@pytest.fixture
def foresight(subject, monkeypatch):
    """In place of the lookup: guesses that are right, except at every seventh position."""
    known = {
        PROMPTS[kind][0]: PROMPTS[kind] + [token for token, *_ in answer] + [303] * 8
        for kind, answer in subject.expected.items()
    }

    def guess(self, tokens, guesses, most, least):
        for at, token in list(enumerate(known[tokens[0]]))[len(tokens) : len(tokens) + 5]:
            guesses.add(token if at % 7 else 300 + (token == 300), 5)

    monkeypatch.setattr(ngram.NgramLookup, "guess", guess)


def drafted(engine):
    return [step for step in engine.model.launches if step.batch.drafts]


@pytest.mark.usefixtures("foresight")
async def test_every_kind_of_request_gets_its_answer_in_fewer_steps(subject):
    async with subject.started(speculation=NGRAM) as engine:
        for kind in KINDS:
            before = counters(engine)["accepted_tokens"]
            await subject.check(engine, submit(engine, [kind]))
            # A mask may be late on a busy machine, which only shortens a draft.
            is_masked = kind in ("grammar", "bad words")
            assert counters(engine)["accepted_tokens"] - before >= (0 if is_masked else 8), kind
        await subject.check(engine, submit(engine))
        count = counters(engine)
        assert count["drafts"] < count["accepted_tokens"] < count["draft_tokens"]
        assert sum(count[f"accepted_at_{at}"] for at in range(5)) == count["accepted_tokens"]
        assert not any(step.ahead_of for step in drafted(engine))


@pytest.mark.usefixtures("foresight")
async def test_a_draft_follows_its_grammar_as_far_as_its_masks_are_ready(subject, monkeypatch):
    async with subject.started(speculation=NGRAM) as engine:
        runner = engine.core._model_worker.runner
        launch = runner.launch

        def after_the_masks(batch):
            while batch.drafts and not all(
                each.cursor.ahead.is_done and each.cursor not in engine.core._masks._pending
                for each in list(engine.core._requests.values())
            ):
                threading.Event().wait(0.001)
            return launch(batch)

        runner.launch = after_the_masks
        for kind in ("grammar", "bad words"):
            before = counters(engine)["accepted_tokens"]
            await subject.check(engine, submit(engine, [kind]))
            assert counters(engine)["accepted_tokens"] - before >= 5

        runner.launch, catch_up, is_late = launch, GrammarCursor.catch_up, threading.Event()

        def is_in_steps(cursor):
            requests = list(engine.core._requests.values())
            return any(each.cursor is cursor and not each.sequence.paused for each in requests)

        def late(cursor, *arguments):
            """Each mask misses its step, until one of those steps has had drafts."""
            while len(cursor.output) > 3 and is_in_steps(cursor) and not is_late.wait(0.001):
                pass
            catch_up(cursor, *arguments)

        def collected(step, drawn):
            if step.batch.drafts and [] in drawn:
                is_late.set()

        monkeypatch.setattr(GrammarCursor, "catch_up", late)
        engine.model.collected = collected
        await subject.check(engine, submit(engine, ["grammar", "penalties"]))
        assert is_late.is_set()


@pytest.mark.usefixtures("foresight")
@pytest.mark.parametrize("kinds", [["penalties"], ["penalties", "random", "stop"]])
async def test_a_failed_step_is_tried_again_without_its_drafts(subject, kinds):
    async with subject.started(speculation=NGRAM) as engine:

        def fail(step, drawn):
            if len(drafted(engine)) == 2 and step.batch.drafts:
                raise MemoryError

        engine.model.collected = fail
        await subject.check(engine, submit(engine, kinds))
        assert len(drafted(engine)) == 2
        assert engine.core.load().counters["step_retries"] == 1


@pytest.mark.usefixtures("foresight")
async def test_no_rejected_token_is_cached_and_a_resume_goes_on_alike(subject):
    async with subject.started(speculation=NGRAM) as engine:
        await subject.check(engine, submit(engine))
        for kind in ("greedy", "random", "penalties"):
            expected = subject.expected[kind]
            tokens = PROMPTS[kind] + [token for token, *_ in expected[:24]]
            id = engine.submit(tokens, max_tokens=LENGTH - 24, generated=24, **KINDS[kind])
            await engine.finish(id)
            subject.compare(heard(engine, id), expected[24:])
            if not subject.pages:
                assert engine.of(id, Started)[0].cached_tokens == 32


@pytest.mark.usefixtures("foresight")
async def test_drafts_take_only_spare_blocks_and_pages(subject):
    kinds = ["greedy", "random", "penalties"]
    pages = subject.pages and 9
    async with subject.started(speculation=NGRAM, blocks=7, state_pages=pages) as engine:
        ids = submit(engine, kinds)

        def has_ended(id):
            return engine.of(id, Preempted | Failed) or any(each[1] for each in heard(engine, id))

        await engine.until(lambda: all(map(has_ended, ids.values())))
        assert drafted(engine)
        for kind, id in ids.items():
            answer = heard(engine, id)
            if engine.of(id, Preempted):
                tokens, done = PROMPTS[kind] + [each[0] for each in answer], len(answer)
                id = engine.submit(tokens, max_tokens=LENGTH - done, generated=done, **KINDS[kind])
                answer += (await answers(engine, {kind: id}))[kind]
            subject.compare(answer, subject.expected[kind])


async def test_the_lookup_leaves_other_steps_as_they_were(subject, monkeypatch):
    async with subject.started(speculation=NGRAM) as engine:
        await subject.check(engine, submit(engine, ["random"]))
        assert not drafted(engine)
        if subject.spec.device != "cpu":
            assert sum(bool(step.ahead_of) for step in engine.model.launches) == LENGTH - 2
        before, repeats = len(engine.model.launches), Sampling(logit_bias={300: 100})
        assert await engine.generate([1, 2, 3], repeats, max_tokens=100) == [300] * 100
        assert len(engine.model.launches) - before < 40

    engine = Engine(subject.spec, speculation=NGRAM, state_pages=subject.pages and 80)
    await engine.core.start()
    holders = []
    monkeypatch.setattr(
        ngram.NgramLookup, "guess", lambda *_: holders.append(len(engine.core._scheduler.holders))
    )
    ids = [engine.submit([7, 7], max_tokens=4 + n) for n in range(MOST_SEQUENCES + 4)]
    await answers(engine, dict(enumerate(ids)))
    await engine.stop()
    assert max(holders) <= MOST_SEQUENCES + 1  # one may have its last token in flight
