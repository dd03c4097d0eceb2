import random

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from npu.batch import Chunk, Sampling
from npu.config.spec import read_spec
from npu.models.idefics3.processor import Idefics3Images
from npu.multimodal import resize
from npu.runner.language import LanguageRunner
from npu.runner.vision import VisionRunner
from tests.npu.images import embeddings_of

OPTIONS = [
    {},
    {"size": {"longest_edge": 48}},
    {"size": {"longest_edge": 101}, "resample": 2, "image_mean": [0.1, 0.2, 0.3]},
    {"size": {"longest_edge": 288}},
    {"do_image_splitting": False, "do_normalize": False},
    {"do_image_splitting": False, "do_resize": False},
]


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_the_layout_is_the_processors_for_any_size(tiny_idefics, options):
    spec = read_spec(tiny_idefics, processor=options)
    runner = VisionRunner(spec, tick=len)
    processor = AutoProcessor.from_pretrained(tiny_idefics, **options)
    rng = random.Random(0)
    sizes = [(1, 1), (1, 5000), (5000, 1), (3, 2), (2, 3), (3, 1), (144, 49), (97, 288), (48, 48)]
    sizes += [(rng.randint(1, 300), rng.randint(1, 300)) for _ in range(25)]
    for size in sizes:
        layout = runner.layout(*size)
        image = Image.new("RGB", size)
        (expected,) = processor(
            text="<image>", images=[image], input_data_format="channels_last"
        ).input_ids
        assert list(layout.tokens) == list(expected), size
        covered = [at for start, length in layout.spans for at in range(start, start + length)]
        assert covered == [at for at, token in enumerate(expected) if token == 49190]
        assert layout.rows <= spec.max_image_rows == runner.layout(1, 1).rows
    for size in sizes[:6]:
        rows = runner.layout(*size).rows
        assert len(embeddings_of(runner, noise(*size))) == rows * spec.embedding_bytes_per_token


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_the_pixels_are_exactly_the_processors(tiny_idefics, options):
    spec = read_spec(tiny_idefics, processor=options)
    images = Idefics3Images(spec, spec.vision, tick=len)
    processor = AutoProcessor.from_pretrained(tiny_idefics, **options).image_processor
    for size in [(1, 1), (1, 900), (900, 2), (48, 48), (49, 48), (200, 117), (97, 288), (701, 500)]:
        image = noise(*size)
        (expected,) = processor([image], input_data_format="channels_last")["pixel_values"]
        assert np.array_equal(images.pixels(image, spec.vision.resolution), expected), size


@pytest.mark.parametrize(
    ("backend", "options"), [("reference", {}), *(("auto", each) for each in OPTIONS)], ids=str
)
def test_a_tiled_image_gives_transformers_answer(tiny_idefics, backend, options):
    spec, image = read_spec(tiny_idefics, processor=options), noise(200, 117)
    inputs = AutoProcessor.from_pretrained(tiny_idefics, **options)(
        text="<image>What is this?", images=[image], return_tensors="pt"
    )
    with torch.no_grad():
        logits = AutoModelForImageTextToText.from_pretrained(tiny_idefics)(**inputs).logits
    best = logits[0, -1].log_softmax(-1).max(0)

    vision = VisionRunner(spec, tick=len, backend=backend)
    vision.warm_up()
    data, size = embeddings_of(vision, image), 9 * spec.embedding_bytes_per_token
    spans = vision.layout(*image.size).spans
    embeddings = [(at, data[i * size : (i + 1) * size]) for i, (at, _) in enumerate(spans)]
    chunk = Chunk(inputs.input_ids[0].tolist(), 0, range(1, 32), Sampling(), embeddings)
    language = LanguageRunner(spec, num_blocks=32, tick=len, backend=backend)
    (draw,) = language.step([Chunk([5, 6, 7], 0, [0]), chunk])
    assert draw.token == best.indices
    assert draw.logprob == pytest.approx(best.values.item(), abs=1e-4)


def test_a_whole_number_serves_where_the_processor_wants_a_float(tiny_idefics):
    def embed(**options):
        spec = read_spec(tiny_idefics, processor=options)
        return embeddings_of(VisionRunner(spec, tick=len), noise(9, 9))

    assert embed(image_std=2) == embed(image_std=[2.0, 2.0, 2.0]) != embed()


def test_a_huge_image_is_resized_in_strips_to_the_same_pixels(tiny_idefics, monkeypatch):
    ticks, image = [], noise(700, 500)
    runner = VisionRunner(read_spec(tiny_idefics), tick=ticks.append)
    whole = embeddings_of(runner, image)
    resizes = ticks.count("resize")
    monkeypatch.setattr(resize, "_CALL_PIXELS", 100_000)
    ticks.clear()
    assert embeddings_of(runner, image) == whole
    assert ticks.count("resize") > resizes + 10
