"""Products with Int8 weights, cut to the sizes that torch_npu's operator takes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npu.backends.accelerator import Accelerator, Product
from npu.backends.base import Projection
from npu.backends.regroup import Int8Matrix, regroup

_MAX_SIDE = 65535  # of a weight
_INT8_OUTPUTS = 65280  # the most that are also aligned

_ops: Any = torch.ops.npu


def int8_product(backend: Accelerator, parts: Sequence[Projection]) -> Product:
    whole = -(-parts[0].inputs // 32) * 32
    matrices = regroup(parts, (whole, 1024, 512, 256, 128, 64, 32), torch.device("cpu"))
    if any(matrix.levels.shape[1] > _MAX_SIDE for matrix in matrices):
        return Accelerator.int8(backend, parts)
    bias = backend.bias_of(parts)
    if bias is not None and backend.dtype == torch.bfloat16:
        bias = bias.float()
    products, column = [], 0
    for matrix in matrices:
        for first in range(0, len(matrix.levels), _INT8_OUTPUTS):
            count = min(_INT8_OUTPUTS, len(matrix.levels) - first)
            own = None if bias is None else bias[column : column + count].clone()
            products.append(_product(backend, matrix, slice(first, first + count), own))
            column += count
    if len(products) == 1:
        return products[0]
    return lambda x: torch.cat([product(x) for product in products], dim=1)


def _product(
    backend: Accelerator, matrix: Int8Matrix, outputs: slice, bias: Tensor | None
) -> Product:
    """The operator takes signed levels, and adds its offset."""
    weight = backend.place((matrix.levels[outputs] ^ 128).view(torch.int8)).t()
    tables = (matrix.scales[outputs], 128 - matrix.zeros[outputs].float())
    scale, offset = (backend.place(each.t().contiguous().to(backend.dtype)) for each in tables)
    is_symmetric = not tables[1].any()
    order = None if matrix.order is None else backend.place(matrix.order)
    size = matrix.group_size if len(scale) > 1 else 0
    if size:  # without groups, the vendor recommends the transposed form
        weight = weight.contiguous()
    arguments = (weight, scale) if is_symmetric else (weight, scale, offset)

    def product(x: Tensor) -> Tensor:
        x = x if order is None else x.index_select(1, order)
        y: Tensor = _ops.npu_weight_quant_batchmatmul(
            x, *arguments, bias=bias, antiquant_group_size=size
        )
        return y

    return product
