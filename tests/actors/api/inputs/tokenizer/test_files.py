"""The tokenizer and the template are those that transformers takes from the same folder."""

import io
import json
import shutil

import pytest
from sentencepiece import SentencePieceTrainer
from tokenizers import Tokenizer
from transformers import AutoTokenizer, ProcessorMixin

from actors.api.inputs.tokenizer.files import TokenizerFiles
from actors.grammar_tokens import grammar_tokenizer
from bench.checkpoints import builders
from bench.checkpoints.builders import edit_json
from npu.config.spec import ModelError, read_spec

TEXT = "<|im_start|>user\nIt's 2024:\n\n 1. 图片 <tool_call>e\u0301</tool_call><|im_end|>"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return builders.qwen2(tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def as_a_slow_tokenizer_saves_it(folder):
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()


def forget_the_added_tokens(folder):
    settings = json.loads((file := folder / "tokenizer_config.json").read_text())
    listed = settings.pop("added_tokens_decoder")
    file.write_text(json.dumps(settings))
    return {token["content"]: int(id) for id, token in listed.items()}


def with_added_tokens_json(folder):
    as_a_slow_tokenizer_saves_it(folder)
    (folder / "added_tokens.json").write_text(json.dumps(forget_the_added_tokens(folder)))


def with_a_start_token(folder):
    as_a_slow_tokenizer_saves_it(folder)
    edit_json(folder / "tokenizer_config.json", add_bos_token=True, bos_token="<|endoftext|>")


def with_an_old_map(folder):
    (folder / "special_tokens_map.json").write_text('{"eos_token": "<|endoftext|>"}')


def with_an_old_map_that_counts(folder):
    forget_the_added_tokens(folder)
    with_an_old_map(folder)


@pytest.mark.parametrize(
    "change",
    [
        as_a_slow_tokenizer_saves_it,
        with_added_tokens_json,
        with_a_start_token,
        with_an_old_map,
        with_an_old_map_that_counts,
    ],
)
def test_the_tokens_and_the_end_token_are_transformers(folder, change):
    change(folder)
    edit_json(folder / "config.json", eos_token_id=None)
    edit_json(folder / "generation_config.json", eos_token_id=None)
    files, theirs = TokenizerFiles(folder), AutoTokenizer.from_pretrained(folder)
    assert files.tokenizer(None).encode(TEXT).ids == theirs(TEXT).input_ids
    assert files.named_tokens()["eos_token"] == theirs.eos_token
    assert (spec := read_spec(folder)).eos_tokens == (theirs.eos_token_id,)
    words = theirs("the weather", add_special_tokens=False).input_ids
    assert grammar_tokenizer(spec).decode_str(words) == "the weather"


@pytest.mark.parametrize("line_end", [b"\r\n", b"\r", b" \n\n"])
def test_merges_are_read_with_any_line_end_but_not_cut_short(folder, line_end):
    expected = TokenizerFiles(folder).tokenizer(None).encode(TEXT).ids
    as_a_slow_tokenizer_saves_it(folder)
    lines = (file := folder / "merges.txt").read_bytes().splitlines()
    file.write_bytes(line_end.join(lines))
    assert TokenizerFiles(folder).tokenizer(None).encode(TEXT).ids == expected
    file.write_bytes(line_end.join(lines[:-20]))
    with pytest.raises(ModelError, match=r"merges\.txt lacks the merges for 20 tokens"):
        TokenizerFiles(folder).tokenizer(None)


@pytest.fixture
def sentencepiece_folder(tmp_path):
    """As Vicuna and OpenLLaMA were published."""
    folder = builders.llama3(tmp_path / "llama")
    for name in ("tokenizer.json", "generation_config.json"):
        (folder / name).unlink()
    edit_json(folder / "config.json", eos_token_id=None)
    SentencePieceTrainer.Train(
        sentence_iterator=iter(["the weather there is rather wet,  and the other is wetter"] * 9),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        user_defined_symbols=["<tool_call>"],
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_a_folder_with_only_tokenizer_model_has_transformers_tokens(sentencepiece_folder, settings):
    edit_json((folder := sentencepiece_folder) / "tokenizer_config.json", **settings)
    (folder / "added_tokens.json").write_text('{"<|im_end|>": 300}')
    ours, theirs = TokenizerFiles(folder).tokenizer(None), AutoTokenizer.from_pretrained(folder)
    for text in (TEXT, "the  weather</s>is<unk> wetter there<s> and rather"):
        assert (ids := ours.encode(text).ids) == theirs(text).input_ids
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    assert read_spec(folder).eos_tokens == (theirs.eos_token_id,)
    grammar = grammar_tokenizer(read_spec(folder))
    assert grammar.decode_str(grammar.tokenize_str("the weather 图")) == "the weather 图"


def test_a_tokenizer_model_that_cannot_be_read_as_llamas_is_refused(sentencepiece_folder):
    file = sentencepiece_folder / "tokenizer.model"
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(ModelError, match=r"tokenizer\.model is not a SentencePiece BPE model"):
        read_spec(file.parent)
    edit_json(file.parent / "tokenizer_config.json", tokenizer_class="YiTokenizer")
    with pytest.raises(ModelError, match="for the class YiTokenizer"):
        TokenizerFiles(file.parent).tokenizer(None)


def test_the_template_is_transformers_choice_among_all_that_a_folder_has(folder):
    def assert_alike():
        files = TokenizerFiles(folder)
        of_tokenizer = AutoTokenizer.from_pretrained(folder).get_chat_template()
        of_processor = ProcessorMixin.get_processor_dict(folder)[0].get("chat_template")
        assert files.chat_template(vision=False) == of_tokenizer
        assert files.chat_template(vision=True) == (of_processor or of_tokenizer)

    assert_alike()
    (folder / "chat_template.jinja").write_bytes(b"saved\r\non Windows")
    assert_alike()
    (folder / "chat_template.json").write_text('{"chat_template": "of the processor"}')
    assert_alike()
    (folder / "processor_config.json").write_text('{"chat_template": "in its config"}')
    assert_alike()


def test_a_named_template_for_tools_is_found_wherever_it_is_saved(folder):
    assert TokenizerFiles(folder).tool_template() is None
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "own"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    assert TokenizerFiles(folder).tool_template() == "own"
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    assert (folder / "additional_chat_templates").is_dir()
    files = TokenizerFiles(folder)
    assert (files.chat_template(vision=False), files.tool_template()) == ("plain", "own")
