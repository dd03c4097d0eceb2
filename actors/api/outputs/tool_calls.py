"""A model's text becomes content and calls of tools, as it arrives.

A call is a JSON object with the name of an allowed tool, and its arguments or parameters. Between
Hermes' tags it may stand anywhere. Without them it must open the output or follow another call:
that is Llama's format, whose <|python_tag|> is a special token and so no text.

In the XML format, a call between the tags may also be a <function=...>, whose parameters are turned
into JSON as they arrive.

A think block that opens the output never gets here. A later one is content, and holds no calls.

The parser is a coroutine that is sent one character at a time. So it reads like a recursive
descent, takes linear time, and cannot tell how the text was cut.
"""

import secrets
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import TypeVar

import msgspec

from actors.api.inputs.reasoning import CLOSE_TAG, OPEN_TAG
from actors.api.inputs.tools.format import HERMES_TAGS, ToolFormat
from actors.api.inputs.tools.offer import MAX_NAME_LENGTH, Tools
from actors.api.inputs.tools.parameter_types import ParameterTypes, as_json

_OPEN, _CLOSE = HERMES_TAGS
_VALUE_END = "</parameter>"
_BLANKS = frozenset(" \t\r\n")
_SEPARATORS = _BLANKS | {";", ",", "}"}  # models often write one closing brace too many
_END = ""  # sent in place of a character, once there are no more
_LONGEST_STRING = 12 * MAX_NAME_LENGTH  # a name, with every character escaped

_T = TypeVar("_T")
_Reading = Generator[None, str, _T]


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """The first delta of a call has its id and name. The `arguments` of all, joined, are JSON."""

    index: int
    id: str | None
    name: str | None
    arguments: str


