"""What rank 0's host does for a decode step of 256 sequences, counted at two context lengths.

The engine, the runner and the sampler are real. The layers do nothing, since they are the card's.
"""

import gc
import sys
import tracemalloc
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
import torch
from msgspec.structs import replace

from actors.engine_core.parallel.messages import CommitBlocks, Step
from actors.messages import Request, Reserve, Token
from bench.checkpoints.builders import VOCAB, qwen2_5_vl
from npu.backends import opening
from npu.backends.accelerator import Accelerator
from npu.batch import SampledToken, Sampling
from npu.config.spec import read_spec
from npu.runner import warm_up
from npu.runner.forward import Forward
from tests.actors.engine_core.harness import Engine
from tests.npu.launches import Launches

SEQUENCES, FOLLOWERS = 256, 3
# The first steps fill the slots. In the counted ones, every sequence gets another block.
SETTLING, COUNTED = 4, 8
SOURCE = tuple(str(Path(__file__).parents[3] / folder) for folder in ("actors", "npu"))


class Card(Accelerator):
    block_size = 128
    uploaded = 0

    def upload(self, tensor, out=None):
        self.uploaded += tensor.nbytes
        return super().upload(tensor, out)


async def decoding_engine(folder, patch, length, sequences=SEQUENCES, steps=SETTLING + COUNTED):
    """Its sequences have had their prompts handed over, and will pass `length` tokens."""
    spec, card = read_spec(folder, "float32"), Card(torch.device("cpu"), "float32", len)
    spec = replace(spec, device="npu", text=replace(spec.text, max_positions=32768))
    patch.setattr(opening, "open_backend", lambda *_: card)
    patch.setattr(warm_up, "run_largest_steps", lambda *_: None)
    patch.setattr(Forward, "_transform", lambda self, inputs: inputs.x)
    engine = Engine(spec, blocks=1280)
    await engine.core.start()
    engine.card, engine.orders = card, []
    engine.core._commits._is_needed = True  # as with a keeper
    leader = engine.core._leader
    leader._names = ["follower"] * FOLLOWERS
    link = SimpleNamespace(post=engine.orders.append)
    leader._links = [link] * FOLLOWERS
    prompt = [at % VOCAB for at in range(length - SETTLING - COUNTED // 2)]
    for n in range(sequences):
        sampling = Sampling(0.7, seed=n, repetition_penalty=1.05)
        engine.send(Reserve(Request(str(n), n, prompt, (), sampling, len(prompt) + steps + 9, ())))
        request = engine.core._requests[str(n)]
        engine.core._scheduler.advance(request.sequence, request.sequence.left)
        engine.core._append(request, SampledToken(1, 0.0))
    return engine


async def cost_of_a_step(folder, length, sequences=SEQUENCES):
    with pytest.MonkeyPatch.context() as patch:
        engine = await decoding_engine(folder, patch, length, sequences)
        executor, cost, launches = engine.core._executor, Counter(), Launches()
        run_ahead, job = executor.run_ahead, executor._launch_and_collect

        def trace(frame, event, _):
            cost["lines"] += event == "line"
            return trace if frame.f_code.co_filename.startswith(SOURCE) else None

        def counted_job(*args):
            sys.settrace(trace)
            with launches:
                job(*args)
            sys.settrace(None)

        async def counted_step(requests):
            kept, peak = tracemalloc.get_traced_memory()
            cost["peak bytes"] += peak - kept
            tracemalloc.reset_peak()
            if executor.steps == SETTLING - 1:
                engine.card.uploaded, engine.orders[:] = 0, []
                executor._launch_and_collect = counted_job
                tracemalloc.start()
                sys.settrace(trace)
            elif executor.steps == SETTLING + COUNTED - 1:
                sys.settrace(None)
                executor._launch_and_collect = job
                tracemalloc.stop()
                cost["launches"], cost["uploaded bytes"] = launches.count, engine.card.uploaded
                commits = [each for each in engine.orders if isinstance(each, CommitBlocks)]
                steps = [msgspec.msgpack.encode(e) for e in engine.orders if isinstance(e, Step)]
                cost["orders"] = len(engine.orders) - len(commits)
                cost["order bytes"] = sum(map(len, steps)) / FOLLOWERS
                cost["commits"] = len(commits) / FOLLOWERS
            await run_ahead(requests)

        executor.run_ahead = counted_step
        await engine.until(lambda: any(token.finish for token in engine.of("0", Token)))
        await engine.stop()
        return {name: total / COUNTED for name, total in cost.items()}


async def test_steady_decoding_never_starts_the_garbage_collector(tmp_path, monkeypatch):
    """A full collection walks the token list of every context, and holds the GIL meanwhile."""
    engine = await decoding_engine(qwen2_5_vl(tmp_path), monkeypatch, 200, steps=30)
    executor, runs = engine.core._executor, []
    await engine.until(lambda: executor.steps >= SETTLING)
    gc.collect()
    gc.callbacks.append(record := lambda *_: runs.append(executor.steps))
    try:
        await engine.until(lambda: executor.steps >= 30)
    finally:
        gc.callbacks.remove(record)
        await engine.stop()
    assert not runs


async def test_the_hosts_work_for_a_step_does_not_grow_with_the_context(tmp_path):
    folder = qwen2_5_vl(tmp_path)
    short, long = [await cost_of_a_step(folder, length) for length in (4096, 32_000)]
    # It would show a copy of a context or of a block table, which takes one line however long.
    assert long.pop("peak bytes") == pytest.approx(short.pop("peak bytes"), rel=0.1)
    assert long == pytest.approx(short, rel=0.01)
    assert long["orders"] == FOLLOWERS
    assert long["commits"] == 1 / COUNTED  # one for the blocks that all sequences have filled
    assert long["order bytes"] <= 6 * SEQUENCES
    assert long["uploaded bytes"] <= 400 * SEQUENCES
    assert long["lines"] <= 90 * SEQUENCES
    assert long["launches"] == (await cost_of_a_step(folder, 4096, sequences=1))["launches"] <= 80
