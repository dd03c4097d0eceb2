"""What the CPU's kernels for a mixture of experts do beyond the conformance suite."""

import numpy as np
import pytest
import torch

from npu.config.parts.experts import Routing
from tests.npu.backends.cpu.builds import DTYPES
from tests.npu.backends.cpu.builds import native as native
from tests.npu.backends.test_experts import FORMATS, SOME, check, random_experts, random_step, run

WIDE = Routing(20, 6, True, range(20))


@pytest.mark.parametrize("form", ["floats", "4 bits with desc_act", "static W8A8"])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_a_row_has_the_same_bits_in_any_batch_however_the_work_is_cut(native, dtype, form):
    backend, step = native(dtype), random_step(WIDE, 100, shared=True)
    kernel = backend.prepare_experts(random_experts(WIDE, FORMATS[form]))
    whole = run(backend, kernel, step)
    for rows in (slice(0, 1), slice(99, 100), slice(3, 10), torch.randperm(100)[:33]):
        assert torch.equal(run(backend, kernel, [each[rows] for each in step]), whole[rows])
    ticks, backend.pace._flops_per_tick = [], 1e6
    backend.pace.tick = ticks.append
    assert torch.equal(run(backend, kernel, step), whole)
    assert len(ticks) >= 10


def test_float32_is_exact_to_its_rounding_and_no_rows_are_no_work(native):
    check(backend := native(), experts := random_experts(SOME), [1, 40], True, "float32")
    assert not len(run(backend, backend.prepare_experts(experts), random_step(SOME, 0)))


def test_experts_whose_tables_pack_differently_share_a_layer(native):
    forms = iter(list(FORMATS.values())[:6] * 2)
    check(native(), random_experts(SOME, lambda *shape: next(forms)(*shape)), [9])


def test_a_replay_routes_its_new_rows(native):
    backend, step, later = native(), random_step(SOME, 3, True), random_step(SOME, 3, True)
    kernel = backend.prepare_experts(random_experts(SOME))
    replay = backend.capture(lambda: kernel(*step))
    for tensor, values in zip(step, later, strict=True):
        tensor.copy_(values)
    replay(None)
    assert torch.equal(step[-1], run(backend, kernel, later))


def test_what_would_leave_its_memory_is_refused(native):
    backend, experts = native(), random_experts(SOME)
    x, logits, shared, out = random_step(SOME, 2, shared=True)
    kernel = backend.prepare_experts(experts)
    for step in (
        (x, logits, None, out),
        (x[:1], logits, shared, out),
        (x, logits, shared[:1], out),
    ):
        with pytest.raises(ValueError, match="wrong shape"):
            kernel(*step)
    for row, expert in ((2, 0), (-1, 0), (0, 3), (0, -2)):
        pairs = (*np.array([[row], [expert]], np.int32), np.ones(1, np.float32))
        arguments = (backend._layer(experts), x.numpy(), out.numpy(), pairs, 0, 1)
        with pytest.raises(ValueError, match="no such row or expert"):
            backend._run(backend._kernels.add_experts(*arguments))
