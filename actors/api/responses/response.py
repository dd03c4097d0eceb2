"""A response object, whole or as the events that build it."""

import time
import uuid
from collections.abc import Iterator, Sequence
from itertools import count

import msgspec

from actors.api.dialect import Json, Response, named_event
from actors.api.errors import ApiError
from actors.api.inputs.messages import parse_arguments
from actors.api.outputs.blocks import Block, BlockEvent, BlockStream
from actors.api.outputs.delta import OutputDelta, Usage
from actors.api.responses.request import ResponsesRequest
from actors.api.responses.tools import CUSTOM_INPUT, TOOL_SEARCH

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_CONSTANT: Json = {
    "object": "response",
    "background": False,
    "previous_response_id": None,
    "store": False,
    "truncation": "disabled",
}


class ItemsResponse(Response):
    def __init__(self, model: str, request: ResponsesRequest, blocks: BlockStream) -> None:
        self._unique = uuid.uuid4().hex
        super().__init__(f"resp_{self._unique}", request.chat.options)
        self._blocks = blocks
        self._origins = request.tool_origins
        # Encoded once, since several events repeat the tools and the instructions.
        echo = {name: msgspec.Raw(msgspec.json.encode(each)) for name, each in request.echo.items()}
        self._head = {"id": self.id, "created_at": int(time.time()), "model": model}
        self._head |= _CONSTANT | echo
        self._sequence = count()
        self._begun = False

    def whole(
        self, pieces: Sequence[OutputDelta], usage: Usage, *, first: bool = True, last: bool = True
    ) -> bytes:
        [piece] = pieces
        list(self._blocks.push(piece))
        return msgspec.json.encode(self._finished(usage))

    def events(self, pieces: Sequence[OutputDelta], usage: Usage | None) -> bytes:
        events = [self._begin()]
        for piece in pieces:
            for event in self._blocks.push(piece):
                events += self._item_events(event)
        return b"".join(events)

    def keep_alive(self) -> bytes:
        """An event, since a comment does not reset Codex's idle timer.

        It holds the output so far, since OpenAI's JavaScript client replaces its copy with it.
        """
        if not self._begun:
            return self._begin()
        output = self._output()
        if self._blocks.open is not None:
            output[-1]["status"] = "in_progress"
            if "input" in output[-1]:
                output[-1]["input"] = ""  # a custom tool's is sent only when it is complete
        return self._event("in_progress", response=self._snapshot("in_progress", output=output))

    def closing(self, usage: Usage) -> bytes:
        response = self._finished(usage)
        return self._event(str(response["status"]), response=response)

    def failure(self, error: ApiError) -> bytes:
        code = error.code or ("server_error" if error.status >= 500 else "invalid_prompt")
        if error.status == 429:
            code = "rate_limit_exceeded"  # clients know to wait after this one
        told = {"code": code, "message": error.message, "param": error.param}
        response = self._snapshot("failed", error=told, output=self._output())
        return self._begin() + self._event("failed", response=response)

    def _begin(self) -> bytes:
        if self._begun:
            return b""
        self._begun, empty = True, self._snapshot("in_progress")
        return self._event("created", response=empty) + self._event("in_progress", response=empty)

    def _event(self, name: str, /, **fields: object) -> bytes:
        return named_event(f"response.{name}", sequence_number=next(self._sequence), **fields)

    def _snapshot(self, status: str, **fields: object) -> Json:
        unset: dict[str, object] = {
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
        }
        return {**self._head, "status": status, **unset, **fields}

    def _finished(self, usage: Usage) -> Json:
        fields: Json = {"output": self._output(), "usage": _usage(usage)}
        if self._blocks.end == "length":
            reason = {"reason": "max_output_tokens"}
            return self._snapshot("incomplete", incomplete_details=reason, **fields)
        return self._snapshot("completed", completed_at=int(time.time()), **fields)

    def _output(self) -> list[Json]:
        return [self._item(block) for block in self._blocks.blocks]

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._unique}{block.index:04x}"

    def _item(self, block: Block, *, begins: bool = False) -> Json:
        status = "in_progress" if begins else "completed" if block.complete else "incomplete"
        item: Json = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            return item | self._call(block)
        item["content"] = [] if begins else [_part(block)]
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _call(self, block: Block) -> Json:
        origin = self._origins[block.name]
        call: Json = {"call_id": block.call_id}
        if origin.type == TOOL_SEARCH:
            arguments = parse_arguments(block.text)
            return call | {
                "type": "tool_search_call",
                "execution": "client",
                "arguments": arguments,
            }
        call["name"] = origin.name
        if origin.namespace:
            call["namespace"] = origin.namespace
        if origin.type == "custom":
            return call | {"type": "custom_tool_call", "input": _custom_input(block)}
        return call | {"type": "function_call", "arguments": block.text}

    def _item_events(self, event: BlockEvent) -> Iterator[bytes]:
        block = event.block
        if event.action == "start":
            item = self._item(block, begins=True)
            yield self._event("output_item.added", output_index=block.index, item=item)
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        if block.kind == "call":
            yield from self._call_events(event, place)
        else:
            yield from self._text_events(event, place | {"content_index": 0})
        if event.action == "stop":
            yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def _text_events(self, event: BlockEvent, place: Json) -> Iterator[bytes]:
        block = event.block
        name, more = (
            ("output_text", {"logprobs": ()}) if block.kind == "text" else ("reasoning_text", {})
        )
        match event.action:
            case "start":
                yield self._event("content_part.added", **place, part=_part(block))
            case "delta":
                yield self._event(f"{name}.delta", **place, **more, delta=event.text)
            case "stop":
                yield self._event(f"{name}.done", **place, **more, text=block.text)
                yield self._event("content_part.done", **place, part=_part(block))

    def _call_events(self, event: BlockEvent, place: Json) -> Iterator[bytes]:
        block, origin = event.block, self._origins[event.block.name]
        match origin.type, event.action:
            case "function", "delta":
                yield self._event("function_call_arguments.delta", **place, delta=event.text)
            case "function", "stop":
                said = {"name": origin.name, "arguments": block.text}
                yield self._event("function_call_arguments.done", **place, **said)
            case "custom", "stop":  # only now can its input be taken out of the JSON
                text = _custom_input(block)
                yield self._event("custom_tool_call_input.delta", **place, delta=text)
                yield self._event("custom_tool_call_input.done", **place, input=text)


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _custom_input(block: Block) -> str:
    """The custom tool's input. If the model wrote more than one string, the tool gets it all."""
    text = parse_arguments(block.text).get(CUSTOM_INPUT)
    return text if isinstance(text, str) else block.text


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