class ToolCallStream:
    """Text is held back only while it may still turn out to be a call, or the space before one.

    A call is certain once its name is known and its arguments have begun. From there on they are
    passed along as the model writes them, valid or not, as OpenAI does.
    """

    def __init__(self, tools: Tools, format: ToolFormat) -> None:
        self._tools = tools
        self._tagged = format.tags is not None
        self._xml = format is ToolFormat.XML
        self._calls = 0
        self._in_arguments = False  # of a call that has been announced
        self._after_call = False  # no content has come since the last call
        self._char = _END  # the next character, not yet taken
        self._held: list[str] = []  # taken, and not yet known to be content or part of a call
        self._out: list[str | ToolCallDelta] = []
        self._parser = self._output()
        next(self._parser)

    @property
    def called(self) -> bool:
        return self._calls > 0

    @property
    def complete(self) -> bool:
        """Whether there are calls, and the text did not end within the arguments of one."""
        return self.called and not self._in_arguments

    def push(self, text: str) -> list[str | ToolCallDelta]:
        """What is safe to send now, in order. A string is content."""
        if not self._tools.allowed:
            return [text] if text else []
        for char in text:
            self._parser.send(char)
        return self._drain()

    def finish(self) -> list[str | ToolCallDelta]:
        """What was held back for text that will now never come. Nothing may be pushed after it."""
        with suppress(StopIteration):
            self._parser.send(_END)
        return self._drain()

    def _drain(self) -> list[str | ToolCallDelta]:
        out, self._out = self._out, []
        merged: list[str | ToolCallDelta] = []
        for _, group in groupby(out, lambda piece: None if isinstance(piece, str) else piece.index):
            run = list(group)
            text = "".join(piece if isinstance(piece, str) else piece.arguments for piece in run)
            if isinstance(first := run[0], str):
                merged.append(text)
            else:
                merged.append(ToolCallDelta(first.index, first.id, first.name, text))
        return merged

    # The grammar. A rule that does not find what it looks for leaves what it took in `_held`.

    def _output(self) -> _Reading[None]:
        self._char = yield
        yield from self._take_all(_BLANKS)
        found = yield from self._call(bare=True)
        while self._char != _END:
            if found:
                yield from self._take_all(_SEPARATORS)
            else:
                if self._held:
                    self._release()
                else:  # No call begins with this character, so it need not wait for the next.
                    self._held.append(self._char)
                    self._release()
                    self._char = yield
                yield from self._take_all(_BLANKS)
            found = yield from self._call(bare=found)
        leftover = "".join(self._held).lstrip("".join(_SEPARATORS))
        # The rest of a call that a limit cut off is not released as content.
        if not (self._tools.forced or (self._after_call and _CLOSE.startswith(leftover))):
            self._release()

    def _call(self, *, bare: bool) -> _Reading[bool]:
        """Right after a call, its closing tag counts too: a model may leave that out."""
        tagged = self._tagged and (yield from self._take_word("<"))
        if tagged and self._after_call and self._char == "/":
            found = yield from self._take_word(_CLOSE[1:])
        elif tagged:
            found = yield from self._tagged_call()
        else:
            found = bare and (yield from self._object(tagged))
        if found:
            self._held.clear()
            self._after_call = True
        return found

    def _tagged_call(self) -> _Reading[bool]:
        """After the "<". The opening tags of a call and of a think block both go on with "t"."""
        if not (yield from self._take_word("t")):
            return False
        if self._char == OPEN_TAG[2]:
            if (yield from self._take_word(OPEN_TAG[2:])):
                yield from self._think_block()
            return False
        if not (yield from self._take_word(_OPEN[2:])):
            return False
        yield from self._take_all(_BLANKS)
        if self._xml and self._char == "<":
            return (yield from self._xml_function())
        return (yield from self._object(tagged=True))

    def _xml_function(self) -> _Reading[bool]:
        name = yield from self._xml_name("<function=")
        if name is None or name not in self._tools.allowed:
            return False
        tool = self._tools.allowed[name]
        types = ParameterTypes(tool.function.schema)
        announced, write, comma = self._calls, self._begin(name), ""
        write("{")
        while True:
            yield from self._take_all(_BLANKS)
            if not (yield from self._take_word("<")):
                closed = False
            elif (key := (yield from self._xml_name("parameter="))) is not None:
                write(f"{comma}{_quoted(key)}: ")
                yield from self._xml_value(write, types.of(key), tool.strict or self._tools.forced)
                comma = ", "
                continue
            else:  # A model may go straight to the closing tag of the call.
                closed = (yield from self._xml_name("/")) in ("function", _CLOSE[2:-1])
            break
        if closed:
            write("}")
        self._in_arguments = self._calls > announced and not closed
        return True

    def _xml_name(self, opening: str) -> _Reading[str | None]:
        """Takes the rest of a tag, and returns what follows `opening` in it."""
        if not (yield from self._take_word(opening)):
            return None
        start = len(self._held)
        while self._char not in (_END, "\n", ">") and len(self._held) - start < _LONGEST_STRING:
            yield from self._take()
        name = "".join(self._held[start:])
        return name if (yield from self._take_word(">")) else None

    def _xml_value(
        self, write: Callable[[str], None], types: set[str], has_grammar: bool
    ) -> _Reading[None]:
        """A string is passed along as it comes. Any other value has to be whole first."""
        yield from self._take_word("\n")
        if types == {"string"}:
            write('"')
            if (yield from self._xml_text(lambda char: write(_quoted(char)[1:-1]))):
                write('"')
        else:
            chars: list[str] = []
            if has_grammar and {"[": "array", "{": "object"}.get(self._char) in types:
                yield from self._nested(chars.append)  # a string in it may spell the closing tag
            if (yield from self._xml_text(chars.append)):
                write(as_json("".join(chars), types))

    def _xml_text(self, write: Callable[[str], None]) -> _Reading[bool]:
        """Takes a value, its last newline and its closing tag. False if the text ends first."""
        maybe_end = ""
        while self._char != _END:
            maybe_end += self._char
            while not _VALUE_END.startswith(maybe_end.removeprefix("\n")):
                write(maybe_end[0])
                maybe_end = maybe_end[1:]
            yield from self._take()
            if maybe_end.endswith(_VALUE_END):
                return True
        return False

    def _think_block(self) -> _Reading[None]:
        recent = ""
        while self._char != _END and recent != CLOSE_TAG:
            recent = (recent + self._char)[-len(CLOSE_TAG) :]
            self._release()
            yield from self._take()

    def _object(self, tagged: bool) -> _Reading[bool]:
        name: str | None = None
        early: list[str] | None = None  # arguments that came before the name
        yield from self._take_all(_BLANKS)
        if not (yield from self._take_word("{")):
            return False
        while True:
            key = yield from self._string()
            if not (yield from self._take_word(":")):
                return False
            yield from self._take_all(_BLANKS)
            if key == "name" and name is None:
                if (name := (yield from self._string())) not in self._tools.allowed:
                    return False
            elif key in ("arguments", "parameters") and early is None and self._char == "{":
                if name is not None:
                    announced = self._calls
                    closed = yield from self._nested(self._begin(name))
                    self._in_arguments = self._calls > announced and not closed
                    break
                early = []
                yield from self._nested(early.append)
            elif key != "type" or (yield from self._string()) != "function":
                return False
            if name is not None and early is not None:
                self._begin(name)("".join(early))
                break
            yield from self._take_all(_BLANKS)
            if tagged and name is not None and self._char == "}":
                self._begin(name)("{}")
                break
            if not (yield from self._take_word(",")):
                return False
        yield from self._nested(lambda char: None, depth=1)  # the rest of the object
        return True

    def _nested(self, write: Callable[[str], None], depth: int = 0) -> _Reading[bool]:
        """Takes JSON up to its closing bracket, or to a tag if the model has left that out.

        False if the text ends first.
        """
        quoted = escaped = False
        while (char := self._char) != _END and (quoted or char != _CLOSE[0]):
            if quoted:
                quoted, escaped = escaped or char != '"', not escaped and char == "\\"
            else:
                quoted = char == '"'
                depth += (char in "{[") - (char in "}]")
            write(char)
            yield from self._take()
            if depth == 0:
                return True
        return char != _END

    def _string(self) -> _Reading[str | None]:
        """Takes a short JSON string, and the blanks around it."""
        yield from self._take_all(_BLANKS)
        start = len(self._held)
        if not (yield from self._take_word('"')):
            return None
        while self._char not in (_END, "\n", '"') and len(self._held) - start < _LONGEST_STRING:
            yield from self._take()
        if not (yield from self._take_word('"')):
            return None
        spelling = "".join(self._held[start:])
        yield from self._take_all(_BLANKS)
        try:
            return msgspec.json.decode(spelling, type=str)
        except msgspec.DecodeError:
            return None

    def _take_word(self, word: str) -> _Reading[bool]:
        for char in word:
            if self._char != char:
                return False
            yield from self._take()
        return True

    def _take_all(self, chars: frozenset[str]) -> _Reading[None]:
        while self._char in chars:
            yield from self._take()

    def _take(self) -> _Reading[None]:
        self._held.append(self._char)
        self._char = yield

    def _release(self) -> None:
        if self._held:
            self._out.append("".join(self._held))
            self._held.clear()
            self._after_call = False

    def _begin(self, name: str) -> Callable[[str], None]:
        """Announces a call, and returns what writes its arguments."""
        if self.called and not self._tools.parallel:
            return lambda text: None
        index = self._calls
        self._calls += 1
        self._out.append(ToolCallDelta(index, f"call_{secrets.token_hex(12)}", name, ""))
        return lambda text: self._out.append(ToolCallDelta(index, None, None, text))


def _quoted(text: str) -> str:
    return msgspec.json.encode(text).decode()


CallParser = Callable[[], ToolCallStream]


def call_parser(tools: Tools | None, format: ToolFormat) -> CallParser | None:
    """What makes a parser for each answer. None if the model may call nothing."""
    if tools is None or tools.choice == "none":
        return None
    return partial(ToolCallStream, tools, format)
