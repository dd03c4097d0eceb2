"""Reads the W8A8 formats: ModelSlim's and compressed-tensors'. Both have int8 [outputs, inputs]."""

from collections.abc import Callable

import torch
from torch import Tensor

from npu.config.config_file import ModelError
from npu.quantization.matrices import W8A8Matrix
from npu.quantization.methods import CompressedW8A8, ModelSlim, common_name
from npu.quantization.source import FLOATS, Cut, ReadBlock, ReadMatrix, Source

_LEVELS = (torch.int8,)
_NUMBERS = (*FLOATS, torch.int8, torch.int32)
_STATIC = ("input_scale", "input_offset", "deq_scale", "quant_bias")
_DYNAMIC = ("weight_scale", "weight_offset", "bias")


def read_modelslim(method: ModelSlim, source: Source, cut: Cut) -> ReadMatrix | None:
    name = cut.name
    if (is_static := method.is_static.get(common_name(name))) is None:
        return None
    levels = source.expect(f"{name}.weight", (cut.outputs, cut.inputs), _LEVELS)
    # A static layer's `quant_bias` already holds its float bias, which is saved beside it.
    source.ignore(*(f"{name}.{each}" for each in (_DYNAMIC if is_static else _STATIC)))
    require_symmetric = _symmetry(source, cut, f"{name}.weight_offset")
    if not is_static:
        return _dynamic(source, cut, levels, require_symmetric)
    input_scale = _input_scale(source, f"{name}.input_scale")
    input_offset = source.expect(f"{name}.input_offset", (1,), _NUMBERS)
    scales = source.expect(f"{name}.deq_scale", (cut.outputs,), (torch.float32, torch.int64))
    sum_bias = source.expect(f"{name}.quant_bias", (cut.outputs,), (torch.int32,))

    def read() -> W8A8Matrix:
        require_symmetric()
        own_scales, own_bias = scales(cut.rows), sum_bias(cut.rows)
        if own_scales.dtype == torch.int64:  # a float16 model's hold a float32's bits
            own_scales = own_scales.int().view(torch.float32)
        return W8A8Matrix(
            levels(cut.rows, cut.columns),
            own_scales,
            input_scale=input_scale(),
            input_offset=input_offset().float(),
            # It corrects for the offset of all the inputs, so one rank adds it for them all.
            sum_bias=own_bias if cut.adds_bias else torch.zeros_like(own_bias),
        )

    return read


def read_compressed(method: CompressedW8A8, source: Source, cut: Cut) -> ReadMatrix | None:
    name = cut.name
    if f"{name}.weight_scale" not in source:
        return None
    levels = source.expect(f"{name}.weight", (cut.outputs, cut.inputs), _LEVELS)
    require_symmetric = _symmetry(source, cut, f"{name}.weight_zero_point")
    dynamic = _dynamic(source, cut, levels, require_symmetric)
    if "dynamic" in method.activations and f"{name}.input_scale" not in source:
        return dynamic
    input_scale, zero = _input_scale(source, f"{name}.input_scale"), None
    if f"{name}.input_zero_point" in source:
        zero = source.expect(f"{name}.input_zero_point", (1,), _NUMBERS)

    def read() -> W8A8Matrix:
        matrix, scale = dynamic(), input_scale()
        offset = torch.zeros(1) if zero is None else zero().float()
        sum_bias = torch.zeros_like(matrix.scales, dtype=torch.int32)
        if offset.any():
            sum_bias -= matrix.levels.sum(dim=1, dtype=torch.int32) * int(offset)
        scales = matrix.scales * float(scale)
        return W8A8Matrix(matrix.levels, scales, matrix.bias, scale, offset, sum_bias)

    return read


def _dynamic(
    source: Source, cut: Cut, levels: ReadBlock, require_symmetric: Callable[[], None]
) -> Callable[[], W8A8Matrix]:
    scales, bias = _by_output(source, cut, f"{cut.name}.weight_scale", FLOATS), cut.bias(source)

    def read() -> W8A8Matrix:
        require_symmetric()
        return W8A8Matrix(levels(cut.rows, cut.columns), scales().float(), bias())

    return read


def _by_output(
    source: Source, cut: Cut, name: str, dtypes: tuple[torch.dtype, ...]
) -> Callable[[], Tensor]:
    """Reads a value for each of the cut's outputs. The file may have one value for them all."""
    if (shape := source.shape_of(name)) == (1,):
        shared = source.expect(name, shape, dtypes)
        return lambda: shared().repeat(len(cut.rows))
    values = source.expect(name, shape if shape == (cut.outputs,) else (cut.outputs, 1), dtypes)
    return lambda: values(cut.rows).flatten()


def _input_scale(source: Source, name: str) -> Callable[[], Tensor]:
    stored = source.expect(name, (1,), FLOATS)

    def read() -> Tensor:
        if not 0 < float(scale := stored().float()) < torch.inf:
            raise ModelError(f"{name} is {float(scale)}, so the layer was never calibrated")
        return scale

    return read


def _symmetry(source: Source, cut: Cut, name: str) -> Callable[[], None]:
    """The integer products have no offset for weights, so one in the file must be zero."""
    offsets = _by_output(source, cut, name, _NUMBERS) if name in source else None

    def require() -> None:
        if offsets is not None and offsets().any():
            raise ModelError(f"{name} is not zero; W8A8 with asymmetric weights is not supported")

    return require
