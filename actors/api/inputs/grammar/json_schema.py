"""Makes a client's JSON schema ready for llguidance.

The schema may be narrowed. It is widened only by keywords that are checked on the finished answer.
"""

import re
from collections.abc import Iterator
from copy import deepcopy
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

# llguidance holds numbers as doubles.
_LARGEST_EXACT = 2**53 - 1

# Keywords whose schemas describe the same value as their parent, and those for the values in it.
_IN_PLACE = ("allOf", "anyOf", "oneOf")
_BY_NAME = ("properties", "patternProperties")
_BY_POSITION = ("items", "prefixItems", "additionalItems", "additionalProperties")
_ASKS_FOR_OTHER_KEYS = ("additionalProperties", "patternProperties", "minProperties")
# No grammar can enforce these, so `validation.py` checks them on the finished answer.
_CHECKED_LATER = (
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("propertyNames", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    *("not", "if", "then", "else"),
)
_ANNOTATIONS = {"type", "title", "description"}  # of a key, which is always a string
_MAY_ADD_KEYS = ("then", "else", "dependentSchemas")
_SPELLS_A_LATER_CHECK = re.compile(f'"(?:{"|".join(_CHECKED_LATER)})":')
CHECKED_FORMATS = frozenset({"date-time", "date", "time", "email", "ipv4", "ipv6", "uuid"})

# Formats of Pydantic and OpenAPI, as the keywords that llguidance knows. Any string is a path.
_BASE64 = "^(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
_FORMATS: dict[str, Schema] = {
    **{name: {} for name in ("path", "file-path", "directory-path", "binary", "password")},
    **{name: {} for name in ("int64", "float", "double")},
    "int32": {"minimum": -(2**31), "maximum": 2**31 - 1},
    **{name: {"pattern": _BASE64} for name in ("base64", "byte")},
    **{
        f"uuid{version}": {"format": "uuid", "pattern": f"^.{{14}}{version}.{{4}}[89abAB]"}
        for version in range(1, 9)
    },
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
}


class SchemaError(Exception):
    """The message names the keyword."""


def prepare(root: Schema, *, arguments: bool = False) -> bool:
    """Changes `root` in place, and returns whether the finished answer must be checked.

    `arguments` is for a tool's parameters. Raises SchemaError.
    """
    if arguments:
        if root.setdefault("type", "object") not in ("object", ["object"]):
            raise SchemaError('"type" must be "object"')
        if not any(keyword in root for keyword in (*_IN_PLACE, "$ref", "enum", "const")):
            root.setdefault("properties", {})
    schemas = list(_walk(root))
    for path, schema, _ in schemas:
        _check(schema, path)
        _simplify(schema)
        _translate_format(schema)
        _list_keys(schema, root)
    _close_objects(root)
    later = [(schema, key) for _, schema, _ in schemas for key in _CHECKED_LATER if key in schema]
    for schema, keyword in later:
        if _can_be_checked(schema[keyword], root, set()):  # or else llguidance refuses it by name
            del schema[keyword]
    return bool(later)


def may_need_check(schema_text: str) -> bool:
    """A cheap test of compact JSON, which is true wherever `prepare` would return true."""
    return _SPELLS_A_LATER_CHECK.search(schema_text) is not None


def without_dialect(root: Schema) -> Schema:
    """Changes `root` in place, so that it is read as draft 2020-12 throughout."""
    for _, schema, _ in _walk(root):
        schema.pop("$schema", None)
    return root


def locate(root: Schema, keyword: str, value: object = None) -> str | None:
    """A JSON pointer to the first schema that has this keyword, with this value if one is given."""
    for path, schema, _ in _walk(root):
        if keyword in schema and value in (None, schema[keyword]):
            return path
    return None


def _check(schema: Schema, path: str) -> None:
    if "x-guidance" in schema:  # It could switch enforcement off, or the bound on whitespace.
        raise SchemaError(f'"x-guidance" at {path} is not supported')
    reference = schema.get("$ref")
    if isinstance(reference, str) and "://" in reference:
        raise SchemaError(f'"$ref" at {path} points outside the schema')
    for keyword in ("const", "enum"):
        if _is_inexact(schema.get(keyword)):
            raise SchemaError(f'"{keyword}" at {path} has an integer beyond 2^53')


def _is_inexact(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_inexact, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _LARGEST_EXACT


def _simplify(schema: Schema) -> None:
    # Under an older draft, llguidance would pass over the newer keywords in silence.
    schema.pop("$schema", None)
    # These keywords have no effect, but schema generators write them.
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    if schema.get("propertyNames") in (True, {}, {"type": "string"}):
        del schema["propertyNames"]
    # An enum with a title for each value. llguidance cannot prove that numbers differ.
    if "anyOf" not in schema and _are_distinct_constants(schema.get("oneOf")):
        schema["anyOf"] = schema.pop("oneOf")
    # Generators also write the bounds of int64 and of a double, which llguidance refuses.
    for sign, keywords in (
        (1, ("maximum", "exclusiveMaximum")),
        (-1, ("minimum", "exclusiveMinimum")),
    ):
        for keyword in keywords:
            if type(schema.get(keyword)) in (int, float):  # Draft 4 has booleans here.
                schema[keyword] = sign * min(sign * schema[keyword], _LARGEST_EXACT)


def _translate_format(schema: Schema) -> None:
    name = schema.get("format")
    if not isinstance(name, str) or name not in _FORMATS:
        return
    keywords = deepcopy(_FORMATS[name])
    del schema["format"]
    if schema.keys().isdisjoint(keywords):
        schema.update(keywords)
    elif isinstance(parts := schema.setdefault("allOf", []), list):
        parts.append(keywords)


def _list_keys(schema: Schema, root: Schema) -> None:
    """A map whose keys come from a list is an object with those optional properties."""
    names = schema.get("propertyNames")
    if isinstance(names, dict) and names.keys() == {"$ref"} and isinstance(names["$ref"], str):
        names = resolve(root, names["$ref"])
    others = ("properties", "patternProperties", "minProperties", "maxProperties")
    if not isinstance(names, dict) or not schema.keys().isdisjoint(others):
        return
    keys = [names["const"]] if names.keys() - _ANNOTATIONS == {"const"} else None
    keys = names["enum"] if names.keys() - _ANNOTATIONS == {"enum"} else keys
    if isinstance(keys, list) and all(isinstance(key, str) for key in keys):
        schema["properties"] = dict.fromkeys(keys, schema.get("additionalProperties", True))
        schema["additionalProperties"] = False
        del schema["propertyNames"]


def _can_be_checked(value: object, root: Schema, seen: set[int]) -> bool:
    """False if the schema uses a format that the check would silently skip."""
    if not isinstance(value, dict | list) or id(value) in seen:
        return True
    seen.add(id(value))
    inner = list(value)
    if isinstance(value, dict):
        name, reference = value.get("format"), value.get("$ref")
        if isinstance(name, str) and name not in CHECKED_FORMATS and _FORMATS.get(name) != {}:
            return False
        inner = [*value.values(), resolve(root, reference) if isinstance(reference, str) else None]
    return all(_can_be_checked(each, root, seen) for each in inner)


def _are_distinct_constants(alternatives: object) -> bool:
    if not isinstance(alternatives, list):
        return False
    values = [each.get("const") if isinstance(each, dict) else None for each in alternatives]
    return len({each for each in values if isinstance(each, int | float | str)}) == len(values)


def _close_objects(root: Schema) -> None:
    """An object that lists its properties gets no others, unless it asks for them.

    Where several schemas describe one object, closing each would forbid the others' keys. Then the
    outermost is closed, over the keys of all, and the parts stay open. Where such a part also
    describes a value by itself, the reference to it is closed.
    """
    values = [schema for _, schema, in_place in _walk(root) if not in_place]

    def wholes(shared: set[int]) -> dict[int, Schema]:
        found = (each for value in values for each in _alternatives(value, root, shared, set()))
        return {id(whole): whole for whole in found}

    shared = {id(part) for whole in wholes(set()).values() for part in _parts(whole, root)[1:]}
    for key, whole in wholes(shared).items():
        group = _parts(whole, root)
        if key in shared or not any("properties" in part for part in group):
            continue
        if any(k in part for part in group for k in (*_ASKS_FOR_OTHER_KEYS, *_MAY_ADD_KEYS)):
            continue
        properties = whole.setdefault("properties", {})
        if isinstance(properties, dict):
            for name in (name for part in group for name in _names(part)):
                properties.setdefault(name, True)
            whole["additionalProperties"] = False


def _alternatives(
    schema: Schema, root: Schema, shared: set[int], seen: set[int]
) -> Iterator[Schema]:
    """The schemas that each describe a value in full.

    Below a bare anyOf or $ref they are its targets, unless one of those is `shared`.
    """
    if id(schema) in seen:
        return
    seen.add(id(schema))
    inner = [each for _, each in _in_place(schema, root, "")]
    applicators = [keyword for keyword in (*_IN_PLACE, "$ref") if keyword in schema]
    is_conjunction = len(applicators) > 1 or (applicators == ["allOf"] and len(inner) > 1)
    speaks_of_keys = any(k in schema for k in ("properties", "required", *_ASKS_FOR_OTHER_KEYS))
    if is_conjunction or speaks_of_keys or not inner or not shared.isdisjoint(map(id, inner)):
        yield schema
    else:
        for each in inner:
            yield from _alternatives(each, root, shared, seen)


def _parts(whole: Schema, root: Schema) -> list[Schema]:
    """`whole`, and then all that describe the same value."""
    parts, seen = [whole], {id(whole)}
    for part in parts:
        for _, inner in _in_place(part, root, ""):
            if id(inner) not in seen:
                seen.add(id(inner))
                parts.append(inner)
    return parts


def _names(schema: Schema) -> list[str]:
    lists = (schema.get("properties"), schema.get("required"))
    names = [name for each in lists if isinstance(each, dict | list) for name in each]
    return [name for name in names if isinstance(name, str)]


def _walk(root: Schema) -> Iterator[tuple[str, Schema, bool]]:
    """Every schema in use, its path, and whether it was reached as part of its parent's value.

    Never a `default`, or a property that merely has a keyword's name.
    """
    queue, seen = [("#", root, False)], {id(root)}
    for path, schema, in_place in queue:
        yield path, schema, in_place
        found = [(*each, False) for each in _within(schema, path)]
        found += [(*each, True) for each in _in_place(schema, root, path)]
        for each in found:
            if id(each[1]) not in seen:
                seen.add(id(each[1]))
                queue.append(each)


def _within(schema: Schema, path: str) -> Iterator[tuple[str, Schema]]:
    for keyword in _BY_NAME:
        if isinstance(named := schema.get(keyword), dict):
            for name, inner in named.items():
                yield from _schemas(inner, f"{path}/{keyword}/{name}")
    for keyword in _BY_POSITION:
        yield from _schemas(schema.get(keyword), f"{path}/{keyword}")


def _in_place(schema: Schema, root: Schema, path: str) -> Iterator[tuple[str, Schema]]:
    for keyword in _IN_PLACE:
        yield from _schemas(schema.get(keyword), f"{path}/{keyword}")
    if isinstance(reference := schema.get("$ref"), str):
        yield from _schemas(resolve(root, reference), reference)


def _schemas(value: object, path: str) -> Iterator[tuple[str, Schema]]:
    if isinstance(value, dict):
        yield path, value
    elif isinstance(value, list):
        yield from ((f"{path}/{i}", each) for i, each in enumerate(value) if isinstance(each, dict))


def resolve(root: Schema, reference: str) -> object:
    """The target of a pointer into `root`, or of the anchor of one of its definitions.

    None for other references, which llguidance resolves or refuses.
    """
    start, *steps = unquote(reference).split("/")
    if start.startswith("#") and start != "#" and isinstance(named := root.get("$defs"), dict):
        definitions = (each for each in named.values() if isinstance(each, dict))
        return next((each for each in definitions if each.get("$anchor") == start[1:]), None)
    target: object = root if start == "#" else None
    for step in steps:
        if isinstance(target, list):
            target = {str(index): each for index, each in enumerate(target)}
        if not isinstance(target, dict):
            return None
        target = target.get(step.replace("~1", "/").replace("~0", "~"))
    return target
