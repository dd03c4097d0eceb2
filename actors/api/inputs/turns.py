"""Builds a conversation from an API whose history is finer than a chat template's messages."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby

from actors.api.inputs.messages import Conversation, ImagePart, Message, TextPart, ToolCall

Part = str | ImagePart


@dataclass(slots=True)
class _Turn:
    role: str
    parts: list[Part] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str = ""


class Turns(Conversation):
    """Neighbours with one role make one message. Nothing moves to an earlier turn's place, so a
    history that grows keeps its prefix, and with it its place in the prefix cache.
    """

    def __init__(self, max_images: int | None) -> None:
        super().__init__(max_images)
        self._turns: list[_Turn] = []

    def say(self, role: str, parts: Iterable[Part]) -> None:
        if not (said := [part for part in parts if part]) and role == "system":
            return
        # Many templates allow a system message only at the start. A later one joins the user's
        # text or the tool's result before it.
        if role == "system" and self._turns and self._turns[-1].role != "system":
            role = "tool" if self._turns[-1].role == "tool" else "user"
        self._turn(role).parts += said

    def think(self, reasoning: str) -> None:
        if reasoning:
            self._turn("assistant").reasoning.append(reasoning)

    def call(self, call: ToolCall) -> None:
        self._turn("assistant").calls.append(call)

    def result(self, call_id: str, parts: Iterable[Part]) -> None:
        self._turns.append(_Turn("tool", [part for part in parts if part], call_id=call_id))

    def finish(self) -> None:
        image_of = dict(zip(map(id, _image_parts(self._turns)), self.images, strict=True))
        turns = list(_results_in_call_order(self._turns))
        self.images = [image_of[id(part)] for part in _image_parts(turns)]
        self.messages = list(map(_message, turns))

    def _turn(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]


def _results_in_call_order(turns: list[_Turn]) -> Iterator[_Turn]:
    """Agents send results as their tools finish. Most templates show no ids, so only its place
    ties a result to its call.
    """
    places: dict[str, int] = {}
    for are_results, group in groupby(turns, lambda turn: turn.role == "tool"):
        run = list(group)
        if are_results:
            run.sort(key=lambda turn: places.get(turn.call_id, len(places)))
        elif calls := [call for turn in run for call in turn.calls]:
            places = {call["id"]: index for index, call in enumerate(calls)}
        yield from run


def _image_parts(turns: list[_Turn]) -> Iterator[ImagePart]:
    return (part for turn in turns for part in turn.parts if not isinstance(part, str))


def _message(turn: _Turn) -> Message:
    message = Message(role=turn.role, content=content_of(turn.parts))
    if turn.reasoning:
        message["reasoning"] = message["reasoning_content"] = "\n".join(turn.reasoning)
    if turn.calls:
        message["tool_calls"] = turn.calls
    if turn.role == "tool":
        message["tool_call_id"] = turn.call_id
    return message


def content_of(parts: list[Part]) -> str | list[TextPart | ImagePart]:
    """Normalizes content: agents send a text as a string in one turn and a block in the next."""
    content: list[TextPart | ImagePart] = []
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        if is_text:
            content.append(TextPart(type="text", text="\n".join(map(str, run))))
        else:
            content += (part for part in run if not isinstance(part, str))
    match content:
        case []:
            return ""
        case [{"type": "text", "text": str(text)}]:
            return text
    return content
