"""One choice's output becomes the parts of an assistant's message, for any dialect to write."""

from dataclasses import dataclass, field
from typing import Literal

from actors.api.outputs.delta import OutputDelta
from actors.api.outputs.tool_calls import ToolCallDelta, ToolCallStream

MessageEnd = Literal["stop", "length", "tool_calls"]


@dataclass(slots=True)
class MessageDelta:
    """The reasoning comes first. In `answer`, a string is content."""

    reasoning: str = ""
    answer: list[str | ToolCallDelta] = field(default_factory=list)
    end: MessageEnd | None = None

    @property
    def content(self) -> str:
        return "".join(part for part in self.answer if isinstance(part, str))

    @property
    def calls(self) -> list[ToolCallDelta]:
        return [part for part in self.answer if not isinstance(part, str)]


class MessageStream:
    """Splits one choice's output. A call inside a think block does not count as a call."""

    def __init__(self, calls: ToolCallStream | None, *, include_reasoning: bool) -> None:
        self._calls = calls
        self._include_reasoning = include_reasoning

    @property
    def has_calls(self) -> bool:
        return self._calls is not None and self._calls.called

    def push(self, output: OutputDelta) -> MessageDelta:
        reasoning = output.reasoning if self._include_reasoning else ""
        end: MessageEnd | None = output.finish_reason
        if self._calls is None:
            return MessageDelta(reasoning, [output.text] if output.text else [], end)
        answer = self._calls.push(output.text)
        if end is not None:
            answer += self._calls.finish()
        # A call that was cut short must not look complete.
        if end == "stop" and self._calls.complete:
            end = "tool_calls"
        return MessageDelta(reasoning, answer, end)
