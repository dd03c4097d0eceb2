"""What a dialect needs to know about the model to read a request and to write its answer."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass

from actors.api.errors import ApiError
from actors.api.inputs.model_rules import ModelRules
from actors.api.inputs.tokenizer.chat import ChatTokenizer


@dataclass(frozen=True, slots=True)
class ServedModel:
    names: Sequence[str]
    rules: ModelRules
    tokenizer: ChatTokenizer

    def name(self, asked: str | None) -> str:
        """The name to answer with. Raises ApiError if the request is for another model."""
        names = self.names
        if asked and asked not in names:
            shown = asked if len(asked) < 256 else reprlib.repr(asked)
            message = f"The model {shown!r} does not exist; this server has {', '.join(names)}"
            raise ApiError(404, message, code="model_not_found", param="model")
        return asked or names[0]
