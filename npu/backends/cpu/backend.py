"""The tuned CPU back end: the kernels in `kernels/`, on weights as they are mapped."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from importlib import import_module
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from npu.backends.base import HostBackend, Kernel, Linear, Norm, Projection, Replay
from npu.backends.cpu.core_sharing import CoreSharing, TimeSlice
from npu.config.spec import DType
from npu.platform.threads import cpu_budget
from npu.runner.attention_metadata import AttentionMetadata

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

    def prepare(self, linear: Linear) -> Kernel:
        parts, norm = linear.projections, linear.norm
        common = reduce(torch.promote_types, (part.weight.dtype for part in parts))
        arguments = (
            tuple(self._arrays(part, common) for part in parts),
            linear.quantized,
            (_array(norm.weight), _array(norm.bias), norm.eps) if norm else (None, None, 0.0),
            linear.activation,
            linear.residual,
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
        tape, run, threads = tuple(operations), self._kernels.run, self._threads

        def replay(metadata: AttentionMetadata) -> None:
            done = 0
            while done < len(tape):
                tick(labels[done])
                done = run(tape, done, threads)

        return replay

    def _run(self, operation: object) -> None:
        if self._recording is None:
            self._kernels.run((operation,), 0, self._threads)
        else:
            self._recording.append(operation)

    def _arrays(self, part: Projection, dtype: torch.dtype) -> tuple[NDArray[Any] | None, ...]:
        if groups := part.groups:
            strips = part.weight.view(-1, *part.weight.shape[-2:])
            tensors = (strips, part.bias, groups.of_input, groups.zeros, groups.scales)
            return tuple(map(_array, tensors))
        weight, units = _array(part.weight.to(dtype)), None
        if self._in_fixed_point and dtype == torch.bfloat16:
            units = np.empty(part.outputs, np.float32)
            self._run(self._kernels.find_units(weight, units))
        return weight, _array(part.bias), units


def _array(tensor: Tensor | None) -> NDArray[Any] | None:
    """The same memory, as a buffer that the kernels can check. numpy has no bfloat16."""
    if tensor is None:
        return None
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
