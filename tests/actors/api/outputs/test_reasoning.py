"""From a model's tokens to a message, and from that message back into a prompt."""

import asyncio
import json
import shutil
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer

from actors.api.errors import ApiError
from actors.api.generation.output import ChoiceOutput
from actors.api.inputs.query import Prompt, plan_queries
from actors.api.inputs.tokenizer.chat import ChatTokenizer, TokenizerError
from actors.api.memory.budget import MemoryAccount, MemoryBudget
from actors.api.openai.response.chat import ChatResponse
from actors.api.outputs.delta import Usage
from actors.api.outputs.text_stream import TextStream
from actors.api.outputs.tool_calls import ToolCallStream
from actors.messages import Token
from bench.checkpoints.reasoning import TEMPLATE

CONTEXT = 8192
TOOLS = [{"type": "function", "function": {"name": "rm"}}]
OPENED = {"chat_template_kwargs": {"opens_block": True}}
ALWAYS_OPENS = "{{ messages[-1].content }}|{{ '<think>\n' }}"


def call(path):
    return f'<tool_call>\n{{"name": "rm", "arguments": {{"path": "{path}"}}}}\n</tool_call>'


class Model:
    """Answers with the text that it is told to, through the API's own classes."""

    def __init__(self, folder, chat_request):
        self.folder, self._request = folder, chat_request
        self.tokenizer = ChatTokenizer(folder, None)
        self._plain = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def encode(self, text):
        return self._plain.encode(text, add_special_tokens=False).ids

    def prompt(self, *messages, **fields):
        [run] = self.tokenizer.encode_chat(self._request(*messages, **fields), CONTEXT)
        return self.tokenizer.vocabulary.decode(run)

    def begin(self, *messages, **fields):
        request, vocabulary = (
            self._request(*messages or ["Go"], **fields),
            self.tokenizer.vocabulary,
        )
        runs = self.tokenizer.encode_chat(request, CONTEXT)
        block = self.tokenizer.think_block(request, runs)
        [query] = plan_queries(
            [Prompt(runs, "messages", think_block=block)], request.options, (), 0
        )
        text = TextStream(
            vocabulary,
            request.options.stop,
            continues=request.continue_final_message,
            think_block=block,
            has_tools=bool(request.tools),
        )
        memory = MemoryAccount(MemoryBudget(2**29, clock=None))  # nothing here waits
        output = ChoiceOutput(
            0, query, text, asyncio.Event(), lambda _: None, memory, leads=True, logprobs=False
        )
        calls = request.tools and partial(ToolCallStream, request.tools, self.tokenizer.tool_format)
        return output, ChatResponse("m", request.options, vocabulary, calls)

    def says(self, said, *messages, **fields):
        """The whole message, once a stream of it has been found to say the same."""
        tokens = self.encode(said) if isinstance(said, str) else said
        (whole, response), (streamed, stream) = (self.begin(*messages, **fields) for _ in "12")
        chunks = []
        for count, token in enumerate(tokens, 1):
            for output in (whole, streamed):
                if output.finish_reason is None:
                    output.append(Token("", token, 0.0, "length" if count == len(tokens) else None))
            if streamed.has_text_to_send:
                chunks += stream.chunks([streamed.take()], None)
        chunks += stream.chunks([streamed.take(last=True)], None)
        answer = json.loads(response.whole([whole.take(last=True)], Usage(0, 0)))
        message = answer["choices"][0]["message"]
        deltas = [json.loads(chunk)["choices"][0]["delta"] for chunk in chunks]
        for name in ("reasoning", "content"):
            assert "".join(each.get(name, "") for each in deltas) == (message.get(name) or "")
        return message

    def splits(self, said, *messages, **fields):
        message = self.says(said, *messages, **fields)
        paths = [
            json.loads(c["function"]["arguments"])["path"] for c in message.get("tool_calls", [])
        ]
        return message.get("reasoning"), message["content"] or "", *paths


@pytest.fixture(scope="module")
def make_model(smollm, chat_request, tmp_path_factory):
    def make(template, tags="text", base=smollm):
        folder = tmp_path_factory.mktemp("model") / "model"
        shutil.copytree(base.folder, folder, ignore=shutil.ignore_patterns("*.safetensors", "onnx"))
        (folder / "chat_template.jinja").write_text(template)
        if tags != "text":
            tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
            flags = {"normalized": False, "special": tags == "special"}
            spellings = ("<think>", "</think>", "<tool_call>", "</tool_call>")
            tokenizer.add_tokens([AddedToken(tag, **flags) for tag in spellings])
            tokenizer.save(str(folder / "tokenizer.json"))
        return Model(folder, chat_request)

    return make


@pytest.fixture(scope="module", params=["added", "special", "text"])
def model(request, make_model):
    """Each way in which a tokenizer may spell the tags."""
    return make_model(TEMPLATE, request.param)


