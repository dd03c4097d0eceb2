"""The schema as a flat list of dotted keys, with a description of what each key accepts."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from msgspec import inspect, structs

from conf.schema import Conf


@dataclass(frozen=True)
class Key:
    annotation: Any

    @property
    def kinds(self) -> tuple[inspect.Type, ...]:
        """The types that a file can give. TOML has no way to write None."""
        kind = inspect.type_info(self.annotation)
        kinds = kind.types if isinstance(kind, inspect.UnionType) else (kind,)
        return tuple(kind for kind in kinds if not isinstance(kind, inspect.NoneType))

    def takes(self, *kinds: type[inspect.Type]) -> bool:
        return any(isinstance(kind, kinds) for kind in self.kinds)

    def expected(self) -> str:
        return " or ".join(map(_describe, self.kinds))

    def nearest_choice(self, value: object) -> str | None:
        for kind in self.kinds:
            if isinstance(kind, inspect.LiteralType) and len(kind.values) > 1:
                spelled = _NICKNAMES.get(str(value).lower(), str(value).lower())
                close = difflib.get_close_matches(spelled, list(map(str, kind.values)), n=1)
                return close[0] if close else None
        return None


KEYS = {
    f"{table.name}.{field.name}": Key(field.type)
    for table in structs.fields(Conf)
    for field in structs.fields(table.type)
}
# The values of these keys are never shown.
SECRET_KEYS = ("api.key", "admin.key", "api.media_proxy", "transfer.password")
_NICKNAMES = {
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "gpu": "cuda",
    "ascend": "npu",
    "redis": "valkey",
}


def nearest_key(unknown: str) -> str:
    """The key that was probably meant: the same name in another table, or a like spelling."""
    unknown = unknown.lower().replace("-", "_")
    leaf = unknown.rpartition(".")[2]
    namesakes = [key for key in KEYS if key.endswith(f".{leaf}")]
    return _most_alike(unknown, namesakes or KEYS)


def _most_alike(word: str, candidates: Iterable[str]) -> str:
    return max(candidates, key=lambda other: difflib.SequenceMatcher(None, word, other).ratio())


def _describe(kind: inspect.Type) -> str:
    match kind:
        case inspect.BoolType():
            return "true or false"
        case inspect.IntType(ge=low, le=high):
            return f"a whole number from {low} to {high}"
        case inspect.FloatType(gt=None, ge=low, le=high):
            return f"a number from {low} to {high}"
        case inspect.FloatType(gt=low, le=high):
            return f"a number above {low} and at most {high}"
        case inspect.LiteralType(values=values):
            return " or ".join(f'"{value}"' for value in values)
        case inspect.StrType(pattern=str()):
            return "a string of ASCII letters, digits and punctuation"
        case inspect.ListType(item_type=inspect.FloatType() as item):
            return f"a list, each item {_describe(item)}"
        case inspect.ListType(item_type=inspect.ListType()):
            return "a list of card numbers for each replica, such as [[0, 1], [2, 3]]"
        case inspect.ListType():
            return "a list of strings"
        case inspect.StrType():
            return "a string that is not empty"
        case inspect.VarTupleType():
            return "a list of one or more such strings"
        case inspect.DictType(value_type=inspect.StrType()):
            return "a table of strings"
        case inspect.DictType():
            return "a table"
    raise TypeError(f"no words for {kind}")
