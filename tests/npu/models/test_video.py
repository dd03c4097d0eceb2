"""Each family's sampling of a video, against what tests/video_oracle.py recorded."""

import json

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

from bench.checkpoints import builders
from npu.config.spec import read_spec
from npu.models.idefics3.video import in_words
from npu.models.positions import lag, positions
from npu.multimodal.video import Clip, VideoOptions
from npu.runner.vision import VisionRunner
from tests.npu.images import embeddings_of
from tests.oracle import noise
from tests.video_oracle import CLIPS, RECORD, SIZES, SMOLVLM2, digest

RECORDED = json.loads(RECORD.read_text())


@pytest.fixture(scope="module")
def smolvlm2():
    return snapshot_download(SMOLVLM2, allow_patterns=["*.json"])


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = builders.qwen2_5_vl(tmp_path_factory.mktemp("qwen"), tower={"tokens_per_second": 2})
    return read_spec(folder).vision


def test_smolvlm2_has_the_frames_and_the_words_of_transformers(smolvlm2, smolvlm):
    assert read_spec(smolvlm).vision.video is None
    sampling = read_spec(smolvlm2).vision.video
    assert sampling.sizes(853, 481, 3) == [(2048, 1154), (512, 512)]
    for case, expected in zip(CLIPS, RECORDED["smol_clips"], strict=True):
        pieces = sampling.pieces(clip := Clip(*case))
        text = "".join(each if isinstance(each, str) else "<image>" for each in pieces)
        assert digest([sampling.indices(clip), text]) == expected, case
    words = "thirteen", "forty", "two hundred", "one hundred and twenty-eight"
    assert tuple(map(in_words, (13, 40, 200, 128))) == words


def test_qwen_has_the_frames_times_and_sizes_of_transformers(qwen):
    for case, expected in zip(CLIPS, RECORDED["qwen_clips"], strict=True):
        clip = Clip(*case)
        times = [each.time for each in qwen.video.pieces(clip)]
        assert digest([qwen.video.indices(clip), times]) == expected, case
    for (*shape, context), expected in zip(SIZES, RECORDED["qwen_sizes"], strict=True):
        sampling = qwen.video.narrowed(VideoOptions(), qwen.resolution, context)
        assert sampling.sizes(*shape) == [tuple(expected)]


def test_a_videos_pairs_count_from_one_place_and_the_text_follows_the_latest():
    grids = [(1, 1, 2, 9)]
    expected = [(0, 0, 0), (1, 1, 1), (1, 1, 2), (10, 1, 1), (10, 1, 2), (11, 11, 11)]
    for start in range(6):
        assert list(positions(start, 6, grids)) == expected[start:]
    assert lag(grids) == 5 - 11


@torch.no_grad()
def test_a_smolvlm2_tile_need_not_be_whole_patches(smolvlm2, tmp_path):
    """As in SmolVLM2-2.2B, whose tile of 384 pixels has patches of 14."""
    shape = {"intermediate_size": 45, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.SmolVLMConfig(
        text_config={"model_type": "llama", "vocab_size": 49280, "hidden_size": 24, **shape},
        vision_config={"hidden_size": 36, "image_size": 55, "patch_size": 8, **shape},
        image_token_id=49190,
        pad_token_id=2,
        scale_factor=3,
    )
    (model := transformers.SmolVLMForConditionalGeneration(config).eval()).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(smolvlm2).save_pretrained(tmp_path)
    edges = {"size": {"longest_edge": 110}, "max_image_size": {"longest_edge": 55}}
    (processor := SmolVLMImageProcessorPil(**edges)).save_pretrained(tmp_path)
    pixels = processor([[image := noise(200, 90)]], return_tensors="pt").pixel_values
    expected = torch.cat([*model.get_image_features(pixels).pooler_output]).flatten()
    rows = embeddings_of(VisionRunner(read_spec(tmp_path), tick=len), image)
    torch.testing.assert_close(torch.frombuffer(rows, dtype=torch.float32), expected)
