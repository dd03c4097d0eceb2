"""What the output of a request must look like. `compiler.py` turns it into a grammar."""

from typing import Literal

import msgspec
from msgspec import Struct

from actors.api.inputs.reasoning import ThinkBlock, ThinkStart


class _Placement(Struct, frozen=True, kw_only=True):
    # Set if the constraint applies only after a think block, whose text is free.
    think: ThinkStart | None = None


class _Form(_Placement, frozen=True, tag=True):
    # The field to name if this cannot be enforced.
    param: str


class Whitespace(Struct, frozen=True):
    """A regex for what may stand between two JSON tokens."""

    param: str
    pattern: str


class Json(_Form, frozen=True):
    schema: str
    whitespace: Whitespace | None = None


class Regex(_Form, frozen=True):
    pattern: str


class Choice(_Form, frozen=True):
    options: tuple[str, ...]


class Grammar(_Form, frozen=True):
    """In GBNF, from the rule `root`, or in Lark, from `start`."""

    source: str


class Function(Struct, frozen=True):
    param: str
    name: str
    schema: str


class Calls(_Form, frozen=True):
    """From one to `most` calls of the functions, or else an answer if `otherwise` allows one."""

    functions: tuple[Function, ...]
    most: int
    # How the model writes them: see ToolFormat.
    tags: tuple[str, str] | None
    arguments_key: str
    separator: str
    otherwise: Json | Regex | Choice | Grammar | Literal["prose"] | None = None
    in_xml: bool = False


Constraint = Json | Regex | Choice | Grammar | Calls


class FinishedAnswer(Struct, frozen=True, tag=True):
    """JSON that a model wrote, to be checked against keywords that no grammar can enforce."""

    param: str
    schema: str
    text: str


def after_reasoning(constraint: Constraint | None, block: ThinkBlock | None) -> Constraint | None:
    if constraint is None or block is None:
        return constraint
    # A model that is free to answer in prose is also free to think, whatever its prompt says.
    is_free = isinstance(constraint, Calls) and constraint.otherwise == "prose"
    think = block.start or ("optional" if is_free else None)
    return msgspec.structs.replace(constraint, think=think)
