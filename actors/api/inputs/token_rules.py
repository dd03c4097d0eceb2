"""`allowed_token_ids` and `bad_words` become rules that an engine can follow."""

from collections.abc import Callable

import numpy as np

from actors.api.errors import invalid
from actors.api.inputs.request import Options
from actors.messages import TokenRules


def token_rules(
    options: Options, vocab: int, encode: Callable[[str], list[int]]
) -> TokenRules | None:
    """As in vLLM, a bad word is its usual tokens, with or without a space before it.

    Raises ApiError if some output would leave no token to draw.
    """
    if options.allowed_tokens is None and not options.bad_words:
        return None
    allowed = np.full(vocab, options.allowed_tokens is None)
    allowed[list(options.allowed_tokens or ())] = True
    words = (word.lstrip() for word in options.bad_words)
    spellings = {tuple(encode(space + word)) for word in words for space in ("", " ")}
    banned = sorted(each for each in spellings if each and max(each) < vocab)
    allowed[[each[0] for each in banned if len(each) == 1]] = False
    if allowed.sum() == allowed[list({each[-1] for each in banned})].sum():
        raise invalid("bad_words", "could rule out every token that is allowed")
    sequences = tuple(each for each in banned if len(each) > 1)
    return TokenRules(np.packbits(allowed, bitorder="little").tobytes(), sequences)
