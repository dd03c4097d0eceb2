"""Qwen2.5-VL's images, tower and positions against transformers."""

import itertools
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from bench.checkpoints import builders
from npu.backends.reference import ReferenceBackend
from npu.batch import Chunk, Scoring
from npu.config.spec import ModelError, read_spec
from npu.models.positions import positions
from npu.models.qwen2_5_vl.bounds import PixelBounds
from npu.multimodal import resize
from npu.multimodal.layout import UnusableSize
from npu.multimodal.options import OptionError
from npu.runner.language import LanguageRunner
from npu.runner.progress import Pace
from npu.runner.vision import VisionRunner
from tests.npu.images import embeddings_of
from tests.oracle import Oracle, noise

PAD = builders.QWEN_TOKENS["image_pad"]
PUBLISHED = PixelBounds(28, 3136, 12845056)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return builders.qwen2_5_vl(tmp_path_factory.mktemp("qwen-vl"))


@pytest.fixture(scope="module")
def oracle(folder):
    return Oracle(folder)


def embed(runner, image, resolution=None):
    return torch.frombuffer(embeddings_of(runner, image, resolution), dtype=torch.float32).view(
        -1, 128
    )


@pytest.mark.parametrize("backend", ["reference", "auto"])
def test_embeddings_are_transformers_for_whole_partial_and_single_windows(folder, oracle, backend):
    runner = VisionRunner(read_spec(folder), tick=len, backend=backend)
    runner.warm_up()
    for size in [(224, 112), (300, 170), (26, 28), (1, 1), (2, 400), (639, 31), (500, 440)]:
        image = noise(*size)
        expected = oracle.embeddings(image)
        assert runner.layout(*size).rows == len(expected)
        torch.testing.assert_close(embed(runner, image), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("backend", ["reference", "auto"])
def test_a_batch_gives_each_image_its_own_rows_in_one_pass(folder, oracle, backend, monkeypatch):
    runner = VisionRunner(read_spec(folder), tick=len, backend=backend)
    images = [noise(*size) for size in [(300, 170), (26, 28), (224, 112), (639, 31)]]
    passes, attend = [], type(runner._backend).bidirectional
    monkeypatch.setattr(
        type(runner._backend),
        "bidirectional",
        lambda *args: passes.append(args[1]) or attend(*args),
    )
    batch = runner.embed([runner.pixels(image) for image in images])
    assert len(passes) == 2  # the layers that see a whole image, and those that see a window
    for rows, image in zip(batch, images, strict=True):
        actual = torch.frombuffer(rows, dtype=torch.float32).view(-1, 128)
        torch.testing.assert_close(actual, oracle.embeddings(image), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"max_pixels": 10_000, "resample": 2, "image_mean": [0.1, 0.2, 0.3], "image_std": 2.0},
        {"min_pixels": 90_000, "do_normalize": False, "rescale_factor": 0.01},
        {"do_rescale": False, "image_std": 100.0},
    ],
    ids=str,
)
def test_processor_options_mean_what_they_do_to_transformers(folder, options):
    runner, image = VisionRunner(read_spec(folder, processor=options), tick=len), noise(200, 117)
    expected = Oracle(folder, **options).embeddings(image)
    torch.testing.assert_close(embed(runner, image), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("renamed", [False, True])
def test_two_images_give_transformers_answer_under_both_names_and_in_any_chunks(tmp_path, renamed):
    folder = builders.qwen2_5_vl(tmp_path, renamed=renamed, nested=renamed)
    index = (folder / "model.safetensors.index.json").read_text()
    assert ('"model.visual.' in index, '"visual.' in index) == (renamed, not renamed)
    oracle, spec, images = Oracle(folder), read_spec(folder), [noise(140, 84), noise(60, 200)]
    tokens = oracle.prompt("这两张图片有什么不同。", images)
    expected = oracle.logprobs(tokens, images)[range(len(tokens) - 1), tokens[1:]]

    vision, language = VisionRunner(spec, tick=len), LanguageRunner(spec, num_blocks=16, tick=len)
    places = [at for at, token in enumerate(tokens) if token == PAD]
    rows = dict(zip(places, torch.cat([embed(vision, image) for image in images]), strict=True))
    first, second = (vision.layout(*image.size) for image in images)
    grids = [(places[0], *first.grid[1:]), (places[first.rows], *second.grid[1:])]
    for size in (1, 7, len(tokens)):
        got = []
        for start in range(0, len(tokens), size):
            part = range(start, min(start + size, len(tokens)))
            embeddings = [(at - start, rows[at].numpy().data) for at in part if at in rows]
            scoring = Scoring(tokens[start + 1 : part.stop + 1])
            chunk = Chunk(tokens[start : part.stop], start, range(16), None, embeddings)
            chunk.scoring, chunk.grids = scoring, grids
            language.step([chunk])
            got += [score.logprob for score in scoring.scores]
        assert got == pytest.approx(expected.tolist(), abs=1e-4)


def test_the_positions_of_any_range_are_transformers(oracle):
    rng = random.Random(0)
    for _ in range(50):
        kinds, grids = [], []
        for _ in range(rng.randint(1, 4)):
            kinds += [0] * rng.randint(bool(grids), 4)
            grids.append((len(kinds), rng.randint(1, 6), rng.randint(1, 6)))
            kinds += [1] * grids[-1][1] * grids[-1][2]
        kinds = torch.tensor([kinds + [0] * rng.randint(0, 4)])
        patches = torch.tensor([(1, 2 * rows, 2 * columns) for _, rows, columns in grids])
        expected, _ = oracle.model.model.get_rope_index(kinds, kinds, patches)
        expected = [tuple(each) for each in expected[:, 0].T.tolist()]
        cuts = sorted(rng.randint(0, len(expected)) for _ in range(6))
        for start, end in itertools.combinations([0, *cuts, len(expected)], 2):
            assert list(positions(start, end, grids)) == expected[start:end]


SIDES = st.integers(1, 60) | st.integers(1, 9000)
AREAS = st.integers(1, 5000) | st.integers(1, 13_000_000)


@settings(deadline=None)
@given(SIDES, SIDES, st.tuples(AREAS, AREAS).map(sorted))
def test_any_size_gets_the_processors_grid_or_its_refusal(width, height, areas):
    bounds = PixelBounds(28, *areas)
    try:
        expected = smart_resize(height, width, 28, *areas)
    except ValueError:
        with pytest.raises(UnusableSize, match=f"too thin at {width}x{height}"):
            bounds.grid(width, height)
    else:
        rows, columns = bounds.grid(width, height)
        assert (28 * rows, 28 * columns) == expected
        assert 1 <= rows * columns <= bounds.max_rows


@pytest.mark.parametrize("areas", [(1, 784), (3136, 3136), (3136, 50_000), (200_000, 200_000)])
def test_no_thin_or_tiny_image_has_more_rows_than_the_plan_allows_for(areas):
    bounds, thin = PixelBounds(28, *areas), range(1, 201)
    grids = (bounds.grid(short * ratio, short) for short in range(1, 90) for ratio in thin)
    most = max(rows * columns for rows, columns in grids)
    assert bounds.max_pixels // 784 < most <= bounds.max_rows


def test_the_published_bounds_allow_16384_rows(folder):
    spec = read_spec(folder)
    assert (spec.vision.resolution, spec.max_image_rows) == (PUBLISHED, 16384)
    assert PUBLISHED.grid(8000, 8000) == (128, 128)


@pytest.mark.parametrize(
    ("asked", "areas"),
    [
        ({"max_pixels": 50_000, "min_pixels": None}, (3136, 50_000)),
        ({"size": {"shortest_edge": 9000, "longest_edge": 50_000}}, (9000, 50_000)),
        ({"max_pixels": 784}, (784, 784)),
    ],
)
def test_a_request_may_narrow_the_bounds(asked, areas):
    assert PUBLISHED.narrowed(asked) == PixelBounds(28, *areas)


@pytest.mark.parametrize(
    ("asked", "complaint"),
    [
        ({"max_pixels": 12845057}, "max_pixels must be a whole number from 1 to 12845056"),
        ({"min_pixels": 0}, "min_pixels must be a whole number"),
        ({"max_pixels": True}, "max_pixels must be a whole number"),
        ({"min_pixels": 9000, "max_pixels": 5000}, "min_pixels must not exceed max_pixels"),
        ({"min_pixels": 12845056}, "min_pixels is so large.* allows 16384"),
        ({"fps": 2}, "fps cannot be set"),
    ],
)
def test_a_request_may_not_widen_the_bounds(asked, complaint):
    with pytest.raises(OptionError, match=f"^{complaint}"):
        PUBLISHED.narrowed(asked)


def test_the_operators_bound_wins_over_the_saved_one_under_either_name(folder):
    for options in ({"max_pixels": 50_000}, {"size": {"longest_edge": 50_000}}):
        assert read_spec(folder, processor=options).vision.resolution.max_pixels == 50_000


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"max_pixel": 5}, "max_pixel; nearest: model.processor.max_pixels"),
        ({"size": {"longest_edge": 512}}, "size.longest_edge: min_pixels is 3136.*area"),
        ({"min_pixels": 13_000_000}, "min_pixels: .*max_pixels is 12845056"),
        ({"max_pixels": 9000, "size": {"longest_edge": 9000}}, "size.longest_edge: is another"),
        ({"patch_size": 16}, "patch_size: must be 14"),
        ({"do_resize": False}, "do_resize"),
    ],
)
def test_an_unusable_processor_option_is_named(folder, options, complaint):
    with pytest.raises(ModelError, match=f"model.processor.{complaint}"):
        read_spec(folder, processor=options)


