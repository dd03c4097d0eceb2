"""What a request may ask of Qwen2.5-VL, beyond what `test_families.py` asks of every family."""

import json

import numpy as np
import pytest

from bench.checkpoints.builders import QWEN_TOKENS, VOCAB, qwen2_5_vl
from tests.actors.api.inputs.decoder.videos import video
from tests.e2e.media_parts import video_part
from tests.e2e.parity import CHECKS, LOSSLESS, QUESTION, STORY, serve, two_images
from tests.oracle import Oracle, noise


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    with serve(qwen2_5_vl(tmp_path_factory.mktemp("model"))) as served:
        yield served


@pytest.mark.parametrize("check", CHECKS)
async def test_it_answers_as_transformers_does(check, seeing, session):
    await check(seeing, session)


async def test_thin_images_are_answered_as_transformers_does(seeing, session):
    await seeing.ask(session, QUESTION, [noise(1, 1), noise(3, 500), noise(639, 31)])


async def test_positions_survive_a_prefix_hit_within_an_image_and_after_it(seeing, session):
    first, second = two_images(8)
    assert await seeing.ask(session, STORY * 2, [first, second]) > 54 + 21
    # The hit ends after both images, whose embeddings are then not read at all.
    assert await seeing.ask(session, STORY * 2 + "Why?", [first, second]) < 32
    # This one ends within the first image, whose last block also holds the start of another.
    oracle, other = seeing.oracle, [first, noise(200, 90, 8)]
    prompt = oracle.prompt(QUESTION, other)
    hit = len(prompt) - await seeing.ask(session, QUESTION, other)
    assert prompt[hit - 1 : hit + 1] == [QWEN_TOKENS["image_pad"]] * 2


async def test_a_request_may_set_its_own_pixel_bounds(seeing, session):
    images = [noise(250, 140, 7), noise(30, 40, 7)]
    await seeing.ask(session, QUESTION, images)  # whose embeddings must not be mistaken for these
    bounds = {"min_pixels": 8000, "max_pixels": 12000}
    oracle = Oracle(seeing.oracle.model.name_or_path, **bounds)
    await seeing.ask(session, QUESTION, images, oracle, mm_processor_kwargs=bounds)


async def test_a_schema_holds_though_there_are_more_logits_than_tokens(seeing, session):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 3, "maxItems": 3}
    form = {"type": "json_schema", "json_schema": {"name": "flags", "schema": schema}}
    padding = dict.fromkeys(range(len(seeing.oracle.tokenizer), VOCAB), 100)
    body = seeing.body("1", tokens=200, response_format=form, logit_bias=padding, ignore_eos=False)
    status, answer = await seeing.post(session, body)
    assert status == 200, answer
    assert len(json.loads(answer["choices"][0]["message"]["content"])) == 3

    status, answer = await seeing.post(session, seeing.body("1", logit_bias=padding))
    assert (status, answer["choices"][0]["message"]["content"]) == (200, "")


async def test_a_video_before_an_image_is_answered_as_transformers_does(seeing, session):
    frames, image = [noise(90, 61, seed) for seed in range(17)], noise(60, 90)

    async def check(rate, indices, **fields):
        """Returns how many prompt tokens were cached."""
        body = seeing.body(QUESTION, [image], return_token_ids=True, **fields)
        data = video(list(map(np.asarray, frames)), rate, **LOSSLESS)
        body["messages"][0]["content"].insert(0, video_part(data))
        status, answer = await seeing.post(session, body)
        assert status == 200, answer
        prompt = seeing.oracle.prompt(QUESTION, [frames[0], image])
        at = prompt.index(QWEN_TOKENS["image_pad"])
        prompt[at : at + 6] = [QWEN_TOKENS["video_pad"]] * (6 * len(indices) // 2)
        assert answer["prompt_token_ids"] == prompt
        draws = answer["choices"][0]["logprobs"]["content"]
        output = [seeing.ids[bytes(draw["bytes"])] for draw in draws]
        seen, fps = [frames[index] for index in indices], len(indices) / len(frames) * rate
        rows = seeing.oracle.video_logprobs(prompt + output, [image], seen, fps)[len(prompt) - 1 :]
        expected = rows[range(len(output)), output].tolist()
        assert [draw["logprob"] for draw in draws] == pytest.approx(expected, abs=1e-3)
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    eight = [0, 2, 4, 6, 8, 10, 12, 14]
    await check(4, eight)
    assert await check(4, eight) >= 48
    # The same pictures at other times, which outrun their indexes, must not hit that prefix.
    await check(1, eight, media_io_kwargs={"video": {"num_frames": 8}})
    await check(4, [0, 4, 8, 12], mm_processor_kwargs={"fps": 1})


async def test_what_the_model_cannot_see_is_a_400_that_says_why(seeing, session):
    refused = {
        "too thin at 1x5000": seeing.body("?", [noise(1, 5000)], stream=True),
        "maximum context length is 1024": seeing.body("?", [noise(1000, 1000)]),
        "is not an MP4, MOV, WebM or MKV video": {
            "messages": [{"role": "user", "content": [video_part(b"\0")]}]
        },
        "max_pixels must be": seeing.body("?", mm_processor_kwargs={"max_pixels": 10**9}),
    }
    for why, body in refused.items():
        status, answer = await seeing.post(session, body)
        assert status == 400, answer
        assert why in answer["error"]["message"]
