"""The grammar of a call in Qwen3.5's XML, in which a string is bare text and other values are JSON.

It admits only text that ToolCallStream turns into arguments that are valid for the schema.
"""

import json
import re
from collections.abc import Callable, Iterator

from llguidance import regex_to_lark

from actors.api.inputs.grammar.json_schema import Schema, resolve
from actors.api.inputs.tools.parameter_types import ParameterTypes

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}
_DEFINITIONS = ("$defs", "definitions")
_OF_ARGUMENTS = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS}
_OF_STRINGS = {"minLength", "maxLength", "pattern", "format"}
_DEEPEST_REFERENCE = 8
_ANY, _END = "/(?s:.*)/", json.dumps("\n</parameter>\n")
_NAME = re.compile(r"[^>\n]{1,256}")
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_INNER_ANCHOR = re.compile(r"(?<!\[)\^|\$|\\[AbBzZ]")

# Each is a part of its format, which may be wider.
_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"([1-9][0-9]{{3}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?"
_URI_TEXT = r"([a-zA-Z0-9._~!$&'()*+,;=:@\/?-]|%[0-9a-fA-F]{2})*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": rf"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_TEXT}(#{_URI_TEXT})?",
}
# The text that the parser reads as a value of each type, where a parameter may have that type.
_READ_AS = {
    "null": r"/\s*(null|None)\s*/",
    "boolean": r"/\s*(true|false|True|False)\s*/",
    "number": r"/\s*-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?\s*/",
    "array": r"/\s*\[(?s:.*)/",
    "object": r"/\s*\{(?s:.*)/",
}
# Templates write the history's values with Python's str(), and models learn that spelling.
_SPELLINGS = {
    "null": "/null|None/",
    "boolean": "/true|false|True|False/",
    "integer": "/-?(0|[1-9][0-9]{0,14})/",
    "number": r"/-?(0|[1-9][0-9]{0,14})(\.[0-9]{1,17})?/",
}


class Inexpressible(Exception):
    """Bare text cannot be held to the schema. The call is to be written in JSON."""


