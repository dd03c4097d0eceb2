"""vLLM's fields that cut a prompt, restrict tokens, or show tokens and their scores."""

from tests.e2e.api_harness import alike, call
from tests.e2e.harness import chat, picture

TEXT = "The keeper of the lighthouse wrote down every ship"
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "return_token_ids": True}


def completed(server, prompt=TEXT, **fields):
    reply = call(server, "/v1/completions", {"prompt": prompt, **GREEDY, **fields})
    assert reply.status == 200, reply.data
    return reply.json["choices"][0]


def tokens_of(server, **body):
    return call(server, "/tokenize", body).json["tokens"]


def test_token_ids_are_those_of_the_prompt_and_the_answer_streamed_or_not(tiny_server):
    body = chat(None, picture(), **GREEDY)
    whole = call(tiny_server, "/v1/chat/completions", body).json
    assert whole["prompt_token_ids"] == tokens_of(tiny_server, messages=body["messages"])
    first, *others = events = call(
        tiny_server, "/v1/chat/completions", body | {"stream": True}
    ).events
    assert first["prompt_token_ids"] == whole["prompt_token_ids"]
    assert not any("prompt_token_ids" in event for event in others)
    streamed = [token for event in events for token in event["choices"][0]["token_ids"]]
    assert streamed == whole["choices"][0]["token_ids"]
    assert len(streamed) == whole["usage"]["completion_tokens"]

    choice = completed(tiny_server)
    assert choice["prompt_token_ids"] == tokens_of(tiny_server, prompt=TEXT)
    text = call(tiny_server, "/detokenize", {"tokens": choice["token_ids"]}).json["prompt"]
    assert text == choice["text"]


def test_a_truncated_prompt_is_answered_like_the_tokens_that_are_left(tiny_server):
    tokens = tokens_of(tiny_server, prompt=TEXT)
    far_too_long = "word " * 50_000 + TEXT
    for prompt, fields, left in [
        (far_too_long, {}, tokens[-4:]),
        (TEXT, {"truncation_side": "right"}, tokens[:4]),
    ]:
        cut = completed(tiny_server, prompt, truncate_prompt_tokens=4, echo=True, **fields)
        assert cut == completed(tiny_server, left, echo=True)
    body = chat(TEXT, truncate_prompt_tokens=5, return_token_ids=True)
    cut = call(tiny_server, "/v1/chat/completions", body).json["prompt_token_ids"]
    assert cut == tokens_of(tiny_server, messages=body["messages"])[-5:]


def test_prompt_logprobs_are_the_scores_that_echo_gives(tiny_server):
    echoed = completed(tiny_server, echo=True, logprobs=0, max_tokens=0)["logprobs"]
    choice = completed(tiny_server, prompt_logprobs=3, logprobs=0)
    first, *scores = choice["prompt_logprobs"]
    assert first is None
    own = [
        each[str(token)] for each, token in zip(scores, choice["prompt_token_ids"][1:], strict=True)
    ]
    assert [each["logprob"] for each in own] == alike(echoed["token_logprobs"][1:])
    assert [each["decoded_token"] for each in own] == echoed["tokens"][1:]
    assert all({each["rank"] for each in score.values()} - {None} == {1, 2, 3} for score in scores)
    assert {len(rivals) for rivals in choice["logprobs"]["top_logprobs"]} == {1}
    answer = call(tiny_server, "/v1/chat/completions", chat(prompt_logprobs=0)).json
    assert len(answer["prompt_logprobs"]) == answer["usage"]["prompt_tokens"]


def test_only_allowed_tokens_are_drawn_and_no_bad_word(tiny_server):
    [red], [blue] = (tokens_of(tiny_server, prompt=word) for word in (" red", " blue"))
    two = {"allowed_token_ids": [red, blue], "logit_bias": {red: 50}}
    assert completed(tiny_server, **two)["text"] == " red" * 6
    assert completed(tiny_server, **two, bad_words=["red"])["text"] == " blue" * 6
    assert completed(tiny_server, **two, bad_words=["red red red"])["text"] == " red red blue" * 2
    drawn = completed(
        tiny_server, allowed_token_ids=[red, blue], temperature=2, max_tokens=40, seed=0
    )
    assert set(drawn["token_ids"]) == {red, blue}


def test_what_these_fields_cannot_do_is_refused(tiny_server):
    [red] = tokens_of(tiny_server, prompt=" red")
    for body, param in [
        (chat(allowed_token_ids=[]), "allowed_token_ids"),
        (chat(allowed_token_ids=[10**6]), "allowed_token_ids"),
        (chat(allowed_token_ids=[red], bad_words=["red red"]), "bad_words"),
        (chat(bad_words=[" "]), "bad_words[0]"),
        (chat(bad_words=["red"], guided_choice=["red"]), "bad_words"),
        (chat(prompt_logprobs=1, stream=True), "prompt_logprobs"),
        (chat(truncate_prompt_tokens=0), "truncate_prompt_tokens"),
        (chat(None, picture(), truncate_prompt_tokens=9), "truncate_prompt_tokens"),
    ]:
        reply = call(tiny_server, "/v1/chat/completions", body)
        assert (reply.status, reply.json["error"]["param"]) == (400, param)
