"""How an accelerator multiplies by one kind of matrix, and the plain ways to do it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from npu.backends.base import Backend
from npu.quantization.matrices import FloatMatrix, Matrix, flatten, joined_bias, unflatten
from npu.weights.store import Tensors

# Maps activations to the product, with its bias. The result is a new tensor.
Product = Callable[[Tensor], Tensor]
_Kind = TypeVar("_Kind", bound=Matrix, contravariant=True)


class Multiplier(Protocol[_Kind]):
    def pack(self, matrices: Sequence[_Kind]) -> Tensors:
        """The matrices treat their input alike, and their outputs are to lie side by side."""

    def bind(self, tensors: Tensors) -> Product: ...


@dataclass(frozen=True, slots=True)
class Floats:
    backend: Backend

    def pack(self, matrices: Sequence[FloatMatrix]) -> Tensors:
        place, dtype = self.backend.place, self.backend.dtype
        weights = [place(each.weight).to(dtype) for each in matrices]
        tensors = {"weight": weights[0] if len(weights) == 1 else torch.cat(weights)}
        if (bias := joined_bias(matrices)) is not None:
            tensors["bias"] = place(bias.to(dtype))
        return tensors

    def bind(self, tensors: Tensors) -> Product:
        weight, bias = tensors["weight"], tensors.get("bias")
        widened = FloatMatrix(weight, bias).multiply  # for a residual stream in float32
        linear = torch.nn.functional.linear
        return lambda x: linear(x, weight, bias) if x.dtype == weight.dtype else widened(x)


@dataclass(frozen=True, slots=True)
class Plain:
    """Keeps quantized matrices as they are, and widens them for each product."""

    backend: Backend

    def pack(self, matrices: Sequence[Matrix]) -> Tensors:
        return {name: self.backend.place(each) for name, each in flatten(matrices).items()}

    def bind(self, tensors: Tensors) -> Product:
        return side_by_side([matrix.multiply for matrix in unflatten(tensors)])


def side_by_side(products: Sequence[Product]) -> Product:
    if len(products) == 1:
        return products[0]
    return lambda x: torch.cat([product(x) for product in products], dim=1)
