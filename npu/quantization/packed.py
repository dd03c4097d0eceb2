"""Reads the weight-only formats, whose levels are packed into int32 words.

                        levels                        zeros
    GPTQ                [inputs / n, outputs]         [groups, outputs / n]
    AWQ                 [inputs, outputs / 8]         [groups, outputs / 8]
    compressed-tensors  [outputs, inputs / n]         [outputs / n, groups], or none

A word holds n values, the first in its lowest bits. AWQ alone shuffles them.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from npu.config.config_file import ModelError
from npu.quantization.matrices import WeightOnlyMatrix, unpack_words
from npu.quantization.methods import Awq, CompressedWeightOnly, Gptq, WeightOnly
from npu.quantization.source import FLOATS, Cut, ReadMatrix, Source

_WORDS = (torch.int32,)
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # where in its word each of eight outputs lies
_WEIGHTS_AT_ONCE = 1 << 22


def read_gptq(method: Gptq, source: Source, cut: Cut) -> ReadMatrix | None:
    name, per_word, count = cut.name, method.per_word, method.groups(cut.inputs)
    if f"{name}.qweight" not in source:
        return None
    _require_whole_words(method, cut)
    words = source.expect(f"{name}.qweight", (cut.inputs // per_word, cut.outputs), _WORDS)
    groups = _groups(method, source, cut, f"{name}.g_idx")
    scales = source.expect(f"{name}.scales", (count, cut.outputs), FLOATS)
    zeros = source.expect(f"{name}.qzeros", (count, -(-cut.outputs // per_word)), _WORDS)
    bias = _bias(source, cut)

    def read() -> WeightOnlyMatrix:
        of_input, used = groups()
        stored = unpack_words(zeros(used, _words(cut.rows, per_word)), method.bits)
        # The offset is added to each value, so that the largest wraps around and cannot carry.
        own = (_own(stored, cut.rows, per_word) + method.zero_offset) & (1 << method.bits) - 1
        levels = words(_words(cut.columns, per_word), cut.rows)
        tables = of_input.to(levels.device), own, scales(used, cut.rows, torch.float32)
        return WeightOnlyMatrix(levels, *tables, bias())

    return read


def read_awq(method: Awq, source: Source, cut: Cut) -> ReadMatrix | None:
    name, count, width = cut.name, method.groups(cut.inputs), -(-cut.outputs // 8)
    if f"{name}.qweight" not in source:
        return None
    _require_whole_words(method, cut)
    words = source.expect(f"{name}.qweight", (cut.inputs, width), _WORDS)
    groups = _groups(method, source, cut, f"{name}.g_idx")
    scales = source.expect(f"{name}.scales", (count, cut.outputs), FLOATS)
    zeros = source.expect(f"{name}.qzeros", (count, width), _WORDS)
    bias, own_words = _bias(source, cut), _words(cut.rows, 8)

    def transposed(inputs: range) -> Tensor:
        """Each word takes one output's level from eight inputs' words."""
        stored = words(inputs, own_words).view(len(inputs) // 8, 8, -1, 1)
        shifts = 4 * torch.tensor(_AWQ_PLACES, dtype=torch.int32, device=stored.device)
        packed = stored[:, 0] >> shifts & 15
        for i in range(1, 8):
            packed |= (stored[:, i] >> shifts & 15) << 4 * i
        return _own(packed.flatten(1), cut.rows, 8)

    def read() -> WeightOnlyMatrix:
        (of_input, used), step = groups(), max(_WEIGHTS_AT_ONCE // cut.outputs // 8, 1) * 8
        slabs = (cut.columns[start : start + step] for start in range(0, len(cut.columns), step))
        levels = torch.cat([transposed(slab) for slab in slabs])
        shuffled = unpack_words(zeros(used, own_words), 4).view(len(used), -1, 8)
        own = _own(shuffled[..., list(_AWQ_PLACES)].flatten(1), cut.rows, 8)
        tables = of_input.to(levels.device), own, scales(used, cut.rows, torch.float32)
        return WeightOnlyMatrix(levels, *tables, bias())

    return read


def read_compressed(method: CompressedWeightOnly, source: Source, cut: Cut) -> ReadMatrix | None:
    """Signed levels and zeros are stored with half their range added, which cancels out."""
    name, per_word, count = cut.name, method.per_word, method.groups(cut.inputs)
    if f"{name}.weight_packed" not in source:
        return None
    _require_whole_words(method, cut)
    words = source.expect(f"{name}.weight_packed", (cut.outputs, cut.inputs // per_word), _WORDS)
    groups = _groups(method, source, cut, f"{name}.weight_g_idx")
    scales = source.expect(f"{name}.weight_scale", (cut.outputs, count), FLOATS)
    zeros, shape = None, (-(-cut.outputs // per_word), count)
    if not method.symmetric:
        zeros = source.expect(f"{name}.weight_zero_point", shape, _WORDS)
    source.ignore(f"{name}.weight_shape", f"{name}.weight_zero_point")
    bias = cut.bias(source)

    def read() -> WeightOnlyMatrix:
        of_input, used = groups()
        own_scales = scales(cut.rows, used, torch.float32).T.contiguous()
        own = torch.full_like(own_scales, 1 << method.bits - 1, dtype=torch.uint8)
        if zeros is not None:
            stored = unpack_words(zeros(_words(cut.rows, per_word), used).T, method.bits)
            own = _own(stored, cut.rows, per_word)
        levels = words(cut.rows, _words(cut.columns, per_word)).T.contiguous()
        return WeightOnlyMatrix(levels, of_input.to(levels.device), own, own_scales, bias())

    return read


def _groups(
    method: WeightOnly, source: Source, cut: Cut, name: str
) -> Callable[[], tuple[Tensor, range]]:
    """Reads which groups the cut's inputs span, and each input's group among those."""
    is_stored, count = name in source or method.desc_act, method.groups(cut.inputs)
    stored = source.expect(name, (cut.inputs,), _WORDS) if is_stored else None

    def read() -> tuple[Tensor, range]:
        if stored is None:
            inputs = torch.arange(cut.columns.start, cut.columns.stop, dtype=torch.int32)
            of_input = inputs // (method.group_size or cut.inputs)
        elif (of_input := stored(cut.columns)).is_meta:
            return of_input, range(count)
        first, last = (int(bound) for bound in of_input.aminmax())
        if first < 0 or last >= count:
            raise ModelError(f"{name} names a group outside the {count} that config.json implies")
        return of_input - first, range(first, last + 1)

    return read


def _bias(source: Source, cut: Cut) -> Callable[[], Tensor | None]:
    """AutoGPTQ writes a bias of zeros for a layer that has none."""
    name = f"{cut.name}.bias"
    if cut.has_bias or name not in source:
        return cut.bias(source)
    spare = source.expect(name, (cut.outputs,), FLOATS)

    def require_zeros() -> None:
        if spare().any():
            raise ModelError(f"the checkpoint has {name}, which config.json does not imply")

    return require_zeros


def _require_whole_words(method: WeightOnly, cut: Cut) -> None:
    if cut.columns.start % method.per_word or cut.columns.stop % method.per_word:
        raise ModelError(
            f"{cut.name} is packed {method.per_word} inputs to a word, "
            f"so inputs {cut.columns.start} to {cut.columns.stop} cannot be taken from it"
        )


def _words(values: range, per_word: int) -> range:
    """The words that hold `values`."""
    return range(values.start // per_word, -(-values.stop // per_word))


def _own(unpacked: Tensor, values: range, per_word: int) -> Tensor:
    """`values`, from the columns that their words unpack to."""
    return unpacked[:, values.start % per_word :][:, : len(values)].contiguous()
