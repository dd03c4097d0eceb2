"""A message, whole or as the events that build it."""

import uuid
from collections.abc import Iterator, Sequence

import msgspec

from actors.api.anthropic.errors import error_body
from actors.api.anthropic.signature import UNSIGNED, carrying
from actors.api.dialect import Json, Response, named_event
from actors.api.errors import ApiError
from actors.api.inputs.messages import parse_arguments
from actors.api.inputs.request import Options
from actors.api.outputs.blocks import Block, BlockEvent, BlockStream
from actors.api.outputs.delta import OutputDelta, Usage

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessageResponse(Response):
    def __init__(
        self, model: str, options: Options, blocks: BlockStream, *, shows_thinking: bool
    ) -> None:
        super().__init__(f"msg_{uuid.uuid4().hex}", options)
        self._head = {"id": self.id, "type": "message", "role": "assistant", "model": model}
        self._blocks = blocks
        self._shows_thinking = shows_thinking
        self._stop_string: str | None = None
        self._begun = False

    @property
    def needs_usage(self) -> bool:
        return not self._begun

    def whole(
        self, pieces: Sequence[OutputDelta], usage: Usage, *, first: bool = True, last: bool = True
    ) -> bytes:
        [piece] = pieces
        content = [
            self._block(event.block) for event in self._push(piece) if event.action == "stop"
        ]
        message = {**self._head, "content": content, **self._ending(), "usage": _usage(usage)}
        return msgspec.json.encode(message)

    def events(self, pieces: Sequence[OutputDelta], usage: Usage | None) -> bytes:
        events = []
        if not self._begun:
            assert usage is not None
            self._begun = True
            empty: dict[str, object] = {"content": [], "stop_reason": None, "stop_sequence": None}
            message = {**self._head, **empty, "usage": _usage(usage)}
            events.append(named_event("message_start", message=message))
        for piece in pieces:
            for event in self._push(piece):
                events += self._block_events(event)
        return b"".join(events)

    def keep_alive(self) -> bytes:
        """The SDKs hide a ping from their callers, so a long call also gets empty deltas."""
        if (block := self._blocks.open) is not None and block.kind == "call":
            return _delta(block, "input_json_delta", partial_json="")
        return named_event("ping")

    def closing(self, usage: Usage) -> bytes:
        last = named_event("message_delta", delta=self._ending(), usage=_usage(usage))
        return last + named_event("message_stop")

    def failure(self, error: ApiError) -> bytes:
        return named_event("error", error=error_body(error)["error"])

    def _push(self, piece: OutputDelta) -> Iterator[BlockEvent]:
        self._stop_string = piece.stop_string
        return self._blocks.push(piece)

    def _ending(self) -> Json:
        assert self._blocks.end is not None
        if self._blocks.end == "stop" and self._stop_string is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": self._stop_string}
        return {"stop_reason": _STOP_REASONS[self._blocks.end], "stop_sequence": None}

    def _block(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            return {
                "type": "thinking",
                "thinking": block.text if self._shows_thinking else "",
                "signature": self._signature(block) if block.data else "",
            }
        arguments = parse_arguments(block.text)
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}

    def _signature(self, block: Block) -> str:
        return UNSIGNED if self._shows_thinking else carrying(block.text)

    def _block_events(self, event: BlockEvent) -> Iterator[bytes]:
        block = event.block
        match event.action, block.kind:
            case "start", _:
                empty = self._block(block)
                yield named_event("content_block_start", index=block.index, content_block=empty)
            case "delta", "text":
                yield _delta(block, "text_delta", text=event.text)
            case "delta", "reasoning" if self._shows_thinking:
                yield _delta(block, "thinking_delta", thinking=event.text)
            case "stop", "reasoning":
                yield _delta(block, "signature_delta", signature=self._signature(block))
            case "stop", "call":
                # Sent whole, since the SDKs raise on anything but a JSON object.
                arguments = msgspec.json.encode(parse_arguments(block.text)).decode()
                yield _delta(block, "input_json_delta", partial_json=arguments)
        if event.action == "stop":
            yield named_event("content_block_stop", index=block.index)


def _delta(block: Block, type: str, **fields: str) -> bytes:
    return named_event("content_block_delta", index=block.index, delta={"type": type, **fields})


def _usage(usage: Usage) -> Json:
    """Unlike OpenAI's count of the input, this one leaves out what was cached."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens or 0},
    }
