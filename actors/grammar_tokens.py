"""A model's vocabulary as llguidance sees it, the same in the API and in the engines."""

from pathlib import Path

from llguidance import LLParserLimits, LLTokenizer

from npu.config.identity import require_descriptions
from npu.config.spec import ModelError, ModelSpec
from npu.config.tokenizer_files import SavedTokenizer

# An engine can build any grammar that the API checked under these limits. Errors are not verbose,
# since a verbose error quotes the grammar.
LIMITS = LLParserLimits(verbose_errors=False)
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt")


def grammar_tokenizer(model: ModelSpec) -> LLTokenizer:
    """A tokenizer whose masks cover the logits, and end a grammar on the model's EOS tokens.

    Takes a fraction of a second. Raises ValueError if the tokenizer cannot be used.
    """
    try:
        saved = SavedTokenizer(Path(model.folder))
        source = saved.text("tokenizer.json") or saved.load().to_str()
        require_descriptions(model, only=_VOCABULARY_FILES)
    except ModelError as error:
        raise ValueError(str(error)) from None
    # Each call holds the GIL, so two calls let other threads run in between.
    bare = LLTokenizer(source, model.text.vocab, list(model.eos_tokens) or None, slices=[])
    return bare.with_slices(LLTokenizer.general_slices())
