"""No body gets a 5xx, or restarts an actor."""

import json
from collections import Counter

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from tests.e2e.api_harness import VOCAB, alike, call, fingerprint
from tests.e2e.harness import chat, idle, picture, restarts, user

IMAGE = user("", picture("A", size=(8, 8)))["content"][0]
DAMAGED = user("", picture("A", size=(8, 8))[:-30])["content"][0]
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
TOOL = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}

one_of = st.sampled_from
TEXT = st.text(max_size=6) | one_of(["", "<image>", "<|im_start|>", "\ufdd0", "\0", " ", "🦩"])
TOKEN = one_of([0, 2, 1000, 49190, VOCAB - 1])
TOKENS = st.lists(TOKEN, min_size=1, max_size=3)
PART = one_of([IMAGE, IMAGE, DAMAGED]) | TEXT.map(lambda text: {"type": "text", "text": text})
MESSAGE = st.fixed_dictionaries(
    {
        "role": one_of(["user", "system", "developer", "assistant", "tool"]),
        "content": TEXT | st.lists(PART, max_size=2),
    },
    optional={"name": TEXT},
) | st.just({"role": "assistant", "tool_calls": [CALL]})
MESSAGES = st.lists(MESSAGE, min_size=1, max_size=3)

# Values at the edges of what is valid, so that most bodies reach an engine.
COMMON = {
    "n": one_of([1, 2, 3]),
    "temperature": one_of([0, 1e-5, 1e-300, 1, 2]),
    "top_p": one_of([0, 5e-324, 0.5, 1]),
    "top_k": one_of([-1, 0, 1, VOCAB - 1, VOCAB, 2**63 - 1]),
    "min_p": one_of([0, 5e-324, 1]),
    "presence_penalty": one_of([-2, 2]),
    "frequency_penalty": one_of([-2, 2]),
    "repetition_penalty": one_of([0.01, 100]),
    "logit_bias": st.dictionaries(TOKEN, one_of([-100, 100]), max_size=3),
    "seed": st.integers(-(2**70), 2**70),
    "min_tokens": one_of([0, 1, 3]),
    "stop": TEXT | st.lists(TEXT, max_size=2),
    "stop_token_ids": TOKENS,
    "ignore_eos": st.booleans(),
    "skip_special_tokens": st.booleans(),
    "include_stop_str_in_output": st.booleans(),
    "stream": st.booleans(),
    "stream_options": st.just({"include_usage": True, "continuous_usage_stats": True}),
    "structured_outputs": one_of([{"json": SCHEMA}, {"regex": ""}, {"choice": ["", "é"]}, {}]),
    "return_token_ids": st.just(True),
}
# At most one at a time, since each rules out some of the other fields.
RARE = one_of([{}, {}, {"prompt_logprobs": 20}, {"truncate_prompt_tokens": -1}]) | st.one_of(
    st.fixed_dictionaries(
        {"truncate_prompt_tokens": st.just(1), "truncation_side": st.just("right")}
    ),
    st.fixed_dictionaries(
        {"allowed_token_ids": TOKENS}, optional={"bad_words": st.lists(TEXT, max_size=2)}
    ),
)
CHAT = {
    "logprobs": st.just(True),
    "top_logprobs": one_of([0, 0, 20]),
    "tools": st.just([TOOL]),
    "tool_choice": one_of(["auto", "none", "required", TOOL]),
    "chat_template_kwargs": st.dictionaries(TEXT, TEXT, max_size=1),
    "mm_processor_kwargs": one_of([{"size": {"longest_edge": 1}}, {"do_image_splitting": False}]),
    "continue_final_message": st.booleans(),
}
COMPLETION = {"echo": st.booleans(), "logprobs": one_of([0, 20]), "max_tokens": one_of([0, 3])}
PROMPT = TEXT | TOKENS | st.lists(TEXT | TOKENS, min_size=1, max_size=3)
SHORT = {"max_completion_tokens": st.just(3)}
URL = IMAGE["image_url"]["url"]
FUNCTION = {"type": "function", "name": "f", "parameters": SCHEMA}
CUSTOM = {
    "type": "custom",
    "name": "g",
    "format": {"type": "grammar", "syntax": "regex", "definition": "a+"},
}
INPUT_PARTS = st.lists(
    st.just({"type": "input_file", "filename": "a", "file_data": "data:;base64,SGk="})
    | st.just({"type": "input_image", "image_url": URL, "detail": "low"})
    | TEXT.map(lambda text: {"type": "input_text", "text": text}),
    max_size=2,
)
ITEM = st.one_of(
    st.fixed_dictionaries(
        {"role": one_of(["user", "developer", "assistant"]), "content": TEXT | INPUT_PARTS}
    ),
    st.fixed_dictionaries({"type": st.just("function_call_output"), "output": TEXT | INPUT_PARTS}),
    one_of(
        [
            {"type": "function_call", "call_id": "1", "namespace": "n", **CALL["function"]},
            {"type": "custom_tool_call", "call_id": "2", "name": "g", "input": "a"},
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]},
            {"type": "tool_search_output", "tools": [FUNCTION]},
        ]
    ),
)
RESPONSES = {
    "instructions": TEXT,
    "stream": st.booleans(),
    "tools": one_of(
        [[FUNCTION, CUSTOM], [{"type": "namespace", "name": "n", "tools": [FUNCTION]}]]
    ),
    "tool_choice": one_of(["auto", "none", "required", FUNCTION, CUSTOM]),
    "text": st.just({"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}),
    "reasoning": st.just({"effort": "high"}),
    "metadata": st.dictionaries(TEXT, TEXT, max_size=1),
}
TEXT_BLOCK = TEXT.map(lambda text: {"type": "text", "text": text})
BLOCKS = st.lists(
    TEXT_BLOCK
    | st.just({"type": "image", "source": {"type": "base64", "data": URL.partition(",")[2]}})
    | st.just({"type": "document", "title": "T", "source": {"type": "text", "data": "D"}}),
    max_size=2,
)
TURN = st.one_of(
    st.fixed_dictionaries(
        {"role": one_of(["user", "assistant", "system"]), "content": TEXT | BLOCKS}
    ),
    BLOCKS.map(
        lambda said: {"role": "user", "content": [{"type": "tool_result", "content": said}]}
    ),
    st.just(
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm"},
                {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}},
            ],
        }
    ),
)
TURNS = {"messages": st.lists(TURN, min_size=1, max_size=3), "max_tokens": st.just(3)}
ANTHROPIC = {
    "system": TEXT | st.lists(TEXT_BLOCK, max_size=2),
    "stream": st.booleans(),
    "stop_sequences": st.lists(TEXT, max_size=2),
    "tools": st.just([{"name": "f", "input_schema": SCHEMA}]),
    "tool_choice": one_of([{"type": "any"}, {"type": "none"}, {"type": "tool", "name": "f"}]),
    "thinking": one_of([{"type": "disabled"}, {"type": "enabled", "budget_tokens": 1}]),
    "output_config": st.just(
        {"effort": "max", "format": {"type": "json_schema", "schema": SCHEMA}}
    ),
}
SOUND = {
    "/v1/responses": st.fixed_dictionaries(
        {"input": TEXT | st.lists(ITEM, min_size=1, max_size=3), "max_output_tokens": st.just(3)},
        optional=RESPONSES,
    ),
    "/v1/messages": st.fixed_dictionaries(TURNS, optional=ANTHROPIC),
    "/v1/messages/count_tokens": st.fixed_dictionaries(TURNS, optional=ANTHROPIC),
    "/v1/chat/completions": st.fixed_dictionaries(
        {"messages": MESSAGES, **SHORT}, optional=COMMON | CHAT
    ),
    "/v1/completions": st.fixed_dictionaries({"prompt": PROMPT}, optional=COMMON | COMPLETION),
    "/tokenize": st.fixed_dictionaries({"prompt": TEXT, "return_token_strs": st.booleans()})
    | st.fixed_dictionaries({"messages": MESSAGES}, optional=CHAT),
    "/detokenize": st.fixed_dictionaries({"tokens": TOKENS}),
}
GENERATING = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]
JUNK = st.recursive(
    one_of([None, True, -1, 0, 1.5, VOCAB, 2**63, 2**64, 10**400, 1e308, float("nan"), "\ud800"])
    | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=3,
)


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


