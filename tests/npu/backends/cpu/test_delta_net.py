"""What the CPU's gated delta net promises beyond the conformance suite, in every build."""

from itertools import pairwise

import pytest
import torch

from npu.batch import StatePages
from npu.runner.state_cache import StateMetadata
from tests.npu.backends.conformance import REFERENCE, assert_close
from tests.npu.backends.cpu.builds import native as native
from tests.npu.backends.test_delta_net import ODD, PAGES, REAL, Layer


@pytest.mark.parametrize("shape", [ODD, REAL])
def test_no_bit_on_the_cpu_depends_on_the_batch_or_on_the_chunks(native, shape):
    layer = Layer(native("bfloat16"), shape)
    x, other = torch.randn(2, 40, sum(shape.widths))
    whole = layer.step(x, [40], StatePages([0], [3], [(16, 4)]))
    assert_close(whole, Layer(REFERENCE, shape).step(x, [40], StatePages([0], [3])), "float32")
    parts, source = [], 0
    for target, (start, end) in enumerate(pairwise([0, 1, 3, 17, 18, 40]), 5):
        beside = StatePages([1, source], [10, target])
        parts.append(layer.step(torch.cat([other[:7], x[start:end]]), [7, end - start], beside)[7:])
        source = target
    assert torch.equal(torch.cat(parts), whole)
    assert torch.equal(layer.states[[7, 9]], layer.states[[4, 3]])


def test_the_cpus_kernel_refuses_what_would_take_it_out_of_bounds(native):
    layer = Layer(native("float32"), ODD)
    x, out = torch.zeros(2, sum(ODD.widths)), torch.zeros(2, ODD.widths[2])
    metadata = StateMetadata([2], PAGES, layer.backend.upload)
    with pytest.raises(ValueError, match="outside the 12"):
        metadata.load([2], StatePages([0], [PAGES]))
    with pytest.raises(ValueError, match="outside the cache"):
        layer.backend.delta_net(x, layer.weights, layer.states[:5], metadata, out)
    with pytest.raises(ValueError, match="table has the wrong shape"):
        layer.backend.delta_net(x[:1], layer.weights, layer.states, metadata, out[:1])
    with pytest.raises(ValueError, match="do not match"):
        wrong = layer.weights._replace(norm=torch.ones(14))
        layer.backend.delta_net(x, wrong, layer.states, metadata, out)
