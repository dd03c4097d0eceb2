"""Renders a model's chat template in a sandbox that behaves like transformers'."""

import json
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn, Self

import jinja2
import msgspec
from jinja2 import ext, nodes
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from actors.api.errors import ApiError, invalid
from actors.api.inputs.messages import ImagePart, Message, TextPart
from actors.api.inputs.tokenizer.files import TokenizerError
from actors.api.inputs.tools.format import ToolFormat
from actors.api.inputs.turns import content_of

_PROBE = "vigilprobe"
# For each role, the shortest conversation in which a strict template allows it.
_PROBE_CHATS = {
    "user": ("user",),
    "system": ("system", "user"),
    "assistant": ("user", "assistant", "user"),
    "tool": ("user", "assistant", "tool"),
}
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "f",
        "description": "",
        "parameters": {"type": "object", "properties": {}},
    },
}
# A request's own fields set these, so its chat_template_kwargs may not.
_OWN_VARIABLES = frozenset(
    {
        "messages",
        "tools",
        "documents",
        "add_generation_prompt",
        "continue_final_message",
        "chat_template",
    }
)


class _TemplateJson(msgspec.Struct):
    chat_template: str


class ChatTemplate:
    """A chat template, and the forms of content that it accepts.

    Some templates read content only as a string and some only as a list of parts. Given the other
    form they fail, or worse, drop the text. So each role's forms are found by trial, once, and a
    message is converted only where its own form would not work.
    """

    def __init__(
        self,
        source: str,
        variables: Mapping[str, str],
        image_text: str,
        *,
        stands_in_for: "ChatTemplate | None" = None,
    ) -> None:
        """`image_text` stands for an image where the template takes only strings.

        A template that `stands_in_for` the default one is used only for requests with tools.
        """
        try:
            self._template = _environment().from_string(source, globals=dict(variables))
        except jinja2.TemplateSyntaxError as error:
            raise TokenizerError(
                f"the chat template is broken at line {error.lineno}: {error.message}"
            ) from None
        self.source = source
        self.tool_format = ToolFormat.of(source)
        self._probe_tools = [_PROBE_TOOL] if stands_in_for else None
        # Parts are joined as the model is used to, or else one to a line, as vLLM joins them.
        self._part_separator = "" if stands_in_for and stands_in_for._abuts_parts() else "\n"
        self.reserved = _OWN_VARIABLES | variables.keys()
        self._image_text = image_text
        self._forms: dict[str, set[type]] = {}
        for role in _PROBE_CHATS:
            self._forms[role] = {form for form in (str, list) if self._reads(role, form)}
        late = [Message(role="user", content="Hello"), Message(role="system", content=_PROBE)]
        self._reads_late_system = _PROBE in self._probe(late)

    @classmethod
    def from_file(cls, file: str, variables: Mapping[str, str], image_text: str) -> Self:
        """Loads the operator's own template. Raises TokenizerError."""
        named = f"{file[:200]} (model.chat_template)"
        try:
            source = Path(file).expanduser().read_text(encoding="utf-8-sig")
            if file.endswith(".json"):  # as the hub keeps one
                source = msgspec.json.decode(source, type=_TemplateJson).chat_template
            template = cls(source, variables, image_text)
            if not template._forms["user"]:
                template._render([Message(role="user", content=_PROBE)])  # for its error, if any
                raise TokenizerError("it does not write a user's message into the prompt")
        except OSError as error:
            raise TokenizerError(f"cannot read {named}: {error.strerror}") from None
        except (ValueError, msgspec.DecodeError, TokenizerError, ApiError) as error:
            cause = error.__cause__ if isinstance(error, ApiError) else error
            raise TokenizerError(f"cannot use {named}: {cause}") from None
        return template

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[object] | None,
        variables: Mapping[str, object],
        add_generation_prompt: bool,
        continue_final_message: bool,
    ) -> str:
        """The prompt, up to where the model goes on. Raises ApiError if the template refuses."""
        if taken := sorted(self.reserved & variables.keys()):
            raise invalid("chat_template_kwargs", f"may not set {taken[0]}")
        given = {**variables, "tools": tools, "add_generation_prompt": add_generation_prompt}
        if not self._reads_late_system:
            messages = _with_late_system_folded(messages)
        if not continue_final_message:
            return self._render(list(map(self._adapt, messages)), given)
        # The prompt is cut at a mark, since only the template knows how it closes a message.
        mark = secrets.token_hex(16)
        marked = [*messages[:-1], _followed_by(messages[-1], f"{mark} ")]
        prompt, found, rest = self._render(list(map(self._adapt, marked)), given).partition(mark)
        if not found:
            raise invalid("continue_final_message", "is set, but the template omits that message")
        # A template that trims the space after the mark would have trimmed the message.
        return prompt if rest.startswith(" ") else prompt.rstrip()

    def renders_with(self, variables: Mapping[str, object]) -> bool:
        return bool(self._probe([Message(role="user", content=_PROBE)], variables))

    def sample(self) -> str:
        """Prompts with every role in them, which show the tokens that the template composes."""
        chats = ([Message(role=role, content=_PROBE) for role in r] for r in _PROBE_CHATS.values())
        return "".join(map(self._probe, chats))

    def _probe(self, messages: list[Message], variables: Mapping[str, object] = {}) -> str:
        """Renders a trial conversation. Empty if the template refuses."""
        try:
            return self._render(list(map(self._adapt, messages)), variables)
        except ApiError:
            return ""

    def _abuts_parts(self) -> bool:
        text = TextPart(type="text", text=_PROBE)
        message = Message(role="user", content=[text, ImagePart(type="image"), text])
        return f"{_PROBE}{self._image_text}{_PROBE}" in self._probe([message])

    def _render(self, messages: list[Message], variables: Mapping[str, object] = {}) -> str:
        usual = {"tools": self._probe_tools, "documents": None, "add_generation_prompt": True}
        try:
            return self._template.render({**usual, **variables, "messages": messages})
        except Exception as error:  # A template is the model's own code, and may raise anything.
            reason = f"The model's chat template refused the messages: {str(error)[:500]}"
            raise ApiError(400, reason, param="messages") from error

    def _adapt(self, message: Message) -> Message:
        content = message["content"]
        forms = self._forms.get(message["role"])
        if not forms or type(content) in forms:
            return message
        if isinstance(content, str):
            return {**message, "content": [TextPart(type="text", text=content)]}
        parts = (p["text"] if p["type"] == "text" else self._image_text for p in content)
        return {**message, "content": self._part_separator.join(parts)}

    def _reads(self, role: str, form: type) -> bool:
        probe = Message(role=role, content=_PROBE)
        if form is list:
            probe["content"] = [TextPart(type="text", text=_PROBE)]
        chat = [
            probe if other == role else self._adapt(Message(role=other, content="Hello"))
            for other in _PROBE_CHATS[role]
        ]
        try:
            prompt = self._render(chat)
        except ApiError:
            return False
        printed = repr(_PROBE) in prompt or f'"text": "{_PROBE}"' in prompt  # the list itself
        return _PROBE in prompt and not printed


