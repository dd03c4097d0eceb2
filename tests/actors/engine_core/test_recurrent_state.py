"""An engine for Qwen3.5 gives transformers' log-probabilities, whatever repeats a step.

It runs the CPU's kernels one step at a time, and an accelerator's path with overlapped steps.
"""

import threading
from contextlib import asynccontextmanager

import pytest
import torch
from msgspec.structs import replace

from actors.engine_core.structured.matcher import GrammarCursor
from actors.messages import Abort, Failed, Scored, Started, Token
from bench.checkpoints.builders import QWEN_TOKENS
from bench.checkpoints.qwen3_5 import qwen3_5
from npu.backends import opening
from npu.backends.accelerator import Accelerator
from npu.batch import Sampling
from npu.config.spec import read_spec
from tests.actors.engine_core import test_overlap
from tests.oracle import Oracle

SAMPLING = Sampling(1.0, seed=3)
GRAMMAR = "start: /[a-z ]{200}/"


def words(seed, count):
    return torch.randint(400, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return qwen3_5(tmp_path_factory.mktemp("qwen3.5"))


@pytest.fixture(scope="module")
def oracle(folder):
    return Oracle(folder)


@pytest.fixture(params=["cpu", "cuda"])
def started(request, folder, oracle, monkeypatch):
    if request.param == "cuda":
        plain = Accelerator(torch.device("cpu"), "float32", len)
        monkeypatch.setattr(opening, "open_backend", lambda *_: plain)
    spec = replace(read_spec(folder, "float32"), device=request.param)

    @asynccontextmanager
    async def start(state_pages=24, **options):
        async with test_overlap.started(spec, state_pages=state_pages, **options) as engine:
            prompts = {}

            def ask(prompt, max_tokens=20, **fields):
                prompts[id := engine.submit(prompt, SAMPLING, max_tokens, **fields)] = prompt
                return id

            async def check(id):
                """Returns the output, and how much of the prompt came from the cache."""
                output, prompt = await engine.finish(id), prompts[id]
                rows = oracle.logprobs(prompt + output)[len(prompt) - 1 :]
                expected = rows[range(len(output)), output].tolist()
                drawn = [token.logprob for token in engine.of(id, Token)]
                assert drawn == pytest.approx(expected, abs=2e-4)
                return output, engine.of(id, Started)[0].cached_tokens

            engine.ask, engine.check, engine.overlaps = ask, check, request.param == "cuda"
            yield engine
            assert engine.core._scheduler.states.pool.free == state_pages

    return start


async def test_a_prefix_hit_goes_back_to_a_snapshot_and_not_to_any_block(started):
    system, turn = [*words(0, 40), QWEN_TOKENS["im_end"]], words(1, 90)
    async with started() as engine:

        async def cached(prompt):
            return (await engine.check(engine.ask(prompt, 2)))[1]

        output, hit = await engine.check(engine.ask(system + turn, 130))
        assert hit == 0
        assert await cached(system + turn) == 128
        assert await cached(system + turn[:-4] + words(2, 30)) == 112  # the next turn
        assert await cached(system + turn + output) == 256  # a resumed request
        assert await cached(system + words(3, 20)) == 32
        # The KV of 96 tokens is cached, but only a second branch finds a snapshot there.
        assert await cached(system + turn[:60] + words(4, 40)) == 32
        assert await cached(system + turn[:60] + words(5, 40)) == 96


async def test_choices_of_one_request_compute_their_prompt_once(started):
    async with started(max_batch_tokens=25) as engine:
        ids = [engine.ask(words(0, 100)) for _ in range(3)]
        assert [(await engine.check(id))[1] for id in ids] == [0, 96, 96]


@pytest.mark.parametrize("when", ["launched", "collected"])
async def test_a_step_that_fails_after_all_its_layers_is_repeated_from_the_same_state(
    started, when
):
    """Steps with chunks of prompts fail, and so do steps that others overlap."""
    async with started() as engine:
        failed = []

        def fail_now_and_then(step, *_):
            is_long = step.batch.rows > 30 and len(failed) < 3
            is_later = len(step.batch.slots) == 3 and bool(step.ahead_of) == engine.overlaps
            if is_long or (is_later and step.batch.positions[0] % 8 == 0):
                failed.append(step)
                raise MemoryError

        setattr(engine.model, when, fail_now_and_then)
        for id in [engine.ask(words(seed, 20 + 40 * seed), 30) for seed in range(3)]:
            await engine.check(id)
        assert (await engine.check(engine.ask(words(2, 100), 2)))[1] == 96
        assert any(step.batch.prompts for step in failed)
        assert any(len(step.batch.slots) == 3 for step in failed)


@pytest.mark.parametrize("late_after", [0, 3])
async def test_a_token_whose_mask_was_late_enters_the_state_once(started, monkeypatch, late_after):
    """The mask is late for the token after the prompt, or for one in the middle of the output."""
    catch_up, opened, waits = GrammarCursor.catch_up, threading.Event(), []

    def held(cursor, *args):
        if len(cursor.output) == late_after:
            waits.append(cursor)
            assert opened.wait(30)
        catch_up(cursor, *args)

    monkeypatch.setattr(GrammarCursor, "catch_up", held)
    async with started() as engine:
        engine.model.launched = lambda _: engine.core._counters["late_masks"] and opened.set()
        beside = engine.ask(words(0, 9), 900)
        id = engine.ask(words(1, 40), 8, grammar=GRAMMAR, score_prompt=True)
        await engine.check(id)
        assert waits and engine.core._counters["late_masks"]
        assert {each.start for each in engine.of(id, Scored)} == {1}
        engine.send(Abort(beside))


async def test_with_few_pages_requests_wait_and_steps_do_not_overlap(started):
    async with started(state_pages=4) as engine:
        for id in [engine.ask(words(seed, 40)) for seed in range(5)]:
            await engine.check(id)
        assert max(len(step.batch) for step in engine.model.launches) == 2
        assert not any(step.ahead_of for step in engine.model.launches)


async def test_a_snapshot_that_gives_nan_is_not_used_again(started):
    async with started() as engine:
        await engine.check(engine.ask(words(0, 40), 2))
        engine.core._model_worker.runner._forward.states.layers[0][:-2] = torch.nan
        spoiled = engine.ask(words(0, 40), 2)
        await engine.until(lambda: engine.of(spoiled, Failed))
        await engine.check(engine.ask(words(0, 33), 2))
        assert (await engine.check(engine.ask(words(0, 40), 2)))[1] == 32


async def test_a_snapshot_is_committed_with_a_checksum_that_one_bit_changes(started):
    async with started() as engine:
        commits = engine.core._commits
        commits._is_needed = True  # as with a keeper
        await engine.check(engine.ask(words(0, 40), 2))
        await commits.commit()
        await engine.check(engine.ask(words(0, 40) + words(1, 30), 20))
        await commits.commit()
        pages = commits.pools["states"].committed()
        assert len(pages) == 2 and not await commits.damaged("states", pages)
        layers = engine.core._model_worker.runner._forward.states.layers
        layers[-1][pages[0]].view(torch.int32)[-1, -1] ^= 1
        assert list(await commits.damaged("states", pages)) == pages[:1]
