"""Chooses a model's tokenizer and chat template as transformers does."""

from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from actors.api.inputs.tokenizer.classes import rebuild
from npu.config.config_file import ModelError
from npu.config.tokenizer_files import SavedTokenizer

# A tokenizer or a template that cannot be used is a fault of the model like any other.
TokenizerError = ModelError


class TokenizerFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._saved = SavedTokenizer(folder)

    def named_tokens(self) -> dict[str, str]:
        """bos_token, eos_token and the like, which templates read as variables."""
        return self._saved.named_tokens()

    def tokenizer(self, image_placeholder: str | None) -> Tokenizer:
        saved = self._saved
        tokenizer = saved.load()
        rebuild(tokenizer, saved.settings, saved.json("config.json").get("model_type"))
        # The config may call a token special that tokenizer.json does not.
        added = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
        for spelling in (*saved.special_tokens(), image_placeholder):
            if spelling and tokenizer.token_to_id(spelling) is not None:
                token = added.get(spelling, AddedToken(spelling, normalized=False))
                if not token.special:
                    tokenizer.add_special_tokens([token])
        return tokenizer

    def chat_template(self, *, vision: bool) -> str | None:
        """A vision model's template is its processor's. A base model has none."""
        of_processor = self._of_processor().get("default")
        of_tokenizer = self._of_tokenizer().get("default")
        return (of_processor or of_tokenizer) if vision else (of_tokenizer or of_processor)

    def tool_template(self) -> str | None:
        """The template for a chat with tools, where the folder has one apart from the usual.

        That is the one named `tool_use`, or the tokenizer's where the processor's has no tools.
        """
        of_processor, of_tokenizer = self._of_processor(), self._of_tokenizer()
        if named := of_processor.get("tool_use") or of_tokenizer.get("tool_use"):
            return named
        usual, other = of_processor.get("default"), of_tokenizer.get("default", "")
        return other if usual and "tools" not in usual and "tools" in other else None

    def _of_processor(self) -> dict[str, str]:
        for name in ("processor_config.json", "chat_template.json"):
            if templates := _by_name(self._saved.json(name).get("chat_template")):
                return templates
        return {}

    def _of_tokenizer(self) -> dict[str, str]:
        """A template's own file wins over the entry in tokenizer_config.json."""
        others = self._folder.glob("additional_chat_templates/*.jinja")
        files = {file.stem: f"{file.parent.name}/{file.name}" for file in others}
        files["default"] = "chat_template.jinja"
        own = {name: text for name, file in files.items() if (text := self._saved.text(file))}
        listed = _by_name(self._saved.settings.get("chat_template"))
        return own if "default" in own else listed | own


def _by_name(saved: object) -> dict[str, str]:
    templates = {}
    for entry in saved if isinstance(saved, list) else [saved]:
        match entry:
            case str():
                templates["default"] = entry
            case {"name": str(name), "template": str(source)}:
                templates[name] = source
            case dict():
                templates |= {name: text for name, text in entry.items() if isinstance(text, str)}
    return templates
