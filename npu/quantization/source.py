"""What a format's reader is given, and what it returns.

A reader is called as `reader(method, source, cut)`. It returns None for a projection that the
checkpoint has in floats. Otherwise it checks the headers of the projection's tensors, and returns
a function that reads them. That function is not called if a store already has the weights.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from npu.quantization.matrices import Matrix

FLOATS = (torch.float32, torch.bfloat16, torch.float16)

ReadMatrix = Callable[[], Matrix]


class ReadBlock(Protocol):
    def __call__(
        self,
        rows: range | None = None,
        columns: range | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """A block of one tensor, in its stored dtype unless another is given."""


class Source(Protocol):
    """A checkpoint's tensors by name."""

    def __contains__(self, name: str) -> bool: ...

    def shape_of(self, name: str) -> tuple[int, ...] | None: ...

    def expect(
        self, name: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]
    ) -> ReadBlock:
        """Raises ModelError unless the tensor is there, in this shape and one of these dtypes."""

    def ignore(self, *names: str) -> None:
        """Accepts these tensors if they are there, without reading them."""


@dataclass(frozen=True, slots=True)
class Cut:
    """One rank's block of a projection."""

    name: str
    outputs: int
    inputs: int
    has_bias: bool
    rows: range
    columns: range

    @property
    def adds_bias(self) -> bool:
        """The results of all the column slices are summed, so the first alone has the bias."""
        return self.columns.start == 0

    def bias(self, source: Source) -> Callable[[], Tensor | None]:
        if not self.has_bias:
            return lambda: None
        bias = source.expect(f"{self.name}.bias", (self.outputs,), FLOATS)
        return lambda: bias(self.rows).float() if self.adds_bias else None
