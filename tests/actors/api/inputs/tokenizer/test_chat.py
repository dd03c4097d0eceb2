import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from actors.api.errors import ApiError
from actors.api.inputs.tokenizer.chat import ChatTokenizer, TokenizerError
from bench.checkpoints import builders, reasoning

CONTEXT = 8192
TOOLS = [{"type": "function", "function": {"name": "f"}}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:;base64,AA"}}
FRAGMENTS = [" ", "\n", "1", ".", "a", "ab", "'s", "é", "😀", "<", "<|im_", "\ufdd0", "<think>"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.characters(codec="utf-8"), max_size=8).map("".join)


def text(words):
    return {"type": "text", "text": words}


def oracle_ids(model, messages, **options):
    return model.oracle.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False, **options
    )


def refusal(tokenizer, request, context=CONTEXT):
    with pytest.raises(ApiError) as caught:
        tokenizer.encode_chat(request, context)
    assert caught.value.status == 400
    return caught.value


@pytest.fixture
def folder(sentencepiece, tmp_path):
    return Path(shutil.copytree(sentencepiece.folder, tmp_path / "model"))


@pytest.fixture
def render(folder, sentencepiece, chat_request):
    """The prompt that a template makes of messages, with | for each image."""

    def render(template, *messages, placeholder=None, **fields):
        (folder / "chat_template.jinja").write_text(template)
        request = chat_request(*messages, **fields)
        runs = ChatTokenizer(folder, placeholder).encode_chat(request, CONTEXT)
        return "|".join(map(sentencepiece.oracle.decode, runs))

    return render


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.tuples(st.sampled_from(["system", "user", "assistant"]), TEXTS), min_size=1))
@example([("user", "\n\n1. Count to 100 ")])
def test_the_ids_are_those_of_transformers(smollm, smolvlm, sentencepiece, chat_request, turns):
    messages = [{"role": role, "content": content} for role, content in turns]
    for model in (smollm, smolvlm, sentencepiece):
        runs = model.ours.encode_chat(chat_request(*messages), CONTEXT)
        assert runs == [oracle_ids(model, messages)]


@settings(derandomize=True, deadline=None)
@given(st.lists(TEXTS.map(text) | st.just(IMAGE), min_size=1, max_size=5))
def test_the_runs_are_transformers_ids_around_the_images(smolvlm, chat_request, content):
    request = chat_request(content)
    runs = smolvlm.ours.encode_chat(request, CONTEXT)
    image_token = smolvlm.oracle.convert_tokens_to_ids("<image>")
    assert len(runs) == content.count(IMAGE) + 1
    spliced = [token for run in runs for token in (*run, image_token)][:-1]
    assert spliced == oracle_ids(smolvlm, request.messages)


@pytest.mark.parametrize(
    "pieces",
    [
        ["<image>"],
        ["<fake_token_around_image><global-img><image><end_of_utterance>\nAssistant:"],
        ["<ima", "ge>"],
        ["<", "", "image", ">"],
        ["\ufdd0<image>\ufdd0"],
    ],
)
def test_a_users_spelling_of_a_special_token_stays_text(smolvlm, chat_request, pieces):
    request = chat_request([*map(text, pieces), IMAGE])
    before, after = smolvlm.ours.encode_chat(request, CONTEXT)
    as_text = smolvlm.oracle.encode("User: " + "".join(pieces), split_special_tokens=True)
    assert before == smolvlm.oracle.encode("<|im_start|>") + as_text
    assert after == smolvlm.oracle.encode("<end_of_utterance>\nAssistant:")


def test_a_spelling_stays_text_in_a_name_and_where_the_template_trims_it_together(
    folder, sentencepiece, chat_request
):
    template = "{% for m in messages %}{{ m.name }}{{ m.content | trim }}{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    request = chat_request({"role": "user", "name": "</s>", "content": "</ "}, " s>")
    [run] = ChatTokenizer(folder, None).encode_chat(request, CONTEXT)
    assert sentencepiece.oracle.decode(run, skip_special_tokens=True) == "</s></s>"


