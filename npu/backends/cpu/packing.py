"""Lays out a matrix for the kernels: in strips of outputs, and in planes (kernels/matrix.h)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from npu.quantization.matrices import (
    FloatMatrix,
    Matrix,
    W8A8Matrix,
    WeightOnlyMatrix,
    pack_words,
    unpack_words,
)
from npu.weights.store import Tensors

_PLANES = 4
_LEAST_BLOCK = 32  # inputs and groups are padded to multiples of this
_GROUP_SIZES = (32, 64, 128)  # into which uneven groups are cut
_TABLE_BITS = 24  # a scale and a zero
_WEIGHTS_AT_ONCE = 1 << 19  # few enough to stay in the cache while they are laid out


@dataclass(frozen=True)
class Packer:
    strip_width: int
    # Given (weights, levels, scales), fills the last two. None keeps bfloat16 as it is.
    to_fixed_point: Callable[[Tensor, Tensor, Tensor], None] | None
    tick: Callable[[], None]

    def pack(self, matrix: Matrix) -> Tensors:
        tensors = {} if matrix.bias is None else {"bias": matrix.bias.float()}
        match matrix:
            case FloatMatrix():
                return tensors | self._floats(matrix.weight)
            case WeightOnlyMatrix():
                return tensors | self._weight_only(matrix)
            case W8A8Matrix():
                return tensors | self._w8a8(matrix)

    def _floats(self, weight: Tensor) -> Tensors:
        (outputs, inputs), convert = weight.shape, self.to_fixed_point
        if weight.dtype != torch.bfloat16 or convert is None:
            words = self._words(weight.__getitem__, outputs, inputs, 8 * weight.itemsize)
            return {"words": words, "form": _form(0, inputs)}
        scales = torch.empty(outputs)

        def read(rows: slice) -> Tensor:
            levels = torch.empty(weight[rows].shape, dtype=torch.int16)
            convert(weight[rows].contiguous(), levels, scales[rows])
            return _padded(levels, _LEAST_BLOCK).view(torch.int32)

        words = self._words(read, outputs, inputs, 16)
        return self._scaled(words, _form(16, inputs), scales[None], zero=0)

    def _weight_only(self, matrix: WeightOnlyMatrix) -> Tensors:
        bits, rows = matrix.bits, matrix.words.T
        if not 0 <= matrix.of_input.min() <= matrix.of_input.max() < len(matrix.scales):
            raise ValueError("a group is outside the scales")
        size, groups, order = _even_groups(matrix.of_input, bits)
        if order is None:
            words = self._words(rows.__getitem__, matrix.outputs, matrix.inputs, bits)
        else:
            sources = order.clamp(min=0)  # padding meets activations of zero

            def read(own: slice) -> Tensor:
                levels = unpack_words(_padded(rows[own], _PLANES), bits)
                return pack_words(levels.index_select(1, sources), bits)

            words = self._words(read, matrix.outputs, len(order), bits)
        form = _form(bits, size)
        tensors = self._scaled(words, form, matrix.scales[groups], matrix.zeros[groups])
        return tensors if order is None else tensors | {"order": order}

    def _w8a8(self, matrix: W8A8Matrix) -> Tensors:
        def read(rows: slice) -> Tensor:
            # The padding must stand for zero, since a static offset moves its activations.
            unsigned = _padded(matrix.levels[rows], _LEAST_BLOCK).view(torch.uint8) ^ 128
            return unsigned.contiguous().view(torch.int32)

        words = self._words(read, matrix.outputs, matrix.inputs, 8)
        tensors = self._scaled(words, _form(8, matrix.inputs), matrix.scales[None], zero=128)
        if matrix.input_scale is None or matrix.input_offset is None or matrix.sum_bias is None:
            return tensors | {"w8a8": torch.zeros(2)}
        bias = matrix.sum_bias * matrix.scales
        return tensors | {
            "w8a8": torch.cat([matrix.input_scale, matrix.input_offset]),
            "bias": bias if matrix.bias is None else bias + matrix.bias,
        }

    def _words(
        self, read: Callable[[slice], Tensor], outputs: int, inputs: int, bits: int
    ) -> Tensor:
        """[planes, strips, steps, a strip's words]. `read` gives rows of floats, or of words."""
        width, dtype = self.strip_width, read(slice(0, 1)).dtype
        parts = 4 // dtype.itemsize
        steps = _round_up(inputs, _LEAST_BLOCK) * bits // 32 // _PLANES
        words = torch.empty(_PLANES, -(-outputs // width), steps, parts, width, dtype=dtype)
        strips = max(_WEIGHTS_AT_ONCE // (inputs * width), 1)
        for first in range(0, words.shape[1], strips):
            rows = read(slice(first * width, (first + strips) * width))
            rows = _padded(rows, steps * _PLANES * parts, width)
            rows = rows.reshape(-1, width, steps, _PLANES, parts)
            words[:, first : first + strips] = rows.permute(3, 0, 2, 4, 1)
            self.tick()
        return words.flatten(3)

    def _scaled(self, words: Tensor, form: Tensor, scales: Tensor, zero: Tensor | int) -> Tensors:
        """Scales and zeros are [groups, outputs]. Each table is kept as small as it can be."""
        if isinstance(zero, int):
            zero = torch.full(scales.shape, zero, dtype=torch.uint8)
        zeros = zero[:1] if (zero == zero[0]).all() else zero
        if len(scales) > 1 and torch.equal(halves := scales.half(), scales):
            scales = halves
        scales, zeros = (
            _padded(table, self.strip_width).unflatten(1, (-1, self.strip_width)).transpose(0, 1)
            for table in (scales, zeros)
        )
        return {"words": words, "form": form, "scales": scales, "zeros": zeros}


def matrix_arguments(tensors: Tensors, outputs: int) -> tuple[object, ...]:
    """A packed matrix, as kernels/linear_arguments.h takes it."""
    rest = (as_array(tensors.get(name)) for name in ("scales", "zeros", "order", "bias", "w8a8"))
    return (as_array(tensors["words"]), outputs, *tensors["form"].tolist(), *rest)


def row_reader(tensors: Tensors) -> Callable[[Tensor, Tensor], None]:
    """For a packed float matrix. Given (rows, out), it writes those outputs' weights into `out`."""
    words, scales = tensors["words"], tensors.get("scales")
    by_output = words.unflatten(3, (4 // words.itemsize, -1)).permute(1, 4, 2, 0, 3)
    width = by_output.shape[1]

    def read(rows: Tensor, out: Tensor) -> None:
        strips, lanes = rows // width, rows % width
        weights = by_output[strips, lanes].contiguous().flatten(1)
        if scales is None:
            out.copy_(weights[:, : out.shape[1]])
        else:
            levels = weights.view(torch.int16)[:, : out.shape[1]]
            torch.mul(levels, scales[strips, :, lanes], out=out)

    return read


def as_array(tensor: Tensor | None) -> NDArray[Any] | None:
    """The same memory, as a buffer that the kernels can check. numpy has no bfloat16."""
    if tensor is None:
        return None
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _even_groups(of_input: Tensor, bits: int) -> tuple[int, Tensor, Tensor | None]:
    """Makes groups of adjacent inputs, all of one size, out of groups of any kind.

    Returns that size, each new group's old one, and the input that stands at each place, or -1
    for padding. That order is None if the inputs stay where they are.
    """
    runs, lengths = torch.unique_consecutive(of_input, return_counts=True)
    size = int(lengths[0])
    is_even = size % _LEAST_BLOCK == 0 and (lengths[:-1] == size).all() and lengths[-1] <= size
    if len(runs) == 1 or is_even:
        return size, runs, None
    counts = torch.bincount(of_input)
    size = min(_GROUP_SIZES, key=lambda n: int((-(-counts // n)).sum()) * (n * bits + _TABLE_BITS))
    pieces = -(-counts // size)
    sorted_groups, sources = of_input.sort(stable=True)
    padding = pieces * size - counts
    places = torch.arange(len(sources)) + (padding.cumsum(0) - padding)[sorted_groups]
    order = torch.full((int(pieces.sum()) * size,), -1, dtype=torch.int32)
    order[places] = sources.int()
    return size, torch.repeat_interleave(pieces), order


def _form(bits: int, group_size: int) -> Tensor:
    return torch.tensor([bits, _round_up(group_size, _LEAST_BLOCK)], dtype=torch.int32)


def _padded(matrix: Tensor, columns: int, rows: int = 1) -> Tensor:
    """With zeros up to multiples of `columns` and `rows`."""
    more_rows, more_columns = -len(matrix) % rows, -matrix.shape[1] % columns
    if not more_rows and not more_columns:
        return matrix
    return functional.pad(matrix, (0, more_columns, 0, more_rows))


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
