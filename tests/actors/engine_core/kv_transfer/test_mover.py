"""KV on its way from prefill's cache to decode's: what arrives, how soon, and what is left."""

from functools import partial

import pytest
from msgspec.structs import replace

from actors.planning.hand_over import HandOver
from actors.transfer.client import StoreError
from conf.schema import Conf, DecodeConf, ModelConf, PrefillConf
from npu.config.spec import read_spec
from supervisor.ipc.messages import Down
from tests.actors.engine_core.kv_transfer.in_memory import TICK_S, TRANSFER, World
from tests.published import write_config

STEP_S = 0.06
# One core's copy and checksum together. An AMD EPYC was measured at 6.8 GB/s.
COPY_BYTES_PER_S = 4e9


@pytest.fixture
def small(monkeypatch):
    options = {"room_tokens": 16, "chunk_tokens": 4, "staging_tokens": 8, "steps_s": (0.002, 0.003)}
    return partial(World, monkeypatch, **options)


@pytest.fixture
def real_size(monkeypatch, tmp_path):
    """The 72B on four cards and four more, with the plan's sizes and a busy decode."""
    model = replace(read_spec(write_config(tmp_path, "qwen2.5-vl-72b-tp4")), device="npu")
    conf = Conf(
        ModelConf("m"), prefill=PrefillConf(tensor_parallel=4), decode=DecodeConf(tensor_parallel=4)
    )
    kv_bytes, chunk, staged = HandOver.of(conf, model, None)
    sizes = kv_bytes // model.kv_bytes_per_token, chunk, staged * chunk
    byte_s = model.kv_head_bytes() / COPY_BYTES_PER_S
    return lambda prefill_s=0: World(monkeypatch, (4, 4), *sizes, (prefill_s, STEP_S), byte_s)


@pytest.mark.parametrize("into_the_step_s", [0.001, 0.015, 0.03, 0.045])
async def test_a_72b_prompt_that_was_computed_at_once_crosses_in_three_decode_steps(
    real_size, into_the_step_s
):
    world = real_size()
    sent, received = world.hand_over("1", 4096, computed=0)
    await world.until(lambda: world.ticks * TICK_S >= 2 * STEP_S + into_the_step_s)
    sent.sequence.computed, last_token = 4096, world.ticks
    sent.changed.set()
    await world.until(received.task.done)

    assert (world.ticks - last_token) * TICK_S <= 3 * STEP_S
    assert received.task.result() == "first"
    assert all(rank.writing_jobs <= 3 for rank in world.decode.ranks)
    await world.settle()
    assert world.has_all_of("1", 0, 4096)


async def test_a_busy_prefill_reads_a_whole_prompt_in_one_job(real_size):
    world = real_size(prefill_s=0.25)
    world.hand_over("1", 4096)
    await world.settle()
    assert [rank.reading_jobs for rank in world.prefill.ranks] == [1] * 4


async def test_many_short_prompts_share_the_staging_memory_and_so_one_step(real_size):
    world = real_size(prefill_s=0.25)
    requests = [world.hand_over(str(id), 20)[1] for id in range(64)]
    await world.until(lambda: all(each.task.done() for each in requests))
    assert world.ticks * TICK_S < 2 * 0.25


@pytest.mark.parametrize("sizes", [(1, 1), (4, 1), (1, 4), (2, 16), (16, 2)])
async def test_more_kv_than_the_store_and_the_staging_hold_crosses_whole(small, sizes):
    world = small(sizes)
    for id in "123":
        world.hand_over(id, 81, cached=int(id))
    await world.settle()
    assert all(world.has_all_of(id, int(id), 81) for id in "123")
    assert world.table.statistics()["leased_bytes"] == 0
    assert world.staging_is_free()


async def test_kv_crosses_while_prefill_runs_and_a_request_that_waits_holds_no_memory(small):
    world = small((1, 1))
    idle = [world.hand_over(id, 40, computed=0)[1] for id in "123"]
    sent, received = world.hand_over("4", 40, computed=30)
    await world.until(lambda: received.shipped == 8 and not received.working)
    assert not received.task.done() and not any(each.shipped for each in idle)

    sent.sequence.computed = 40
    sent.changed.set()
    await world.until(received.task.done)
    for task in world.tasks:
        task.cancel()


@pytest.mark.parametrize("end", ["aborted", "refused", "store died"])
async def test_a_hand_over_that_is_cut_short_at_any_moment_leaves_nothing_held(small, end):
    for moment in range(1, 24):
        world = small((2, 2), byte_s=TICK_S / 8)
        requests = world.hand_over("1", 200)
        await world.until(lambda: world.ticks == moment)  # noqa: B023
        tasks = [each.task for each in requests]
        if end == "aborted":
            for each in requests:
                each.cancel()
        for rank in world.ranks.values() if end == "store died" else ():
            rank.store.down(Down(TRANSFER, "transfer", "crashed", "killed"))
        world.table.release("1")
        await world.settle()

        assert all(task.cancelled() or isinstance(task.exception(), StoreError) for task in tasks)
        assert world.staging_is_free()
        assert end == "store died" or world.table.statistics()["leased_bytes"] == 0


async def test_nothing_is_written_to_the_blocks_of_a_request_after_its_abort(small):
    world = small((1, 1), steps_s=(0, 0.05))
    sent, received = world.hand_over("1", 200)
    await world.until(lambda: received.shipped == 2)
    sent.cancel()
    received.cancel()
    world.table.release("1")
    await world.settle()
    assert world.decode.ranks[0].kv == {}


async def test_a_damaged_chunk_fails_its_request_and_is_never_written(small):
    world = small((1, 1), byte_s=TICK_S)
    sent, received = world.hand_over("1", 4)
    await world.until(sent.task.done)
    world.arena.fill(((0, 1),), memoryview(b"\xff"))
    await world.settle()
    assert "does not match its checksum" in str(received.task.exception())
    assert world.decode.ranks[0].kv == {} and world.staging_is_free()


async def test_a_write_that_runs_out_of_memory_fails_its_request_alone(small):
    world = small((1, 1))
    write_kv = (rank := world.decode.ranks[0]).write_kv

    def refuse_the_first(blocks, *rest):
        if blocks == ["1"]:
            raise MemoryError("the card is full")
        write_kv(blocks, *rest)

    rank.write_kv = refuse_the_first
    failing, _ = (world.hand_over(id, 40)[1] for id in "12")
    await world.until(failing.task.done)
    world.table.release("1")
    await world.settle()
    assert isinstance(failing.task.exception(), MemoryError)
    assert world.has_all_of("2", 0, 40) and world.staging_is_free()
