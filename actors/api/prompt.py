"""A chat request becomes tokens: exactly transformers', except that a user's text stays text."""

from collections.abc import Iterator
from pathlib import Path

from actors.api.chat_request import ChatRequest, Message, TextPart
from actors.api.chat_template import ChatTemplate
from actors.api.control_tokens import IMAGE, ControlTokens
from actors.api.errors import ApiError
from actors.api.tokenizer_files import TokenizerError, TokenizerFiles
from actors.api.vocabulary import Vocabulary

__all__ = ["ChatTokenizer", "TokenizerError"]

# Text with more characters than this for each token of the context is measured before it is used.
_USUAL_CHARS_PER_TOKEN = 8
_SLICE_CHARS = 32_768


class ChatTokenizer:
    """Never changes once it is built, so threads may share it. Tokenizing releases the GIL."""

    def __init__(self, folder: str | Path, image_placeholder: str | None) -> None:
        """`image_placeholder` is what the template writes for an image; None for a text model.

        Raises TokenizerError if the files in `folder` cannot be used.
        """
        files = TokenizerFiles(Path(folder))
        self._vision = image_placeholder is not None
        self._tokenizer = files.tokenizer(image_placeholder)
        self._template = ChatTemplate(
            files.chat_template(vision=self._vision), files.named_tokens(), image_placeholder
        )
        self.vocabulary = Vocabulary(self._tokenizer)  # before the aliases are added
        self._controls = ControlTokens(self._tokenizer, image_placeholder)

    def encode_chat(self, request: ChatRequest, max_tokens: int) -> list[list[int]]:
        """The runs of tokens before, between and after the request's images.

        Raises ApiError for a request that the model cannot take. Text far beyond the context of
        `max_tokens` is refused here; the exact check needs the images' tokens, and is the caller's.
        """
        if request.images and not self._vision:
            param = request.images[0].param
            raise ApiError(400, f"{param} is an image, but the model takes only text", param=param)
        if self._far_exceeds("".join(_texts(request.messages)), max_tokens):
            raise ApiError(
                400,
                f"This model's maximum context length is {max_tokens} tokens, "
                "and the messages are far longer",
                code="context_length_exceeded",
                param="messages",
            )
        prompt = self._template.render([self._escaped(message) for message in request.messages])
        runs: list[list[int]] = [[]]
        for token in self._controls.resolve(self._encode(self._controls.disguise(prompt))):
            if token == IMAGE:
                runs.append([])
            else:
                runs[-1].append(token)
        if len(runs) - 1 != len(request.images):
            raise ApiError(
                400,
                f"The model's chat template placed {len(runs) - 1} images, and the request has "
                f"{len(request.images)}; it may allow images only in user messages",
                param="messages",
            )
        if runs == [[]]:
            raise ApiError(400, "The messages make an empty prompt", param="messages")
        return runs

    def _encode(self, text: str) -> list[int]:
        # The batch call is the one that releases the GIL.
        [encoding] = self._tokenizer.encode_batch([text], add_special_tokens=False)
        tokens: list[int] = encoding.ids
        return tokens

    def _far_exceeds(self, text: str, max_tokens: int) -> bool:
        """Takes time in proportion to `max_tokens`, however long the text is."""
        if len(text) <= max_tokens * _USUAL_CHARS_PER_TOKEN:
            return False
        if len(text) > max_tokens * self.vocabulary.longest_token:
            return True
        count = 0
        for start in range(0, len(text), _SLICE_CHARS):
            count += len(self._encode(text[start : start + _SLICE_CHARS]))
            if count > 2 * max_tokens:  # with room for the merges that slicing prevents
                return True
        return False

    def _escaped(self, message: Message) -> Message:
        escape = self._controls.escape
        escaped, content = message.copy(), message["content"]
        if isinstance(content, str):
            escaped["content"] = escape(content)
        else:
            escaped["content"] = [
                TextPart(type="text", text=escape(part["text"])) if part["type"] == "text" else part
                for part in content
            ]
        if "name" in message:
            escaped["name"] = escape(message["name"])
        return escaped


def _texts(messages: list[Message]) -> Iterator[str]:
    for message in messages:
        yield message.get("name", "")
        content = message["content"]
        if isinstance(content, str):
            yield content
        else:
            yield from (part["text"] for part in content if part["type"] == "text")
