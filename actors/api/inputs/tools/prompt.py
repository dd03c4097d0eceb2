"""Puts tools, and a history of calls and results, in terms that a model's chat template knows."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby

from actors.api.inputs.messages import ImagePart, Message, TextPart
from actors.api.inputs.tools.format import HERMES_TAGS, ToolFormat
from actors.api.inputs.tools.offer import Tools

_Content = str | list[TextPart | ImagePart]


def adapt_messages(
    messages: Sequence[Message], tools: Tools | None, format: ToolFormat
) -> list[Message]:
    """Leaves its arguments unchanged, and images in their order.

    A history may hold calls though the request offers no tools, so every request passes through.
    """
    adapted = list(messages)
    if format is ToolFormat.LLAMA3:
        adapted = list(_one_call_a_turn(adapted))
    elif format is ToolFormat.PLAIN:
        adapted = list(_in_plain_text(adapted))
        if tools is not None and tools.allowed:
            adapted = _instructed(adapted, _instructions(tools))
    return adapted


def _instructions(tools: Tools) -> str:
    functions = (each["function"] for each in tools.definitions)
    lines = [json.dumps(f, ensure_ascii=False) for f in functions if f["name"] in tools.allowed]
    when = "You must call a tool now." if tools.forced else "If no tool is needed, just answer."
    return "\n".join(
        [
            "You have these tools, each with a JSON schema of its arguments:",
            *lines,
            "",
            "To call a tool, write:",
            HERMES_TAGS[0],
            '{"name": <its name>, "arguments": <a JSON object>}',
            HERMES_TAGS[1],
            f"Its result comes back between <tool_response> tags. {when}",
        ]
    )


def _instructed(messages: list[Message], instructions: str) -> list[Message]:
    if messages and (first := messages[0])["role"] == "system":
        content = _join([first["content"], "\n\n", instructions])
        return [first | {"content": content}, *messages[1:]]
    return [{"role": "system", "content": instructions}, *messages]


def _in_plain_text(messages: list[Message]) -> Iterator[Message]:
    """Turns tool results into user messages.

    Some templates insist that roles alternate, so a run of results, and what the user says beside
    them, make one message.
    """
    places: dict[str | None, int] = {}  # of the latest calls, by id
    for _, group in groupby(messages, lambda message: message["role"] in ("tool", "user")):
        run = list(group)
        if any(message["role"] == "tool" for message in run):
            # The text shows no ids, so only its place ties a result to its call.
            if not any(map(_has_image, run)):
                run.sort(key=lambda message: places.get(message.get("tool_call_id"), len(places)))
            pieces = [piece for message in run for piece in ("\n", *_as_users(message))]
            yield {"role": "user", "content": _join(pieces[1:])}
        else:
            places = {call["id"]: i for i, call in enumerate(run[-1].get("tool_calls", []))}
            yield from map(_with_calls_written, run)


def _has_image(message: Message) -> bool:
    content = message["content"]
    return not isinstance(content, str) and any(part["type"] == "image" for part in content)


def _as_users(message: Message) -> list[_Content]:
    if message["role"] == "tool":
        return ["<tool_response>\n", message["content"], "\n</tool_response>"]
    return [message["content"]]


def _with_calls_written(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    functions = (call["function"] for call in message["tool_calls"])
    calls = "\n".join(ToolFormat.PLAIN.write(f["name"], f["arguments"]) for f in functions)
    said = message["content"]
    written = message | {"content": _join([said, "\n", calls]) if said else calls}
    del written["tool_calls"]
    return written


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Gives each call its own message, followed by its result, in whatever order results came.

    Llama's template refuses a message with several calls, and does not show a result's id.
    """
    waiting: dict[str | None, list[Message]] = {}  # turns not yet written, by the call's id

    def unanswered() -> Iterator[Message]:
        while waiting:
            yield from waiting.pop(next(iter(waiting)))

    for message in messages:
        if message["role"] == "tool":
            if turns := waiting.get(message.get("tool_call_id")):
                yield turns.pop(0)
            else:
                yield from unanswered()
            yield message
            continue
        yield from unanswered()
        if len(calls := message.get("tool_calls") or []) <= 1:
            yield message
            continue
        for index, call in enumerate(calls):
            turn = Message(role=message["role"], content="") if index else message
            waiting.setdefault(call["id"], []).append(turn | {"tool_calls": [call]})
    yield from unanswered()


def _join(pieces: list[_Content]) -> _Content:
    """One string, unless there are images. A template may put a line break between parts."""
    parts: list[TextPart | ImagePart] = []
    texts: list[str] = []
    for piece in pieces:
        for part in [TextPart(type="text", text=piece)] if isinstance(piece, str) else piece:
            if part["type"] == "text":
                texts.append(part["text"])
            else:
                parts += [*_as_part(texts), part]
                texts = []
    return [*parts, *_as_part(texts)] if parts else "".join(texts)


def _as_part(texts: list[str]) -> list[TextPart]:
    return [TextPart(type="text", text="".join(texts))] if texts else []
