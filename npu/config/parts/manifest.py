"""The terms in which a part declares its tensors. The loader reads them, and the plan sizes them.

A name is the checkpoint's, after the prefix of the part's layer. A shape is that of the whole
tensor, and `rows` and `columns` select one rank's share of it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

import msgspec

if TYPE_CHECKING:
    from npu.config.text_spec import TextSpec
    from npu.distributed.shard import Shard


@dataclass(frozen=True, slots=True)
class Matrix:
    """A projection, which the checkpoint or the conf may quantize."""

    name: str
    outputs: int
    inputs: int
    bias: bool = False
    rows: range | None = None
    columns: range | None = None
    # Whether rounding it would cost far more than it saves, so that the conf never does.
    is_sensitive: bool = False

    @property
    def own_outputs(self) -> int:
        return self.outputs if self.rows is None else len(self.rows)

    @property
    def own_inputs(self) -> int:
        return self.inputs if self.columns is None else len(self.columns)


@dataclass(frozen=True, slots=True)
class PerExpert:
    """A matrix that each of `count` experts has, of which this rank holds `own`."""

    name: str
    matrix: Matrix
    count: int
    own: range

    def of(self, expert: int) -> Matrix:
        return replace(self.matrix, name=f"{self.name}.{expert}.{self.matrix.name}")


@dataclass(frozen=True, slots=True)
class Values:
    """A small tensor, which is held in float32. Its name is complete, with any `.weight`."""

    name: str
    shape: tuple[int, ...]
    rows: range | None = None


@dataclass(frozen=True, slots=True)
class RmsNorm:
    name: str
    size: int
    eps: float
    # The norm multiplies by the stored weight plus this.
    offset: float = 0.0


class Matmul(NamedTuple):
    """Matrices that run as one `Linear`, which `npu.backends.base` describes."""

    matrices: tuple[Matrix, ...]
    norm: RmsNorm | None = None
    activation: Literal["none", "gelu", "swiglu"] = "none"
    residual: bool = False


Declared = Matrix | PerExpert | Values | RmsNorm
# Declarations, nested in tuples. A part names them by the fields of a NamedTuple.
Manifest = tuple[object, ...]


def declared(manifest: Manifest) -> Iterator[Declared]:
    for entry in manifest:
        if isinstance(entry, tuple):
            yield from declared(entry)
        elif isinstance(entry, Declared):
            yield entry


class PartSpec(msgspec.Struct, frozen=True, tag=True):
    """A mixer or an MLP. Its fields are its options, and the TextSpec has what all parts share.

    Each rank computes a share of a part's result, so a part's one collective is the all-reduce that
    adds those shares to the residual stream.
    """

    def tensors(self, text: "TextSpec", shard: "Shard") -> Manifest:
        raise NotImplementedError

    def buffers(self, text: "TextSpec", shard: "Shard") -> dict[str, int]:
        """The floats that it needs for each row of a step. Layers share the buffers of one name."""
        raise NotImplementedError

    def obstacle(self, text: "TextSpec", size: int, unit: int) -> str | None:
        """Why `size` ranks cannot divide it, if a projection's inputs come in groups of `unit`."""
        return None
