"""In float32, Vigil's answers are transformers', whichever way a request takes through the tree."""

import asyncio
import functools
import io
from dataclasses import dataclass

import pytest
import torch
from PIL import Image, ImageCms
from transformers import AutoProcessor, Idefics3ForConditionalGeneration

from supervisor.drill.server import ONE_TILE, Server
from tests.conftest import VISION_MODEL
from tests.e2e.harness import counter, idle, inject, picture, user

TOKENS = 36
STORY = "The keeper of the lighthouse wrote down every ship that passed, and the weather too. "
# One block of the tiny model's KV is 8 KB. Decode has 15: room for two prompts, but not for their
# answers.
CRAMPED = ("decode.kv_cache_mb=0.12", "engine.max_batch_tokens=40")
ROUTES = {
    # A request with one image has over 40 KB of KV, and half of the store is for embeddings.
    "cramped": (*CRAMPED, "transfer.capacity_mb=0.07", "decode.prefix_cache=false"),
    "no-prefill": (*CRAMPED, "prefill.replicas=0"),
}
_QUESTION = "What does the sign say? Answer in a full sentence, and say how it looks."


@dataclass(frozen=True)
class Case:
    text: str
    images: tuple[bytes, ...] = ()


_EXIT, _OPEN = picture("EXIT"), picture("OPEN")
CASES = {
    "text": tuple(Case(f"{number}.\n\n{number}. {STORY * 5}") for number in "123"),
    # Equal sizes and words, so that only the digests tell their blocks apart.
    "drawn": (Case(_QUESTION, (_EXIT,)), Case(_QUESTION, (_OPEN,)), Case("Read.", (_OPEN, _EXIT))),
}


def in_srgb(data):
    """transformers ignores a colour profile, so it is given what a viewer would show."""
    image = Image.open(io.BytesIO(data))
    if not (embedded := image.info.get("icc_profile")):
        return image
    return ImageCms.profileToProfile(image, io.BytesIO(embedded), ImageCms.createProfile("sRGB"))


@functools.cache
def oracle(name, cases):
    """For each case: the prompt's length, the greedy answer, and its log-probabilities."""
    processor = AutoProcessor.from_pretrained(name, size={"longest_edge": 512})
    model = Idefics3ForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    model.generation_config.eos_token_id = None

    def prompt(case):
        content = [{"type": "image"}] * len(case.images) + [{"type": "text", "text": case.text}]
        chat = [{"role": "user", "content": content}]
        return processor.apply_chat_template(chat, add_generation_prompt=True)

    images = [[in_srgb(data) for data in case.images] for case in cases]
    inputs = processor(
        text=list(map(prompt, cases)),
        images=images if any(images) else None,
        padding=True,
        padding_side="left",
        return_tensors="pt",
    )
    result = model.generate(
        **inputs, max_new_tokens=TOKENS, output_logits=True, return_dict_in_generate=True
    )
    tokens = result.sequences[:, -TOKENS:]
    logprobs = torch.stack(result.logits, 1).log_softmax(-1).gather(2, tokens[..., None])[..., 0]
    texts = processor.tokenizer.batch_decode(tokens, skip_special_tokens=True)
    answers = zip(inputs["attention_mask"].sum(1).tolist(), texts, logprobs.tolist(), strict=True)
    return dict(zip(cases, answers, strict=True))


async def check(session, server, case, expected):
    """Returns how many of the prompt's tokens were computed."""
    body = {"messages": [user(case.text, *case.images)], "max_tokens": TOKENS}
    body |= {"temperature": 0, "ignore_eos": True, "logprobs": True}
    async with session.post(f"{server.url}/v1/chat/completions", json=body) as response:
        answer = await response.json()
    assert response.status == 200, answer
    prompt_tokens, text, logprobs = expected
    [choice], usage = answer["choices"], answer["usage"]
    assert (usage["prompt_tokens"], choice["message"]["content"]) == (prompt_tokens, text)
    got = [each["logprob"] for each in choice["logprobs"]["content"]]
    assert got == pytest.approx(logprobs, abs=1e-3)
    return prompt_tokens - usage["prompt_tokens_details"]["cached_tokens"]


async def check_at_once(session, server, answers):
    return await asyncio.gather(*(check(session, server, *each) for each in answers.items()))


@pytest.fixture(params=[*CASES, "photos"])
def cases(request):
    if request.param in CASES:
        return CASES[request.param]
    photos = request.getfixturevalue("photos").values()
    return tuple(Case(text, (data,)) for data, text, _ in photos)


@pytest.fixture(scope="module")
def real_server():
    with Server("model.dtype=float32", conf=ONE_TILE) as server:
        yield server


@pytest.mark.heavy
async def test_smolvlm_answers_as_transformers_does_alone_in_a_batch_and_from_the_caches(
    real_server, cases, session
):
    answers = oracle(VISION_MODEL, cases)
    cold = [await check(session, real_server, *each) for each in answers.items()]
    warm = await check_at_once(session, real_server, answers)
    assert min(cold) > 16 >= max(warm)


@pytest.mark.heavy
async def test_smolvlm_answers_as_transformers_does_at_tensor_parallel_3(session):
    chosen = {cases[0]: oracle(VISION_MODEL, cases)[cases[0]] for cases in CASES.values()}
    sizes = "prefill.tensor_parallel=3", "decode.tensor_parallel=3"
    with Server("model.dtype=float32", *sizes, conf=ONE_TILE) as server:
        await check_at_once(session, server, chosen)


@pytest.fixture(scope="module", params=ROUTES)
def cramped_server(request, tiny):
    with tiny("model.dtype=float32", *ROUTES[request.param]) as server:
        yield server


async def test_preemption_and_a_small_store_change_no_answer(
    cramped_server, cases, tiny_model, session
):
    server, answers = cramped_server, oracle(tiny_model, cases)
    before = counter(server, "decode-0", "preemptions")
    # The encoder and prefill may space them out, so that none meet.
    for _ in range(5):
        inject(server, "decode-0", "slow")
        await check_at_once(session, server, answers)
        await idle(server)
        if counter(server, "decode-0", "preemptions") > before:
            break
    else:
        pytest.fail("no request was preempted")
