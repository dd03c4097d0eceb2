"""A decode engine in this process, on a tiny model: penalties, scores and grammars."""

import gc
import re
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer

from actors.api.health.starvation import StarvationWatch
from actors.engine_core.step_size import StepSize
from actors.engine_core.structured import mask_pool
from actors.engine_core.structured.matcher import GrammarCursor
from actors.grammar_tokens import grammar_tokenizer
from actors.messages import (
    Abort,
    Failed,
    GrammarFailed,
    Scored,
    Started,
    Token,
    Wait,
    Work,
)
from npu.batch import Sampling
from npu.config.spec import read_spec
from tests.actors.engine_core.harness import DECODE, PROMPT, Engine

WORDS = "start: /([a-z]{2,5} ){6}[0-9]{3}/"
OTHER_WORDS = "start: /([a-z]{2,5} ){6}[0-9]{4}/"


@pytest.fixture(scope="module")
def spec(tiny_model):
    return read_spec(tiny_model, "float32")


@pytest.fixture(scope="module")
def llg_tokenizer(spec):
    return grammar_tokenizer(spec)


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


@pytest.fixture(scope="module")
def oracle(tiny_model):
    return AutoModelForImageTextToText.from_pretrained(tiny_model, dtype=torch.float32)


@pytest.fixture
async def engine(spec, llg_tokenizer, monkeypatch):
    monkeypatch.setattr(mask_pool, "grammar_tokenizer", lambda model: llg_tokenizer)
    engine = Engine(spec)
    await engine.core.start()
    yield engine
    await engine.stop()


@pytest.fixture
def gate(monkeypatch):
    """Holds WORDS' mask after `gate.after` tokens, as if it were a costly one, until opened."""
    gate = SimpleNamespace(after=0, opened=threading.Event())
    catch_up = GrammarCursor.catch_up

    def held(cursor, *args):
        if cursor._grammar == WORDS and len(cursor.output) == gate.after:
            gate.opened.wait()
        catch_up(cursor, *args)
        cursor.cost_s = 1.0 if cursor._grammar == WORDS else 0.0

    monkeypatch.setattr(GrammarCursor, "catch_up", held)
    yield gate
    gate.opened.set()


async def test_a_plain_request_loads_no_grammar_tokenizer(engine, monkeypatch):
    monkeypatch.setattr(mask_pool, "grammar_tokenizer", None)
    assert len(await engine.generate(max_tokens=3)) == 3


async def test_the_counters_tell_of_requests_steps_and_cached_tokens(engine):
    for _ in range(2):
        await engine.generate(max_tokens=3)
    counters = engine.core.load().counters
    assert (counters["started"], counters["prefix_queries"], counters["prefix_hits"]) == (2, 80, 32)
    assert counters["busy_us"] > 0
    assert counters["queue_us"] > 0
    assert counters["transfers"] == 0


async def test_the_supervisor_hears_of_each_new_batch_but_not_of_each_token(engine):
    id = engine.submit(list(range(1000, 1080)), max_tokens=20)
    await engine.finish(id)
    batches = [report.batch for report in engine.reports if report.batch]
    assert batches == [[Work(id, 80, 0, 48)], [Work(id, 80, 48, 32)], [Work(id, 81, 80, 1)]]


async def test_a_failed_step_says_nothing_of_what_steps_cost(engine, monkeypatch):
    observed = []
    monkeypatch.setattr(StepSize, "observe", lambda *step: observed.append(step))
    engine.core.context.faults.arm("oom")
    id = engine.submit()
    await engine.until(lambda: engine.of(id, Failed))
    assert not observed


@pytest.mark.parametrize("error", [MemoryError, RuntimeError])
async def test_a_failed_step_gives_its_memory_back_at_once(engine, monkeypatch, error):
    alive = weakref.WeakSet()

    def launch(batch):
        alive.add(activations := torch.ones(1))
        try:
            activations.view(2)
        except RuntimeError as cause:
            raise error from cause

    monkeypatch.setattr(engine.core._model_worker.runner, "launch", launch)
    monkeypatch.setattr(
        "actors.engine_core.executor.log.disabled", True
    )  # pytest keeps its records
    gc.disable()
    try:
        id = engine.submit()
        await engine.until(lambda: engine.of(id, Failed))
        assert not alive
    finally:
        gc.enable()


async def test_bias_repetition_penalty_and_min_tokens_give_the_tokens_of_transformers(
    engine, oracle
):
    stop, liked = 50, 1003
    expected = oracle.generate(
        torch.tensor([PROMPT]),
        do_sample=False,
        max_new_tokens=30,
        min_new_tokens=12,
        eos_token_id=stop,
        repetition_penalty=1.8,
        sequence_bias={(stop,): 100.0, (liked,): 16.0},
    )[0, len(PROMPT) :].tolist()
    sampling = Sampling(repetition_penalty=1.8, logit_bias={stop: 100, liked: 16})
    assert await engine.generate(sampling=sampling, stop_tokens=(stop,), min_tokens=12) == expected
    assert len(expected) == 13


