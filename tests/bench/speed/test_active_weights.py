"""The full-size random checkpoints load, and the benchmark counts their weights as published."""

import json

import pytest

from bench.checkpoints import full_size
from bench.speed.active_weights import active_weights
from npu.config.spec import read_spec
from npu.runner.dry_run import check_tensors


@pytest.mark.parametrize(("name", "billions"), [("moe-3b", 0.88), ("qwen3.5-2b", 1.88)])
def test_a_model_has_its_active_weights_and_a_narrow_one_loads(name, billions, tmp_path):
    config = full_size.CONFIGS[name]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert active_weights(read_spec(tmp_path)) / 1e9 == pytest.approx(billions, abs=0.005)
    narrow = {"num_hidden_layers": 4, "hidden_size": 32, "vocab_size": 512}
    check_tensors(full_size.write(tmp_path, config | narrow))
