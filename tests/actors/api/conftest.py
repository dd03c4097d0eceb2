import json
from dataclasses import dataclass

import pytest
from huggingface_hub import snapshot_download

from actors.api.inputs.model_rules import ModelRules
from actors.api.inputs.tokenizer.chat import ChatTokenizer
from actors.api.openai.request.chat import parse_chat


@dataclass
class Tokenizers:
    folder: str
    ours: ChatTokenizer
    oracle: object  # transformers' tokenizer


def load_tokenizers(name, image_placeholder):
    from transformers import AutoTokenizer

    folder = snapshot_download(name, allow_patterns=["*.json"])
    ours = ChatTokenizer(folder, image_placeholder)
    return Tokenizers(folder, ours, AutoTokenizer.from_pretrained(folder))


@pytest.fixture(scope="session")
def smollm():
    return load_tokenizers("HuggingFaceTB/SmolLM2-135M-Instruct", None)


@pytest.fixture(scope="session")
def smolvlm():
    return load_tokenizers("HuggingFaceTB/SmolVLM-256M-Instruct", "<image>")


@pytest.fixture(scope="session")
def sentencepiece(tmp_path_factory):
    """A tiny model in Llama 2's style: a leading space, byte fallback, composed special tokens."""
    from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoTokenizer

    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", "a"), ("a", "b")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(left=1),
        ]
    )
    tokenizer.add_special_tokens(["</s>", AddedToken("<|user|>", rstrip=True, normalized=False)])
    tokenizer.add_tokens(["<think>"])
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "</s>",
        "chat_template": "a{% for m in messages %}"
        "{{ '<|' + m.role + '|> ' + m.content + eos_token }}{% endfor %}a",
    }
    folder = tmp_path_factory.mktemp("sentencepiece")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Tokenizers(folder, ChatTokenizer(folder, None), AutoTokenizer.from_pretrained(folder))


@pytest.fixture(scope="session")
def chat_request():
    """Builds a request from messages, of which a string or a list of parts is a user's."""

    def build(*messages, **fields):
        messages = [m if isinstance(m, dict) else {"role": "user", "content": m} for m in messages]
        return parse_chat(json.dumps({"messages": messages, **fields}).encode(), ModelRules(50_000))

    return build
