"""A call in XML has bare text for values, so their JSON types come from the tool's schema."""

from contextlib import suppress
from typing import Any

import msgspec

from actors.api.parsing.body import json_excess

# Templates write the history's values with Python's str(), and models learn that spelling.
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


class ParameterTypes:
    def __init__(self, schema: str) -> None:
        """`schema` is a client's, and may be any JSON object."""
        self._root: dict[str, Any] = msgspec.json.decode(schema)

    def of(self, name: str) -> set[str]:
        """The types that a parameter may have, with integer as number. Empty if unknown."""
        types: set[str] = set()
        for parameters in self._alternatives(self._root):
            for schema in self._alternatives(_child(parameters.get("properties"), name)):
                types |= {each for each in _listed(schema.get("type")) if isinstance(each, str)}
                values = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
                types |= {_TYPE_NAMES[type(value)] for value in values}
        return {"number" if each == "integer" else each for each in types}

    def _alternatives(self, schema: object) -> list[dict[str, Any]]:
        """The schema, and all that it combines or refers to."""
        found: dict[int, dict[str, Any]] = {}
        pending = [schema]
        while pending:
            if isinstance(each := pending.pop(), dict) and id(each) not in found:
                found[id(each)] = each
                for keyword in ("anyOf", "oneOf", "allOf"):
                    pending += _listed(each.get(keyword))
                if isinstance(reference := each.get("$ref"), str):
                    pending.append(self._resolve(reference))
        return list(found.values())

    def _resolve(self, reference: str) -> object:
        target: object = self._root
        for key in reference.split("/")[1:]:
            target = _child(target, key)
        return target


def as_json(text: str, types: set[str]) -> str:
    """Text stays a string where `types` allows one, unless it spells another allowed type."""
    spelling = _PYTHON_LITERALS.get(text.strip(), text.strip())
    if json_excess(spelling.encode()) is None:
        with suppress(msgspec.DecodeError):
            kind = _TYPE_NAMES[type(msgspec.json.decode(spelling))]
            if "string" not in types or (kind in types and kind != "string"):
                return spelling
    return msgspec.json.encode(text).decode()


def _child(parent: object, key: str) -> object:
    return parent.get(key) if isinstance(parent, dict) else None


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
