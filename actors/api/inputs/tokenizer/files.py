"""Reads a model's tokenizer and chat template as transformers does, which would load torch."""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from actors.api.inputs.tokenizer.classes import rebuild

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class TokenizerError(Exception):
    """The model's tokenizer files cannot be used. The message is one line for the operator."""


class TokenizerFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._config = self._json("special_tokens_map.json") | self._json("tokenizer_config.json")

    def named_tokens(self) -> dict[str, str]:
        """bos_token, eos_token and the like, which templates read as variables."""
        spellings = {k: _spelling(v) for k, v in self._config.items() if k.endswith("_token")}
        return {name: spelling for name, spelling in spellings.items() if spelling}

    def tokenizer(self, image_placeholder: str | None) -> Tokenizer:
        file = self._folder / "tokenizer.json"
        text = self._text(file.name)
        if text is None:
            raise TokenizerError(f"{file} is missing")
        try:
            tokenizer = Tokenizer.from_str(text)
        except Exception as error:  # tokenizers raises nothing narrower
            raise TokenizerError(f"{file} is not a valid tokenizer: {error}") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        rebuild(tokenizer, self._config, self._json("config.json").get("model_type"))
        self._add_listed_tokens(tokenizer)

        # The config may call a token special that tokenizer.json does not.
        config = self._config
        extra = config.get("extra_special_tokens") or config.get("additional_special_tokens")
        listed = map(_spelling, extra if isinstance(extra, list) else [])
        added = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
        for spelling in (*self.named_tokens().values(), *listed, image_placeholder):
            if spelling and tokenizer.token_to_id(spelling) is not None:
                token = added.get(spelling, AddedToken(spelling, normalized=False))
                if not token.special:
                    tokenizer.add_special_tokens([token])
        return tokenizer

    def chat_template(self, *, vision: bool) -> str | None:
        """A vision model's template is its processor's, which prefers chat_template.json.

        A base model has none.
        """
        of_processor = self._json("chat_template.json").get("chat_template")
        of_tokenizer = self._text("chat_template.jinja") or self._config.get("chat_template")
        template = (of_processor or of_tokenizer) if vision else (of_tokenizer or of_processor)
        match template:
            case str():
                return template
            case list():
                for entry in template:
                    match entry:
                        case {"name": "default", "template": str(source)}:
                            return source
        return None

    def _add_listed_tokens(self, tokenizer: Tokenizer) -> None:
        """The config's list wins over tokenizer.json's, which may lack some of its tokens."""
        present = tokenizer.get_added_tokens_decoder()
        try:
            listed = {
                int(i): AddedToken(
                    each["content"], **{k: each[k] for k in _TOKEN_FLAGS if k in each}
                )
                for i, each in self._config.get("added_tokens_decoder", {}).items()
            }
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            file = self._folder / "tokenizer_config.json"
            raise TokenizerError(f"{file}: added_tokens_decoder is malformed: {error!r}") from None
        # Only the repr shows all of a token's flags.
        tokenizer.add_tokens(
            [listed[i] for i in sorted(listed) if repr(listed[i]) != repr(present.get(i))]
        )

    def _text(self, name: str) -> str | None:
        file = self._folder / name
        try:
            return file.read_text(encoding="utf-8-sig")
        except FileNotFoundError:
            return None
        except (OSError, UnicodeError) as error:
            raise TokenizerError(f"cannot read {file}: {error}") from None

    def _json(self, name: str) -> dict[str, Any]:
        text = self._text(name)
        try:
            value = {} if text is None else json.loads(text)
        except ValueError as error:
            raise TokenizerError(f"{self._folder / name} is not valid JSON: {error}") from None
        if not isinstance(value, dict):
            raise TokenizerError(f"{self._folder / name} does not hold a JSON object")
        return value


def _spelling(token: object) -> str | None:
    match token:
        case str(spelling) | {"content": str(spelling)}:
            return spelling
    return None