async def test_a_prompt_is_scored_in_chunks_as_by_transformers_though_it_is_cached(engine, oracle):
    prompt = list(range(2000, 2150))
    await engine.generate(prompt, max_tokens=1)
    beside = engine.submit(max_tokens=8)
    id = engine.submit(prompt, Sampling(top_logprobs=3), max_tokens=1, score_prompt=True)
    (token,) = await engine.finish(id)

    assert engine.of(id, Started) == [Started(id, 0)]
    scores = []
    for message in engine.of(id, Scored):
        assert message.start == len(scores) + 1
        scores += message.scores
    assert len(engine.of(id, Scored)) > 2
    with torch.no_grad():
        expected = oracle(torch.tensor([prompt])).logits[0].log_softmax(1)
    scores += engine.of(id, Token)
    assert [score.token for score in scores] == [*prompt[1:], token]
    for score, row in zip(scores, expected, strict=True):
        assert score.logprob == pytest.approx(float(row[score.token]), abs=1e-3)
        assert [value for _, value in score.top] == pytest.approx(row.topk(3)[0].tolist(), abs=1e-3)
    assert await engine.finish(beside) == await engine.generate(max_tokens=8)


async def test_a_request_goes_on_from_any_point_of_its_output_with_the_same_tokens(engine):
    liked = dict.fromkeys(range(300, 330), 8.0)
    sampling = Sampling(0.9, seed=5, presence_penalty=2, frequency_penalty=1, logit_bias=liked)
    whole = await engine.generate(sampling=sampling, grammar=WORDS)
    rests = {
        cut: engine.submit(PROMPT + whole[:cut], sampling, grammar=WORDS, generated=cut)
        for cut in range(1, len(whole), 2)
    }
    for cut, id in rests.items():
        assert await engine.finish(id) == whole[cut:]


async def test_only_eos_at_the_grammars_end_stops_it_whatever_the_request_says(engine, tokenizer):
    everything = tuple(range(engine.spec.text.vocab))
    for fields in ({}, {"stop_tokens": everything}, {"min_tokens": 59}):
        eager = Sampling(logit_bias=dict.fromkeys(engine.spec.eos_tokens, 100.0))
        id = engine.submit(sampling=eager, grammar=WORDS, **fields)
        *text, last = await engine.finish(id)
        assert re.fullmatch(WORDS.split("/")[1], tokenizer.decode(text))
        assert last in engine.spec.eos_tokens
        assert engine.of(id, Token)[-1].finish == "stop"


async def test_min_tokens_holds_where_the_grammar_can_go_on(engine):
    eager = Sampling(logit_bias=dict.fromkeys(engine.spec.eos_tokens, 100.0))
    assert len(await engine.generate(sampling=eager, grammar="start: /[a-z]+/", min_tokens=5)) == 6


@pytest.mark.parametrize("after", [0, 3])
async def test_a_late_mask_holds_its_own_sequence_alone_and_changes_no_token(engine, gate, after):
    gate.after = after
    id = engine.submit(grammar=WORDS)
    await engine.until(lambda: len(engine.of(id, Token)) == after)
    watch = StarvationWatch()
    await engine.generate(max_tokens=3)
    for _ in range(3):
        await engine.generate(max_tokens=2)
        watch.heard(DECODE, status_report := engine.status_report())
        assert [request_status.wait for request_status in status_report.statuses] == [Wait.GRAMMAR]
        assert not watch.judge({id: [DECODE]}, elapsed_s=10, limit_s=3)
    assert len(engine.of(id, Token)) == after
    gate.opened.set()
    assert await engine.finish(id) == await engine.generate(grammar=WORDS)


async def test_a_costly_grammar_does_not_hold_up_a_cheap_one(engine, gate):
    gate.after = 1
    cheap = engine.submit(grammar="start: /[a-z ]+/", min_tokens=200, max_tokens=200)
    await engine.until(lambda: engine.of(cheap, Token))
    costly = engine.submit(grammar=WORDS)
    assert len(await engine.finish(cheap)) == 200
    assert len(engine.of(costly, Token)) <= 1


async def test_a_mask_that_is_ready_by_the_draw_costs_no_step(engine, monkeypatch):
    """Each mask here can be worked out only once its step has begun, and the draw waits for it."""
    stepping, ready = threading.Semaphore(0), threading.Semaphore(0)
    catch_up, runner = GrammarCursor.catch_up, engine.core._model_worker.runner
    launch = runner.launch

    def during_the_step(cursor, *args):
        assert stepping.acquire(timeout=30)
        catch_up(cursor, *args)
        ready.release()

    def slow_launch(batch):
        stepping.release()
        assert ready.acquire(timeout=30)
        return launch(batch)

    monkeypatch.setattr(GrammarCursor, "catch_up", during_the_step)
    monkeypatch.setattr(runner, "launch", slow_launch)
    tokens = await engine.generate(grammar=WORDS)
    assert engine.status_report().steps == len(tokens)


async def test_an_abort_during_a_mask_frees_everything(engine, gate):
    id = engine.submit(grammar=WORDS)
    await engine.generate(max_tokens=3)
    engine.send(Abort(id))
    gate.opened.set()
    await engine.generate(grammar=OTHER_WORDS)
    assert not engine.of(id, Token | GrammarFailed)
    assert engine.core.load().counters["kv_blocks_used"] == 0


@pytest.mark.parametrize("grammar", ["start: missing", 'start: /[0-9]{3}/ <end_of_utterance> "b"'])
async def test_a_grammar_that_fails_ends_its_own_request_alone(engine, grammar):
    bad, good = engine.submit(grammar=grammar), engine.submit(grammar=WORDS)
    await engine.until(lambda: engine.of(bad, GrammarFailed))
    assert (await engine.finish(good))[-1] in engine.spec.eos_tokens
    assert not any(token.finish for token in engine.of(bad, Token))
    assert engine.core.load().counters["kv_blocks_used"] == 0
