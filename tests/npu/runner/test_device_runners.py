"""An accelerator's path through the runners, in plain torch and float32, against the CPU's."""

import math

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from bench.checkpoints.builders import FAMILIES, VOCAB, qwen2_5_vl
from npu.backends import opening
from npu.backends.accelerator import Accelerator
from npu.batch import Chunk, LogitsConstraints, Sampling, Scoring, Steps
from npu.config.footprint import language_weights
from npu.config.spec import read_spec
from npu.distributed.shard import Shard
from npu.platform.errors import DeviceFault
from npu.runner import kv_cache
from npu.runner.kv_cache import DeviceKVCache
from npu.runner.language import LanguageRunner
from npu.runner.progress import Abandoned
from npu.runner.vision import VisionRunner
from tests.npu.images import embeddings_of
from tests.oracle import noise

PROMPT, BLOCKS = list(range(7, 77)), [9, 2, 7, 0, 4]
TOP = Sampling(top_logprobs=3)


class Padded(Accelerator):
    def page_width(self, head_dim):
        return head_dim + 8


@pytest.fixture
def both(monkeypatch):
    """Makes a runner for the CPU, and one for an accelerator whose cache pads its heads."""

    def make(runner, spec, **options):
        on_cpu = runner(spec, tick=len, **options)
        with monkeypatch.context() as patch:
            patch.setattr(
                opening, "open_backend", lambda *_: Padded(torch.device("cpu"), "float32", len)
            )
            return on_cpu, runner(replace(spec, device="cuda"), tick=len, **options)

    return make


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return read_spec(FAMILIES["qwen2"](tmp_path_factory.mktemp("qwen2")), "float32")


def flat(draws):
    return [x for draw in draws for pair in ((draw.token, draw.logprob), *draw.top) for x in pair]


@pytest.mark.parametrize(("family", "int8"), [("llama3", "int8"), ("qwen3", None)])
def test_draws_and_scores_are_the_cpus(both, tmp_path, monkeypatch, family, int8):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    spec = replace(
        read_spec(FAMILIES[family](tmp_path / "model"), "float32"), quantize_at_load=int8
    )
    results = []
    for runner in both(LanguageRunner, spec, num_blocks=10, steps=Steps(max_tokens=200)):
        runner.warm_up()
        assert runner.step([Chunk(PROMPT[:9], 0, BLOCKS)]) == []
        scoring = Scoring(PROMPT[10:], top_logprobs=2)
        chunks = [
            Chunk([5, 6], 0, [1], Sampling()),
            Chunk(PROMPT[9:], 9, BLOCKS, TOP, scoring=scoring),
        ]
        draws = runner.step(chunks) + runner.step([Chunk([3], len(PROMPT), BLOCKS, TOP)])
        results.append(flat(draws + scoring.scores))
    assert results[1] == pytest.approx(results[0], abs=1e-3)


@pytest.mark.parametrize("most_elements", [kv_cache._MOST_ELEMENTS, 1], ids=["whole", "by layer"])
def test_kv_crosses_between_a_card_and_the_cpu_head_by_head(both, spec, monkeypatch, most_elements):
    monkeypatch.setattr(kv_cache, "_MOST_ELEMENTS", most_elements)
    runners, elsewhere = both(LanguageRunner, spec, num_blocks=10), [1, 3, 5, 6, 8]
    for sender, receiver in (runners, runners[::-1]):
        sender.step([Chunk(PROMPT, 0, BLOCKS)])
        for heads in (range(1), range(1, 2)):
            for start, end in ((0, 21), (21, len(PROMPT))):
                data = sender.read_kv(BLOCKS, start, end, heads)
                receiver.write_kv(elsewhere, start, end, data, heads)
        expected = flat(sender.step([Chunk([3], len(PROMPT), BLOCKS, TOP)]))
        drawn = flat(receiver.step([Chunk([3], len(PROMPT), elsewhere, TOP)]))
        assert drawn == pytest.approx(expected, abs=1e-3)


