"""A mixture of experts on every back end, against a loop over each row's experts."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import silu

from npu.backends.accelerator import Accelerator
from npu.backends.base import Norm, Projection
from npu.backends.cpu.builds import INSTRUCTION_SETS
from npu.backends.experts.base import Experts
from npu.backends.experts.grouped import Grouped
from npu.backends.opening import self_test
from npu.backends.self_test.checks import Shapes
from npu.backends.self_test.expert_checks import OPERATORS
from npu.config.parts.experts import Routing
from npu.config.spec import ModelError
from npu.quantization.matrices import FloatMatrix
from npu.quantization.methods import Scheme
from tests.npu.backends import conformance, subjects
from tests.npu.backends.ascend import stand_ins
from tests.npu.backends.conformance import at_load, given, random, random_w8a8, random_weight_only
from tests.npu.launches import Launches

HIDDEN, WIDTH = 128, 96
ALL, SOME = Routing(6, 2, True, range(6)), Routing(7, 3, False, range(2, 5))
SUBJECTS = ("reference", *subjects.SUBJECTS)
ASCEND = [each for each in SUBJECTS if each.startswith("ascend-2")]


def _floats(inputs, outputs):
    return FloatMatrix((torch.randn(outputs, inputs) / inputs**0.5).half())


def _grouped(bits, size, scattered=False):
    def make(inputs, outputs):
        places = torch.randperm(inputs) if scattered else torch.arange(inputs)
        return random_weight_only(inputs, outputs, places // size, bits)

    return make


FORMATS = {
    "floats": _floats,
    "int8 at load": lambda *shape: at_load(_floats(*shape).weight),
    "8 bits in groups": _grouped(8, 32),
    "4 bits in groups": _grouped(4, 32),
    "4 bits with desc_act": _grouped(4, 32, scattered=True),
    "4 bits in uneven groups": _grouped(4, 64),
    "dynamic W8A8": random_w8a8,
    "static W8A8": lambda *shape: random_w8a8(*shape, input_scale=0.05 + torch.rand(1).item() / 50),
    "W8A8 with a bias": lambda *shape: replace(random_w8a8(*shape), bias=torch.randn(shape[1]) / 4),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def build(subject, dtype="float16"):
    return conformance.REFERENCE if subject == "reference" else subjects.build(subject, dtype)


def random_experts(routing, make=_floats, residual=True):
    shapes = ((HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN))
    projections = (tuple(Projection.of(make(*each)) for _ in routing.own) for each in shapes)
    return Experts(None, routing, *projections, residual)


def random_step(routing, rows, shared=False):
    """x, logits without ties, the shared expert's output and the residual stream."""
    logits = torch.rand(rows, routing.experts + shared).argsort(dim=1) / 4 - 0.5
    x, of_shared, out = (random("bfloat16", rows, HIDDEN) for _ in range(3))
    return x, logits, of_shared if shared else None, out / 4


def expected(experts, x, logits, shared, out):
    routing = experts.routing
    total = out * experts.residual + (0 if shared is None else shared * logits[:, -1:].sigmoid())
    weights, chosen = logits[:, : routing.experts].softmax(1).topk(routing.top_k)
    weights /= weights.sum(1, keepdim=True) if routing.renormalize else 1
    for expert, *parts in zip(routing.own, experts.gate, experts.up, experts.down, strict=True):
        gate, up, down = (part.read().multiply for part in parts)
        total += down(silu(gate(x)) * up(x)) * (weights * (chosen == expert)).sum(1, keepdim=True)
    return total


def run(backend, kernel, step):
    return kernel(*(each if each is None else given(backend, each) for each in step)).cpu()


def check(backend, experts, row_counts, shared=False, dtype="float16"):
    kernel = backend.prepare_experts(experts)
    for rows in row_counts:
        step = random_step(experts.routing, rows, shared)
        wanted = expected(experts, *step)
        error = (run(backend, kernel, step) - wanted).abs().max()
        assert error <= conformance.BOUNDS[dtype] * wanted.abs().max()


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("subject", SUBJECTS)
def test_each_format_has_its_own_arithmetic(subject, form):
    # Rounding a product to 16 bits moves some of the next one's 8-bit inputs by a whole step.
    dtype = "bfloat16" if "W8A8" in form else "float16"
    # In 16 bits, the CPU rounds the inputs of 4-bit weights to bytes.
    backend = build(subject, "float32" if subject in INSTRUCTION_SETS else "float16")
    check(backend, random_experts(SOME, FORMATS[form]), [9], dtype=dtype)


@pytest.mark.parametrize(
    ("routing", "shared", "residual"),
    [(ALL, False, False), (SOME, True, False), (Routing(3, 2, True, range(2, 3)), True, True)],
)
@pytest.mark.parametrize("subject", SUBJECTS)
def test_a_rank_computes_its_own_experts_share_of_any_rows(subject, routing, shared, residual):
    check(build(subject), random_experts(routing, residual=residual), [1, 70], shared)


@pytest.mark.parametrize("subject", [each for each in SUBJECTS if each != "cuda-interpreted"])
@pytest.mark.parametrize("form", ["floats", "4 bits in groups", "dynamic W8A8"])
def test_bfloat16_is_within_its_rounding(subject, form):
    check(build(subject, "bfloat16"), random_experts(ALL, FORMATS[form]), [20], True, "bfloat16")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("subject", SUBJECTS)
