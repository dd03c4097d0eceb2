"""The CUDA back end: Triton kernels, and cuBLAS for products of many rows.

No kernel is specialised on what changes from step to step, since a new variant would be compiled
in the middle of a request. They keep to the language of Triton 3.3, which torch 2.7 brings.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor

from npu.backends.accelerator import Accelerator
from npu.backends.base import Fusion, Kernel, Norm, Replay
from npu.backends.cuda import attention, delta_net, linear, rows
from npu.backends.cuda.card import Card
from npu.backends.cuda.experts import CudaExperts
from npu.backends.delta_net.weights import DeltaWeights
from npu.config.spec import DType
from npu.quantization.matrices import Matrix
from npu.runner.attention_metadata import AttentionMetadata
from npu.runner.state_cache import StateMetadata
from npu.weights.store import Tensors


class CudaBackend(CudaExperts, Accelerator):
    # torch's CUDA attention holds no scores in memory, so only time limits a call.
    scores_at_once = 1 << 30

    def __init__(self, device: torch.device, dtype: DType, tick: Callable[[str], None]) -> None:
        super().__init__(device, dtype, tick)
        self.card = Card.of(device)
        # Otherwise cuBLAS may add up a product's parts in 16 bits, where float16 can overflow.
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        self.description = f"Triton kernels on {device} (sm_{self.card.capability}), {dtype}"

    def pack(self, matrices: Sequence[Matrix], fusion: Fusion) -> Tensors:
        return linear.pack(matrices, self)

    def bind(self, tensors: Tensors, fusion: Fusion) -> Kernel:
        return linear.CudaLinear(tensors, fusion, self.card, self.dtype)

    def normalize_heads(self, qkv: Tensor, norm: Norm) -> None:
        rows.normalize(qkv, norm, qkv)

    def store_kv(
        self, qkv: Tensor, rotary: Tensor | None, pages: Tensor, metadata: AttentionMetadata
    ) -> None:
        slots = metadata.slots if metadata.is_causal else None
        if rotary is not None or slots is not None:
            rows.store_kv(qkv, rotary, pages, slots, metadata.head_dim)

    def paged_attention(
        self, queries: Tensor, pages: Tensor, metadata: AttentionMetadata, out: Tensor
    ) -> Tensor:
        keys, values = pages.flatten(1, 2)
        if self.card.has_matrix_units:
            attention.attend(self.card, queries, keys, values, metadata, out)
            return out
        # Only torch's own kernel uses a V100's tensor cores, so prompts go to that one.
        row = 0
        for decodes, run in groupby(enumerate(metadata.query_lengths), lambda each: each[1] == 1):
            if decodes:
                own = slice(row, row := row + len(list(run)))
                attention.attend(
                    self.card, queries[own], keys, values, metadata.select(own), out[own]
                )
                continue
            for sequence, count in run:
                own = slice(row, row := row + count)
                self._attend_sequence(queries, pages, metadata, sequence, own, out)
        return out

    def segment_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        metadata: AttentionMetadata,
        out: Tensor,
    ) -> None:
        if len(metadata.query_lengths) == 1 and not self.card.has_matrix_units:
            # torch's own kernel still uses a V100's tensor cores.
            super().segment_attention(queries, keys, values, metadata, out)
        else:
            attention.attend(self.card, queries, keys, values, metadata, out)

    def delta_net(
        self, x: Tensor, weights: DeltaWeights, states: Tensor, metadata: StateMetadata, out: Tensor
    ) -> Tensor:
        return delta_net.delta_net(x, weights, states, metadata, out)

    def gate_attention(self, attended: Tensor, gates: Tensor) -> None:
        delta_net.gate_attention(attended, gates)

    @property
    def has_graphs(self) -> bool:
        """False with plain attention, whose shapes change with each sequence's length."""
        return "paged_attention" not in self.replaced

    def capture(self, work: Callable[[], object]) -> Replay:
        """The kernels read every length from the device, so a replay needs nothing more."""
        replay = self.capture_fixed(work)
        return lambda metadata: replay()

    def capture_fixed(self, work: Callable[[], object]) -> Callable[[], object]:
        graph = self.runtime.CUDAGraph()
        # Other threads, such as NCCL's watchdog, may go on calling CUDA meanwhile.
        with self.runtime.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            work()
        return lambda: graph.replay()

    @cached_property
    def _pool(self) -> object:
        return self.runtime.graph_pool_handle()
