"""How the real models divide among ranks, and that each rank's part builds as it was planned."""

from pathlib import Path

import pytest

from bench.checkpoints.builders import FAMILIES
from bench.checkpoints.gptq import write_gptq
from npu.backends.choice import choose_backend
from npu.backends.reference import ReferenceBackend
from npu.config import footprint
from npu.config.spec import ModelError, read_spec
from npu.distributed.shard import Shard, workable_sizes
from npu.models.decoder import Decoder
from npu.runner.vision import build_tower
from npu.weights.loader import Checkpoint
from tests.npu.shapes_only import ShapesOnly
from tests.published import CONFIGS, GPTQ, write_config

B7, B72, B32, B1, B8, B27, B35 = CONFIGS


@pytest.fixture
def spec_of(tmp_path):
    return lambda name, **changes: read_spec(write_config(tmp_path, name, **changes))


def shards(spec, size):
    return [Shard.of(spec, rank, size) for rank in range(size)]


@pytest.mark.parametrize("name", CONFIGS)
def test_the_ranks_cover_the_model_once_and_each_has_its_queries_keys(spec_of, name):
    spec = spec_of(name, vocab_size=1003)
    text = spec.text
    for size in workable_sizes(spec):
        parts = shards(spec, size)
        for field in ("heads", "intermediate", "vocab"):
            joined = [index for part in parts for index in getattr(part, field)]
            assert joined == list(range(getattr(text, field)))
        for part in parts:
            needed = {head * text.kv_heads // text.heads for head in part.heads}
            assert set(part.kv_heads) == needed
            assert len(part.vocab) <= len(parts[0].vocab)


def test_groups_that_the_ranks_do_not_divide_are_dealt_out_whole(spec_of):
    parts = shards(spec_of(B72, quantization_config=GPTQ), 4)
    assert [len(part.intermediate) / 128 for part in parts] == [58, 58, 58, 57]


@pytest.mark.parametrize(
    ("name", "changes", "size", "complaint"),
    [
        (B7, {}, 8, "28 attention heads; sizes that work: 1, 2, 4, 28$"),
        (B7, {}, 7, "4 KV heads"),
        (B32, {"intermediate_size": 384}, 4, "3 parts.*: 1, 2$"),
    ],
)
def test_a_size_that_does_not_work_is_refused(spec_of, name, changes, size, complaint):
    with pytest.raises(ModelError, match=complaint):
        Shard.of(spec_of(name, **changes), 0, size)


@pytest.mark.parametrize(
    ("name", "changes", "size", "gib"),
    [
        (B7, {}, 1, 14.2),
        (B7, {}, 2, 14.2),
        (B72, {}, 4, 135.4),
        (B72, {"quantization_config": GPTQ}, 4, 72.7),
        (B32, {}, 2, 33.1),
        (B1, {"tie_word_embeddings": False}, 1, 2.8),
        (B8, {}, 1, 15.3),
        (B27, {}, 2, 32.6),
        (B35, {}, 2, 64.6),
    ],
)
def test_a_real_shape_builds_on_the_meta_device_at_its_planned_size(
    spec_of, name, changes, size, gib
):
    spec = spec_of(name, **changes)
    parts = shards(spec, size)
    planned = [footprint.language_weights(spec, shard).total for shard in parts]
    assert sum(planned) / 2**30 == pytest.approx(gib, abs=0.05)
    for shard in {parts[0], parts[-1]}:
        weights = ShapesOnly(spec)
        decoder = Decoder(spec, shard, weights, ReferenceBackend(len))
        assert decoder.head.outputs == len(shard.vocab)
        assert weights.bytes_read == pytest.approx(planned[shard.rank], rel=1e-3)


@pytest.mark.parametrize("name", [B7, B72, B8, B27])
def test_a_real_tower_builds_on_the_meta_device_at_its_planned_size(spec_of, name):
    weights = ShapesOnly(spec := spec_of(name))
    build_tower(spec, weights, ReferenceBackend(len))
    assert weights.bytes_read == footprint.vision_weights(spec).total


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_plan_knows_which_weights_are_shared_with_other_processes(tmp_path, quantized, dtype):
    folder = FAMILIES["qwen3"](tmp_path / "floats")
    if quantized:
        folder, _ = write_gptq(folder, tmp_path, format="gptq_v2")
    spec = read_spec(folder, dtype)
    for shard in [Shard.of(spec), *shards(spec, 2)]:
        backend = choose_backend("auto", dtype, len)
        Decoder(spec, shard, Checkpoint(spec, len), backend)
        held = [each for key, own in backend.store if "norm" not in key for each in own.values()]
        views = [each.nbytes for each in held if _is_in_a_file(each)]
        planned = footprint.language_weights(spec, shard, isinstance(backend, ReferenceBackend))
        assert planned.mapped == sum(views)


def _is_in_a_file(tensor):
    lines = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
    spans = (line[0].split("-") for line in lines if line[-1].endswith(".safetensors"))
    return any(int(start, 16) <= tensor.data_ptr() < int(end, 16) for start, end in spans)
