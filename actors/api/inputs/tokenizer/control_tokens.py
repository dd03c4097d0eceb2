"""Lets a chat template write control tokens while a user who spells one writes only text.

A control token is a special token that gives a chat its structure or stands for media. The other
special tokens, such as Qwen's <|box_start|>, are ordinary vocabulary that a user may write.

The tokenizer is told to read every special spelling as text, and is given a secret alias for each.
Control spellings in a user's text are escaped before the template runs. Afterwards, the spellings
that are not escaped become aliases. The prompt is still tokenized in one piece, so merges across
the edges of a user's text come out as they would without any of this.
"""

import re
import secrets
from collections.abc import Iterable

from tokenizers import AddedToken, Tokenizer

# A Unicode noncharacter, used like a backslash: the character after it stands for itself.
_ESCAPE = "\ufdd0"

# Control tokens that a template may never show: a processor writes them, or they end a text.
_CONTROL_NAME = re.compile(
    r"image|img|vision|video|audio|patch|row_\d+_col|im_(start|end|sep)|header|turn|system|user"
    r"|assistant|tool|python_tag|(begin|start|end)[_▁]?of|(?<![a-z])(eo[mst]|bos|pad|s)(?![a-z])",
    re.IGNORECASE,
)

IMAGE = -1  # stands for the image placeholder in the output of `resolve`


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, image_placeholder: str | None, structure: str) -> None:
        """Changes `tokenizer`: from here on it yields special tokens only for their aliases.

        Every special token that is spelled in `structure` is a control token.
        """
        specials = {
            token.content: (token, token_id)
            for token_id, token in tokenizer.get_added_tokens_decoder().items()
            if token.special
        }
        if image_placeholder:
            specials[image_placeholder] = AddedToken(image_placeholder, normalized=False), IMAGE

        secret = secrets.token_hex(16)
        self._aliases = {spelling: f"<{secret}:{i}>" for i, spelling in enumerate(specials)}
        tokenizer.encode_special_tokens = True
        tokenizer.add_tokens([_alias(t, self._aliases[t.content]) for t, _ in specials.values()])
        ids = {token.content: i for i, token in tokenizer.get_added_tokens_decoder().items()}
        self._meanings: dict[int, int] = {
            ids[self._aliases[spelling]]: token_id for spelling, (_, token_id) in specials.items()
        }

        guarded = [
            s
            for s in specials
            if s == image_placeholder or s in structure or _CONTROL_NAME.search(s)
        ]
        self._starts = re.compile(f"(?={_any_of(guarded)})")
        spellings = _any_of(specials)
        self._spellings = re.compile(spellings)
        self._raw_aliases = {s: a for s, a in self._aliases.items() if s != image_placeholder}
        self._escaped_or_control = re.compile(f"{_ESCAPE}(.)|{spellings}", re.DOTALL)
        self._beginnings = {s[:length] for s in guarded for length in range(1, len(s))}
        self._initials = {spelling[0] for spelling in (*guarded, _ESCAPE)}
        self._longest = max(map(len, guarded), default=0)

    def escape(self, text: str) -> str:
        """Makes a user's text safe to hand to the template."""
        if self._initials.isdisjoint(text):
            return text
        starts = {match.start() for match in self._starts.finditer(text)}
        # A second escape breaks the spelling, for a template that mangles escapes as repr does.
        starts.update([i + 1 for i in starts if text[i] != _ESCAPE and text[i + 1 : i + 2].strip()])
        # What comes next may complete a spelling that this text begins, even once it is trimmed.
        end = len(text.rstrip())
        tail = range(max(0, end - self._longest), end)
        starts.update(i for i in tail if text[i:end] in self._beginnings)
        cuts = sorted(starts)
        return _ESCAPE.join(text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))

    def disguise(self, prompt: str) -> str:
        """Turns the template's output into the tokenizer's input."""
        return self._escaped_or_control.sub(lambda m: m[1] or self._aliases.get(m[0], m[0]), prompt)

    def disguise_raw(self, prompt: str) -> str:
        """For a prompt that no template has written. It has no escapes, and no images."""
        return self._spellings.sub(lambda m: self._raw_aliases.get(m[0], m[0]), prompt)

    def resolve(self, tokens: list[int]) -> list[int]:
        """Turns the tokenizer's output into the model's tokens, and IMAGE."""
        return [self._meanings.get(token, token) for token in tokens]


def _any_of(spellings: Iterable[str]) -> str:
    return "|".join(map(re.escape, [*sorted(spellings, key=len, reverse=True), _ESCAPE]))


def _alias(token: AddedToken, spelling: str) -> AddedToken:
    return AddedToken(
        spelling,
        single_word=token.single_word,
        lstrip=token.lstrip,
        rstrip=token.rstrip,
        normalized=token.normalized,
    )
