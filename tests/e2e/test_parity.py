"""In float32, Vigil's answers are transformers', whichever way a request takes through the tree."""

import asyncio
import functools
import io
from dataclasses import dataclass

import pytest
import torch
from PIL import Image
from transformers import AutoProcessor, Idefics3ForConditionalGeneration

from supervisor.drill.server import Server
from tests.conftest import VISION_MODEL
from tests.e2e.harness import counter, idle, picture, user

TOKENS = 36
STORY = "The keeper of the lighthouse wrote down every ship that passed, and the weather too. "
# One block of KV is 0.7 MB. Decode has 15: room for two prompts, but not for their answers.
CRAMPED = ("decode.kv_cache_mb=10.6", "engine.max_batch_tokens=40")
TREES = {
    "default": (),
    # A request with one image has about 4 MB of KV.
    "cramped": (*CRAMPED, "transfer.capacity_mb=3.5", "decode.prefix_cache=false"),
    "no-prefill": (*CRAMPED, "prefill.replicas=0"),
}


@dataclass(frozen=True)
class Case:
    text: str
    images: tuple[bytes, ...] = ()


@pytest.fixture(scope="module")
def oracle():
    processor = AutoProcessor.from_pretrained(VISION_MODEL, size={"longest_edge": 512})
    model = Idefics3ForConditionalGeneration.from_pretrained(VISION_MODEL, dtype=torch.float32)
    model.generation_config.eos_token_id = None

    @functools.cache
    def expect(case):
        content = [{"type": "image"}] * len(case.images) + [{"type": "text", "text": case.text}]
        inputs = processor(
            text=processor.apply_chat_template(
                [{"role": "user", "content": content}], add_generation_prompt=True
            ),
            images=[Image.open(io.BytesIO(data)) for data in case.images] or None,
            return_tensors="pt",
        )
        result = model.generate(
            **inputs, max_new_tokens=TOKENS, output_logits=True, return_dict_in_generate=True
        )
        tokens = result.sequences[0, -TOKENS:]
        logprobs = torch.cat(result.logits).log_softmax(-1)[range(TOKENS), tokens]
        text = processor.tokenizer.decode(tokens, skip_special_tokens=True)
        return inputs["input_ids"].shape[1], text, logprobs.tolist()

    return expect


@pytest.fixture(scope="module", params=TREES)
def tree(request):
    with Server("model.dtype=float32", *TREES[request.param]) as server:
        yield request.param, server


@pytest.fixture(params=["text", "drawn", "photos"])
def cases(request):
    if request.param == "text":
        return [Case(f"{number}.\n\n{number}. {STORY * 5}") for number in ("1", "2", "3")]
    if request.param == "drawn":
        # Equal sizes and words, so that only the digests tell their blocks apart.
        exit, open = picture("EXIT"), picture("OPEN")
        question = "What does the sign say? Answer in a full sentence, and say how it looks."
        return [Case(question, (exit,)), Case(question, (open,)), Case("Read.", (open, exit))]
    return [Case(text, (data,)) for data, text, _ in request.getfixturevalue("photos").values()]


async def test_answers_equal_transformers_alone_in_a_batch_and_from_the_caches(
    tree, cases, oracle, session
):
    name, server = tree

    async def check(case):
        body = {"messages": [user(case.text, *case.images)], "max_tokens": TOKENS}
        body |= {"temperature": 0, "ignore_eos": True, "logprobs": True}
        async with session.post(f"{server.url}/v1/chat/completions", json=body) as response:
            answer = await response.json()
        assert response.status == 200, answer
        prompt_tokens, text, logprobs = oracle(case)
        [choice], usage = answer["choices"], answer["usage"]
        assert (usage["prompt_tokens"], choice["message"]["content"]) == (prompt_tokens, text)
        got = [each["logprob"] for each in choice["logprobs"]["content"]]
        assert got == pytest.approx(logprobs, abs=1e-3)
        return prompt_tokens - usage["prompt_tokens_details"]["cached_tokens"]

    for case in cases:
        oracle(case)  # now, since it would block the requests that run beside it
    if name == "default":
        cold = [await check(case) for case in cases]
        warm = await asyncio.gather(*map(check, cases))
        assert min(cold) > 16 >= max(warm)
    else:
        before = counter(server, "decode-0", "preemptions")
        # On the first round the encoder and prefill may space them out, so that none meet.
        for _ in range(5):
            await asyncio.gather(*map(check, cases))
            await idle(server)
            if counter(server, "decode-0", "preemptions") > before:
                break
        else:
            pytest.fail("no request was preempted")
