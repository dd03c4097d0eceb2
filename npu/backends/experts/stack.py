"""A stack: one projection of all of a rank's experts, as named tensors with the expert first.

Its names are the fields of the experts' kind of matrix, which npu.quantization.matrices defines.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from npu.config.spec import ModelError
from npu.quantization.matrices import Matrix, WeightOnlyMatrix, tensors_of, unpack_words
from npu.weights.store import Tensors

# These tensors say how the input is treated. The others have an axis of outputs.
_OF_INPUTS = ("of_input", "input_scale", "input_offset")
_OUTPUTS_FIRST = ("weight", "levels")


def stack_tensors(experts: Iterable[Tensors], count: int) -> Tensors:
    """Takes the experts one at a time, so that none of them is held twice for long."""
    stack: Tensors = {}
    for i, tensors in enumerate(experts):
        stack = stack or {
            name: each.new_empty(count, *each.shape) for name, each in tensors.items()
        }
        forms = {name: (each.shape, each.dtype) for name, each in tensors.items()}
        if forms != {name: (each.shape[1:], each.dtype) for name, each in stack.items()}:
            raise ModelError("the checkpoint does not store all of a layer's experts in one format")
        for name, tensor in tensors.items():
            stack[name][i] = tensor
    return stack


def stack_matrices(matrices: Iterable[Matrix], count: int) -> Tensors:
    return stack_tensors((tensors_of(_without_strips(each)) for each in matrices), count)


def joined(gate: Tensors, up: Tensors) -> list[Tensors]:
    """One stack with both outputs side by side, unless the two treat their input differently."""
    forms = [{name: (t.shape, t.dtype) for name, t in each.items()} for each in (gate, up)]
    if forms[0] != forms[1]:
        return [gate, up]
    shared = {name: gate[name] for name in _OF_INPUTS if name in gate}
    if not all(each.is_meta or torch.equal(each, up[name]) for name, each in shared.items()):
        return [gate, up]
    outputs = {
        name: torch.cat([gate[name], up[name]], dim=1 if name in _OUTPUTS_FIRST else -1)
        for name in gate
        if name not in shared
    }
    return [shared | outputs]


def bits_of(stack: Tensors) -> int:
    """Of weight-only levels."""
    return 32 * stack["words"].shape[1] // stack["of_input"].shape[1]


def levels_of(stack: Tensors) -> Tensor:
    """Weight-only levels as uint8 [experts, outputs, inputs]."""
    return unpack_words(stack["words"].mT, bits_of(stack))


def in_even_groups(stack: Tensors) -> tuple[Tensor, Tensors] | None:
    """Weight-only levels with each group's inputs adjacent, or None if the groups differ in size.

    The tensors are what `arrange` needs to put a row's inputs in the same order.
    """
    (_, inputs), groups = stack["of_input"].shape, stack["scales"].shape[1]
    group, order = stack["of_input"].sort(dim=1, stable=True)
    if inputs % groups or not (group == torch.arange(inputs) // (inputs // groups)).all():
        return None
    levels = levels_of(stack)
    if (order == torch.arange(inputs)).all():
        return levels, {}
    return levels.gather(2, order[:, None].expand_as(levels)), {"order": order}


def owners(counts: Tensor, rows: int) -> Tensor:
    """The expert of each sorted row. The rows after the last expert's count as that expert's."""
    places = torch.arange(rows, device=counts.device)
    return torch.searchsorted(counts.cumsum(0), places, right=True).clamp_(max=len(counts) - 1)


def arrange(x: Tensor, counts: Tensor, tensors: Tensors) -> Tensor:
    if (order := tensors.get("order")) is None:
        return x
    return x.gather(1, order.index_select(0, owners(counts, len(x))))


def round_rows(x: Tensor, counts: Tensor, tensors: Tensors) -> tuple[Tensor, Tensor | None]:
    """W8A8's activations as int8, and each row's step unless the experts are static."""
    wide = x.float()
    if "input_scale" not in tensors:
        step = (wide.abs().amax(dim=1) / 127).clamp_(min=torch.finfo().tiny)
        return (wide / step[:, None]).round_().to(torch.int8), step
    owner = owners(counts, len(x))
    scale, offset = (tensors[name].index_select(0, owner) for name in _OF_INPUTS[1:])
    return (wide / scale + offset).round_().clamp_(-128, 127).to(torch.int8), None


def _without_strips(matrix: Matrix) -> Matrix:
    if isinstance(matrix, WeightOnlyMatrix) and matrix.words.ndim == 3:
        return replace(matrix, words=matrix.words.transpose(0, 1).flatten(1)[:, : matrix.outputs])
    return matrix
