"""An assistant's message as a sequence of blocks, of which one at a time is open.

Responses calls these output items, and Messages calls them content blocks.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from actors.api.inputs.request import ChatRequest
from actors.api.inputs.tools.format import ToolFormat
from actors.api.outputs.delta import OutputDelta
from actors.api.outputs.message import MessageEnd, MessageStream
from actors.api.outputs.tool_calls import call_parser

BlockKind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Block:
    index: int
    kind: BlockKind
    call_id: str = ""
    name: str = ""
    # False while the block is open, and for good if a limit or a stop string has cut it short.
    complete: bool = False
    data: bytearray = field(default_factory=bytearray)

    @property
    def text(self) -> str:
        """For a call, the JSON of its arguments as the model wrote it."""
        return self.data.decode()


class BlockEvent(NamedTuple):
    action: Literal["start", "delta", "stop"]
    block: Block
    text: str = ""


class BlockStream:
    def __init__(self, chat: ChatRequest, format: ToolFormat) -> None:
        self.blocks: list[Block] = []
        self.open: Block | None = None
        self.end: MessageEnd | None = None
        calls = call_parser(chat.tools, format)
        self._message = MessageStream(calls and calls(), include_reasoning=chat.reasoning.include)

    def push(self, output: OutputDelta) -> Iterator[BlockEvent]:
        """A block is in the state that an event describes only until the next event is taken."""
        said = self._message.push(output)
        if said.reasoning:
            yield from self._write("reasoning", said.reasoning)
        for part in said.answer:
            if isinstance(part, str):
                yield from self._write("text", part)
                continue
            if part.id is not None:
                yield from self._start("call", part.id, part.name or "")
            yield from self._write("call", part.arguments)
        if said.end is not None:
            self.end = said.end
            # Clients expect an answer, even an empty one, unless a limit ended the reasoning.
            if self.open is None or (self.open.kind == "reasoning" and said.end == "stop"):
                yield from self._start("text")
            is_call = self.blocks[-1].kind == "call"
            yield from self._stop(said.end == "tool_calls" if is_call else said.end != "length")

    def _write(self, kind: BlockKind, text: str) -> Iterator[BlockEvent]:
        if self.open is None or self.open.kind != kind:
            yield from self._start(kind)
        if text:
            self.blocks[-1].data += text.encode()
            yield BlockEvent("delta", self.blocks[-1], text)

    def _start(self, kind: BlockKind, call_id: str = "", name: str = "") -> Iterator[BlockEvent]:
        yield from self._stop(complete=True)
        self.open = Block(len(self.blocks), kind, call_id, name)
        self.blocks.append(self.open)
        yield BlockEvent("start", self.open)

    def _stop(self, complete: bool) -> Iterator[BlockEvent]:
        if (block := self.open) is not None:
            self.open, block.complete = None, complete
            yield BlockEvent("stop", block)
