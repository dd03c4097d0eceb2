"""A projection's weights in memory. Every checkpoint format is read into one of these three forms.

Each form has `multiply`, which defines its arithmetic in plain torch. All fields are tensors, so
`flatten` gives named tensors, and `unflatten` makes the same matrices of them without a copy.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

_WIDENED_INPUTS = 128  # inputs of a weight-only matrix that are widened at a time
_EXACT_INPUTS = 1024  # float32 holds the sum of this many products of two int8 values exactly


@dataclass(frozen=True, slots=True)
class FloatMatrix:
    kind: ClassVar[str] = "floats"

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None  # float32 [outputs]

    @property
    def outputs(self) -> int:
        return len(self.weight)

    @property
    def inputs(self) -> int:
        return self.weight.shape[1]

    def multiply(self, x: Tensor) -> Tensor:
        return _plus(functional.linear(x, self.weight.to(x.dtype)), self.bias)


@dataclass(frozen=True, slots=True)
class WeightOnlyMatrix:
    """Unsigned levels of 8 or 4 bits in GPTQ's layout, which multiply float activations.

    A word holds the levels of adjacent inputs, the first in its lowest bits. The level `q` of
    input `k` and output `n` stands for `(q - zeros[of_input[k], n]) * scales[of_input[k], n]`.
    """

    kind: ClassVar[str] = "weight_only"

    words: Tensor  # int32 [inputs * bits / 32, outputs]
    of_input: Tensor  # int32 [inputs]: each input's group, in any order
    zeros: Tensor  # uint8 [groups, outputs]
    scales: Tensor  # float32 [groups, outputs]
    bias: Tensor | None = None  # float32 [outputs]

    @property
    def outputs(self) -> int:
        return self.scales.shape[1]

    @property
    def inputs(self) -> int:
        return len(self.of_input)

    @property
    def bits(self) -> int:
        return 32 * len(self.words) // self.inputs

    def levels(self, inputs: slice = slice(None)) -> Tensor:
        """uint8 [outputs, inputs]. `inputs` covers whole words."""
        (start, stop, _), per_word = inputs.indices(self.inputs), 32 // self.bits
        return unpack_words(self.words[start // per_word : stop // per_word].T, self.bits)

    def dequantize(self, inputs: slice = slice(None)) -> Tensor:
        """Float32 [outputs, inputs]. `inputs` covers whole words."""
        group = self.of_input[inputs]
        weight = self.levels(inputs).float().sub_(self.zeros.index_select(0, group).T)
        return weight.mul_(self.scales.index_select(0, group).T)

    def multiply(self, x: Tensor) -> Tensor:
        if x.dtype != torch.float32:  # partial sums would be rounded to 16 bits
            return _plus(functional.linear(x, self.dequantize().to(x.dtype)), self.bias)
        y = x.new_zeros(len(x), self.outputs)
        for start in range(0, self.inputs, _WIDENED_INPUTS):
            inputs = slice(start, start + _WIDENED_INPUTS)
            y.addmm_(x[:, inputs], self.dequantize(inputs).T)
        return _plus(y, self.bias)


@dataclass(frozen=True, slots=True)
class W8A8Matrix:
    """Signed 8-bit levels, which multiply activations that are rounded to signed 8 bits too.

    Static, with `input_scale`:  q = clamp(round(x / input_scale + input_offset), -128, 127)
                                 y = (q @ levels.T + sum_bias) * scales + bias
    Dynamic, for each row:       step = max(abs(x)) / 127, and q = round(x / step)
                                 y = (q @ levels.T) * step * scales + bias

    Halves round to even. A row that is not finite gives NaN, which integers alone would hide.
    """

    kind: ClassVar[str] = "w8a8"

    levels: Tensor  # int8 [outputs, inputs]
    scales: Tensor  # float32 [outputs]; if static, the input scale is already a factor of it
    bias: Tensor | None = None  # float32 [outputs]
    # A static matrix has all three of these, and a dynamic one has none.
    input_scale: Tensor | None = None  # float32 [1]
    input_offset: Tensor | None = None  # float32 [1]
    sum_bias: Tensor | None = None  # int32 [outputs]

    @property
    def outputs(self) -> int:
        return len(self.levels)

    @property
    def inputs(self) -> int:
        return self.levels.shape[1]

    def multiply(self, x: Tensor) -> Tensor:
        wide = x.float()
        largest = wide.abs().amax(dim=1, keepdim=True)
        if self.input_scale is None or self.input_offset is None:
            step = (largest / 127).clamp(min=torch.finfo().tiny)
            rounded = (wide / step).round()
        else:
            step = torch.ones_like(largest)
            rounded = (wide / self.input_scale + self.input_offset).round().clamp(-128, 127)
        sums = x.new_zeros(len(x), self.outputs, dtype=torch.int32)
        for start in range(0, self.inputs, _EXACT_INPUTS):
            inputs = slice(start, start + _EXACT_INPUTS)
            sums += functional.linear(rounded[:, inputs], self.levels[:, inputs].float()).int()
        step = step.where(largest.isfinite(), torch.nan)
        y = _plus(sums, self.sum_bias).float() * step * self.scales
        return _plus(y, self.bias).to(x.dtype)


Matrix = FloatMatrix | WeightOnlyMatrix | W8A8Matrix
_KINDS: dict[str, type[Matrix]] = {
    each.kind: each for each in (FloatMatrix, WeightOnlyMatrix, W8A8Matrix)
}


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """The levels in int32 words along the last dimension, lowest bits first, as uint8."""
    data = words.contiguous().view(-1).view(torch.uint8).view(*words.shape[:-1], -1)
    return data if bits == 8 else torch.stack([data & 15, data >> 4], dim=-1).flatten(-2)


def pack_words(levels: Tensor, bits: int) -> Tensor:
    """The inverse of `unpack_words`."""
    data = levels if bits == 8 else levels[..., ::2] | levels[..., 1::2] << 4
    return data.contiguous().view(-1).view(torch.int32).view(*levels.shape[:-1], -1)


def runs(matrices: Iterable[Matrix]) -> list[list[Matrix]]:
    """Groups the neighbours that treat their input alike, and so can run as one product."""
    found: list[list[Matrix]] = []
    for matrix in matrices:
        if found and _are_alike(found[-1][0], matrix):
            found[-1].append(matrix)
        else:
            found.append([matrix])
    return found


def joined_bias(matrices: Sequence[Matrix]) -> Tensor | None:
    """The biases side by side, with zeros for a matrix that has none. None if none has one."""
    known = next((each.bias for each in matrices if each.bias is not None), None)
    if known is None:
        return None
    return torch.cat([known.new_zeros(m.outputs) if m.bias is None else m.bias for m in matrices])


def join_w8a8(run: Sequence[W8A8Matrix]) -> W8A8Matrix:
    """One matrix with the outputs of all that are in one of the `runs`."""
    if len(run) == 1:
        return run[0]
    sum_biases = [each.sum_bias for each in run if each.sum_bias is not None]
    return replace(
        run[0],
        levels=torch.cat([each.levels for each in run]),
        scales=torch.cat([each.scales for each in run]),
        bias=joined_bias(run),
        sum_bias=torch.cat(sum_biases) if sum_biases else None,
    )


def tensors_of(matrix: Matrix) -> dict[str, Tensor]:
    values = {field.name: getattr(matrix, field.name) for field in fields(matrix)}
    return {name: value for name, value in values.items() if value is not None}


def name_parts(parts: Iterable[tuple[str, Mapping[str, Tensor]]]) -> dict[str, Tensor]:
    """Joins the tensors of several parts, each of some kind, under names like "0.w8a8.levels"."""
    return {
        f"{i}.{kind}.{name}": tensor.contiguous()
        for i, (kind, tensors) in enumerate(parts)
        for name, tensor in tensors.items()
    }


def split_parts(tensors: Mapping[str, Tensor]) -> list[tuple[str, dict[str, Tensor]]]:
    """The inverse of `name_parts`. It passes over names that are no part's."""
    parts = defaultdict[tuple[int, str], dict[str, Tensor]](dict)
    for full_name, tensor in tensors.items():
        if full_name[0].isdigit():
            i, kind, name = full_name.split(".", 2)
            parts[int(i), kind][name] = tensor
    return [(kind, parts[i, kind]) for i, kind in sorted(parts)]


def flatten(matrices: Iterable[Matrix]) -> dict[str, Tensor]:
    return name_parts((matrix.kind, tensors_of(matrix)) for matrix in matrices)


def unflatten(tensors: Mapping[str, Tensor]) -> list[Matrix]:
    return [_KINDS[kind](**own) for kind, own in split_parts(tensors)]


def _are_alike(first: Matrix, second: Matrix) -> bool:
    if isinstance(first, WeightOnlyMatrix) and isinstance(second, WeightOnlyMatrix):
        return first.bits == second.bits and _equal(first.of_input, second.of_input)
    if isinstance(first, W8A8Matrix) and isinstance(second, W8A8Matrix):
        same_scale = _equal(first.input_scale, second.input_scale)
        return same_scale and _equal(first.input_offset, second.input_offset)
    return first.kind == second.kind


def _equal(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second if first is None or second is None else torch.equal(first, second)


def _plus(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y.add_(bias)