def test_a_late_mask_or_nan_touches_its_own_draw_alone(both, spec):
    _, runner = both(LanguageRunner, spec, num_blocks=4)
    nan = np.full(spec.kv_bytes_per_token // 4, np.nan, np.float32)
    runner.write_kv([2], 0, 1, nan.view(np.uint8).data)
    late, masked, spoiled = runner.step(
        [
            Chunk([1], 0, [0], TOP, rules=LogitsConstraints([1], mask=lambda: None)),
            Chunk(
                [1],
                0,
                [1],
                TOP,
                rules=LogitsConstraints([1], mask=lambda: bytes([4]) + bytes(VOCAB // 8)),
            ),
            Chunk([1], 1, [2], Sampling(1.0, 0.5)),
        ]
    )
    assert late is None and masked.token == 2 and math.isnan(spoiled.logprob)


@pytest.mark.parametrize(
    "chunk",
    [
        Chunk([VOCAB], 0, [0]),
        Chunk([1], 0, [4]),
        Chunk([1], 16, [0]),
        Chunk([1], -1, [0]),
        Chunk([1], 0, [0], scoring=Scoring([VOCAB])),
        Chunk([1], 0, [0], Sampling(logit_bias={VOCAB: 1.0})),
        Chunk([1], 0, [0], TOP, rules=LogitsConstraints([VOCAB])),
    ],
    ids=["token", "block", "position", "negative start", "target", "bias", "last token"],
)
def test_a_bad_chunk_is_caught_on_the_host_and_does_not_end_the_process(both, spec, chunk):
    _, runner = both(LanguageRunner, spec, num_blocks=4)
    with pytest.raises((ValueError, IndexError)):
        runner.step([chunk])
    assert runner.step([Chunk([1], 0, [0], TOP)])[0].logprob < 0


def test_the_warm_up_has_the_largest_chunk_and_the_largest_batch(both, spec, monkeypatch):
    _, runner = both(LanguageRunner, spec, num_blocks=40, steps=Steps(300, 7))
    steps = []
    monkeypatch.setattr(runner, "step", steps.append)
    runner.warm_up()
    assert max(sum(len(chunk.tokens) for chunk in step) for step in steps) == 300
    assert max(map(len, steps)) == 7
    assert any(chunk.rules and chunk.scoring for step in steps for chunk in step)


def test_graphs_reach_the_most_sequences_and_a_padded_step_is_the_cpus(both, spec, monkeypatch):
    captures = []
    monkeypatch.setattr(Padded, "has_graphs", True)
    monkeypatch.setattr(Padded, "capture", lambda _, work: captures.append(0) or (lambda _: work()))
    on_cpu, on_card = both(LanguageRunner, spec, num_blocks=200, steps=Steps(256, 200, graphs=True))
    on_card.capture_graphs()
    padded = [on_card._forward._graphs.padded_rows(rows, rows) for rows in (1, 3, 129, 193, 201)]
    assert padded == [1, 4, 192, 200, 201] and len(captures) == 10
    chunks = [Chunk([token], 0, [token], TOP) for token in range(131)]
    assert flat(on_card.step(chunks)) == pytest.approx(flat(on_cpu.step(chunks)), abs=1e-3)


def test_a_samplers_graph_that_draws_other_tokens_is_named_and_not_used(
    both, spec, monkeypatch, caplog
):
    monkeypatch.setattr(Padded, "has_graphs", True)
    monkeypatch.setattr(Padded, "capture_fixed", lambda _, work: lambda: None)
    _, on_card = both(LanguageRunner, spec, num_blocks=4, steps=Steps(4, 4, graphs=True))
    chunks = [Chunk([1], 0, [block], Sampling(5.0, seed=block)) for block in range(4)]
    expected = [each.token for each in on_card.step(chunks)]
    on_card.capture_graphs()
    assert "the sampler's graph failed its self-test" in caplog.text
    assert [each.token for each in on_card.step(chunks)] == expected


def test_a_card_that_loses_the_kv_of_a_hand_over_fails_its_warm_up(both, spec, monkeypatch):
    _, runner = both(LanguageRunner, spec, num_blocks=4)
    monkeypatch.setattr(DeviceKVCache, "write", lambda *_: None)
    with pytest.raises(DeviceFault, match="reads back changed"):
        runner.warm_up()


def test_an_image_that_is_abandoned_half_way_is_no_fault_of_the_card(both, tiny_idefics):
    _, runner = both(VisionRunner, read_spec(tiny_idefics, "float32"))
    expected, pace = bytes(runner.try_blank()), runner._backend.pace

    def leave(label):
        raise Abandoned

    pace.tick = leave
    with pytest.raises(Abandoned):
        runner.try_blank()
    pace.tick = len
    assert bytes(runner.try_blank()) == expected


@pytest.mark.parametrize("family", ["idefics3", "qwen2.5-vl"])
def test_embeddings_are_the_cpus_after_a_warm_up_on_the_largest_image(
    both, tiny_idefics, tmp_path, monkeypatch, family
):
    if family == "idefics3":
        spec = read_spec(tiny_idefics, "float32")
    else:
        spec = read_spec(qwen2_5_vl(tmp_path), "float32", {"max_pixels": 64 * 28 * 28})
    on_cpu, on_card = both(VisionRunner, spec)
    tower, sizes = on_card._tower, []
    monkeypatch.setattr(
        on_card, "_tower", lambda *views: sizes.extend(x[0].numel() for x in views) or tower(*views)
    )
    on_card.warm_up()
    assert max(sizes) == spec.vision.max_patches * spec.vision.patch_size**2
    rows = [
        np.frombuffer(embeddings_of(each, noise(200, 117)), np.float32)
        for each in (on_cpu, on_card)
    ]
    np.testing.assert_allclose(*rows, atol=1e-3)


def test_the_plan_counts_the_head_that_a_card_converts_from_a_tied_table(spec):
    tied = replace(spec, device="cuda", text=replace(spec.text, tied_embeddings=True))
    as_stored, converted = (
        language_weights(replace(tied, stored_dtype="bfloat16", dtype=dtype), Shard.of(spec)).total
        for dtype in ("bfloat16", "float16")
    )
    assert converted - as_stored == 2 * VOCAB * spec.text.hidden
