"""model.quantization = "int4" gives a card's 4-bit kernels the weights that the CPU gets."""

import pytest
import torch
from msgspec.structs import replace

from bench.checkpoints.builders import qwen2
from npu.backends import opening
from npu.batch import Chunk, Scoring
from npu.config import footprint
from npu.config.spec import read_spec
from npu.distributed.shard import Shard
from npu.runner import language
from tests.npu.backends import subjects
from tests.npu.quantization.test_gptq import TOKENS


def scores(runner):
    scoring = Scoring(TOKENS[1:9])
    runner.step([Chunk(TOKENS[:8], 0, [1], scoring=scoring)])
    return [score.logprob for score in scoring.scores]


@pytest.mark.parametrize("subject", [each for each in subjects.ACCELERATORS if each != "plain"])
def test_a_card_answers_as_the_cpu_does_from_weights_in_4_bits(subject, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    backend = subjects.build(subject, "float16")
    folder = qwen2(tmp_path / "model", dtype=torch.float16, num_hidden_layers=1)
    spec = replace(read_spec(folder), quantize_at_load="int4")
    options = {"num_blocks": 2, "tick": len}
    expected = scores(language.LanguageRunner(spec, backend="reference", **options))

    monkeypatch.setattr(opening, "open_backend", lambda *_: backend)
    monkeypatch.setattr(opening, "self_test", lambda *_: ())
    spec = replace(spec, device="npu" if "ascend" in subject else "cuda")
    runner = language.LanguageRunner(spec, **options)
    assert scores(runner) == pytest.approx(expected, abs=0.02)
    held = sum(each.nbytes for _, tensors in runner.store for each in tensors.values())
    assert 0.9 < held / footprint.language_weights(spec, Shard.of(spec)).total <= 1