@pytest.mark.parametrize(
    ("said", "fields", "parts"),
    [
        ("<think>\nHm.\n\nSo.\n</think>\n\nYes.\n", {}, ("Hm.\n\nSo.", "Yes.\n")),
        ("\n<think>a < b </t 🦩</think>\n\n\n  x", {}, ("a < b </t 🦩", "\n  x")),
        ("<think>\n\n</think>\n\nYes.", {}, (None, "Yes.")),
        ("<think>\nHm, <", {}, ("Hm, <", "")),
        (" <thing> Yes.", {}, (None, " <thing> Yes.")),
        ("Write <think> and </think>.", {}, (None, "Write <think> and </think>.")),
        ("Hm.\n</think>\n\nYes.", OPENED, ("Hm.", "Yes.")),
        ("<think>\nHm.</think>Yes.", OPENED, ("Hm.", "Yes.")),
        ("</think>Yes.", OPENED, (None, "Yes.")),
        ("\nHm.", OPENED, ("Hm.", "")),
        ("<think>a\nb</think>\n\nc\nd", {"stop": "\n"}, ("a\nb", "c")),
        ("<think>a</think>b", {"stop": "</think>"}, ("a", "")),
    ],
)
def test_a_think_block_at_the_start_is_reasoning(model, said, fields, parts):
    assert model.splits(said, **fields) == parts


@pytest.mark.parametrize("parallel", [True, False])
def test_text_in_a_think_block_is_never_a_call(model, parallel):
    splits = partial(model.splits, tools=TOOLS, parallel_tool_calls=parallel)
    thought = f"I could {call('all')} but no."
    assert splits(f"<think>{thought}</think>{call('tmp')}") == (thought, "", "tmp")
    assert splits(f"{thought}</think>{call('tmp')}", **OPENED) == (thought, "", "tmp")
    assert splits(f"<think>{thought}") == (thought, "")
    later = f"Wait. <think>{thought}</think>"
    assert splits(later + call("tmp")) == (None, later, "tmp")
    assert splits(call("<think>")) == (None, "", "<think>")


def test_a_call_that_follows_prose_is_a_call_however_its_tags_are_spelled(model):
    assert model.splits(f"Let me tidy up.\n{call('tmp')}", tools=TOOLS) == (
        None,
        "Let me tidy up.",
        "tmp",
    )


def test_a_users_open_tag_opens_no_block_but_a_continued_messages_does(model):
    assert model.splits("a</think>b", "What is <think>") == (None, "a</think>b")
    splits = partial(model.splits, continue_final_message=True)
    begun = {"role": "assistant", "content": "<think>\nFirst,"}
    assert splits("\na</think>b", "Go", begun) == ("\na", "b")
    assert splits("<think>a", "Go", {"role": "assistant", "content": "Say "})[0] is None


def test_a_model_that_does_not_reason_has_no_reasoning(make_model):
    message = make_model("{{ messages[0].content }}").says("<think>a</think>b")
    assert message == {"role": "assistant", "content": "<think>a</think>b", "refusal": None}


@pytest.mark.parametrize(("fields", "opening"), [({}, "<think>"), (OPENED, "")])
def test_a_budget_forces_the_closing_tag_after_that_many_tokens(model, fields, opening):
    output, _ = model.begin(thinking_token_budget=3, **fields)
    forced = []
    for token in model.encode(opening) + model.encode(" one two three"):
        output.append(Token("", token, 0.0, None))
        forced.append(output.enforce_thinking_budget(max_tokens=100))
    assert forced == [False] * (len(forced) - 1) + [True]
    assert model.tokenizer.vocabulary.decode(output.tokens) == f"{opening} one two three</think>"
    output.append(Token("", *model.encode("Yes"), 0.0, None))
    assert not output.enforce_thinking_budget(max_tokens=100)
    delta = output.take()
    assert (delta.reasoning, delta.text, output.reasoning_tokens) == (" one two three", "Yes", 3)


@pytest.mark.parametrize("fields", [{"reasoning_effort": "none"}, {"thinking_token_budget": 0}])
def test_reasoning_is_turned_off_with_or_without_a_switch_in_the_template(
    model, make_model, fields
):
    assert model.prompt("Go", **fields).endswith("assistant\n<think>\n\n</think>\n\n")
    stubborn = make_model(ALWAYS_OPENS)
    assert stubborn.prompt("Go", **fields) == "Go|<think>\n\n</think>\n\n"
    assert stubborn.splits("Yes.", **fields) == (None, "Yes.")


def test_a_request_wins_over_the_servers_template_variables(make_model, tmp_path):
    model = make_model(TEMPLATE)
    (file := tmp_path / "own.jinja").write_text("{{ enable_thinking }} {{ messages[0].content }}")
    with_defaults = partial(ChatTokenizer, model.folder, None, "{}", str(file))
    model.tokenizer = with_defaults({"enable_thinking": False})
    assert model.prompt("Go") == "False Go"
    assert model.prompt("Go", reasoning_effort="low") == "True Go"
    assert model.prompt("Go", chat_template_kwargs={"enable_thinking": 7}) == "7 Go"
    with pytest.raises(TokenizerError, match="chat_template_kwargs may not set messages"):
        with_defaults({"messages": []})


