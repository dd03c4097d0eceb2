"""The Ascend back end: torch_npu's fused operators, from 2.7.1 on, within a 910B's limits.

The operators do not check most of those limits. So a call that would break one is padded or cut
until it does not, or else left to plain torch. An eager step is bound by the host's launches, so a
layer takes ten: operators read strided views of `qkv`, and their results are not copied.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from npu.backends.accelerator import Accelerator
from npu.backends.ascend.experts import AscendExperts
from npu.backends.ascend.w8a8 import W8A8
from npu.backends.ascend.weight_only import WeightOnly
from npu.backends.base import AddNorm, LazyNorm, Norm, Replay
from npu.backends.products import Multiplier
from npu.config.spec import DType, ModelError
from npu.platform.errors import DeviceFault
from npu.platform.kinds import KINDS
from npu.runner.attention_metadata import AttentionMetadata

_KIND = KINDS["npu"]
_MAX_SEQUENCES = 4096
_MAX_HEADS = 256
_MAX_GROUP = 64
# The limits of the in-place rotation, whose heads must all fit in a core's buffer.
_ROTATED_HEAD_DIM, _MAX_ROTATED_HEADS = 128, 72
_BSH_HEAD_DIM = 256  # Qwen3.5's, which the layout BSH takes and TND does not
_CAUSAL = 3  # the sparse mode whose diagonal ends at the bottom right

_ops: Any = torch.ops.npu


class AscendBackend(AscendExperts, Accelerator):
    block_size = _KIND.block_size

    def __init__(self, device: torch.device, dtype: DType, tick: Callable[[str], None]) -> None:
        if dtype == "float32":
            raise ModelError("an Ascend NPU's attention takes bfloat16 or float16, not float32")
        super().__init__(device, dtype, tick)
        self.description = f"torch_npu's operators on {device}, {dtype}"
        # One mask serves every length. A 1 hides a key.
        self._mask = self.place(torch.ones(2048, 2048, dtype=torch.int8).triu(1))
        # For the latest paged attention: the cache's blocks, and the number of calls that it took.
        self._blocks = self._calls = 0
        self._is_capturing = False

    @property
    def residual_dtype(self) -> torch.dtype:
        """The fused norms take one dtype, and a model that needs the range runs in bfloat16."""
        return self.dtype

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        result: Tensor = _ops.npu_rms_norm(x, weight, eps)[0]
        return result

    def add_rms_norm(
        self, x: Tensor, delta: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        normed, _, total = _ops.npu_add_rms_norm(x, delta, weight, eps)
        return normed, total

    def prepare_add_norm(self, norm: LazyNorm | Norm) -> AddNorm:
        """Fuses the add with the norm. Adding in a product would take three kernels here."""
        held = self.hold_norm(norm)
        weight, bias, eps = held.weight, held.bias, held.eps

        def add_norm(x: Tensor, delta: Tensor | None) -> tuple[Tensor, Tensor]:
            if delta is None:
                normed = self.rms_norm(x, weight, eps)
            else:
                normed, x = self.add_rms_norm(x, delta, weight, eps)
            return normed if bias is None else normed.add_(bias), x

        return add_norm

    def swiglu(self, x: Tensor) -> Tensor:
        result: Tensor = _ops.npu_swiglu(x)
        return result

    def weight_only(self) -> Multiplier[Any]:
        return WeightOnly(self)

    def w8a8(self) -> Multiplier[Any]:
        return W8A8(self)

    def rotate(self, heads: Tensor, rotary: Tensor) -> None:
        """M-RoPE is in `rotary` already, so none of npu_mrope's limits applies."""
        cos, sin = self._cos_and_sin(rotary)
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

    def store_kv(
        self, qkv: Tensor, rotary: Tensor | None, pages: Tensor, metadata: AttentionMetadata
    ) -> None:
        """Two launches: a rotation in place, and one scatter for keys and values together."""
        heads, kv_heads = qkv.view(len(qkv), -1, metadata.head_dim), pages.shape[3]
        fits = heads.shape[1] - kv_heads <= _MAX_ROTATED_HEADS
        if (
            rotary is None
            or not metadata.is_causal
            or not fits
            or not heads.shape[2] == rotary.shape[1] == _ROTATED_HEAD_DIM
        ):
            super().store_kv(qkv, rotary, pages, metadata)
            return
        shared, cache = metadata.shared_by_layers, pages.flatten(0, 2)
        if not shared:
            slots = torch.stack([metadata.slots, metadata.slots + len(cache) // 2], dim=1)
            shared += (*self._cos_and_sin(rotary), slots[..., None])
        cos, sin, slots = shared
        queries, new = heads[:, : -2 * kv_heads], heads[:, -2 * kv_heads :]
        _ops.npu_apply_rotary_pos_emb(queries[None], new[None, :, :kv_heads], cos, sin)
        _ops.npu_scatter_nd_update_(cache, slots, torch.unflatten(new, 1, (2, kv_heads)))

    def paged_attention(
        self, queries: Tensor, pages: Tensor, metadata: AttentionMetadata, out: Tensor
    ) -> Tensor:
        if pages.shape[-1] == _BSH_HEAD_DIM:
            return self._attention_by_sequence(queries, pages, metadata, out)

        def attend(run: slice, rows: slice) -> Tensor:
            return self._paged(
                self._queries(queries[rows], pages),
                pages,
                metadata,
                run,
                input_layout="TND",
                actual_seq_lengths=list(accumulate(metadata.query_lengths[run])),
                atten_mask=self._mask,
                sparse_mode=_CAUSAL,
            )

        return self._in_runs(attend, queries, pages, metadata, out)

    def decode_attention(
        self, queries: Tensor, pages: Tensor, metadata: AttentionMetadata, out: Tensor
    ) -> Tensor:
        """The layout BSH takes the incremental kernel, which splits long keys among the cores."""

        def attend(run: slice, rows: slice) -> Tensor:
            some = self._queries(queries[rows], pages).flatten(1)[:, None]
            return self._paged(some, pages, metadata, run, input_layout="BSH")

        return self._in_runs(attend, queries, pages, metadata, out)

    def second_choice(self, operator: str) -> Callable[..., object] | None:
        return self._attention_by_sequence if operator == "paged_attention" else None

    def _attention_by_sequence(
        self, queries: Tensor, pages: Tensor, metadata: AttentionMetadata, out: Tensor
    ) -> Tensor:
        """Some CANN releases refuse TND in float16. In BSH, a call's sequences are equally long."""

        def attend(run: slice, rows: slice) -> Tensor:
            parts, sequence, row = [], run.start, rows.start
            for length, equals in groupby(metadata.query_lengths[run]):
                count = len(list(equals))
                some = self._queries(queries[row : (row := row + count * length)], pages)
                own = slice(sequence, sequence := sequence + count)
                causal = {"atten_mask": self._mask, "sparse_mode": _CAUSAL} if length > 1 else {}
                some = some.reshape(count, length, -1)
                parts.append(self._paged(some, pages, metadata, own, input_layout="BSH", **causal))
            return torch.cat(parts)

        return self._in_runs(attend, queries, pages, metadata, out)

    def segment_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        metadata: AttentionMetadata,
        out: Tensor,
    ) -> None:
        heads, width, row = queries.shape[1], self.page_width(metadata.head_dim), 0
        if not _is_within_limits(heads, heads, width) or width == _BSH_HEAD_DIM:
            super().segment_attention(queries, keys, values, metadata, out)
            return
        for first in range(0, len(metadata.query_lengths), _MAX_SEQUENCES):
            ends = list(accumulate(metadata.query_lengths[first : first + _MAX_SEQUENCES]))
            rows = slice(row, row := row + ends[-1])
            attended, _ = _ops.npu_fused_infer_attention_score(
                *(_padded(each[rows], width) for each in (queries, keys, values)),
                input_layout="TND",
                block_size=self.block_size,
                num_heads=heads,
                scale=metadata.head_dim**-0.5,
                actual_seq_lengths=ends,
                actual_seq_lengths_kv=ends,
                num_key_value_heads=heads,
            )
            out[rows].copy_(attended[..., : metadata.head_dim])

    def keep_likeliest(
        self, logits: Tensor, top_k: Tensor, top_p: Tensor, largest_k: int
    ) -> Tensor:
        """Passes only p to the operator, whose own k ends at 1024 and cannot exempt a row."""
        if largest_k:
            k = top_k.long()[:, None]
            kth = logits.topk(largest_k, dim=1).values.gather(1, k.clamp(max=largest_k) - 1)
            logits = logits.masked_fill((logits < kth) & (k <= largest_k), -torch.inf)
        kept = _ops.npu_top_k_top_p(logits, top_p, None)
        # The operator keeps only some tokens that tie at the edge, as 16-bit logits often do.
        least = kept.masked_fill(kept == -torch.inf, torch.inf).amin(dim=1, keepdim=True)
        return logits.masked_fill((logits < least) & (top_p[:, None] < 1), -torch.inf)

    def page_width(self, head_dim: int) -> int:
        return _KIND.page_width(head_dim)

    @property
    def has_graphs(self) -> bool:
        """False with plain attention, whose shapes change with each sequence's length."""
        return not {"paged_attention", "decode_attention"} <= {*self.replaced}

    def capture(self, work: Callable[[], object]) -> Replay:
        """Attention's lengths are host values, which each replay updates in the graph.

        A layer's attention waits for its update, so the card starts while the host still updates.
        """
        graph, self._calls = self.runtime.NPUGraph(), 0
        self._record(graph, work, updates=True)
        can_be_updated = self._calls == 1

        def replay(metadata: AttentionMetadata) -> None:
            if not can_be_updated or len(list(self._runs(metadata))) > 1:
                work()
                return
            graph.replay()
            try:
                graph.update(cpu_update_input=[{"actual_seq_lengths_kv": metadata.kv_lengths}])
            except Exception as error:
                raise DeviceFault(f"a graph on {self.device} waits for ever: {error}") from error

        return replay

    def capture_fixed(self, work: Callable[[], object]) -> Callable[[], object]:
        self._record(graph := self.runtime.NPUGraph(), work, updates=False)
        return lambda: graph.replay()

    def _record(self, graph: object, work: Callable[[], object], *, updates: bool) -> None:
        """Captures `work`, and leaves capture mode whatever happens.

        If a capture fails to begin or to end, torch_npu stays in that mode, and eager attention
        would then wait for an event that never comes.
        """
        capturing = self.runtime.graph(graph, pool=self._pool, auto_dispatch_capture=updates)
        failure, self._is_capturing = None, True
        try:
            with capturing:
                try:
                    work()
                except Exception as error:
                    failure = error
        except Exception as error:
            cause = f"a graph cannot be captured on {self.device}: {failure or error}"
            raise DeviceFault(cause) from error
        finally:
            self._is_capturing = False
        if failure is not None:
            raise failure

    @cached_property
    def _pool(self) -> object:
        return self.runtime.graph_pool_handle()

    @cached_property
    def _has_cache_modes(self) -> bool:
        """Without cache modes, as in 2.7.1, the KV write has no layout that attention can read."""
        write = getattr(_ops, "npu_scatter_pa_kv_cache", None)
        return write is not None and "cache_mode" in str(write.default._schema)

    def _runs(self, metadata: AttentionMetadata) -> Iterator[slice]:
        """Splits the sequences into calls.

        One call may not use more blocks than the cache has, and a shared prefix counts once for
        each sequence that shares it.
        """
        first, used, lengths = 0, 0, metadata.kv_lengths
        most_blocks = sum(lengths) // self.block_size + len(lengths)
        surely_fits = most_blocks <= self._blocks and len(lengths) <= _MAX_SEQUENCES
        for i, length in enumerate(() if surely_fits else lengths):
            blocks = -(-length // self.block_size)
            if used + blocks > self._blocks or i - first == _MAX_SEQUENCES:
                yield slice(first, i)
                first, used = i, 0
            used += blocks
        yield slice(first, len(lengths))

    def _in_runs(
        self,
        attend: Callable[[slice, slice], Tensor],
        queries: Tensor,
        pages: Tensor,
        metadata: AttentionMetadata,
        out: Tensor,
    ) -> Tensor:
        """`attend` is given the sequences of one call, and their rows."""
        _, self._blocks, _, kv_heads, width = pages.shape
        if not _is_within_limits(queries.shape[1], kv_heads, width):
            return Accelerator.paged_attention(self, queries, pages, metadata, out)
        runs, row = list(self._runs(metadata)), 0
        self._calls = len(runs)
        if len(runs) == 1 and width == metadata.head_dim:
            return attend(runs[0], slice(0, len(out)))
        for run in runs:
            rows = slice(row, row := row + sum(metadata.query_lengths[run]))
            out[rows].copy_(attend(run, rows)[..., : metadata.head_dim])
        return out

    def _queries(self, queries: Tensor, pages: Tensor) -> Tensor:
        """The operator gathers strided queries itself, but what a graph updates is one kernel."""
        is_padded = pages.shape[-1] > queries.shape[2]
        return _padded(queries, pages.shape[-1]) if is_padded or self._is_capturing else queries

    def _paged(
        self,
        queries: Tensor,
        pages: Tensor,
        metadata: AttentionMetadata,
        run: slice,
        **form: object,
    ) -> Tensor:
        """Returns [rows, heads, page width], in any layout."""
        kv_heads, width = pages.shape[3:]
        heads = queries.shape[1] if form["input_layout"] == "TND" else queries.shape[2] // width
        attended: Tensor = _ops.npu_fused_infer_attention_score(
            queries,
            *pages.flatten(3),
            actual_seq_lengths_kv=metadata.kv_lengths[run],
            block_table=metadata.block_table[run],
            block_size=self.block_size,
            num_heads=heads,
            num_key_value_heads=kv_heads,
            scale=metadata.head_dim**-0.5,
            **form,
        )[0]
        return attended.view(-1, heads, width)

    def _cos_and_sin(self, rotary: Tensor) -> tuple[Tensor, Tensor]:
        """Each is [1, rows, 1, head_dim], in the model's dtype."""
        rows, head_dim = rotary.shape
        turns = self.empty(2, rows, 2, head_dim // 2)
        turns.copy_(rotary.view(rows, 2, 1, -1).transpose(0, 1))
        cos, sin = turns.view(2, 1, rows, 1, head_dim)
        return cos, sin


def _is_within_limits(heads: int, kv_heads: int, width: int) -> bool:
    is_taken = width in (*_KIND.head_dims, _BSH_HEAD_DIM)
    return is_taken and heads <= min(_MAX_HEADS, _MAX_GROUP * kv_heads)


def _padded(heads: Tensor, width: int) -> Tensor:
    if heads.shape[2] < width:
        heads = functional.pad(heads, (0, width - heads.shape[2]))
    return heads.contiguous()
