"""Qwen3-VL's tower, DeepStack, positions and video against transformers."""

import json

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file

from bench.checkpoints.builders import QWEN_TOKENS, edit_json
from bench.checkpoints.qwen3_vl import qwen3_vl
from npu.batch import Chunk, Scoring, Steps
from npu.config.spec import ModelError, read_spec
from npu.multimodal.video import Clip, VideoOptions
from npu.runner.dry_run import check_tensors
from npu.runner.language import LanguageRunner
from npu.runner.vision import VisionRunner
from tests.npu.backends import subjects
from tests.npu.backends.test_conformance_of_models import ASCEND, on_both
from tests.npu.images import embeddings_of
from tests.oracle import Oracle, noise
from tests.video_oracle import CLIPS, QWEN3_SIZES, RECORD, digest

RECORDED = json.loads(RECORD.read_text())
SMALL = {"min_pixels": 1024}
CARDS = [*ASCEND, "cuda-interpreted", "cuda-device"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return qwen3_vl(tmp_path_factory.mktemp("qwen3-vl"))


@pytest.fixture(scope="module")
def oracle(folder):
    return Oracle(folder, size={"shortest_edge": 1024, "longest_edge": 2**24})


@pytest.fixture(scope="module")
def spec(folder):
    return read_spec(folder, processor=SMALL)


def scores(language, oracle, images, size, dtype=torch.float32):
    """The prompt's log-probabilities in chunks of `size`, and those of transformers."""
    tokens = oracle.prompt("Why?", images)
    places = [at for at, token in enumerate(tokens) if token == QWEN_TOKENS["image_pad"]]
    embedded = torch.cat([oracle.embeddings(image) for image in images]).to(dtype)
    rows, grids, row = dict(zip(places, embedded, strict=True)), [], 0
    for image in images:
        grids.append((places[row], image.height // 32, image.width // 32))
        row += grids[-1][1] * grids[-1][2]
    got = []
    for start in range(0, len(tokens), size):
        part = range(start, min(start + size, len(tokens)))
        embeddings = [(at - start, rows[at].numpy().data) for at in part if at in rows]
        scoring = Scoring(tokens[start + 1 : part.stop + 1])
        own = tokens[start : part.stop]
        language.step([Chunk(own, start, range(8), None, embeddings, None, scoring, grids)])
        got += [score.logprob for score in scoring.scores]
    return got, oracle.logprobs(tokens, images)[range(len(tokens) - 1), tokens[1:]].tolist()


@pytest.mark.parametrize("backend", ["reference", "auto"])
def test_embeddings_are_transformers_whether_the_table_grows_or_shrinks(spec, oracle, backend):
    runner = VisionRunner(spec, tick=len, backend=backend)
    runner.warm_up()
    images = [noise(*size) for size in [(1, 1), (300, 170), (2, 400), (64, 96), (600, 480)]]
    batch = runner.embed([runner.pixels(image) for image in images])
    for rows, image in zip(batch, images, strict=True):
        expected = oracle.embeddings(image)
        assert expected.shape == (runner.layout(*image.size).rows, 4 * 128)
        assert rows.nbytes == len(expected) * spec.embedding_bytes_per_token
        actual = torch.frombuffer(rows, dtype=torch.float32).view(expected.shape)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("backend", ["reference", "auto"])
def test_two_images_give_transformers_answer_in_any_chunks(spec, oracle, backend):
    language = LanguageRunner(spec, num_blocks=8, tick=len, backend=backend)
    for size in (1, 7, 1000):
        got, expected = scores(language, oracle, [noise(160, 96), noise(64, 192)], size)
        assert got == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("subject", CARDS)
def test_a_cards_tower_has_the_cpus_embeddings(subject, folder, monkeypatch):
    runners = on_both(subject, monkeypatch, VisionRunner, folder)
    small = replace(read_spec(folder).vision.resolution, min_pixels=1024)
    expected, actual = (
        torch.frombuffer(embeddings_of(each, noise(160, 64), small), dtype=torch.float16)
        for each in runners
    )
    assert (actual - expected).abs().max() <= 0.01 * expected.abs().max()


@pytest.mark.parametrize("subject", [each for each in subjects.ACCELERATORS if each in CARDS])
def test_a_card_adds_deepstack_beside_its_fused_norms(subject, folder, oracle, monkeypatch):
    options = {"num_blocks": 8, "steps": Steps(max_tokens=64)}
    _, on_card = on_both(subject, monkeypatch, LanguageRunner, folder, **options)
    got, expected = scores(on_card, oracle, [noise(96, 64)], 64, torch.float16)
    assert got == pytest.approx(expected, abs=0.03)


def test_both_forms_of_the_config_are_one_model_with_every_tensor_counted(folder, spec, tmp_path):
    nested = read_spec(qwen3_vl(tmp_path, nested=True), processor=SMALL)
    assert (nested.text, nested.vision) == (spec.text, spec.vision)
    check_tensors(spec)
    tensors = (each for file in folder.glob("*.safetensors") for each in load_file(file).items())
    count = sum(tensor.numel() for name, tensor in tensors if ".visual." in name)
    assert spec.vision.parameters(spec.text.hidden) == count


@pytest.mark.parametrize("layers", [[2, 1], [4], [0, 1, 2, 3, 4]])
def test_a_deepstack_that_would_be_wrong_is_refused(folder, copy_of, layers):
    path = copy_of(folder) / "config.json"
    tower = json.loads(path.read_text())["vision_config"]
    edit_json(path, vision_config=tower | {"deepstack_visual_indexes": layers})
    with pytest.raises(ModelError, match=r"(?i)deepstack"):
        read_spec(path.parent)


def test_a_video_has_the_frames_times_and_sizes_of_transformers(folder):
    video = read_spec(folder).vision.video
    sampling = video.narrowed(VideoOptions(), video.bounds, 32768)
    for case, expected in zip(CLIPS, RECORDED["qwen3_clips"], strict=True):
        pieces = sampling.pieces(clip := Clip(*case))
        text = "".join(each if isinstance(each, str) else "<pair>" for each in pieces)
        assert digest([sampling.indices(clip), text]) == expected, case
    for (*shape, cap), expected in zip(QWEN3_SIZES, RECORDED["qwen3_sizes"], strict=True):
        assert replace(sampling, caps_frames=cap).sizes(*shape) == [tuple(expected)], shape


@pytest.mark.parametrize("context", [300, 4096, 16384])
def test_a_long_video_shrinks_to_fit_the_context_and_the_largest_image(spec, context):
    video = spec.vision.video
    for bounds in (video.bounds, video.bounds.low_detail()):
        sampling = video.narrowed(VideoOptions(), bounds, context)
        for clip in (Clip(30, 30), Clip(18_000, 30)):
            frames = len(sampling.indices(clip))
            [(width, height)] = sampling.sizes(3840, 2160, frames)
            assert width * height <= bounds.max_pixels
            assert -(-frames // 2) * (width * height // 32**2 + 12) <= 0.9 * context