def test_a_template_gets_the_nearest_effort_that_it_accepts(make_model):
    model = make_model(
        "{% set effort = reasoning_effort or 'xhigh' %}"
        "{% if effort not in ['low', 'medium', 'xhigh'] %}{{ raise_exception('no') }}{% endif %}"
        "{{ effort }} {{ enable_thinking }} {{ messages[0].content }}"
    )
    asked = ["minimal", "low", "medium", "high", "max"]
    given = [model.prompt("Go", reasoning_effort=each).split()[0] for each in asked]
    assert given == ["low", "low", "medium", "xhigh", "xhigh"]
    assert model.prompt("Go", reasoning_effort="none") == "xhigh False Go"
    own = {"chat_template_kwargs": {"enable_thinking": False}}
    assert model.prompt("Go", reasoning_effort="low", **own) == "low False Go"


@pytest.mark.parametrize(
    "said",
    [
        {"reasoning": "Hm.", "content": "a"},
        {"reasoning_content": "Hm.", "content": "a"},
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "a"}]},
    ],
)
def test_reasoning_in_the_history_reaches_the_template(model, said):
    history = ["Go", {"role": "assistant", **said}, {"role": "tool", "content": "b"}]
    assert "assistant\n<think>\nHm.\n</think>\n\na<|im_end|>" in model.prompt(*history)


def test_reasoning_counts_against_the_context_only_where_the_template_shows_it(model):
    said = {"role": "assistant", "reasoning": "word " * 10**6, "content": "a"}
    assert "word" not in model.prompt("Go", said, "More")
    with pytest.raises(ApiError) as refusal:
        model.prompt("Go", said, {"role": "tool", "content": "b"})
    assert refusal.value.code == "context_length_exceeded"


# Conversations that cannot get stuck.

LLAMA = (
    """{% if tools %}<|start_header_id|>{{ '"parameters": ' }}{% endif %}{% for m in messages %}"""
    "{% if m.tool_calls and m.tool_calls | length != 1 %}{{ raise_exception('one') }}{% endif %}"
    "{% for c in m.tool_calls or [] %}{{ c.function.arguments | tojson }}{% endfor %}"
    "{{ m.content | trim }}{% endfor %}"
)
AWKWARD = r'{"name": "rm", "arguments": {"a": ["é🦩\ud83e\udda9\"\\", -1.5e3, {"b": null}]}}'
OUTPUT = f"<think>\n🦩 <|im_end|>\n</think>\n\n🦩.<tool_call>{AWKWARD}</tool_call>{call('tmp')}"
FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "rm", "arguments": {'),
    *(AWKWARD, "<|im_end|>", "<image>", r"\ud83e", "1e999", "NaN", "[" * 300, "\ufdd0", "\0"),
    *'{}[]":,\\ \n🦩',
]


@pytest.fixture(scope="module")
def readers(make_model, smollm, smolvlm):
    """A tokenizer for each way of writing calls into a prompt."""
    return [
        make_model(TEMPLATE, "added").tokenizer,
        make_model(LLAMA).tokenizer,
        smollm.ours,
        smolvlm.ours,
    ]


def goes_on(readers, chat_request, message):
    results = [
        {"role": "tool", "tool_call_id": each["id"], "content": message["content"]}
        for each in message.get("tool_calls", [])
    ]
    for later in (results, [*results, "More"]):
        request = chat_request("Go", message, *later, tools=TOOLS)
        for reader in readers:
            assert reader.encode_chat(request, CONTEXT) != [[]]


def cuts(text):
    """Each beginning and each end, as a client whose strings are UTF-16 makes them."""
    units = text.encode("utf-16-le")
    for at in range(0, len(units) + 1, 2):
        yield from (part.decode("utf-16-le", "surrogatepass") for part in (units[:at], units[at:]))


def test_an_answer_that_ends_at_any_token_is_accepted_in_the_history(model, readers, chat_request):
    tokens = model.encode(OUTPUT)
    for end in range(1, len(tokens) + 1):
        goes_on(readers, chat_request, model.says(tokens[:end], tools=TOOLS))


def test_an_answer_that_a_client_cuts_anywhere_is_accepted_in_the_history(
    make_model, readers, chat_request
):
    message = make_model(TEMPLATE, "added").says(OUTPUT, tools=TOOLS)
    function = message["tool_calls"][0]["function"]
    for holder, name in [(message, "reasoning"), (message, "content"), (function, "arguments")]:
        whole = holder[name]
        for holder[name] in cuts(whole):
            goes_on(readers, chat_request, message)
        holder[name] = whole


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=10).map("".join), st.booleans())
def test_whatever_a_model_writes_is_accepted_in_the_history(
    model, readers, chat_request, said, begins_a_call
):
    opening = '<tool_call>{"name": "rm", "arguments": {' if begins_a_call else ""
    goes_on(readers, chat_request, model.says(opening + said, tools=TOOLS))
