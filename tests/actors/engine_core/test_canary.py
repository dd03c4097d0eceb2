"""A real engine that is checked between all of its steps. Its requests notice nothing."""

import asyncio

import pytest
import torch
from msgspec.structs import replace

from actors.engine_core.kept.pool import KeptPool
from actors.integrity.schedule import Schedule
from actors.messages import Failed
from bench.checkpoints.qwen3_5 import qwen3_5
from npu.backends import opening
from npu.backends.accelerator import Accelerator
from npu.batch import Sampling
from npu.config.spec import read_spec
from npu.runner import warm_up
from supervisor.health.integrity import IntegrityRecords
from supervisor.ipc.messages import AskBaseline, Corrupt, Note
from tests.actors.engine_core.harness import Engine

PENALIZED = Sampling(
    0.8, seed=3, frequency_penalty=0.7, logit_bias=dict.fromkeys(range(30, 36), 30)
)


@pytest.fixture(scope="module")
def hybrid_model(tmp_path_factory):
    return qwen3_5(tmp_path_factory.mktemp("hybrid"))


@pytest.fixture(params=["cpu", "card", "hybrid"])
def spec(request, monkeypatch):
    name = "hybrid_model" if request.param == "hybrid" else "tiny_model"
    spec = read_spec(request.getfixturevalue(name), "float32")
    if request.param != "card":
        return spec
    monkeypatch.setattr(warm_up, "run_largest_steps", lambda *_: None)
    monkeypatch.setattr(
        opening, "open_backend", lambda *_: Accelerator(torch.device("cpu"), "float32", len)
    )
    return replace(spec, device="cuda")


@pytest.fixture
async def start(spec, monkeypatch):
    monkeypatch.setattr(Schedule, "busy_s", 0.0)
    monkeypatch.setattr(Schedule, "idle_s", 0.0)
    engines, records = [], IntegrityRecords()

    async def ask_baseline(key, proposal=None):
        return records.baseline("decode-0", AskBaseline(key, proposal))

    async def start(interval_s=1):
        options = {"state_pages": 16 * ("3_5" in spec.architecture), "max_sequences": 2}
        engines.append(engine := Engine(spec, interval_s=interval_s, **options))
        engine.core.context.ask_baseline = ask_baseline
        await engine.core.start()
        return engine

    yield start
    for engine in engines:
        await engine.stop()


def rounds(engine):
    return engine.core.load().counters["check_rounds"]


def reports(engine, kind):
    return [each for each in engine.reports if isinstance(each, kind)]


async def eventually(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


async def test_answers_and_counts_are_the_same_although_the_canary_borrows_a_slot(start):
    results = []
    for interval_s in (0, 1):
        engine = await start(interval_s)
        ids = [engine.submit([100 + n] * 9, PENALIZED, max_tokens=40) for n in range(2)]
        tokens = [await engine.finish(id) for id in ids]
        results.append((tokens, engine.core.load().counters["step_tokens"]))
    assert results[0] == results[1]
    assert rounds(engine) > 3 and not reports(engine, Corrupt | Note)


async def test_a_canary_leaves_an_injected_fault_for_the_next_request(start):
    engine = await start()
    for kind in ("nan", "oom"):
        engine.core.context.faults.arm(kind)
        await eventually(lambda after=rounds(engine): rounds(engine) > after + 1)  # noqa: B008
        id = engine.submit([7] * 40)
        await engine.until(lambda id=id: engine.of(id, Failed))
    assert not reports(engine, Corrupt | Note)


@pytest.mark.parametrize(
    ("kind", "seed", "words"),
    [
        ("miscompute", 1, "canary is off"),
        ("flip_weight", 2, "weights have changed"),
        ("flip_kv", 3, "cached block"),
    ],
)
async def test_a_fault_is_a_verdict_after_which_no_step_runs(start, kind, seed, words):
    engine = await start()
    engine.submit([7] * 40, max_tokens=900)
    await eventually(lambda: engine.core.load().counters["kv_blocks_used"] > 3)
    engine.core.context.faults.arm(kind, seed)
    await eventually(lambda: reports(engine, Corrupt))
    steps = engine.status_report().steps
    await asyncio.sleep(0.05)
    [verdict] = reports(engine, Corrupt)
    assert verdict.member == "decode-0" and words in verdict.detail
    assert engine.status_report().steps == steps


@pytest.fixture
async def cached(start, monkeypatch):
    """An engine with no round due, whose cache holds the blocks of one prompt."""
    monkeypatch.setattr(Schedule, "busy_s", 3600.0)
    monkeypatch.setattr(Schedule, "idle_s", 3600.0)
    engine = await start()
    await engine.generate([7] * 100, max_tokens=2)
    await eventually(lambda: len(engine.core._scheduler.pool.committed()) == 6)
    return engine


async def spoil(engine, block):
    worker = engine.core._model_worker
    size = len(await worker.worker.run(lambda: worker.runner.read_kv([block], 0, 16)))
    nan = memoryview(bytearray(b"\xff") * size)
    await worker.worker.run(lambda: worker.runner.write_kv([block], 0, 16, nan))


@pytest.mark.parametrize("spec", ["cpu", "card"], indirect=True)
async def test_a_damaged_block_that_gives_nan_is_a_verdict_before_it_leaves_the_cache(cached):
    await spoil(cached, block := cached.core._scheduler.pool.committed()[2])
    cached.submit([7] * 100)
    await eventually(lambda: reports(cached, Corrupt))
    assert reports(cached, Corrupt)[0].detail == f"its cached block {block} has changed"


@pytest.mark.parametrize("spec", ["cpu"], indirect=True)
async def test_a_round_covers_all_used_blocks_and_the_others_in_turn(cached, monkeypatch):
    scrubber, pool = cached.core._checked.blocks, cached.core._scheduler.pool
    monkeypatch.setattr("actors.engine_core.integrity.blocks.PIECE_S", 1e-9)
    monkeypatch.setattr("actors.engine_core.integrity.blocks._FEWEST_BLOCKS", 1)
    scrubber._piece["kv"] = 1

    async def finds_damage():
        return any([finding async for finding in scrubber.scrub()])

    await spoil(cached, sorted(pool.committed())[4])
    assert await finds_damage()
    assert [await finds_damage() for _ in range(6)] == [False] * 4 + [True, False]


@pytest.mark.parametrize("spec", ["cpu"], indirect=True)
async def test_a_successor_would_doubt_the_blocks_until_a_round_has_passed(cached):
    def doubted():
        index = memoryview(bytearray(cached.core._commits._indexes["kv"]))
        (successor := KeptPool(64)).inherit(index)
        return len(successor.doubted)

    assert doubted() == 6
    cached.core._checks._fall_due()
    await eventually(lambda: rounds(cached))
    assert doubted() == 0


@pytest.mark.parametrize("spec", ["cpu"], indirect=True)
async def test_with_neither_a_keeper_nor_checks_no_checksum_is_taken(start):
    engine = await start(interval_s=0)
    await engine.generate([7] * 100, max_tokens=8)
    assert engine.core._scheduler.pool.committed() == []
