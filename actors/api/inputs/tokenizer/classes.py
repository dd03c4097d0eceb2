"""What transformers 5 does to a tokenizer.json, by the tokenizer's class.

For these classes it takes the vocabulary, the merges and the post-processor from the file, and
builds the rest anew. Any other class, such as Llama 3's, uses the file as it is.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

Settings = Mapping[str, Any]  # tokenizer_config.json

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Combining marks, such as the vowel signs of Hindi and Thai, count as letters.
_QWEN3_5_WORDS = _QWEN_WORDS.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s", r"[^\s\p{M}")
_SPACE = "\u2581"  # as SentencePiece spells it


def rebuild(tokenizer: Tokenizer, settings: Settings, model_type: object) -> None:
    name = str(settings.get("tokenizer_class") or "").removesuffix("Fast")
    # Many Qwen2 checkpoints name a wrong class, so transformers ignores the name for them.
    if model_type == "qwen2" or (not name and model_type in ("qwen2_5_vl", "qwen3")):
        name = "Qwen2Tokenizer"
    if str(model_type).startswith("qwen3_5"):
        name = "Qwen3_5Tokenizer"
    if name in _CLASSES and isinstance(tokenizer.model, models.BPE):
        _CLASSES[name](tokenizer, settings)


def _gpt2(tokenizer: Tokenizer, settings: Settings) -> None:
    """SmolLM's file has a Digits step, so the two split a numbered list differently."""
    prefix_space = bool(settings.get("add_prefix_space"))
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.model.ignore_merges = False


def _qwen2(tokenizer: Tokenizer, settings: Settings, pattern: str = _QWEN_WORDS) -> None:
    prefix_space = bool(settings.get("add_prefix_space"))
    words = pre_tokenizers.Split(Regex(pattern), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=False)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.model.ignore_merges = False


def _llama2(tokenizer: Tokenizer, settings: Settings) -> None:
    if isinstance(tokenizer.decoder, decoders.ByteLevel):
        return  # Llama 3's tokenizer, under Llama 2's class name
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    scheme = "never"
    if settings.get("add_prefix_space") is not False:
        scheme = "always" if settings.get("legacy") else "first"
        steps.append(decoders.Strip(content=" ", left=1))
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme=scheme, split=False)
    tokenizer.decoder = decoders.Sequence(steps)


_CLASSES: dict[str, Callable[[Tokenizer, Settings], None]] = {
    "GPT2Tokenizer": _gpt2,
    "LlamaTokenizer": _llama2,
    "Qwen2Tokenizer": _qwen2,
    "Qwen3_5Tokenizer": partial(_qwen2, pattern=_QWEN3_5_WORDS),
}
