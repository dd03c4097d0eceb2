"""The tuned CPU back end: the kernels in `kernels/`, on weights as they are mapped."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial, reduce
from importlib import import_module
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from npu.backends.base import Fusion, HostBackend, Kernel, Norm, Replay
from npu.backends.cpu.core_sharing import CoreSharing, TimeSlice
from npu.backends.delta_net.weights import DeltaWeights
from npu.backends.reference import plain_kernel
from npu.config.spec import DType
from npu.platform.threads import cpu_budget
from npu.quantization.matrices import FloatMatrix, Matrix, WeightOnlyMatrix, flatten, unflatten
from npu.runner.attention_metadata import AttentionMetadata
from npu.runner.state_cache import StateMetadata
from npu.weights.store import Tensors

_FORMATS = {"float32": "f", "float16": "e", "bfloat16": "H"}  # as kernels/arrays.h has them


class CpuBackend(HostBackend):
    """Raises ValueError for a shape or a block id that would take a kernel out of bounds."""

    def __init__(self, instruction_set: str, dtype: DType, tick: Callable[[str], None]) -> None:
        self._cores = CoreSharing(tick)
        super().__init__(self._cores.tick)
        self._kernels = import_module(f"npu.backends.cpu._{instruction_set}")
        self._threads = torch.get_num_threads()
        # Workers that were given few threads each fit side by side.
        self._shares_cores = 2 * self._threads > cpu_budget()
        self._rounding = _FORMATS[dtype]
        self._in_fixed_point = dtype == "bfloat16" and self._kernels.wants_units()
        self._recording: list[object] | None = None
        self.description = f"native {instruction_set} kernels, {dtype}, {self._threads} threads"

    def time_slice(self, kind: TimeSlice) -> AbstractContextManager[None]:
        return self._cores.take(kind) if self._shares_cores else nullcontext()

    @property
    def packing(self) -> str:
        return f"{super().packing},fixed point" if self._in_fixed_point else super().packing

    def pack(self, matrices: Sequence[Matrix], fusion: Fusion) -> Tensors:
        floats = [each for each in matrices if isinstance(each, FloatMatrix)]
        if len(floats) < len(matrices):
            return flatten(matrices)
        common = reduce(torch.promote_types, (each.weight.dtype for each in floats))
        floats = [replace(each, weight=each.weight.to(common)) for each in floats]
        tensors = flatten(floats)
        if self._in_fixed_point and common == torch.bfloat16:
            for i, each in enumerate(floats):
                units = tensors[f"units.{i}"] = torch.empty(each.outputs)
                self._run(self._kernels.find_units(_array(each.weight), units.numpy()))
        return tensors

    def bind(self, tensors: Tensors, fusion: Fusion) -> Kernel:
        matrices, norm = unflatten(tensors), fusion.norm
        parts = [_arrays(each, tensors.get(f"units.{i}")) for i, each in enumerate(matrices)]
        is_mixed = len({each.kind for each in matrices}) > 1
        if is_mixed or not all(parts) or (norm and norm.is_rms and norm.bias is not None):
            return self._in_python(plain_kernel(matrices, fusion))
        arguments = (
            tuple(parts),
            isinstance(matrices[0], WeightOnlyMatrix),
            (_array(norm.weight), _array(norm.bias), norm.eps) if norm else (None, None, 0.0),
            fusion.activation,
            fusion.residual,
            self._rounding,
        )

        def kernel(x: Tensor, out: Tensor) -> Tensor:
            self._run(self._kernels.linear(x.numpy(), out.numpy(), *arguments))
            return out

        return kernel

    def normalize_heads(self, qkv: Tensor, norm: Norm) -> None:
        self._run(self._kernels.normalize_heads(qkv.numpy(), norm.weight.numpy(), norm.eps))

    def store_kv(
        self, qkv: Tensor, rotary: Tensor | None, pages: Tensor, metadata: AttentionMetadata
    ) -> None:
        tensors = (qkv, pages, metadata.rows, metadata.tables, rotary)
        self._run(self._kernels.store_kv(*map(_array, tensors)))

    def attend(
        self, qkv: Tensor, pages: Tensor, metadata: AttentionMetadata, out: Tensor
    ) -> Tensor:
        tensors = (qkv, pages, metadata.rows, metadata.tables, out)
        self._run(self._kernels.attend(*map(_array, tensors)))
        return out

    def delta_net(
        self, x: Tensor, weights: DeltaWeights, states: Tensor, metadata: StateMetadata, out: Tensor
    ) -> Tensor:
        shape, *vectors, eps = weights
        tensors = (x, out, states, metadata.table, *vectors)
        self._run(self._kernels.delta_net(*map(_array, tensors), shape.key_dim, eps))
        return out

    def gate_attention(self, attended: Tensor, gates: Tensor) -> None:
        self._run(self._kernels.gate_attention(attended.numpy(), gates.numpy()))

    def greedy(self, logits: Tensor) -> list[tuple[int, float]]:
        rows = logits.numpy()
        tokens, logprobs = np.empty(len(rows), np.int32), np.empty(len(rows), np.float32)
        self._run(self._kernels.greedy(rows, tokens, logprobs))
        return list(zip(tokens.tolist(), logprobs.tolist(), strict=True))

    @property
    def has_graphs(self) -> bool:
        """False if an operator has fallen back to plain torch, which a recording cannot hold."""
        return not self.replaced

    def capture(self, work: Callable[[], object]) -> Replay:
        """Records `work` without doing it. A replay returns to Python only to tick, every 10 ms."""
        if not self.has_graphs:
            return super().capture(work)
        operations: list[object] = []
        labels: list[str] = []
        current = "replay"

        def relabel(label: str) -> None:
            nonlocal current
            labels.extend([current] * (len(operations) - len(labels)))
            current = label

        tick, self.pace.tick, self._recording = self.pace.tick, relabel, operations
        try:
            work()
        finally:
            self.pace.tick, self._recording = tick, None
        relabel(current)
        run, threads = self._kernels.run, self._threads
        tapes = [
            (is_python, *zip(*steps, strict=True))
            for is_python, steps in groupby(
                zip(operations, labels, strict=True), lambda step: callable(step[0])
            )
        ]

        def replay(metadata: AttentionMetadata) -> None:
            for is_python, tape, names in tapes:
                done = 0
                while done < len(tape):
                    tick(names[done])
                    if is_python:
                        tape[done]()
                    done = done + 1 if is_python else run(tape, done, threads)

        return replay

    def _run(self, operation: object) -> None:
        if self._recording is None:
            self._kernels.run((operation,), 0, self._threads)
        else:
            self._recording.append(operation)

    def _in_python(self, plain: Kernel) -> Kernel:
        """Lets a recording hold a kernel that is written in torch."""

        def kernel(x: Tensor, out: Tensor) -> Tensor:
            if self._recording is None:
                return plain(x, out)
            self._recording.append(partial(plain, x, out))
            return out

        return kernel


def _arrays(matrix: Matrix, units: Tensor | None) -> tuple[NDArray[Any] | None, ...]:
    """What the native kernels take of a matrix: nothing, if they have no kernel for it."""
    if isinstance(matrix, FloatMatrix):
        return _array(matrix.weight), _array(matrix.bias), _array(units)
    if isinstance(matrix, WeightOnlyMatrix) and matrix.bits == 8:
        strips = matrix.words.view(-1, *matrix.words.shape[-2:])
        tensors = (strips, matrix.bias, matrix.of_input, matrix.zeros, matrix.scales)
        return tuple(map(_array, tensors))
    return ()


def _array(tensor: Tensor | None) -> NDArray[Any] | None:
    """The same memory, as a buffer that the kernels can check. numpy has no bfloat16."""
    if tensor is None:
        return None
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
