"""Fields that hold a client's own JSON, such as a schema: measured before they are built."""

from typing import Any, TypeVar

import msgspec

from actors.api.errors import invalid
from actors.api.parsing.body import misfit

# llguidance reads 128 levels, and a tool's schema is set a few levels down.
MAX_FIELD_DEPTH = 100
NULL = msgspec.Raw(b"null")

_T = TypeVar("_T")


def read_field(raw: msgspec.Raw | bytes, shape: Any, param: str, max_bytes: int) -> Any:
    """The value, converted to the type `shape`; None for null. Raises ApiError."""
    if raw is NULL:
        return None
    if len(raw) > max_bytes:
        raise invalid(param, f"has {len(raw):,} bytes, and the limit is {max_bytes:,}")
    too_deep = invalid(param, f"is nested more than {MAX_FIELD_DEPTH} levels deep")
    try:
        value = msgspec.json.decode(raw)
    except RecursionError:
        raise too_deep from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise invalid(param, f"is not valid JSON: {error}") from None
    if _is_too_deep(value):
        raise too_deep
    return None if value is None else convert(value, shape, param)


def convert(value: object, shape: type[_T], param: str) -> _T:
    """Raises ApiError, whose `param` leads down to the place that does not fit."""
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise misfit(error, param) from None


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_FIELD_DEPTH):
        level = [
            inner
            for outer in level
            if isinstance(outer, dict | list)
            for inner in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(inner, dict | list)
        ]
        if not level:
            return False
    return True
