"""Quantized mixtures of experts, from a checkpoint's files to log-probabilities."""

import pytest
import torch
from torch.nn.functional import silu

from bench.checkpoints.awq import write_awq
from bench.checkpoints.experts import qwen3_5_moe, qwen3_moe, qwen3_vl_moe
from bench.checkpoints.gptq import read_tensors, write_gptq
from bench.checkpoints.w8a8 import write_modelslim
from npu.batch import Steps
from npu.config.spec import read_spec
from npu.runner.dry_run import check_tensors
from npu.runner.language import LanguageRunner
from tests.npu.backends.test_conformance_of_models import ASCEND, logprobs, on_both
from tests.npu.models.test_experts import TOKENS, scores
from tests.oracle import Oracle
from tests.w8a8_oracle import W8A8Oracle, assert_rounds_alike, by_role

WEIGHT_ONLY = {
    "GPTQ-Int4": lambda *folders: write_gptq(*folders, bits=4, sym=True),
    "GPTQ-Int8 with desc_act": lambda *folders: write_gptq(*folders, desc_act=True),
    "AWQ": write_awq,
}


class ExpertsOracle(W8A8Oracle):
    """transformers holds a layer's experts in one module, where they have no projections."""

    def __init__(self, source, quantized, kind):
        super().__init__(source, quantized)
        self._stored, self._kind = read_tensors(quantized), kind
        for name, module in self.model.named_modules():
            if name.endswith(".experts"):
                module.forward = lambda *step, name=name: self._experts(name, *step)

    def _experts(self, name, x, chosen, weights):
        total = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            gate, up, down = (
                self._of(f"{name}.{expert}.{n}_proj.") for n in ("gate", "up", "down")
            )
            total += down(silu(gate(x)) * up(x)) * (weights * (chosen == expert)).sum(1, True)
        return total

    def _of(self, prefix):
        own = {k.removeprefix(prefix): v for k, v in self._stored.items() if k.startswith(prefix)}
        return self._product(own, self._kind, 1)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return qwen3_moe(tmp_path_factory.mktemp("qwen3-moe"))


def expected_scores(oracle):
    return oracle.logprobs(TOKENS)[range(len(TOKENS) - 1), TOKENS[1:]].tolist()


@pytest.mark.parametrize("form", WEIGHT_ONLY)
def test_weight_only_experts_are_the_floats_that_they_stand_for(form, source, tmp_path):
    quantized, floats = WEIGHT_ONLY[form](source, tmp_path)
    check_tensors(spec := read_spec(quantized, "float32"))
    expected = expected_scores(Oracle(floats))
    for backend in ("reference", "auto"):
        assert scores(spec, backend) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("build", "kind"),
    [(qwen3_moe, "W8A8"), (qwen3_5_moe, "W8A8_DYNAMIC")],
    ids=["static", "dynamic"],
)
def test_w8a8_experts_do_the_documented_arithmetic(build, kind, tmp_path):
    source = build(tmp_path / "source", layout="apart")
    quantized = write_modelslim(source, tmp_path, by_role(expert=kind, rest="FLOAT"))
    check_tensors(spec := read_spec(quantized, "float32"))
    expected = expected_scores(ExpertsOracle(source, quantized, kind))
    for backend in ("reference", "auto"):
        assert_rounds_alike(scores(spec, backend), expected)


@pytest.mark.parametrize(
    ("subject", "build", "form"),
    [
        (ASCEND[0], qwen3_vl_moe, None),
        (ASCEND[1], qwen3_5_moe, None),
        (ASCEND[0], qwen3_moe, "GPTQ-Int4"),
        *((each, qwen3_moe, "AWQ") for each in ("ascend-device", "cuda-device")),
        pytest.param("cuda-interpreted", qwen3_moe, "AWQ", marks=pytest.mark.heavy),
    ],
)
def test_a_card_has_the_cpus_logprobs(subject, build, form, tmp_path, monkeypatch):
    folder = build(tmp_path / "source")
    folder = WEIGHT_ONLY[form](folder, tmp_path)[0] if form else folder
    options = {"num_blocks": 4, "steps": Steps(max_tokens=16)}
    expected, actual = map(
        logprobs, on_both(subject, monkeypatch, LanguageRunner, folder, **options)
    )
    assert actual == pytest.approx(expected, abs=0.05)
