"""How a model describes a mixture of experts to a back end.

A pair is a row and one of the experts that it chose. Pairs are numbered row by row.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from npu.config.parts.experts import Routing
from npu.quantization.matrices import Matrix

if TYPE_CHECKING:
    from npu.backends.base import Projection


@dataclass(frozen=True, slots=True)
class Experts:
    """One rank's experts of one layer. Each is `down(silu(gate(x)) * up(x))`."""

    # None for experts that are no part of a model, and so stay out of the store.
    key: str | None
    routing: Routing
    gate: tuple["Projection", ...]
    up: tuple["Projection", ...]
    down: tuple["Projection", ...]
    # Whether the result is added to `out`.
    residual: bool

    @property
    def hidden(self) -> int:
        return self.gate[0].inputs

    @property
    def width(self) -> int:
        return self.gate[0].outputs


# Maps (x, logits, shared, out) to this rank's share of the result, as a Kernel does. `logits` are
# the router's. If `shared` is the output of a shared expert, they have a last column, whose sigmoid
# is that expert's weight. A row of NaN has no effect on any other row.
ExpertsKernel = Callable[[Tensor, Tensor, Tensor | None, Tensor], Tensor]


def read_each(projections: tuple["Projection", ...]) -> Iterator[Matrix]:
    return (projection.read() for projection in projections)
