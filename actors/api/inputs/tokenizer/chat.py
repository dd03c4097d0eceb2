"""A request becomes tokens: exactly transformers', except that a user's text stays text."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar, cast

from actors.api.errors import ApiError, invalid
from actors.api.inputs.messages import Message
from actors.api.inputs.reasoning import CLOSE_TAG, ReasoningFormat, ThinkBlock
from actors.api.inputs.request import ChatRequest
from actors.api.inputs.tokenizer.chat_template import ChatTemplate
from actors.api.inputs.tokenizer.control_tokens import IMAGE, ControlTokens
from actors.api.inputs.tokenizer.files import TokenizerError, TokenizerFiles
from actors.api.inputs.tokenizer.vocabulary import Vocabulary
from actors.api.inputs.tools.format import ToolFormat
from actors.api.inputs.tools.prompt import adapt_messages

__all__ = ["ChatTokenizer", "TokenizerError"]

# Text longer than one slice is measured before it is used, since tokenizing takes over a hundred
# bytes of memory for each byte of text.
_SLICE_CHARS = 32_768
# Only runs of blanks come near this ratio. Text up to _AFFORDABLE_CHARS is accepted regardless.
_MOST_CHARS_PER_TOKEN = 16
_AFFORDABLE_CHARS = 2**21
# Enough to hold a think tag and the blanks after it, even at a byte for each token.
_PROMPT_END_TOKENS = 16

T = TypeVar("T")


class ChatTokenizer:
    """Never changes once it is built, so threads may share it. Tokenizing releases the GIL.

    Text far beyond `max_tokens` is refused here, mostly unread. The exact check needs the images'
    tokens and the answer's, and is the caller's.
    """

    def __init__(
        self,
        folder: str | Path,
        image_placeholder: str | None,
        image_frame: str = "{}",
        template_file: str | None = None,
        default_variables: Mapping[str, object] = {},
    ) -> None:
        """`image_placeholder` is what the template writes for an image; None for a text model.

        `image_frame` goes around it where the template takes only strings. `template_file` has
        a chat template to use in place of the model's own. A request's own settings win over the
        template's `default_variables`.
        Raises TokenizerError if the files in `folder` cannot be used.
        """
        files = TokenizerFiles(Path(folder))
        self._vision = image_placeholder is not None
        self._tokenizer = files.tokenizer(image_placeholder)
        source, named_tokens = files.chat_template(vision=self._vision), files.named_tokens()
        image_text = image_frame.format(image_placeholder or "")
        self._template: ChatTemplate | None = None
        if template_file is not None:
            self._template = ChatTemplate.from_file(template_file, named_tokens, image_text)
        elif source:
            self._template = ChatTemplate(source, named_tokens, image_text)
        if self._template and (taken := sorted(self._template.reserved & default_variables.keys())):
            raise TokenizerError(f"model.chat_template_kwargs may not set {taken[0]}")
        self._default_variables = dict(default_variables)
        source = self._template.source if self._template else None
        self._tool_template = self._template
        for_tools = files.tool_template() if template_file is None else None
        # A template whose calls we could not read is of no use.
        if self._template and for_tools and ToolFormat.of(for_tools).native:
            self._tool_template = ChatTemplate(
                for_tools, named_tokens, image_text, stands_in_for=self._template
            )
        # The format of calls in requests that offer tools.
        self.tool_format = (
            self._tool_template.tool_format if self._tool_template else ToolFormat.PLAIN
        )
        unset = dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token"))
        self.info: dict[str, object] = {**unset, **named_tokens, "chat_template": source}
        self.vocabulary = Vocabulary(self._tokenizer)  # before the aliases are added
        templates = {each for each in (self._template, self._tool_template) if each}
        structure = [
            image_text,
            *named_tokens.values(),
            *(t.source + t.sample() for t in templates),
        ]
        self._controls = ControlTokens(self._tokenizer, image_placeholder, " ".join(structure))
        self._reasoning = {
            each: ReasoningFormat(each.source, each.renders_with, self._encode_markup)
            for each in templates
        }

    def encode_chat(self, request: ChatRequest, max_tokens: int) -> list[list[int]]:
        """The runs of tokens before, between and after the request's images.

        Raises ApiError for a request that the model cannot take.
        """
        if request.images and not self._vision:
            first = request.images[0]
            what = {"image": "an image", "pdf": "a PDF", "video": "a video"}[first.kind]
            raise invalid(first.param, f"is {what}, but the model takes only text")
        runs: list[list[int]] = [[]]
        prompt = self._controls.disguise(self._render(request, max_tokens))
        for token in self._controls.resolve(self._encode(prompt)):
            if token == IMAGE:
                runs.append([])
            else:
                runs[-1].append(token)
        if len(runs) - 1 != len(request.images):
            raise ApiError(
                400,
                f"The model's chat template placed {len(runs) - 1} images, and the request has "
                f"{len(request.images)}; it may allow images only in user messages",
                param=request.param,
            )
        if runs == [[]]:
            raise ApiError(400, "The messages make an empty prompt", param=request.param)
        return runs

    def think_block(self, request: ChatRequest, runs: list[list[int]]) -> ThinkBlock | None:
        """How the answers to `runs`, which `encode_chat` made of `request`, may begin."""
        return self._think_block(request, self.vocabulary.decode(runs[-1][-_PROMPT_END_TOKENS:]))

    def encode_text(
        self, text: str, max_tokens: int, param: str, *, add_special_tokens: bool
    ) -> list[int]:
        """Encodes a raw prompt. Its writer is its template too, so special tokens stay special.

        An image placeholder has no image to stand for, and stays text. Raises ApiError.
        """
        self._refuse_if_huge(text, max_tokens, param)
        disguised = self._controls.disguise_raw(text)
        return self._controls.resolve(self._encode(disguised, add_special_tokens))

    def _template_for(self, request: ChatRequest) -> ChatTemplate:
        if (template := self._tool_template if request.tools else self._template) is None:
            raise invalid(request.param, "cannot be read: this model lacks a chat template")
        return template

    def _think_block(self, request: ChatRequest, prompt_end: str) -> ThinkBlock | None:
        continued = None
        if request.continue_final_message and not prompt_end.rstrip().endswith(CLOSE_TAG):
            continued = "".join(_texts(request.messages[-1]))
        budget = request.reasoning.budget
        # As in vLLM, the template's own variable wins over reasoning_effort.
        switched_on = request.template_variables.get("enable_thinking")
        if request.reasoning.effort == "none" and not switched_on:
            budget = 0
        reasoning = self._reasoning[self._template_for(request)]
        return reasoning.think_block(prompt_end, continued, budget)

    def _render(self, request: ChatRequest, max_tokens: int) -> str:
        template = self._template_for(request)
        native = template.tool_format.native
        messages = adapt_messages(request.messages, request.tools, template.tool_format)
        messages = _with_latest_reasoning(messages, _affordable_chars(max_tokens) + 1)
        tools = request.tools.definitions if request.tools else None
        if request.tools and (native or request.tools.allowed):
            self._refuse_if_huge("".join(_strings(tools)), max_tokens, "tools")
        self._refuse_if_huge("".join(_written(messages)), max_tokens, request.param)
        variables = self._default_variables | self._reasoning[template].variables(request.reasoning)
        prompt = template.render(
            self._escaped(messages),
            tools=self._escaped(tools) if native else None,
            variables=variables | self._escaped(request.template_variables),
            add_generation_prompt=request.add_generation_prompt,
            continue_final_message=request.continue_final_message,
        )
        # Only the template knows which turns keep their reasoning, so it is measured here.
        if any("reasoning" in message for message in messages):
            self._refuse_if_huge(prompt, max_tokens, request.param)
        block = self._think_block(request, prompt)
        if block is not None and block.opened and block.budget == 0:
            prompt += f"\n{CLOSE_TAG}\n\n"  # the template has no switch for it
        return prompt

    def _encode_markup(self, text: str) -> list[int]:
        return self._controls.resolve(self._encode(self._controls.disguise_raw(text)))

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # The batch calls are the ones that release the GIL.
        [encoding] = self._tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        tokens: list[int] = encoding.ids
        return tokens

    def _refuse_if_huge(self, text: str, max_tokens: int, param: str) -> None:
        if self._far_exceeds(text, max_tokens):
            raise ApiError(
                400,
                f"This model's maximum context length is {max_tokens} tokens, "
                f"and the text of {param} is far longer",
                code="context_length_exceeded",
                param=param,
            )

    def _far_exceeds(self, text: str, max_tokens: int) -> bool:
        """Takes time in proportion to `max_tokens`, however long the text is."""
        if len(text) <= max(_SLICE_CHARS, max_tokens // 4):
            return False
        if len(text) > min(
            max_tokens * self.vocabulary.longest_token, _affordable_chars(max_tokens)
        ):
            return True
        count = 0
        for start in range(0, len(text), _SLICE_CHARS):
            count += len(self._encode(text[start : start + _SLICE_CHARS]))
            if count > 2 * max_tokens:  # the factor allows for the merges that slicing prevents
                return True
        return False

    def _escaped(self, value: T) -> T:
        """A copy of some JSON in which every string, key or value, is safe for the template."""
        match value:
            case str():
                return cast(T, self._controls.escape(value))
            case list() | tuple():
                return cast(T, [self._escaped(item) for item in value])
            case dict():
                escape = self._controls.escape
                return cast(T, {escape(key): self._escaped(item) for key, item in value.items()})
        return value


def _affordable_chars(max_tokens: int) -> int:
    return max(_AFFORDABLE_CHARS, max_tokens * _MOST_CHARS_PER_TOKEN)


def _with_latest_reasoning(messages: list[Message], chars: int) -> list[Message]:
    """Bounds the work on a long conversation's old reasoning, most of which templates leave out.

    `chars` is more than a prompt may have, so a template that would show what is cut is refused.
    """
    kept = []
    for message in reversed(messages):
        if len(reasoning := message.get("reasoning", "")) > chars:
            reasoning = reasoning[:chars]
            message = message | {"reasoning": reasoning, "reasoning_content": reasoning}
        chars -= len(reasoning)
        kept.append(message)
    return kept[::-1]


def _strings(value: object) -> Iterator[str]:
    """Every key and every string in some JSON."""
    match value:
        case str():
            yield value
        case list() | tuple():
            for item in value:
                yield from _strings(item)
        case dict():
            for key, item in value.items():
                yield key
                yield from _strings(item)


def _written(messages: Sequence[Message]) -> Iterator[str]:
    """What the client wrote in the messages, without the keys that are our own."""
    for message in messages:
        yield message.get("name", "")
        yield message.get("tool_call_id", "")
        yield from _strings(message.get("tool_calls"))
        yield from _texts(message)


def _texts(message: Message) -> Iterator[str]:
    if isinstance(content := message["content"], str):
        yield content
    else:
        yield from (part["text"] for part in content if part["type"] == "text")