def replaced(value, path, new):
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = replaced(value[path[0]], path[1:], new)
    return copy


@st.composite
def calls(draw):
    """A sound body, or one with junk in one place."""
    route = draw(one_of([*SOUND, *GENERATING]))
    body = draw(SOUND[route]) | (draw(RARE) if route in GENERATING else {})
    if draw(st.booleans()):
        # Without its limit, an answer would run to the end of the context.
        paths = [path for path in places(body) if not any("max_" in str(key) for key in path)]
        body = replaced(body, draw(one_of(paths)), draw(JUNK))
    return route, json.dumps(body).encode()


async def test_no_body_gets_a_5xx_restarts_an_actor_or_changes_a_later_answer(tiny_server):
    probe, before, statuses = chat(), restarts(tiny_server), Counter()
    expected = fingerprint(tiny_server, probe)

    @seed(0)
    @settings(
        max_examples=500,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(calls())
    def send(route_and_body):
        reply = call(tiny_server, *route_and_body)
        statuses[route_and_body[0], reply.status] += 1
        assert reply.status in (200, 400), reply.data
        if reply.headers["Content-Type"] == "text/event-stream":
            assert reply.data.endswith(b"\n\n")
            lines = reply.data.replace(b"data: [DONE]", b"").split(b"\n")
            events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: ")]
            assert events and not any(each.get("response", each).get("error") for each in events)
        else:
            assert bool(reply.json.get("error")) == (reply.status == 400)

    send()
    assert min(statuses[route, status] for route in GENERATING for status in (200, 400)) > 8, (
        statuses
    )
    await idle(tiny_server)
    assert restarts(tiny_server) == before
    assert fingerprint(tiny_server, probe) == alike(expected)
