"""A reasoning model through the official client. The model has learned one answer by heart."""

import json

import pytest

from bench.checkpoints import reasoning
from supervisor.drill.server import Server
from tests.e2e.harness import client_of, idle, user


def call(path):
    return f'<tool_call>\n{{"name": "rm", "arguments": {{"path": "{path}"}}}}\n</tool_call>'


THOUGHT = f"I could {call('all')} but no."
PATH = {"type": "object", "properties": {"path": {"enum": ["all", "tmp"]}}, "required": ["path"]}
RM = {"name": "rm", "parameters": PATH}
OPENED = {"chat_template_kwargs": {"opens_block": True}}
BUDGET = 4


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = reasoning.qwen3(tmp_path_factory.mktemp("reasoning-model"))
    prompt = (
        "<|im_start|>system\nUse <tool_call> for: rm<|im_end|>\n"
        "<|im_start|>user\nTidy<|im_end|>\n<|im_start|>assistant\n"
    )
    answer = f"\n\n{call('tmp')}<|im_end|>"
    lessons = [
        (prompt, f"<think>\n{THOUGHT}\n</think>{answer}"),
        (f"{prompt}<think>\n\n</think>\n\n", "No.<|im_end|>"),
    ]
    reasoning.teach(folder, lessons)
    with Server(f"model.name={folder}", "model.dtype=float32") as server:
        yield server


@pytest.fixture(scope="module")
def ask(server):
    """The choice and the usage, once a stream has been found to say the same."""
    create = client_of(server).chat.completions.create

    def ask(messages=None, **fields):
        fields = {"tools": [{"type": "function", "function": RM}], "max_tokens": 200, **fields}
        request = {"model": "", "messages": messages or [user("Tidy")], "temperature": 0}
        whole = create(**request, extra_body=fields)
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = create(**request, **streaming, extra_body=fields)
        [choice] = whole.choices
        for name in ("reasoning", "content"):
            said = "".join(getattr(each.choices[0].delta, name, None) or "" for each in chunks)
            assert said == (getattr(choice.message, name) or "")
        calls = [call for each in chunks for call in each.choices[0].delta.tool_calls or []]
        assert "".join(call.function.arguments for call in calls) == "".join(arguments(choice))
        assert chunks[-1].choices[0].finish_reason == choice.finish_reason
        assert last.usage.completion_tokens_details == whole.usage.completion_tokens_details
        return choice, whole.usage

    return ask


def arguments(choice):
    return [call.function.arguments for call in choice.message.tool_calls or []]


@pytest.mark.parametrize("opened", [{}, OPENED], ids=["by the model", "by the prompt"])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"parallel_tool_calls": False},
        {"tool_choice": "required"},
        {"tools": [{"type": "function", "function": RM | {"strict": True}}]},
        {"stop": ["but no"]},
    ],
    ids=["auto", "single", "required", "strict", "stop"],
)
def test_a_call_that_the_model_rejects_while_thinking_is_no_call(ask, opened, fields):
    choice, usage = ask(**opened, **fields)
    assert (choice.message.reasoning, choice.message.content) == (THOUGHT, None)
    assert (arguments(choice), choice.finish_reason) == (['{"path": "tmp"}'], "tool_calls")
    assert 0 < usage.completion_tokens_details.reasoning_tokens < usage.completion_tokens


@pytest.mark.parametrize("opened", [{}, OPENED], ids=["by the model", "by the prompt"])
def test_a_schema_holds_the_answer_and_leaves_the_reasoning_free(ask, opened):
    choice, _ = ask(**opened, tool_choice="none", guided_json=PATH)
    assert (choice.message.reasoning, choice.finish_reason) == (THOUGHT, "stop")
    assert json.loads(choice.message.content) in ({"path": "all"}, {"path": "tmp"})


@pytest.mark.parametrize("fields", [{"reasoning_effort": "none"}, {"thinking_token_budget": 0}])
def test_reasoning_can_be_turned_off(ask, fields):
    choice, usage = ask(**fields)
    assert (choice.message.reasoning, choice.message.content) == (None, "No.")
    assert usage.completion_tokens_details.reasoning_tokens == 0


async def test_a_budget_ends_the_reasoning_and_the_answer_follows(ask, server):
    choice, usage = ask(thinking_token_budget=BUDGET, tool_choice="none", guided_choice=["yes"])
    assert usage.completion_tokens_details.reasoning_tokens == BUDGET
    assert THOUGHT.startswith(choice.message.reasoning)
    assert (choice.message.content, choice.finish_reason) == ("yes", "stop")
    for max_tokens in range(BUDGET, BUDGET + 5):  # the closing tag is before, at or past the limit
        choice, usage = ask(thinking_token_budget=BUDGET, max_tokens=max_tokens, ignore_eos=True)
        assert (usage.completion_tokens, choice.finish_reason) == (max_tokens, "length")
    await idle(server)


def test_reasoning_that_is_left_out_is_still_counted(ask):
    choice, usage = ask(include_reasoning=False)
    assert (choice.message.reasoning, arguments(choice)) == (None, ['{"path": "tmp"}'])
    assert usage.completion_tokens_details == ask()[1].completion_tokens_details


def test_a_conversation_goes_on_after_a_call_that_max_tokens_cut(ask):
    choice, _ = ask(max_tokens=ask()[1].completion_tokens - 8)
    [cut] = arguments(choice)
    assert choice.finish_reason == "length"
    assert not cut.endswith("}")
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "?"}
    said = choice.message.model_dump()
    _, usage = ask([user("Tidy"), said, result], max_tokens=1)
    _, without = ask([user("Tidy"), said | {"reasoning": None}, result], max_tokens=1)
    assert usage.prompt_tokens > without.prompt_tokens + len(THOUGHT.split())
