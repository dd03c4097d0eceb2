"""Text completions and the tokenizer's routes."""

import pytest

from tests.e2e.api_harness import alike, ask, call, complete, refused, streamed, tokens_of
from tests.e2e.harness import chat, idle, picture

TEXT = "<|im_start|>Héllo 🦩, said the flamingo."


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tiny_model)


def texts(completion):
    assert [choice.index for choice in completion.choices] == list(range(len(completion.choices)))
    return [choice.text for choice in completion.choices]


def test_a_real_model_goes_on_from_the_prompt(text_server):
    [choice] = complete(text_server, "1, 2, 3,", stop=" 6").choices
    assert (choice.text, choice.finish_reason) == (" 4, 5,", "stop")


def test_a_batch_of_texts_or_ids_gives_each_prompt_its_lone_answers(tiny_server):
    prompts, fields = ["One", TEXT, "Three three"], {"n": 2, "temperature": 1, "seed": 3}
    ids = [tokens_of(tiny_server, prompt) for prompt in prompts]
    alone = [text for prompt in ids for text in texts(complete(tiny_server, prompt, **fields))]
    batch = complete(tiny_server, prompts, **fields)
    assert texts(batch) == texts(complete(tiny_server, ids, **fields)) == alone
    assert streamed(complete(tiny_server, prompts, **fields, stream=True)) == alone
    assert len(set(alone)) == 6
    assert (batch.usage.prompt_tokens, batch.usage.completion_tokens) == (sum(map(len, ids)), 96)


def test_echoed_logprobs_are_those_of_transformers_also_for_a_cached_prompt(
    tiny_server, tiny_model
):
    import torch
    from transformers import Idefics3ForConditionalGeneration

    tokens = list(range(1000, 1600))  # more than one step's worth
    with torch.inference_mode():
        model = Idefics3ForConditionalGeneration.from_pretrained(tiny_model)
        expected = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    complete(tiny_server, tokens, max_tokens=1)
    first, second = complete(
        tiny_server, [tokens], echo=True, logprobs=1, max_tokens=1, n=2
    ).choices
    logprobs = first.logprobs
    assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
    chosen = [*expected[range(599), tokens[1:]].tolist(), expected[-1].max().item()]
    assert logprobs.token_logprobs[1:] == pytest.approx(chosen, abs=1e-3)
    best = [max(top.values()) for top in logprobs.top_logprobs[1:]]
    assert best == pytest.approx(expected.max(-1).values.tolist(), abs=1e-3)
    assert second.logprobs.token_logprobs[1:] == alike(logprobs.token_logprobs[1:])


def test_echo_with_no_new_tokens_gives_the_prompt_and_each_tokens_place_in_it(tiny_server):
    tokens = tokens_of(tiny_server, TEXT)
    for prompt in (TEXT, tokens):
        answer = complete(tiny_server, prompt, echo=True, logprobs=0, max_tokens=0)
        [choice] = answer.choices
        assert (choice.text, choice.finish_reason) == (TEXT, "length")
        assert (answer.usage.completion_tokens, len(choice.logprobs.tokens)) == (0, len(tokens))
        for piece, at in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
            assert piece.startswith("bytes:") or TEXT.startswith(piece, at)


def test_a_stream_echoes_the_prompt_once(tiny_server):
    fields = {"echo": True, "logprobs": 1}
    [whole] = complete(tiny_server, TEXT, **fields).choices
    chunks = complete(tiny_server, TEXT, **fields, stream=True)
    assert streamed(chunks) == [TEXT + texts(complete(tiny_server, TEXT))[0]] == [whole.text]
    offsets = [at for chunk in chunks for at in chunk.choices[0].logprobs.text_offset]
    assert offsets == whole.logprobs.text_offset


async def test_one_prompt_that_is_too_long_fails_its_batch_and_leaves_nothing(guarded_server):
    error = refused(complete, guarded_server, [[5], [5] * 600, [6]], stream=True)
    assert (error.param, error.code) == ("prompt[1]", "context_length_exceeded")
    await idle(guarded_server)


def test_an_answer_that_cannot_fit_is_refused_with_the_clients_own_numbers(guarded_server):
    error = refused(complete, guarded_server, [5, 6], max_tokens=1_000_000)
    assert "context length is 131072 tokens" in error.message
    assert "needs 1000002: 2 in the prompt and 1000000 for the answer" in error.message


def test_the_tokenizers_routes_agree_with_transformers(tiny_server, tokenizer):
    answer = call(tiny_server, "/tokenize", {"prompt": TEXT, "return_token_strs": True}).json
    tokens = tokenizer.encode(TEXT)
    assert (answer["tokens"], answer["count"]) == (tokens, len(tokens))
    assert answer["token_strs"] == tokenizer.tokenize(TEXT)
    assert call(tiny_server, "/detokenize", {"tokens": tokens}).json == {"prompt": TEXT}
    info = call(tiny_server, "/tokenizer_info").json
    assert (info["eos_token"], info["pad_token"]) == (tokenizer.eos_token, tokenizer.pad_token)
    assert "message" in info["chat_template"]


def test_tokenized_messages_count_as_they_do_in_a_chat_images_and_all(tiny_server):
    body = chat(None, picture())
    counted = call(tiny_server, "/tokenize", body).json["count"]
    assert counted == ask(tiny_server, body).usage.prompt_tokens


def test_a_text_longer_than_the_context_can_be_tokenized(text_server):
    answer = call(text_server, "/tokenize", {"prompt": " word" * 30_000}).json
    assert answer["count"] == 30_000 > answer["max_model_len"]
