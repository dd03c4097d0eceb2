import json
import math
from pathlib import Path

import jsonschema
import pytest

from actors.api.chat_response import ChatResponse, Usage

SCHEMAS = Path(__file__).parents[4] / "shared/data/openai/schemas.json"
USAGE = Usage(prompt_tokens=7, completion_tokens=3, cached_tokens=4)


@pytest.fixture
def respond(smollm, chat_request):
    return lambda **fields: ChatResponse("m", chat_request("Hi", **fields), smollm.ours)


@pytest.mark.skipif(not SCHEMAS.exists(), reason="OpenAI's schemas are not beside the checkout")
@pytest.mark.parametrize("logprobs", [False, True])
def test_every_answer_fits_openais_schema(respond, logprobs):
    def validate(name, data):
        schema = {**json.loads(SCHEMAS.read_bytes()), "$ref": f"#/$defs/{name}"}
        jsonschema.Draft202012Validator(schema).validate(json.loads(data))

    response = respond(logprobs=logprobs, stream_options={"include_usage": True})
    draws = [(2, -0.5), (200, -math.inf), (10**6, -1.0)]
    validate("CreateChatCompletionResponse", response.whole("a", draws, "stop", USAGE))
    chunks = response.chunk("a", draws), response.chunk("", [], "length")
    for chunk in (*chunks, response.usage_chunk(USAGE)):
        validate("CreateChatCompletionStreamResponse", chunk)


def test_a_stream_has_one_id_the_role_first_and_the_usage_last(respond):
    response = respond(stream_options={"include_usage": True})
    sent = response.chunk("a", [(1, 0.0)]), response.chunk("b", [], "stop")
    first, second, last = map(json.loads, (*sent, response.usage_chunk(USAGE)))
    assert first["id"] == second["id"] == last["id"] != json.loads(respond().chunk("", []))["id"]
    assert first["choices"] == [
        {
            "index": 0,
            "delta": {"role": "assistant", "content": "a"},
            "logprobs": None,
            "finish_reason": None,
        }
    ]
    assert second["choices"][0]["delta"] == {"content": "b"}
    assert second["choices"][0]["finish_reason"] == "stop"
    assert (first["usage"], last["choices"]) == (None, [])
    assert last["usage"] == {
        "prompt_tokens": 7,
        "completion_tokens": 3,
        "total_tokens": 10,
        "prompt_tokens_details": {"cached_tokens": 4},
    }


def test_the_bytes_of_the_logprobs_join_into_the_text(respond, smollm):
    draws = [(token, -0.25) for token in smollm.oracle.encode("Hello 🦩")]
    whole = json.loads(respond(logprobs=True).whole("Hello 🦩", draws, "stop", USAGE))
    entries = whole["choices"][0]["logprobs"]["content"]
    assert (entries[0]["token"], entries[0]["logprob"]) == ("Hello", -0.25)
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == "Hello 🦩"
    assert whole["choices"][0]["message"]["content"] == "Hello 🦩"
