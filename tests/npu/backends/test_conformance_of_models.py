"""A whole model on each accelerator's own operators, from the self-test on, against the CPU."""

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from bench.checkpoints.builders import qwen2, qwen2_5_vl
from bench.checkpoints.gptq import write_gptq
from npu.backends import opening
from npu.batch import Batch, Chunk, Sampling, Scoring, Steps
from npu.config.spec import read_spec
from npu.runner.language import LanguageRunner
from npu.runner.vision import VisionRunner
from tests.npu.backends import subjects
from tests.npu.images import embeddings_of
from tests.oracle import noise

PROMPT = list(range(7, 19))
GPTQ = {
    "v1 in groups": {"format": "gptq", "group_size": 32, "sym": True},
    "v2 with desc_act": {"format": "gptq_v2", "group_size": 64, "desc_act": True},
    "per channel": {"group_size": -1},
}
ASCEND = [subject for subject in subjects.ACCELERATORS if subject.startswith("ascend")]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return qwen2_5_vl(tmp_path_factory.mktemp("qwen2.5-vl"))


def on_both(subject, monkeypatch, runner, folder, **options):
    backend, spec = subjects.build(subject, "float16"), read_spec(folder, "float16")
    on_cpu = runner(spec, tick=len, **options)
    monkeypatch.setattr(opening, "open_backend", lambda *_: backend)
    kind = "npu" if subject in ASCEND else "cuda"
    spec = replace(spec, device=kind, on_self_test_failure="refuse")
    return on_cpu, runner(spec, tick=len, **options)


def logprobs(runner):
    """Of the prompt's tokens: from a first chunk, and then from two decode steps."""
    scorings = []
    for start, end in [(0, 9), (9, 10), (10, 11)]:
        scorings.append(Scoring(PROMPT[start + 1 : end + 1]))
        runner.step([Chunk(PROMPT[start:end], start, [1], Sampling(), scoring=scorings[-1])])
    return [score.logprob for scoring in scorings for score in scoring.scores]


@pytest.mark.parametrize(
    ("subject", "form"),
    [
        *((subject, form) for subject in (*ASCEND, "cuda-device") for form in GPTQ),
        ("cuda-interpreted", "v1 in groups"),
    ],
)
@pytest.mark.heavy
def test_a_gptq_checkpoint_has_the_cpus_logprobs(subject, form, source, tmp_path, monkeypatch):
    folder, _ = write_gptq(source, tmp_path, **GPTQ[form])
    options = {"num_blocks": 4, "steps": Steps(max_tokens=16)}
    expected, actual = map(
        logprobs, on_both(subject, monkeypatch, LanguageRunner, folder, **options)
    )
    assert len(actual) == len(PROMPT) - 1
    assert actual == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("subject", ["plain", "cuda-interpreted", "cuda-device"])
@pytest.mark.heavy
def test_a_bfloat16_qwen2_whose_sums_overflow_float16_runs_in_it(subject, tmp_path, monkeypatch):
    """As on a V100. The residual stream reaches 10**5 and more, and so do attention's scores."""
    folder = qwen2(tmp_path)
    for file in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        for name, tensor in tensors.items():
            if name.endswith("mlp.down_proj.weight"):
                tensor *= 30_000 / tensor.abs().max()
            elif name.endswith("mlp.up_proj.weight"):
                tensor *= 4
            elif name.endswith(("0.self_attn.q_proj.bias", "0.self_attn.k_proj.bias")):
                tensor.fill_(200)
        save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, file)
    options = {"num_blocks": 4, "steps": Steps(max_tokens=16)}
    on_cpu, on_card = on_both(subject, monkeypatch, LanguageRunner, folder, **options)
    assert on_cpu._forward(Batch.of([Chunk(PROMPT, 0, [0])]), None, [0]).abs().max() > 100_000
    assert logprobs(on_card) == pytest.approx(logprobs(on_cpu), abs=0.02)


@pytest.mark.parametrize("subject", [*ASCEND, "cuda-interpreted", "cuda-device"])
def test_an_image_has_the_cpus_embeddings(subject, source, monkeypatch):
    runners = on_both(subject, monkeypatch, VisionRunner, source)
    expected, actual = (
        np.frombuffer(embeddings_of(each, noise(140, 56)), np.float16) for each in runners
    )
    assert np.abs(actual - expected).max() <= 0.01 * np.abs(expected).max()
