import asyncio
import mmap
import os
from dataclasses import replace

import pytest

from bench.scaling import Cost, Growth, Size, with_peak_mb
from bench.speed.side import Side
from bench.speed.stage import VISION_MODEL, Stage

USUAL = Cost(flops=1, cpu_s=2, wall_s=1, memory_mb=20)
LINEAR = Cost(flops=10, cpu_s=20, wall_s=10, memory_mb=200)


@pytest.mark.parametrize(
    ("field", "name"), [("cpu_s", "CPU time"), ("wall_s", "wall time"), ("memory_mb", "memory")]
)
def test_a_cost_that_outgrows_the_work_by_more_than_the_margin_is_named(field, name):
    def too_fast(factor):
        return Growth(USUAL, replace(LINEAR, **{field: getattr(LINEAR, field) * factor})).too_fast

    assert (too_fast(1.05), too_fast(1.15)) == ([], [name])


def test_a_usual_size_that_adds_no_memory_still_bounds_the_large_one():
    usual = replace(USUAL, memory_mb=0)
    assert Growth(usual, replace(LINEAR, memory_mb=40)).too_fast == []
    assert Growth(usual, replace(LINEAR, memory_mb=50)).too_fast == ["memory"]


def test_work_is_linear_in_requests_and_has_a_quadratic_part_in_tokens():
    spec = Stage.spec(VISION_MODEL)
    assert Size(160, tokens_out=16).flops(spec, 32) == 10 * Size(16, tokens_out=16).flops(spec, 32)
    attention = 2 * 30 * 576  # a multiply and an add, for each layer and each of the heads' values
    extra = Size().flops(spec, 8000) - 10 * Size().flops(spec, 800)
    assert extra == attention * (8000**2 - 10 * 800**2)


def test_ten_images_go_in_one_request_and_no_cache_could_take_one_for_another():
    [chat] = Size(images=10).chats(Side("unused", ""))
    *images, text = chat[-1]["content"]
    assert (len({image["image_url"]["url"] for image in images}), text["type"]) == (10, "text")


async def test_memory_that_is_given_back_before_the_end_counts_for_the_peak():
    async def borrow():
        with mmap.mmap(-1, 64 << 20, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE):
            await asyncio.sleep(0.2)

    _, peak_mb = await with_peak_mb([os.getpid()], borrow())
    assert 56 < peak_mb < 96