def test_a_row_of_nan_stays_nan_and_harms_no_other(subject):
    backend, step = build(subject), random_step(SOME, 6, shared=True)
    kernel = backend.prepare_experts(random_experts(SOME))
    clean = run(backend, kernel, step)
    for tensor in step:
        tensor[0] = torch.nan
    result = run(backend, kernel, step)
    assert result[0].isnan().all()
    torch.testing.assert_close(result[1:], clean[1:], atol=4e-3, rtol=0)


@pytest.mark.parametrize("subject", SUBJECTS)
def test_a_norm_may_have_a_bias(subject):
    backend, x = build(subject), random("float16", 3, 75)
    for bias in (None, random("float16", 75)):
        norm = Norm(random("float16", 75), bias, 1e-2, is_rms=True)
        wanted = x * (x.square().mean(1, keepdim=True) + 1e-2).rsqrt() * norm.weight
        result = backend.normalize(given(backend, x), backend.hold_norm(norm), backend.empty(3, 75))
        conformance.assert_close(result, wanted if bias is None else wanted + bias, "float16")


@pytest.mark.parametrize("subject", ["plain", "cuda-interpreted", "cuda-device"])
def test_an_experts_output_may_exceed_float16_where_the_stream_is_float32(subject):
    backend, experts = build(subject), random_experts(ALL)
    large = tuple(Projection.of(FloatMatrix(each.read().weight * 1e5)) for each in experts.down)
    experts = replace(experts, down=large)
    x, logits, _, out = step = [each if each is None else 2 * each for each in random_step(ALL, 3)]
    wanted = expected(experts, *step)
    assert wanted.abs().max() > 100_000
    kernel = backend.prepare_experts(experts)
    result = kernel(given(backend, x), given(backend, logits), None, backend.place(out))
    conformance.assert_close(result, wanted, "float16")


@pytest.mark.heavy
@pytest.mark.parametrize("subject", ["cuda-interpreted", "cuda-device"])
def test_cudas_tiles_for_a_v100_and_for_many_pairs_give_the_same_results(subject):
    check(backend := build(subject), random_experts(SOME), [350])
    backend.card = replace(backend.card, capability=70)
    check(backend, random_experts(SOME, FORMATS["4 bits in uneven groups"]), [9])
    check(backend, random_experts(SOME, FORMATS["static W8A8"]), [9], dtype="bfloat16")


def test_experts_in_two_formats_are_refused():
    formats = iter([random_w8a8, *[_floats] * 17])
    with pytest.raises(ModelError, match="all of a layer's experts in one format"):
        build("plain").prepare_experts(random_experts(ALL, lambda *shape: next(formats)(*shape)))


@pytest.mark.parametrize(
    ("form", "launches"),
    [("floats", 8), ("int8 at load", 8), ("4 bits in groups", 8), ("dynamic W8A8", 10)],
)
@pytest.mark.parametrize("subject", ASCEND)
def test_ascends_launches_depend_on_neither_the_rows_nor_the_experts(subject, form, launches):
    backend = build(subject)
    for routing, rows in [(ALL, 1), (Routing(64, 8, True, range(16, 32)), 50)]:
        kernel = backend.prepare_experts(random_experts(routing, FORMATS[form], residual=False))
        step = [
            each if each is None else given(backend, each) for each in random_step(routing, rows)
        ]
        stand_ins.CALLS.clear()
        with Launches() as counted:
            kernel(*step)
        assert counted.count == launches
        assert Counter(stand_ins.CALLS)["npu_grouped_matmul"] == 2


SCHEMES = (Scheme(4, 32), Scheme(8), Scheme(8, 0, "dynamic"), Scheme(8, 0, "static"))
SHAPES = Shapes(2, 1, 64, HIDDEN, 64, routing=Routing(64, 4, True, range(16, 40)), expert_width=96)


def failures(backend, shapes=SHAPES, dtype="float16"):
    findings = [each for each in self_test(backend, shapes, dtype) if each.operator in OPERATORS]
    assert findings
    return {finding.operator: finding.failure for finding in findings if finding.failure}


@pytest.mark.parametrize(
    "subject",
    [
        pytest.param(each, marks=[pytest.mark.heavy] * (each == "cuda-interpreted"))
        for each in subjects.SUBJECTS
        if each != "plain"
    ],
)
def test_a_sound_back_end_passes_the_self_test(subject):
    assert failures(build(subject), replace(SHAPES, schemes=SCHEMES)) == {}


class _Shifted(Grouped):
    def pack(self, stack):
        return super().pack({name: each.roll(1, 0) for name, each in stack.items()})


plain = Accelerator
SLIPS = {
    "normalize": lambda self, x, norm, out: out.copy_(x * norm.weight),
    "route": lambda self, logits, routing: plain.route(
        self, logits, routing._replace(renormalize=False)
    ),
    "dispatch": lambda self, x, experts, routing: plain.dispatch(self, x, experts + 1, routing),
    "grouped": lambda self: _Shifted(self.place, self.dtype),
    "combine": lambda self, results, places, *rest: plain.combine(
        self, results, places.abs(), *rest
    ),
    "prepare_experts": lambda self, experts: plain.prepare_experts(
        self, replace(experts, gate=experts.up, up=experts.gate)
    ),
}


@pytest.mark.parametrize("operator", OPERATORS)
def test_a_likely_slip_in_any_operator_is_found_and_replaced(operator):
    slipped = type("Slipped", (Accelerator,), {operator: SLIPS[operator]})
    backend = slipped(torch.device("cpu"), "float16", len)
    assert list(failures(backend)) == [operator]
    assert failures(backend) == {}