@pytest.mark.parametrize("written", ["| tojson", "| tojson(ensure_ascii=True)", "| string"])
def test_a_spelling_stays_text_in_tools_calls_and_variables(
    folder, sentencepiece, chat_request, written
):
    shown = "".join(f"{{{{ {name} {written} }}}}" for name in ("tools", "messages", "note"))
    template = "{# tool_calls #}<tool_call>{{ messages[0].content }}" + shown
    (folder / "chat_template.jinja").write_text(template)
    function = {"name": "</s>", "description": "</s>", "parameters": {"properties": {"</s>": {}}}}
    call = {"id": "</s>", "function": {"name": "</s>", "arguments": '{"</s>": ["</s>"]}'}}
    request = chat_request(
        "a",
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "</s>", "content": "</s>"},
        tools=[{"type": "function", "function": function}],
        chat_template_kwargs={"note": {"</s>": "</s>"}},
    )
    [run] = ChatTokenizer(folder, None).encode_chat(request, CONTEXT)
    assert sentencepiece.oracle.eos_token_id not in run
    assert sentencepiece.oracle.decode(run).count("/s>") == 11


@pytest.fixture(scope="module")
def qwen_vl(tmp_path_factory):
    """As in Qwen2.5-VL, the processor's template has the images and the tokenizer's the tools."""
    from transformers import AutoTokenizer

    folder = builders.qwen2_5_vl(tmp_path_factory.mktemp("qwen-vl"))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "chat_template.json").write_text(
        json.dumps({"chat_template": config["chat_template"]})
    )
    builders.edit_json(folder / "tokenizer_config.json", chat_template=reasoning.TEMPLATE)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    markup = ["<|box_start|>", "<|box_end|>", "<|object_ref_start|>"]
    tokenizer.add_special_tokens(markup)
    tokenizer.save(str(folder / "tokenizer.json"))
    ours = ChatTokenizer(folder, "<|image_pad|>", "<|vision_start|>{}<|vision_end|>")
    oracle = AutoTokenizer.from_pretrained(folder)
    oracle.add_tokens(markup, special_tokens=True)
    return SimpleNamespace(ours=ours, oracle=oracle, default=config["chat_template"])


def test_a_special_token_that_is_neither_structure_nor_media_stays_a_token(qwen_vl, chat_request):
    messages = [{"role": "user", "content": "<|object_ref_start|><|box_start|>(1,2)<|box_end|>"}]
    [run] = qwen_vl.ours.encode_chat(chat_request(*messages), CONTEXT)
    assert run == oracle_ids(qwen_vl, messages, chat_template=qwen_vl.default)
    assert qwen_vl.oracle.convert_tokens_to_ids("<|box_start|>") in run


@pytest.mark.parametrize("name", builders.QWEN_TOKENS)
def test_structure_and_media_stay_text_even_if_the_template_lacks_them(qwen_vl, chat_request, name):
    [[typed], [empty]] = (
        qwen_vl.ours.encode_chat(chat_request(words), CONTEXT) for words in (f"<|{name}|>", "")
    )
    assert typed.count(builders.QWEN_TOKENS[name]) == empty.count(builders.QWEN_TOKENS[name])


