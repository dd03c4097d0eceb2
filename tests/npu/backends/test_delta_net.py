"""The gated delta net, attention's gate and the partial rotation on every back end."""

import math

import pytest
import torch

from npu.backends.delta_net import plain
from npu.backends.delta_net.weights import DeltaWeights
from npu.backends.opening import self_test
from npu.backends.self_test.checks import Shapes
from npu.batch import EMPTY_STATE, StatePages
from npu.config.cache_spec import RESERVED_PAGES, RecurrentState
from npu.runner.state_cache import StateMetadata
from tests.npu.backends import conformance, subjects
from tests.npu.backends.conformance import REFERENCE, assert_close, given, random

ODD, REAL = RecurrentState(2, 6, 22, 13, 4), RecurrentState(1, 2, 128, 128, 4)
PAGES = 12
NATIVE = [each for each in subjects.SUBJECTS if each not in subjects.ACCELERATORS]
SUBJECTS = [
    pytest.param(each, marks=[pytest.mark.heavy] if each.startswith("cuda") else [])
    for each in subjects.SUBJECTS
]


class Layer:
    """The same weights and pages on any back end. Pages 0 to 2 hold states, and the others NaN."""

    def __init__(self, backend, shape):
        torch.manual_seed(1)
        heads = shape.value_heads
        taps = torch.randn(shape.key_heads, shape.conv_width, shape.head_channels) / 2
        vectors = (
            taps,
            -torch.logspace(-3, 1, heads),
            torch.randn(heads),
            torch.rand(shape.value_dim),
        )
        self.backend, self.shape = backend, shape
        self.weights = DeltaWeights(shape, *map(backend.place, vectors), 1e-6)
        states = torch.randn(PAGES + RESERVED_PAGES, shape.key_heads, shape.head_floats)
        states[3:], states[PAGES] = math.nan, 0
        self.states = backend.place(states)

    def step(self, x, lengths, pages):
        backend = self.backend
        metadata = StateMetadata(lengths, PAGES, backend.upload)
        metadata.load(lengths, pages)
        out = backend.empty(len(x), self.shape.widths[2])
        return backend.delta_net(given(backend, x), self.weights, self.states, metadata, out)

    def pages(self):
        return self.states[:-1].cpu().flatten(1).clone()


def check(subject, shape, lengths, pages, x=None):
    dtype = "float16" if subject.startswith("ascend") else "float32"
    ours, theirs = Layer(subjects.build(subject, dtype), shape), Layer(REFERENCE, shape)
    x = random(dtype, sum(lengths), sum(shape.widths)) if x is None else x.half().float()
    before = ours.pages()
    assert_close(ours.step(x, lengths, pages), theirs.step(x, lengths, pages), dtype)
    written = pages.targets + [page for _, page in pages.within]
    assert_close(ours.pages()[written], theirs.pages()[written], "float32")
    others = [page for page in range(len(before)) if page not in written]
    assert torch.equal(ours.pages()[others].nan_to_num(7), before[others].nan_to_num(7))


@pytest.mark.parametrize("subject", SUBJECTS)
def test_a_mixed_step_leaves_its_states_and_snapshots_and_changes_no_other_page(subject):
    """Two sequences share a source, and the snapshots fall within the convolution's reach."""
    pages = StatePages([1, 1, EMPTY_STATE, 0, 2], [3, 4, 5, 6, 7], [(5, 8), (72, 9), (74, 10)])
    check(subject, ODD, [1, 1, 2, 70, 11], pages)


@pytest.mark.parametrize("subject", SUBJECTS)
def test_draft_tokens_each_leave_a_state_and_rows_that_pad_a_step_leave_none(subject):
    pages = StatePages([0, 2], [5, 8], [(0, 3), (1, 4), (3, 6), (4, 7)])
    check(subject, REAL, [3, 3, 1, 1], pages)


@pytest.mark.parametrize("subject", ["plain", *NATIVE])
def test_a_long_run_of_one_token_stays_exact(subject):
    """Equal keys with nothing forgotten are the worst case of the form that goes by blocks."""
    x = torch.randn(1, sum(ODD.widths)).repeat(130, 1)
    x[:, -12:-6], x[:, -6:] = 9, -9
    check(subject, ODD, [len(x)], StatePages([0], [3]), x)


def test_plain_torch_takes_a_long_prompt_and_a_large_batch_in_pieces(monkeypatch):
    monkeypatch.setattr(plain, "_TOKENS_AT_ONCE", 64)
    monkeypatch.setattr(plain, "_SEQUENCES_AT_ONCE", 2)
    check("plain", ODD, [1, 1, 1, 131, 131], StatePages([0, 1, 2, 0, 1], [3, 4, 5, 6, 7]))


@pytest.mark.parametrize("subject", SUBJECTS)
def test_attention_rotates_a_quarter_of_a_wide_head_and_is_gated(subject, monkeypatch):
    backend, whole = subjects.build(subject, "float16"), conformance.random_rotary
    monkeypatch.setattr(conformance, "random_rotary", lambda rows, width: whole(rows, width // 4))
    conformance.check_paged_attention(backend, "float16", (6, 1, 256), [(9, 10), (3, 21), (0, 2)])
    conformance.check_paged_attention(backend, "float16", (2, 2, 24), [(9, 10), (0, 1)])
    attended, gates = random("float16", 2, 9, 77) * 4
    backend.gate_attention(own := given(backend, attended), given(backend, gates))
    assert_close(own, attended * gates.sigmoid(), "float16")


@pytest.mark.parametrize("subject", NATIVE)
@pytest.mark.parametrize("operator", ["delta_net", "gate_attention"])
def test_the_self_test_replaces_an_operator_that_is_wrong(subject, operator, monkeypatch):
    backend, shapes = subjects.build(subject, "float32"), Shapes(2, 1, 32, 64, 64, state=ODD)
    assert operator in [each.operator for each in self_test(backend, shapes, "float32")]
    assert not backend.replaced
    monkeypatch.setattr(type(backend), operator, lambda self, x, *rest: rest[-1].zero_())
    assert any(each.failure for each in self_test(backend, shapes, "float32"))
    assert backend.replaced == (operator,)
