"""The tuned CPU back end: the kernels in `kernels/`, on weights that `packing` has laid out."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import import_module

import numpy as np
import torch
from torch import Tensor

from npu.backends.base import Fusion, HostBackend, Kernel, Linear, LookUp, Norm, Projection, Replay
from npu.backends.cpu.core_sharing import CoreSharing, TimeSlice
from npu.backends.cpu.experts import CpuExperts
from npu.backends.cpu.packing import Packer, as_array, matrix_arguments, row_reader
from npu.backends.delta_net.weights import DeltaWeights
from npu.config.spec import DType
from npu.platform.threads import cpu_budget
from npu.quantization.matrices import FloatMatrix, Matrix, name_parts, split_parts
from npu.runner.attention_metadata import AttentionMetadata
from npu.runner.state_cache import StateMetadata
from npu.weights.store import Lazy, Tensors

# Weight-only products may round their activations to integers that are as precise as the dtype.
_ACTIVATION_BITS = {"float32": 32, "float16": 16, "bfloat16": 8}


class CpuBackend(CpuExperts, HostBackend):
    """Raises ValueError for a shape or a block id that would take a kernel out of bounds."""

    def __init__(self, instruction_set: str, dtype: DType, tick: Callable[[str], None]) -> None:
        self._cores = CoreSharing(tick)
        super().__init__(self._cores.tick)
        self._kernels = import_module(f"npu.backends.cpu._{instruction_set}")
        self._threads = torch.get_num_threads()
        # Workers that were given few threads each fit side by side.
        self._shares_cores = 2 * self._threads > cpu_budget()
        self._model_dtype = dtype
        self._recording: list[object] | None = None
        self.description = f"native {instruction_set} kernels, {dtype}, {self._threads} threads"

    def time_slice(self, kind: TimeSlice) -> AbstractContextManager[None]:
        return self._cores.take(kind) if self._shares_cores else nullcontext()

    @property
    def packing(self) -> str:
        return f"{super().packing},{self._model_dtype} in strips of {self._kernels.strip_width()}"

    def pack(self, matrices: Sequence[Matrix], fusion: Fusion) -> Tensors:
        is_fixed = self._model_dtype == "bfloat16" and self._kernels.has_fast_shorts()
        to_fixed_point = self._to_fixed_point if is_fixed else None
        tick = partial(self.pace.tick, "packing weights")
        packer = Packer(self._kernels.strip_width(), to_fixed_point, tick)
        return name_parts(("packed", packer.pack(matrix)) for matrix in matrices)

    def bind(self, tensors: Tensors, fusion: Fusion) -> Kernel:
        arguments = self.arguments(tensors, fusion)

        def kernel(x: Tensor, out: Tensor) -> Tensor:
            self._run(self._kernels.linear(x.numpy(), out.numpy(), arguments))
            return out

        return kernel

    def tie(self, table: Lazy, outputs: int, inputs: int) -> tuple[LookUp, Projection]:
        """Only the packed head is held, and a token's embedding is read out of it."""
        if "prepare" in self.replaced:
            return super().tie(table, outputs, inputs)
        key = f"{table.key} as the head"
        head = Projection(key, outputs, inputs, lambda: FloatMatrix(table.read()))
        [(_, packed)] = split_parts(self._packed(Linear((head,)))[0])
        return row_reader(packed), head

    def arguments(self, tensors: Tensors, fusion: Fusion) -> tuple[object, ...]:
        """A Linear that `pack` has made, as kernels/linear_arguments.h takes it."""
        parts, norm = (part for _, part in split_parts(tensors)), fusion.norm
        return (
            fusion.inputs,
            tuple(map(matrix_arguments, parts, fusion.widths)),
            (as_array(norm.weight), as_array(norm.bias), norm.centres, norm.eps)
            if norm
            else (None, None, False, 0.0),
            fusion.activation,
            fusion.residual,
            _ACTIVATION_BITS[self._model_dtype],
        )

    def normalize_heads(self, qkv: Tensor, norm: Norm) -> None:
        self._run(self._kernels.normalize_heads(qkv.numpy(), norm.weight.numpy(), norm.eps))

    def store_kv(
        self, qkv: Tensor, rotary: Tensor | None, pages: Tensor, metadata: AttentionMetadata
    ) -> None:
        tensors = (qkv, pages, metadata.rows, metadata.tables, rotary)
        self._run(self._kernels.store_kv(*map(as_array, tensors)))

    def attend(
        self, qkv: Tensor, pages: Tensor, metadata: AttentionMetadata, out: Tensor
    ) -> Tensor:
        tensors = (qkv, pages, metadata.rows, metadata.tables, out)
        self._run(self._kernels.attend(*map(as_array, tensors)))
        return out

    def delta_net(
        self, x: Tensor, weights: DeltaWeights, states: Tensor, metadata: StateMetadata, out: Tensor
    ) -> Tensor:
        shape, *vectors, eps = weights
        tensors = (x, out, states, metadata.table, *vectors)
        self._run(self._kernels.delta_net(*map(as_array, tensors), shape.key_dim, eps))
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

    def _to_fixed_point(self, *tensors: Tensor) -> None:
        self._run(self._kernels.to_fixed_point(*map(as_array, tensors)))