@pytest.mark.parametrize("resample", list(Image.Resampling))
def test_resizing_in_strips_gives_pillows_pixels(resample, monkeypatch):
    monkeypatch.setattr(resize, "_CALL_PIXELS", 20_000)
    sides = [(300, 200), (308, 196), (90, 400), (300, 56), (28, 900), (700, 28), (280, 420)]
    for before, after in itertools.permutations(sides, 2):
        image, ticks = noise(*before), []
        resized = resize.resize(image, *after, resample, ticks.append)
        assert resized.tobytes() == image.resize(after, resample).tobytes(), (before, after)
        assert len(ticks) > 4


def test_no_operation_between_two_ticks_grows_with_the_image(folder, oracle, monkeypatch):
    """Counts the rows that the back end is given between ticks, on a machine that seems slow."""
    monkeypatch.setattr("npu.runner.progress.Pace.rows_at_once", 128)
    monkeypatch.setattr("npu.models.qwen2_5_vl.vision.BAND", 32)
    monkeypatch.setattr(Pace, "slice_rows", lambda self, flops, multiple: multiple)
    rows = [0]
    runner = VisionRunner(read_spec(folder), tick=lambda _: rows.append(0), backend="reference")
    runner._backend.pace._flops_per_tick = 1
    for name in ("store_kv", "attend"):

        def counted(qkv, *rest, name=name):
            rows[-1] += len(qkv)
            getattr(ReferenceBackend, name)(runner._backend, qkv, *rest)

        monkeypatch.setattr(runner._backend, name, counted)
    image = noise(420, 400)
    torch.testing.assert_close(embed(runner, image), oracle.embeddings(image), atol=1e-4, rtol=0)
    assert max(rows) == 128 < 4 * runner.layout(*image.size).rows


@pytest.mark.parametrize("model", ["folder", "tiny_idefics"])
def test_the_spec_counts_the_towers_parameters(model, request):
    folder = request.getfixturevalue(model)
    spec, weights = read_spec(folder), Oracle(folder).model.named_parameters()
    count = sum(each.numel() for name, each in weights if name.startswith(spec.vision_tensors))
    assert spec.vision.parameters(spec.text.hidden) == count