def test_a_token_that_the_template_composes_stays_text(folder, chat_request):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["[U]"])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}[{{ m.role[0] | upper }}]{{ m.content }}{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    [run] = ChatTokenizer(folder, None).encode_chat(chat_request("[U]"), CONTEXT)
    assert run.count(tokenizer.token_to_id("[U]")) == 1


def test_a_vision_model_gets_its_tokenizers_wording_for_tools(qwen_vl, chat_request):
    before, after = qwen_vl.ours.encode_chat(chat_request([IMAGE, text("a")], tools=TOOLS), CONTEXT)
    messages = [{"role": "user", "content": "<|vision_start|><|image_pad|><|vision_end|>a"}]
    expected = oracle_ids(qwen_vl, messages, tools=TOOLS)
    assert [*before, builders.QWEN_TOKENS["image_pad"], *after] == expected


def test_a_template_named_tool_use_serves_the_requests_with_tools(folder, chat_request):
    from transformers import AutoTokenizer

    for_tools = "{% for t in tools %}<tool_call>{{ t.function.name }}{% endfor %}"
    named = [
        {"name": "default", "template": "b{{ messages[0].content }}"},
        {"name": "tool_use", "template": for_tools + "{{ '' + messages[0].content }}"},
    ]
    builders.edit_json(folder / "tokenizer_config.json", chat_template=named)
    model = SimpleNamespace(oracle=AutoTokenizer.from_pretrained(folder))
    for tools in (None, TOOLS):
        runs = ChatTokenizer(folder, None).encode_chat(
            chat_request([text("a")], tools=tools), CONTEXT
        )
        assert runs == [oracle_ids(model, [{"role": "user", "content": "a"}], tools=tools)]


def test_chat_template_kwargs_reach_the_template_but_replace_nothing_of_its_own(render):
    template = "{{ messages[0].content }}{{ 'b' if thinking }}"
    assert render(template, "a", chat_template_kwargs={"thinking": True}) == "ab"
    for name in ("messages", "eos_token"):
        with pytest.raises(ApiError, match=f"chat_template_kwargs may not set {name}"):
            render(template, "a", chat_template_kwargs={name: "b"})


@pytest.mark.parametrize(
    "options",
    [{"add_generation_prompt": False}, {"continue_final_message": True}],
)
def test_the_prompt_may_end_with_or_inside_the_final_message(smollm, chat_request, options):
    messages = [{"role": "user", "content": "Count"}, {"role": "assistant", "content": "1, 2,"}]
    expected = smollm.oracle.apply_chat_template(messages, return_dict=False, **options)
    assert smollm.ours.encode_chat(chat_request(*messages, **options), CONTEXT) == [expected]


@settings(derandomize=True, deadline=None)
@given(st.lists(TEXTS | st.sampled_from(["<|im_end|>", "</s>", "<|user|> "])).map("".join))
def test_a_whole_prompt_has_the_ids_of_transformers_special_tokens_too(
    smollm, sentencepiece, words
):
    for model in (smollm, sentencepiece):
        tokens = model.ours.encode_text(words, CONTEXT, "prompt", add_special_tokens=True)
        assert tokens == model.oracle.encode(words)
        assert model.ours.vocabulary.decode(tokens) == model.oracle.decode(tokens)


def test_a_base_model_takes_prompts_and_refuses_messages(folder, sentencepiece, chat_request):
    (folder / "tokenizer_config.json").write_text("{}")
    tokenizer = ChatTokenizer(folder, None)
    tokens = tokenizer.encode_text("ab", CONTEXT, "prompt", add_special_tokens=True)
    assert tokens == sentencepiece.oracle.encode("ab")
    assert "chat template" in refusal(tokenizer, chat_request("a")).message


def test_a_template_that_takes_only_strings_gets_parts_a_line_each(smollm, chat_request):
    runs = smollm.ours.encode_chat(chat_request([text("One"), text("two")]), CONTEXT)
    assert runs == [oracle_ids(smollm, [{"role": "user", "content": "One\ntwo"}])]


def test_each_role_gets_its_content_in_the_form_that_the_template_reads(render):
    template = (
        "{% for m in messages %}{% if m.role == 'system' %}{{ m.content }}"
        "{% else %}{% for part in m.content %}[{{ part.text }}]{% endfor %}{% endif %}{% endfor %}"
    )
    assert render(template, {"role": "system", "content": [text("a")]}, "b") == "a[b]"


@pytest.mark.parametrize("late", ["", "{{ raise_exception('The system message must be first') }}"])
def test_a_late_system_message_that_the_template_drops_or_refuses_joins_its_neighbour(render, late):
    template = (
        "{% for m in messages %}{% if m.role == 'system' and not loop.first %}"
        + late
        + "{% else %}"
        "[{{ m.role[0] }}:{{ m.content }}]{% endif %}{% endfor %}"
    )
    roles = ["system", "developer", "user", "system", "assistant", "system", "user"]
    messages = [{"role": role, "content": str(index)} for index, role in enumerate(roles)]
    messages[2]["content"] = [IMAGE]
    assert render(template, *messages, placeholder="<i>") == "[s:0\n1][u:|\n3][a:4][u:5\n6]"


def test_a_template_that_would_write_a_list_of_parts_as_json_gets_their_text(render):
    assert render("{{ messages[-1].content | tojson }}", [text("a")]) == '"a"'


def test_a_template_that_takes_only_strings_can_place_images(render):
    template = "{{ messages[0].content }}"
    assert render(template, [text("<i>"), IMAGE], placeholder="<i>") == "<i>\n|"


def test_the_templates_environment_is_that_of_transformers(render, sentencepiece):
    template = (
        "{% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}\n"
        "  {% break %}\n{% endfor %}{{ eos_token }}{{ tools is none }}{{ strftime_now('%%') }}\n"
    )
    messages = [{"role": "user", "content": "é<&"}] * 2
    expected = oracle_ids(sentencepiece, messages, chat_template=template)
    assert render(template, *messages) == sentencepiece.oracle.decode(expected)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("a", "placed 0 images, and the request has 1"),
    ],
)
def test_a_template_that_cannot_take_the_messages_is_a_400(render, template, words):
    with pytest.raises(ApiError, match=words) as caught:
        render(template, [IMAGE], placeholder="<i>")
    assert (caught.value.status, caught.value.param) == (400, "messages")