def _with_late_system_folded(messages: Sequence[Message]) -> list[Message]:
    """For a template that refuses a system message after the first, or leaves it out.

    Each joins the message before it, or after the assistant's becomes the user's. At the top it
    would cost every earlier turn its place in the prefix cache.
    """
    runs: list[list[Message]] = []
    for message in messages:
        before = runs[-1][0]["role"] if runs else None
        if message["role"] == "system" and before not in (None, "assistant"):
            runs[-1].append(message)
        elif message["role"] == "user" and before == "system" and len(runs) > 1:
            runs[-1].append(message)  # some templates insist that turns alternate
        else:
            runs.append([message])
    folded = [run[0] | {"content": _joined(run)} if len(run) > 1 else run[0] for run in runs]
    return [
        message | {"role": "user"} if index and message["role"] == "system" else message
        for index, message in enumerate(folded)
    ]


def _joined(messages: list[Message]) -> str | list[TextPart | ImagePart]:
    parts: list[str | ImagePart] = []
    for message in messages:
        content = message["content"]
        parts += [content] if isinstance(content, str) else map(_text_or_image, content)
    return content_of(parts)


def _text_or_image(part: TextPart | ImagePart) -> str | ImagePart:
    return part["text"] if part["type"] == "text" else part


def _followed_by(message: Message, mark: str) -> Message:
    if isinstance(content := message["content"], str):
        return {**message, "content": content + mark}
    if (last := content[-1])["type"] != "text":
        raise invalid("continue_final_message", "needs a final message that ends with text")
    return {**message, "content": [*content[:-1], TextPart(type="text", text=last["text"] + mark)]}


class _GenerationTag(ext.Extension):
    """{% generation %} marks the assistant's text for training. Here it only shows its body."""

    tags = {"generation"}  # noqa: RUF012 - jinja2 declares it as an instance variable

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = _tojson
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


def _tojson(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """As transformers' `tojson`. jinja2's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
