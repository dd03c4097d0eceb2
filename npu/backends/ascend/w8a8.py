"""W8A8 on the card's integer matmul: one launch rounds the activations, and one multiplies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from npu.backends.ascend.weight_only import MAX_SIDE, output_slices
from npu.backends.base import Backend
from npu.backends.products import Plain, Product
from npu.config.spec import ModelError
from npu.quantization.matrices import W8A8Matrix, join_w8a8, name_parts, split_parts
from npu.weights.store import Tensors

_SLICE = "slice"

_ops: Any = torch.ops.npu


@dataclass(frozen=True, slots=True)
class W8A8:
    backend: Backend

    def pack(self, matrices: Sequence[W8A8Matrix]) -> Tensors:
        if matrices[0].inputs > MAX_SIDE:
            return Plain(self.backend).pack(matrices)
        matrix = join_w8a8(matrices)
        slices = (self._slice(matrix, outputs) for outputs in output_slices(matrix.outputs))
        return name_parts((_SLICE, each) for each in slices) | self._rounding(matrix)

    def bind(self, tensors: Tensors) -> Product:
        parts, dtype = split_parts(tensors), self.backend.dtype
        if parts[0][0] != _SLICE:
            return Plain(self.backend).bind(tensors)
        reciprocal, offset = tensors.get("reciprocal"), tensors.get("offset")

        def multiply(levels: Tensor, steps: Tensor | None, own: Tensors) -> Tensor:
            y: Tensor = _ops.npu_quant_matmul(
                levels,
                own["weight"],
                own["scale"],
                pertoken_scale=steps,
                bias=own.get("bias"),
                output_dtype=dtype,
            )
            return y.add_(own["later_bias"]) if "later_bias" in own else y

        def product(x: Tensor) -> Tensor:
            if reciprocal is None:
                levels, steps = _ops.npu_dynamic_quant(x)
            else:
                levels = _ops.npu_quantize(x, reciprocal, offset, torch.qint8, -1, False)
                steps = None
            results = [multiply(levels, steps, own) for _, own in parts]
            return results[0] if len(results) == 1 else torch.cat(results, dim=1)

        return product

    def _slice(self, matrix: W8A8Matrix, outputs: slice) -> Tensors:
        """The operator takes one bias: int32 before the scale, or a float after it."""
        place, dtype = self.backend.place, self.backend.dtype
        vectors = {"scale": matrix.scales, "bias": matrix.bias}
        if matrix.sum_bias is not None:
            later_bias = None if matrix.bias is None else matrix.bias.to(dtype)
            vectors |= {"bias": matrix.sum_bias, "later_bias": later_bias}
            if dtype == torch.float16:  # or the operator would convert the scale in every call
                vectors["scale"] = matrix.scales.view(torch.int32).long()
        own = {name: each[outputs].clone() for name, each in vectors.items() if each is not None}
        weight = place(matrix.levels[outputs]).t()
        return {name: place(each) for name, each in own.items()} | {"weight": weight}

    def _rounding(self, matrix: W8A8Matrix) -> Tensors:
        """The static operator multiplies, by a value for each input in the activations' dtype."""
        if matrix.input_scale is None or matrix.input_offset is None:
            return {}
        values = {"reciprocal": 1 / matrix.input_scale, "offset": matrix.input_offset}
        if not values["reciprocal"].to(self.backend.dtype).isfinite():
            raise ModelError(
                f"a W8A8 input scale of {float(matrix.input_scale):.3g} is too small for float16 "
                'on an Ascend NPU; set model.dtype = "bfloat16"'
            )
        return {
            name: self.backend.place(each.to(self.backend.dtype).repeat(matrix.inputs))
            for name, each in values.items()
        }