def test_an_image_for_a_text_model_is_refused_by_its_field(smollm, chat_request):
    error = refusal(smollm.ours, chat_request([text("a"), IMAGE]))
    assert error.param == "messages[0].content[1].image_url.url"


@pytest.mark.parametrize("words", [100_000, 4_000_000])
def test_a_prompt_far_beyond_the_context_is_refused_mostly_unread(
    smollm, chat_request, monkeypatch, words
):
    read = []
    encode = smollm.ours._encode
    monkeypatch.setattr(smollm.ours, "_encode", lambda text: read.append(len(text)) or encode(text))
    assert refusal(smollm.ours, chat_request("word " * words)).code == "context_length_exceeded"
    assert sum(read) < 150_000


def test_a_long_text_that_fits_in_few_tokens_is_not_refused(smollm, chat_request):
    request = chat_request(" internationally" * 900)
    assert smollm.ours.encode_chat(request, 1000) == [oracle_ids(smollm, request.messages)]


def test_threads_that_share_a_tokenizer_get_their_own_answers(smollm, chat_request):
    requests = [chat_request(f"<|im_end|>{i} " * 50) for i in range(64)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda r: smollm.ours.encode_chat(r, CONTEXT), requests))
    assert together == [smollm.ours.encode_chat(request, CONTEXT) for request in requests]


def test_the_template_is_found_where_transformers_looks_first(render, folder):
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "processor's"}))
    assert render("tokenizer's", "a") == "tokenizer's"
    assert render("tokenizer's", "a", placeholder="<i>") == "processor's"


@pytest.mark.parametrize("name", ["mine.jinja", "mine.json"])
def test_the_operators_template_replaces_the_models(folder, sentencepiece, chat_request, name):
    source = "b{{ messages[0].content }}{{ eos_token }}"
    (folder / name).write_text(json.dumps({"chat_template": source}) if "json" in name else source)
    tokenizer = ChatTokenizer(sentencepiece.folder, None, template_file=str(folder / name))
    [run] = tokenizer.encode_chat(chat_request("a"), CONTEXT)
    assert sentencepiece.oracle.decode(run) == "ba</s>"
    assert tokenizer.info["chat_template"] == source


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("gone.jinja", None, "cannot read .*gone.jinja .*: No such file"),
        ("mine.jinja", b"\xe9", "can't decode"),
        ("mine.jinja", b"\n{% if %}", "broken at line 2"),
        ("mine.jinja", b"{{ 1 | no_such_filter }}", "No filter named"),
        ("mine.jinja", b"{{ chat.turns }}", "'chat' is undefined"),
        ("mine.jinja", b"", "does not write a user's message"),
        ("mine.json", b"{}", "missing required field `chat_template`"),
    ],
)
def test_a_bad_template_file_is_named_with_its_conf_key(folder, name, content, words):
    if content is not None:
        (folder / name).write_bytes(content)
    with pytest.raises(TokenizerError, match=words) as caught:
        ChatTokenizer(folder, None, template_file=str(folder / name))
    assert "(model.chat_template)" in str(caught.value)


def test_of_several_named_templates_the_default_is_used(folder, sentencepiece, chat_request):
    named = [{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    [run] = ChatTokenizer(folder, None).encode_chat(chat_request("a"), CONTEXT)
    assert sentencepiece.oracle.decode(run) == "b"


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("tokenizer.json", None, "tokenizer.json is missing"),
        ("tokenizer.json", b"{}", "tokenizer.json is not a valid tokenizer"),
        ("tokenizer_config.json", b'{"a', "tokenizer_config.json is not valid JSON"),
        ("tokenizer_config.json", b"[]", "does not hold a JSON object"),
        ("chat_template.jinja", b"\xe9", "cannot read"),
        ("chat_template.jinja", b"\n{% if %}", "chat template is broken at line 2"),
    ],
)
def test_a_missing_or_broken_file_is_one_clear_line(folder, name, content, words):
    (folder / name).unlink(missing_ok=True)
    if content is not None:
        (folder / name).write_bytes(content)
    with pytest.raises(TokenizerError, match=words) as caught:
        ChatTokenizer(folder, None)
    assert "\n" not in str(caught.value)
