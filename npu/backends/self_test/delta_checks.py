"""The self-test's inputs for the operators of a model with a gated delta net."""

from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from npu.backends.base import Backend
from npu.backends.delta_net.weights import DeltaWeights
from npu.backends.self_test.findings import Check
from npu.batch import EMPTY_STATE, StatePages
from npu.config.cache_spec import RESERVED_PAGES, RecurrentState
from npu.runner.state_cache import StateMetadata

if TYPE_CHECKING:
    from npu.backends.self_test.checks import Checks

_PAGES = 6
# Two sequences that decode, and a prompt that leaves a snapshot on its way.
_STEP = StatePages([1, 0, EMPTY_STATE], [4, 2, 3], [(5, 5)])


def by_name(checks: "Checks", prompt_rows: int) -> dict[str, Check]:
    if (shape := checks.shapes.state) is None:
        return {}
    return {
        "delta_net": partial(_delta_net, checks, shape, [1, 1, prompt_rows]),
        "gate_attention": partial(_gate_attention, checks),
    }


def _delta_net(
    checks: "Checks", shape: RecurrentState, lengths: list[int], backend: Backend
) -> Tensor:
    vectors = (
        checks.noise(shape.key_heads, shape.conv_width, shape.head_channels, seed=1) / 2,
        -torch.logspace(-3, 0, shape.value_heads),
        checks.noise(shape.value_heads, seed=2),
        1 + checks.noise(shape.value_dim, seed=3) / 4,
    )
    convolution, rates, biases, norm = map(backend.place, vectors)
    weights = DeltaWeights(shape, convolution, rates, biases, norm, 1e-6)
    states = torch.zeros(_PAGES + RESERVED_PAGES, shape.key_heads, shape.head_floats)
    states[:2] = checks.noise(*states[:2].shape, seed=4)
    states = backend.place(states)
    metadata = StateMetadata(lengths, _PAGES, backend.upload)
    metadata.load(lengths, _STEP)
    x = checks.input(backend, sum(lengths), sum(shape.widths))
    out = backend.delta_net(x, weights, states, metadata, backend.empty(len(x), shape.widths[2]))
    return checks.result(backend, out, states[:-1])


def _gate_attention(checks: "Checks", backend: Backend) -> Tensor:
    width = checks.shapes.heads * checks.shapes.head_dim
    attended, gates = (checks.input(backend, 3, width, seed=seed) for seed in (1, 2))
    backend.gate_attention(attended, gates)
    return checks.result(backend, attended)
