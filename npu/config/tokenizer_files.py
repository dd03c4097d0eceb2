"""Reads a model's tokenizer files as transformers does, which would load torch."""

import json
import re
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from npu.config.config_file import Config, ModelError, read_file

if TYPE_CHECKING:
    from npu.config.sentencepiece_model import SentencePieceModel

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_JSON_VOCABULARIES = ("tokenizer.json", "vocab.json")
# For these classes, transformers supplies the tokens that the files do not name.
_DEFAULT_TOKENS = {
    "GPT2Tokenizer": {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>"},
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>"},
    "Qwen2Tokenizer": {"eos_token": "<|endoftext|>"},
}


class _Added(msgspec.Struct):
    id: int
    content: str


class _Model(msgspec.Struct):
    vocab: msgspec.Raw = msgspec.Raw(b"{}")


class _Ids(msgspec.Struct):
    """The parts of tokenizer.json that give a token's id."""

    added_tokens: list[_Added] = []
    model: _Model = msgspec.field(default_factory=_Model)


class SavedTokenizer:
    """Raises ModelError for a file that cannot be used."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.settings = self.json("tokenizer_config.json")
        if "added_tokens_decoder" not in self.settings:
            self.settings |= self.json("special_tokens_map.json")

    def exists(self) -> bool:
        names = (*_JSON_VOCABULARIES, "tokenizer.model")
        return any((self._folder / name).exists() for name in names)

    def named_tokens(self) -> dict[str, str]:
        """bos_token, eos_token and the like, which templates read as variables."""
        kind = str(self.settings.get("tokenizer_class")).removesuffix("Fast")
        named = _DEFAULT_TOKENS.get(kind, {}) | self.settings
        spellings = {k: _spelling(v) for k, v in named.items() if k.endswith("_token")}
        return {name: spelling for name, spelling in spellings.items() if spelling}

    def special_tokens(self) -> list[str]:
        settings = self.settings
        extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
        listed = map(_spelling, extra if isinstance(extra, list) else [])
        return [*self.named_tokens().values(), *filter(None, listed)]

    def added_tokens(self) -> dict[int, str]:
        listed = {id: token.content for id, token in self._listed_tokens().items()}
        return listed | {token.id: token.content for token in self._ids.added_tokens}

    def end_token(self) -> int | None:
        """The id of eos_token. The tokenizer is not built, which is slow for a large one."""
        if (spelling := self.named_tokens().get("eos_token")) is None:
            return None
        for id, token in self.added_tokens().items():
            if token == spelling:
                return id
        return self.vocabulary().get(spelling)

    def vocabulary(self) -> dict[str, int]:
        """The id of each piece. It may lack the added tokens."""
        vocab = msgspec.json.decode(self._ids.model.vocab) or self.json("vocab.json")
        if not vocab and self._pieces:
            vocab = self._pieces.vocab
        if isinstance(vocab, list):  # a Unigram model lists its pieces with their scores
            vocab = {piece: id for id, (piece, _) in enumerate(vocab)}
        return dict(vocab)

    def load(self) -> Tokenizer:
        """The vocabulary with all added tokens, and the pipeline that the files describe."""
        text = self.text("tokenizer.json")
        try:
            if text is not None:
                tokenizer = Tokenizer.from_str(text)
            else:
                tokenizer = self._pieces.tokenizer() if self._pieces else self._from_merges()
        except ModelError:
            raise
        except Exception as error:  # tokenizers raises nothing narrower
            name = "vocab.json with merges.txt" if text is None else "tokenizer.json"
            raise self._invalid(name, error) from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        listed, present = self._listed_tokens(), tokenizer.get_added_tokens_decoder()
        if "added_tokens_decoder" not in self.settings:
            listed |= present
        # Only the repr shows all of a token's flags.
        tokenizer.add_tokens(
            [listed[i] for i in sorted(listed) if repr(listed[i]) != repr(present.get(i))]
        )
        if text is None:
            self._add_frame(tokenizer)
        return tokenizer

    def text(self, name: str) -> str | None:
        file = self._folder / name
        if not (file.exists() or file.is_symlink()):
            return None
        try:
            # transformers reads in text mode, which turns every kind of line end into "\n".
            return re.sub("\r\n?", "\n", read_file(file).decode("utf-8-sig"))
        except UnicodeError as error:
            raise ModelError(f"cannot read {file}: {error}; save it as UTF-8") from None

    def json(self, name: str) -> Config:
        text = self.text(name)
        try:
            value = {} if text is None else json.loads(text)
        except ValueError as error:
            raise ModelError(f"{self._folder / name} is not valid JSON: {error}") from None
        if not isinstance(value, dict):
            raise ModelError(f"{self._folder / name} does not hold a JSON object")
        return value

    @cached_property
    def _ids(self) -> _Ids:
        try:
            return msgspec.json.decode(self.text("tokenizer.json") or "{}", type=_Ids)
        except msgspec.DecodeError as error:
            raise self._invalid("tokenizer.json", error) from None

    @cached_property
    def _pieces(self) -> "SentencePieceModel | None":
        """The SentencePiece model, or None if the folder has another tokenizer or none."""
        file = self._folder / "tokenizer.model"
        if not file.exists() or any((self._folder / name).exists() for name in _JSON_VOCABULARIES):
            return None
        # Any other class is the checkpoint's own code, which may split text in its own way.
        kind = str(self.settings.get("tokenizer_class") or "LlamaTokenizer")
        if kind.removesuffix("Fast") != "LlamaTokenizer":
            raise ModelError(
                f"{file} is for the class {kind}, and Vigil reads only LlamaTokenizer's; "
                "write a tokenizer.json from it with AutoTokenizer's save_pretrained"
            )
        # A slow import, which few models need.
        from npu.config.sentencepiece_model import SentencePieceModel

        return SentencePieceModel(file)

    def _from_merges(self) -> Tokenizer:
        """A byte-level BPE tokenizer, as GPT-2's and Qwen's slow classes save it."""
        vocab, merges = self.json("vocab.json"), self.text("merges.txt")
        if not vocab or merges is None:
            raise ModelError(
                f"{self._folder / 'tokenizer.json'} is missing, and so is "
                f"{'merges.txt' if vocab else 'vocab.json'}; "
                "copy the tokenizer's files from the base model"
            )
        lines = (line.split() for line in merges.split("\n") if not line.startswith("#version"))
        pairs = [(left, right) for left, right in filter(None, lines)]
        # Apart from a few that were added by hand, every token is a byte or the result of a merge.
        made = {*map("".join, pairs), *self.added_tokens().values()}
        unmade = sum(len(token) > 1 and token not in made for token in vocab)
        if unmade > len(vocab) / 100:
            raise ModelError(
                f"{self._folder / 'merges.txt'} lacks the merges for {unmade:,} tokens of "
                "vocab.json; was its download cut short? Download it again"
            )
        tokenizer = Tokenizer(models.BPE(vocab, pairs))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _add_frame(self, tokenizer: Tokenizer) -> None:
        """Without tokenizer.json, the settings say whether a text gets a start or an end token."""
        named = self.named_tokens()
        start, end = (
            [named[name]] if self.settings.get(f"add_{name}") and name in named else []
            for name in ("bos_token", "eos_token")
        )
        ids = [(token, tokenizer.token_to_id(token)) for token in {*start, *end}]
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[*start, "$A", *end], special_tokens=ids
        )

    def _listed_tokens(self) -> dict[int, AddedToken]:
        """The added tokens that the settings list, or else the older added_tokens.json."""
        listed: Any = self.settings.get("added_tokens_decoder")
        where = "tokenizer_config.json: added_tokens_decoder"
        if listed is None:
            where, special = "added_tokens.json", self.special_tokens()
            listed = {
                str(id): {"content": token, "special": token in special}
                for token, id in self.json(where).items()
            }
        try:
            return {
                int(id): AddedToken(
                    each["content"], **{k: each[k] for k in _TOKEN_FLAGS if k in each}
                )
                for id, each in listed.items()
            }
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ModelError(f"{self._folder}/{where} is malformed: {error!r}") from None

    def _invalid(self, name: str, error: Exception) -> ModelError:
        return ModelError(f"{self._folder / name} is not a valid tokenizer: {error}")


def _spelling(token: object) -> str | None:
    match token:
        case str(spelling) | {"content": str(spelling)}:
            return spelling
    return None