class XmlCall:
    """`json_rule` gives the Lark name of a JSON value, and `can_match` tests a Lark terminal."""

    def __init__(
        self,
        parameters: Schema,
        types: ParameterTypes,
        json_rule: Callable[[Schema], str],
        can_match: Callable[[str], bool],
    ) -> None:
        self._root, self._types = parameters, types
        self._json_rule, self._can_match = json_rule, can_match
        self._terminals: dict[str, str] = {}

    def lark(self, name: str) -> str:
        """Raises Inexpressible."""
        root = self._root
        properties, required = root.get("properties", {}), root.get("required", [])
        others = root.get("additionalProperties", True)
        if not (
            root.keys() <= _OF_ARGUMENTS | _ANNOTATIONS
            and isinstance(properties, dict)
            and isinstance(required, list)
            and all(isinstance(key, str) and key in properties for key in required)
            and all(map(_NAME.fullmatch, [name, *properties]))
            and others in (True, False, {})
        ):
            raise Inexpressible
        steps = [literal(f"<function={name}>\n")]
        for key, schema in properties.items():
            opening = literal(f"<parameter={key}>\n")
            steps.append(f"({opening} ({self._value(key, schema)})){'?' * (key not in required)}")
        if others is not False:
            names = "".join(f" & ~{literal(key)}" for key in properties)
            opening = self._terminal(f'"<parameter=" (/{_NAME.pattern}/{names}) ">\\n"')
            steps.append(f"({opening} {self._text(_ANY)})*")
        terminals = (f"{label}: {text}" for text, label in self._terminals.items())
        return "\n".join([f'start: {" ".join(steps)} "</function>"', *terminals])

    def _value(self, key: str, schema: object) -> str:
        """The alternatives for a parameter's value, each with the closing tag."""
        if schema is True or (isinstance(schema, dict) and schema.keys() <= _ANNOTATIONS):
            return self._text(_ANY)
        types = self._types.of(key)
        if not (types and isinstance(schema, dict)):
            raise Inexpressible
        if "string" not in types:
            if schema.keys() - _ANNOTATIONS == {"type"} and schema["type"] == "boolean":
                return self._text(_SPELLINGS["boolean"])
            return f"{self._json(schema)} {_END}"
        others = "".join(f" & ~{_READ_AS[each]}" for each in sorted(types & _READ_AS.keys()))
        texts = []
        for kind, rest in self._branches(schema):
            if kind == "string":
                texts.append(f"({_string(rest)}{others})")
            elif kind in _SPELLINGS and not rest:
                texts.append(_SPELLINGS[kind])
            elif kind not in ("array", "object"):
                raise Inexpressible
        is_free = f"({_ANY})" in texts
        if not (is_free or (texts and self._can_match(" | ".join(texts)))):
            raise Inexpressible
        rules = [self._text(" | ".join(texts))]
        if containers := sorted(types & {"array", "object"}):
            rules.append(f"{self._json(schema, type=containers)} {_END}")
        return " | ".join(rules)

    def _branches(self, schema: object, depth: int = 0) -> Iterator[tuple[object, Schema]]:
        """Each alternative of the schema as one type, and the keywords that narrow it."""
        if not isinstance(schema, dict) or depth > _DEEPEST_REFERENCE:
            raise Inexpressible
        rest = {key: value for key, value in schema.items() if key not in _ANNOTATIONS}
        match rest:
            case {"$ref": str(reference)} if len(rest) == 1:
                yield from self._branches(resolve(self._root, reference), depth + 1)
            case {"anyOf": [*inner]} | {"allOf": [_] as inner} if len(rest) == 1:
                for each in inner:
                    yield from self._branches(each, depth + 1)
            case {"enum": [*values]} if rest.keys() <= {"enum", "type"}:
                yield from _constants(values, rest.get("type"))
            case {"const": value} if rest.keys() <= {"const", "type"}:
                yield from _constants([value], rest.get("type"))
            case {"type": list(kinds) | str(kinds), **others}:
                for kind in kinds if isinstance(kinds, list) else [kinds]:
                    is_unaffected = kind == "null" and others.keys() <= _OF_STRINGS
                    yield kind, {} if is_unaffected else others
            case _:
                raise Inexpressible

    def _json(self, schema: Schema, **narrowing: object) -> str:
        """The value's schema becomes a document of its own, with the definitions that it needs."""
        document = {"allOf": [schema], **narrowing}
        if '"$ref"' in json.dumps(schema):
            document |= {key: self._root[key] for key in _DEFINITIONS if key in self._root}
            if _OTHER_REFERENCE.search(json.dumps(document)):
                raise Inexpressible
        return self._json_rule(document)

    def _text(self, terminal: str) -> str:
        """The lexer is greedy, so text has to be one lexeme with the tag that ends it."""
        return self._terminal(f'(({terminal}) & ~({_ANY} "</parameter>" {_ANY})) {_END}')

    def _terminal(self, text: str) -> str:
        return self._terminals.setdefault(text, f"TEXT{len(self._terminals)}")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _constants(values: list[object], types: object) -> Iterator[tuple[str, Schema]]:
    for value in values:
        kind = "null" if value is None else "string"
        is_allowed = types is None or kind in (types if isinstance(types, list) else [types])
        if not (is_allowed and isinstance(value, str | None)):
            raise Inexpressible
        yield kind, {} if value is None else {"const": value}


def _string(keywords: Schema) -> str:
    """A Lark terminal for a string with these keywords."""
    terminals = [_ANY]
    for item in keywords.items():
        match item:
            case "const", str(text) if len(keywords) == 1 and "</parameter>" not in text:
                terminals.append(literal(text))
            case "minLength", int(count):
                terminals.append(f"/(?s:.{{{count},}})/")
            case "maxLength", int(count):
                terminals.append(f"/(?s:.{{0,{count}}})/")
            case "format", str(name) if name in _FORMATS:
                terminals.append(f"/{_FORMATS[name]}/")
            case "pattern", str(pattern):
                terminals.append(_search(pattern))
            case _:
                raise Inexpressible
    return " & ".join(terminals)


def _search(pattern: str) -> str:
    """A schema's pattern matches anywhere in a string, unless it is anchored."""
    inner = pattern.removeprefix("^").removesuffix("$")
    if _INNER_ANCHOR.search(inner) or inner.endswith("\\"):
        raise Inexpressible
    before, after = "(?s:.*)" * (pattern[:1] != "^"), "(?s:.*)" * (pattern[-1:] != "$")
    return f"/{before}(?:{regex_to_lark(inner, 'dw')}){after}/"
