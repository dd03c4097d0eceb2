"""The Ascend back end: torch_npu's fused operators, from 2.7.1 on, within a 910B's limits.

The operators do not check most of those limits. So a call that would break one is padded or cut
until it does not, or else left to plain torch.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from npu.backends.accelerator import Accelerator, Product
from npu.backends.base import Projection, Replay
from npu.config.spec import DType, ModelError
from npu.platform.errors import DeviceFault
from npu.platform.kinds import KINDS
from npu.quantization.regroup import Int8Matrix, regroup
from npu.runner.attention_metadata import AttentionMetadata

_KIND = KINDS["npu"]
_MAX_SEQUENCES = 4096
_MAX_HEADS = 256
_MAX_GROUP = 64
_MAX_SIDE = 65535  # of an int8 weight
_INT8_OUTPUTS = 65280  # the most that are also aligned
_CAUSAL = 3  # the sparse mode whose diagonal ends at the bottom right

_ops: Any = torch.ops.npu


class AscendBackend(Accelerator):
    block_size = _KIND.block_size

    def __init__(self, device: torch.device, dtype: DType, tick: Callable[[str], None]) -> None:
        if dtype == "float32":
            raise ModelError("an Ascend NPU's attention takes bfloat16 or float16, not float32")
        super().__init__(device, dtype, tick)
        self.description = f"torch_npu's operators on {device}, {dtype}"
        # One mask serves every length. A 1 hides a key.
        self._mask = self.place(torch.ones(2048, 2048, dtype=torch.int8).triu(1))
        # Of the latest paged attention: the cache's blocks, and the calls that it took.
        self._blocks = self._calls = 0

    @property
    def residual_dtype(self) -> torch.dtype:
        """The fused norms take one dtype, and a model that needs the range runs in bfloat16."""
        return self.dtype

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        result: Tensor = _ops.npu_rms_norm(x, weight, eps)[0]
        return result

    def swiglu(self, x: Tensor, out: Tensor) -> None:
        out.copy_(_ops.npu_swiglu(x))

    def int8(self, parts: Sequence[Projection]) -> Product:
        whole = -(-parts[0].inputs // 32) * 32
        matrices = regroup(parts, (whole, 1024, 512, 256, 128, 64, 32), torch.device("cpu"))
        if any(matrix.levels.shape[1] > _MAX_SIDE for matrix in matrices):
            return super().int8(parts)
        bias = self.bias_of(parts)
        if bias is not None and self.dtype == torch.bfloat16:
            bias = bias.float()
        products, column = [], 0
        for matrix in matrices:
            for first in range(0, len(matrix.levels), _INT8_OUTPUTS):
                count = min(_INT8_OUTPUTS, len(matrix.levels) - first)
                own = None if bias is None else bias[column : column + count].clone()
                products.append(self._int8(matrix, slice(first, first + count), own))
                column += count
        if len(products) == 1:
            return products[0]
        return lambda x: torch.cat([product(x) for product in products], dim=1)

    def rotate(self, heads: Tensor, rotary: Tensor) -> None:
        """M-RoPE is in `rotary` already, so none of npu_mrope's limits applies."""
        rows, _, head_dim = heads.shape
        turns = heads.new_empty(2, rows, 2, head_dim // 2)
        turns.copy_(rotary.view(rows, 2, 1, -1).transpose(0, 1))
        cos, sin = turns.view(2, 1, rows, 1, head_dim)
        heads.copy_(_ops.npu_rotary_mul(heads.contiguous()[None], cos, sin)[0])

    def write_kv(
        self, keys: Tensor, values: Tensor, pages: Tensor, metadata: AttentionMetadata
    ) -> None:
        keys, values = (_padded(each, pages.shape[-1]) for each in (keys, values))
        if self._has_cache_modes:
            _ops.npu_scatter_pa_kv_cache(keys, values, *pages, metadata.slots, cache_mode="Norm")
            return
        for cache, new in zip(pages, (keys, values), strict=True):
            _ops.npu_scatter_nd_update_(cache.flatten(0, 1), metadata.slots[:, None], new)

    def paged_attention(
        self, queries: Tensor, pages: Tensor, metadata: AttentionMetadata, out: Tensor
    ) -> None:
        _, self._blocks, _, kv_heads, width = pages.shape
        if not _is_within_limits(queries.shape[1], kv_heads, width):
            super().paged_attention(queries, pages, metadata, out)
            return
        keys, values = pages.flatten(3)
        runs, row = list(self._runs(metadata)), 0
        self._calls = len(runs)
        for run in runs:
            ends = list(accumulate(metadata.query_lengths[run]))
            rows = slice(row, row := row + ends[-1])
            self._fused(
                (_padded(queries[rows], width), keys, values),
                out[rows],
                actual_seq_lengths=ends,
                actual_seq_lengths_kv=metadata.kv_lengths[run],
                num_key_value_heads=kv_heads,
                block_table=metadata.block_table[run],
                atten_mask=self._mask,
                sparse_mode=_CAUSAL,
            )

    def segment_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        metadata: AttentionMetadata,
        out: Tensor,
    ) -> None:
        heads, width, row = queries.shape[1], self.page_width(metadata.head_dim), 0
        if not _is_within_limits(heads, heads, width):
            super().segment_attention(queries, keys, values, metadata, out)
            return
        for first in range(0, len(metadata.query_lengths), _MAX_SEQUENCES):
            ends = list(accumulate(metadata.query_lengths[first : first + _MAX_SEQUENCES]))
            rows = slice(row, row := row + ends[-1])
            self._fused(
                [_padded(each[rows], width) for each in (queries, keys, values)],
                out[rows],
                actual_seq_lengths=ends,
                actual_seq_lengths_kv=ends,
                num_key_value_heads=heads,
            )

    def keep_likeliest(
        self, logits: Tensor, top_k: Tensor, top_p: Tensor, largest_k: int
    ) -> Tensor:
        """The operator's own k ends at 1024 and cannot exempt a row, so it gets only p."""
        if largest_k:
            k = top_k.long()[:, None]
            kth = logits.topk(largest_k, dim=1).values.gather(1, k.clamp(max=largest_k) - 1)
            logits = logits.masked_fill((logits < kth) & (k <= largest_k), -torch.inf)
        kept = _ops.npu_top_k_top_p(logits, top_p, None)
        # It keeps only some of the tokens that tie at the edge, as 16-bit logits often do.
        least = kept.masked_fill(kept == -torch.inf, torch.inf).amin(dim=1, keepdim=True)
        return logits.masked_fill((logits < least) & (top_p[:, None] < 1), -torch.inf)

    def page_width(self, head_dim: int) -> int:
        return _KIND.page_width(head_dim)

    @property
    def has_graphs(self) -> bool:
        """Plain attention has shapes that change with each sequence's length."""
        return "paged_attention" not in self.replaced

    def capture(self, work: Callable[[], object]) -> Replay:
        """Attention's lengths are host values, so each replay first updates them in the graph."""
        graph, self._calls = self.runtime.NPUGraph(), 0
        self._record(graph, work)
        can_be_updated = self._calls == 1

        def replay(metadata: AttentionMetadata) -> None:
            if can_be_updated and len(list(self._runs(metadata))) == 1:
                graph.update(cpu_update_input=[{"actual_seq_lengths_kv": metadata.kv_lengths}])
                graph.replay()
            else:
                work()

        return replay

    def _record(self, graph: object, work: Callable[[], object]) -> None:
        """If a capture fails to begin or to end, torch_npu stays in its mode for capturing, and
        eager attention would then wait for an event that never comes."""
        if os.environ.get("TASK_QUEUE_ENABLE") == "2":
            raise RuntimeError("torch_npu captures no graph while TASK_QUEUE_ENABLE is 2")
        capturing = self.runtime.graph(graph, pool=self._pool, auto_dispatch_capture=True)
        failure = None
        try:
            with capturing:
                try:
                    work()
                except Exception as error:
                    failure = error
        except Exception as error:
            cure = f"a graph cannot be captured on {self.device}; set engine.graphs = false"
            raise DeviceFault(f"{cure}: {failure or error}") from error
        if failure is not None:
            raise failure

    @cached_property
    def _pool(self) -> object:
        return self.runtime.graph_pool_handle()

    @cached_property
    def _has_cache_modes(self) -> bool:
        """Without them, as in 2.7.1, the KV write knows only a layout that attention does not."""
        write = getattr(_ops, "npu_scatter_pa_kv_cache", None)
        return write is not None and "cache_mode" in str(write.default._schema)

    def _runs(self, metadata: AttentionMetadata) -> Iterator[slice]:
        """The sequences of each call. Those of one may not use more blocks than the cache has,
        and a shared prefix counts for each that shares it."""
        first = used = 0
        for i, length in enumerate(metadata.kv_lengths):
            blocks = -(-length // self.block_size)
            if used + blocks > self._blocks or i - first == _MAX_SEQUENCES:
                yield slice(first, i)
                first, used = i, 0
            used += blocks
        yield slice(first, len(metadata.kv_lengths))

    def _fused(self, qkv: Sequence[Tensor], out: Tensor, **arguments: object) -> None:
        _, heads, head_dim = out.shape
        attended, _ = _ops.npu_fused_infer_attention_score(
            *qkv,
            input_layout="TND",
            block_size=self.block_size,
            num_heads=heads,
            scale=head_dim**-0.5,
            **arguments,
        )
        out.copy_(attended[..., :head_dim])

    def _int8(self, matrix: Int8Matrix, outputs: slice, bias: Tensor | None) -> Product:
        """The operator takes signed levels, and adds its offset."""
        weight = self.place((matrix.levels[outputs] ^ 128).view(torch.int8)).t()
        tables = (matrix.scales[outputs], 128 - matrix.zeros[outputs].float())
        scale, offset = (self.place(each.t().contiguous().to(self.dtype)) for each in tables)
        is_symmetric = not tables[1].any()
        order = None if matrix.order is None else self.place(matrix.order)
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


def _is_within_limits(heads: int, kv_heads: int, width: int) -> bool:
    return width in _KIND.head_dims and heads <= min(_MAX_HEADS, _MAX_GROUP * kv_heads)


def _padded(heads: Tensor, width: int) -> Tensor:
    if heads.shape[2] < width:
        heads = functional.pad(heads, (0, width - heads.shape[2]))
    return heads.contiguous()
