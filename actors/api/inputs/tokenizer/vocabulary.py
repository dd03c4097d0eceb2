"""The bytes that each token stands for. A token may hold only a part of a UTF-8 character."""

import re
from collections.abc import Sequence

from tokenizers import Tokenizer, decoders

# Byte-level BPE spells a visible Latin-1 byte as itself, and the others as U+0100 and up.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(b for b in range(256) if b not in _VISIBLE)
}
# SentencePiece spells a byte of a character that it has no piece for as <0xE2>.
_PARTIAL_BYTE = re.compile(r"<0x([89A-F][0-9A-F])>")


class Vocabulary:
    """A tokenizer's vocabulary. Tokens that `tokenizer` gains later are not part of it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._pieces: dict[int, str] = {i: piece for piece, i in tokenizer.get_vocab().items()}
        self._special = {i for i, t in tokenizer.get_added_tokens_decoder().items() if t.special}
        self._decoder = tokenizer.decoder or decoders.Fuse()
        self._byte_level = isinstance(self._decoder, decoders.ByteLevel)
        self._texts: dict[int, str] = {}
        self.longest_token = max(map(len, self._pieces.values()), default=1)  # in characters

    def is_text(self, token: int) -> bool:
        """False for a special token, and for an id that only pads the model's logits."""
        return token in self._pieces and token not in self._special

    def text_of(self, token: int) -> str:
        """The token's text inside a string. Empty unless it is text made of whole characters."""
        if (text := self._texts.get(token)) is None:
            try:
                text = self.bytes_of(token).decode() if self.is_text(token) else ""
            except UnicodeDecodeError:
                text = ""
            self._texts[token] = text
        return text

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """The tokens as the tokenizer's own file spells them."""
        return [self._pieces.get(token, "") for token in tokens]

    def decode(self, tokens: Sequence[int]) -> str:
        """Decodes the tokens, with special tokens spelled out."""
        data = (self.bytes_of(token, first=at == 0) for at, token in enumerate(tokens))
        return b"".join(data).decode(errors="replace")

    def bytes_of(self, token: int, *, first: bool = False) -> bytes:
        """`first` is for the start of a text, where SentencePiece drops a leading space."""
        piece = self._pieces.get(token, "")
        if not self.is_text(token):
            return piece.encode()
        if self._byte_level:
            spells_bytes = all(char in _BYTE_OF for char in piece)  # An added token may not.
            return bytes(_BYTE_OF[char] for char in piece) if spells_bytes else piece.encode()
        if partial := _PARTIAL_BYTE.fullmatch(piece):
            return bytes.fromhex(partial[1])
        lead = "" if first else "a"
        text: str = self._decoder.decode([lead, piece] if lead else [piece])
        return text.removeprefix(lead).encode()
