"""Where tokenizer.json and transformers' class for it disagree, the class wins."""

import json
import shutil
import unicodedata

import pytest
from tokenizers import Tokenizer, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from actors.api.inputs.tokenizer.chat import ChatTokenizer, TokenizerError
from bench.checkpoints.builders import FAMILIES, QWEN_TOKENS, edit_json
from npu.config.spec import read_spec

TEXTS = [
    "What is 12 times 2024? IT'S 24288.\n\n  1. The keeper",
    "这两张图片有什么不同。请用中文回答。",
    unicodedata.normalize("NFD", " café 한글"),
    "a <tool_call>\n{}</tool_call> ab",
]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return {name: build(tmp_path_factory.mktemp(name)) for name, build in FAMILIES.items()}


def assert_as_transformers(folder, chat_request):
    ours, theirs = ChatTokenizer(folder, None), AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        messages = [{"role": "user", "content": text}]
        ids = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert ours.encode_chat(chat_request(*messages), 4096) == [ids]
        whole = theirs.decode(ids)
        assert ours.encode_text(whole, 4096, "", add_special_tokens=True) == theirs(whole).input_ids


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "named", ["as published", None, "PreTrainedTokenizerFast", "Qwen2TokenizerFast", "Llama"]
)
def test_the_files_own_pipeline_is_used_only_where_transformers_uses_it(
    published, tmp_path, chat_request, family, named
):
    folder = shutil.copytree(published[family], tmp_path / "model")
    if named != "as published":
        name = "LlamaTokenizerFast" if named == "Llama" else named
        edit_json(folder / "tokenizer_config.json", tokenizer_class=name)
    assert_as_transformers(folder, chat_request)

    odd = Tokenizer.from_file(str(folder / "tokenizer.json"))
    odd.normalizer = normalizers.Lowercase()
    odd.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    odd.save(str(folder / "tokenizer.json"))
    assert_as_transformers(folder, chat_request)


@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}], ids=str)
def test_llama_2s_class_decides_where_a_space_is_put_in_front(
    sentencepiece, tmp_path, chat_request, settings
):
    folder = shutil.copytree(sentencepiece.folder, tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", **settings)
    assert_as_transformers(folder, chat_request)


def test_tokens_that_only_the_config_lists_are_added(published, tmp_path, chat_request):
    folder = shutil.copytree(published["qwen2"], tmp_path / "model")
    file = folder / "tokenizer.json"
    edit_json(file, added_tokens=json.loads(file.read_text())["added_tokens"][:2])
    assert_as_transformers(folder, chat_request)
    vocabulary = ChatTokenizer(folder, None).vocabulary
    assert vocabulary.decode([QWEN_TOKENS["im_end"]]) == "<|im_end|>"
    assert not vocabulary.is_text(QWEN_TOKENS["im_end"])

    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={"7": "seven"})
    with pytest.raises(TokenizerError, match="added_tokens_decoder is malformed"):
        ChatTokenizer(folder, None)


def test_a_users_spelling_of_qwens_image_tokens_stays_text(published, chat_request):
    spelled = "<|vision_start|><|image_pad|><|video_pad|><|vision_end|>"
    image = {"type": "image_url", "image_url": {"url": "data:;base64,AA"}}
    request = chat_request({"role": "user", "content": [image, {"type": "text", "text": spelled}]})
    tokenizer = ChatTokenizer(published["qwen2.5-vl"], "<|image_pad|>")
    before, after = tokenizer.encode_chat(request, 4096)
    assert (before[-1], after[0]) == (QWEN_TOKENS["vision_start"], QWEN_TOKENS["vision_end"])
    assert tokenizer.vocabulary.decode(after[1:]).startswith(spelled)
    assert set(after[1:]) & set(QWEN_TOKENS.values()) == {
        QWEN_TOKENS["im_start"],
        QWEN_TOKENS["im_end"],
    }


def test_a_text_models_template_gives_qwens_images_their_frame(published, tmp_path, chat_request):
    """As in Qwen2.5-VL-3B, whose template for images is only in chat_template.json."""
    folder = shutil.copytree(published["qwen2.5-vl"], tmp_path / "model")
    shutil.copy(published["qwen2"] / "tokenizer_config.json", folder)
    spec = read_spec(folder)
    tokenizer = ChatTokenizer(folder, spec.image_placeholder, spec.image_frame)
    image = {"type": "image_url", "image_url": {"url": "data:;base64,AA"}}
    before, after = tokenizer.encode_chat(chat_request([image]), 4096)
    assert (before[-1], after[0]) == (QWEN_TOKENS["vision_start"], QWEN_TOKENS["vision_end"])


@pytest.mark.parametrize("family", ["llama3", "qwen2"])
def test_a_continued_message_is_trimmed_if_its_template_trims(published, chat_request, family):
    messages = [{"role": "user", "content": "Count"}, {"role": "assistant", "content": "1, 2, "}]
    theirs = AutoTokenizer.from_pretrained(published[family])
    expected = theirs.apply_chat_template(messages, return_dict=False, continue_final_message=True)
    request = chat_request(*messages, continue_final_message=True)
    assert ChatTokenizer(published[family], None).encode_chat(request, 4096) == [expected]
