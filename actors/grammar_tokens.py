"""A model's vocabulary as llguidance sees it, the same in the API and in the engines."""

from pathlib import Path

from llguidance import LLTokenizer

from npu.spec import ModelSpec


def grammar_tokenizer(model: ModelSpec) -> LLTokenizer:
    """Its masks are at least as wide as the logits, and end a grammar on the model's EOS tokens.

    Takes a fraction of a second. Raises OSError or ValueError if tokenizer.json cannot be used.
    """
    source = (Path(model.folder) / "tokenizer.json").read_text(encoding="utf-8-sig")
    return LLTokenizer(source, n_vocab=model.text.vocab, eos_token=list(model.eos_tokens) or None)
