"""An accelerator's back end in plain torch. Each device overrides what it can fuse.

Activations are in the model's dtype. No operator reads a value back from the device, and none is
given zero rows. Heads are [rows, heads, head_dim]: strided views of a row of `qkv`, unless they are
`out`. `pages` is contiguous [2, blocks, block_size, kv_heads, page_width], keys first. It starts as
zeros, but what lies beyond a sequence's last key may be anything, even NaN.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from npu.backends.base import Backend, Fusion, Kernel, Norm
from npu.backends.delta_net import plain
from npu.backends.delta_net.weights import DeltaWeights
from npu.backends.products import Floats, Multiplier, Plain, Product, side_by_side
from npu.config.spec import DType
from npu.quantization.matrices import Matrix, name_parts, runs, split_parts
from npu.runner.attention_metadata import AttentionMetadata
from npu.runner.kv_cache import Allocate, CacheShape, DeviceKVCache, KVCache, new_zeros
from npu.runner.progress import EventPace
from npu.runner.state_cache import StateMetadata
from npu.sampling.device import DeviceSampler
from npu.sampling.sampler import Sampler
from npu.weights.store import Tensors

log = logging.getLogger(__name__)

# The operators that the self-test checks if overridden, and replaces with this class's on failure.
OPERATORS = (
    "rms_norm",
    "add_rms_norm",
    "swiglu",
    "weight_only",
    "w8a8",
    "rotate",
    "write_kv",
    "paged_attention",
    "segment_attention",
    "keep_likeliest",
    # Last, since the plain versions of these call the others.
    "decode_attention",
    "normalize_heads",
    "store_kv",
    "prepare",
    "sampler",
)

# The allocator's share of the head-room that the plan leaves each worker. The driver has the rest.
_UNPLANNED_BYTES = 1 << 30


class Accelerator(Backend):
    """`device` may be the CPU, where the operators have stand-ins or an interpreter."""

    pace: EventPace
    # Plain attention may hold all its scores in memory, so it takes this many at a time.
    scores_at_once = 1 << 26
    operator_set = "device"
    is_asynchronous = True
    attends_row_by_row = captures_on_demand = False

    def __init__(self, device: torch.device, dtype: DType, tick: Callable[[str], None]) -> None:
        self.device, self.dtype = device, getattr(torch, dtype)
        # torch.cuda, or its like.
        self.runtime: Any = torch.get_device_module(device)
        self.pace = EventPace(tick, self.runtime.Event)
        self.description = f"plain torch on {device}, {dtype}"
        # Pinned memory for downloads: all of it, and the unused buffers by size.
        self._landings: list[Tensor] = []
        self._free_landings = defaultdict[int, list[Tensor]](list)

    # The operators.

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Normalizes contiguous [rows, width].

        `weight` is [width], and the result has its dtype.
        """
        wide = x.float()
        unit = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
        return unit.to(weight.dtype) * weight

    def add_rms_norm(
        self, x: Tensor, delta: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """The norm of the sum, and the sum."""
        return self.rms_norm(total := x + delta, weight, eps), total

    def weight_only(self) -> Multiplier[Any]:
        """The product of float activations with weights of 8 or 4 bits."""
        return Plain(self)

    def w8a8(self) -> Multiplier[Any]:
        """The product of 8-bit activations with 8-bit weights."""
        return Plain(self)

    def rotate(self, heads: Tensor, rotary: Tensor) -> None:
        """Rotates in place.

        A row of `rotary` is float32: head_dim / 2 cosines, then as many sines.
        """
        cos, sin = rotary[:, None].chunk(2, dim=2)
        low, high = heads.float().chunk(2, dim=2)
        heads.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2))

    def write_kv(
        self, keys: Tensor, values: Tensor, pages: Tensor, metadata: AttentionMetadata
    ) -> None:
        slots, padding = metadata.slots.long(), (0, pages.shape[-1] - metadata.head_dim)
        for cache, new in zip(pages, (keys, values), strict=True):
            cache.flatten(0, 1).index_copy_(0, slots, functional.pad(new, padding))

    def paged_attention(
        self, queries: Tensor, pages: Tensor, metadata: AttentionMetadata, out: Tensor
    ) -> Tensor:
        """Returns its result as a Kernel does."""
        ends = accumulate(metadata.query_lengths)
        for i, (count, end) in enumerate(zip(metadata.query_lengths, ends, strict=True)):
            self._attend_sequence(queries, pages, metadata, i, slice(end - count, end), out)
        return out

    def decode_attention(
        self, queries: Tensor, pages: Tensor, metadata: AttentionMetadata, out: Tensor
    ) -> Tensor:
        """Paged attention for a step in which every sequence has one row."""
        return self.paged_attention(queries, pages, metadata, out)

    def segment_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        metadata: AttentionMetadata,
        out: Tensor,
    ) -> None:
        """There are as many key heads as query heads."""
        row = 0
        for length, run in groupby(metadata.query_lengths):
            rows = slice(row, row := row + length * len(list(run)))
            tensors = (queries, keys, values, out)
            self._attend(*(torch.unflatten(each[rows], 0, (-1, length)) for each in tensors))

    def keep_likeliest(
        self, logits: Tensor, top_k: Tensor, top_p: Tensor, largest_k: int
    ) -> Tensor:
        """Float32 logits, with -inf for all but each row's `top_k` and, of those, its nucleus.

        `top_k` is int32 from 1 to the whole row, and 0 < `top_p` <= 1. The likeliest token stays.
        `largest_k` is the largest that is less than the whole row, or 0 if none is.
        """
        ordered = logits.sort(dim=1, descending=True).values
        kth = ordered.gather(1, top_k.long()[:, None] - 1)
        shares = ordered.masked_fill(ordered < kth, -torch.inf).softmax(dim=1)
        outside = (shares.cumsum(dim=1) - shares >= top_p[:, None]) & (top_p[:, None] < 1)
        least = ordered.masked_fill(outside, torch.inf).amin(dim=1, keepdim=True)
        return logits.masked_fill(logits < torch.maximum(least, kth), -torch.inf)

    def page_width(self, head_dim: int) -> int:
        """How wide a head is in the cache. Beyond `head_dim` it is zeros."""
        return head_dim

    # What models call, in terms of the operators.

    def pack(self, matrices: Sequence[Matrix], fusion: Fusion) -> Tensors:
        parts = runs(matrices)
        return name_parts((run[0].kind, self._multiplier(run[0].kind).pack(run)) for run in parts)

    def bind(self, tensors: Tensors, fusion: Fusion) -> Kernel:
        parts, residual = split_parts(tensors), fusion.residual
        normalize = self._normalizer(fusion.norm)
        weight, bias = parts[0][1].get("weight"), parts[0][1].get("bias")
        adds_apart = residual and (bias is not None or self.residual_dtype != self.dtype)
        if weight is None or len(parts) > 1 or fusion.activation != "none" or adds_apart:
            products = [self._multiplier(kind).bind(own) for kind, own in parts]
            return self._kernel(fusion, normalize, side_by_side(products))
        columns = weight.t()

        def kernel(x: Tensor, out: Tensor) -> Tensor:
            if residual:
                return out.addmm_(normalize(x), columns)
            if bias is None:
                return torch.mm(normalize(x), columns, out=out)
            return torch.addmm(bias, normalize(x), columns, out=out)

        return kernel

    def normalize_heads(self, qkv: Tensor, norm: Norm) -> None:
        count, head_dim = norm.weight.shape
        heads = qkv.view(len(qkv), -1, head_dim)[:, :count]
        flat = heads.contiguous().view(-1, head_dim)
        unit = self.rms_norm(flat, qkv.new_ones(head_dim), norm.eps)
        heads.copy_(unit.view(heads.shape) * norm.weight)

    def store_kv(
        self, qkv: Tensor, rotary: Tensor | None, pages: Tensor, metadata: AttentionMetadata
    ) -> None:
        heads, kv_heads = qkv.view(len(qkv), -1, metadata.head_dim), pages.shape[3]
        if rotary is not None:
            self.rotate(heads[:, :-kv_heads, : rotary.shape[1]], rotary)
        if metadata.is_causal:
            self.write_kv(
                heads[:, -2 * kv_heads : -kv_heads], heads[:, -kv_heads:], pages, metadata
            )

    def attend(
        self, qkv: Tensor, pages: Tensor, metadata: AttentionMetadata, out: Tensor
    ) -> Tensor:
        heads, own = (each.view(len(qkv), -1, metadata.head_dim) for each in (qkv, out))
        if not metadata.is_causal:
            queries, keys, values = heads.chunk(3, dim=1)
            self.segment_attention(queries, keys, values, metadata, own)
            return out
        decodes = len(qkv) == len(metadata.kv_lengths)
        attention = self.decode_attention if decodes else self.paged_attention
        result = attention(heads[:, : own.shape[1]], pages, metadata, own)
        return out if result is own else result.view(out.shape)

    def delta_net(
        self, x: Tensor, weights: DeltaWeights, states: Tensor, metadata: StateMetadata, out: Tensor
    ) -> Tensor:
        return plain.delta_net(x, weights, states, metadata, self.rms_norm)

    def new_kv_cache(self, shape: CacheShape, allocate: Allocate = new_zeros) -> KVCache:
        return DeviceKVCache(shape, self, allocate)

    def scratch_pages(
        self, metadata: AttentionMetadata, heads: int, head_dim: int, dtype: DType
    ) -> Tensor:
        return torch.empty(2, 0, self.block_size, heads, head_dim)

    def sampler(self, slots: int, vocab: int) -> Sampler[Any]:
        return DeviceSampler(self, slots, vocab)

    def capture_fixed(self, work: Callable[[], object]) -> Callable[[], object]:
        """As `capture`, for work that has no attention, and so nothing to update."""
        return work

    def warm_up(self, *, calibrate: Callable[[], None], largest: Callable[[], None]) -> None:
        if self.device.type != "cpu":
            self.runtime.empty_cache()  # free what loading left behind
            self.runtime.reset_peak_memory_stats()
        largest()

    def check_peak(self, planned_bytes: int) -> None:
        if self.device.type == "cpu":
            return
        peak = self.runtime.max_memory_reserved()
        figures = f"a peak of {peak >> 20:,} MB, of {planned_bytes >> 20:,} planned"
        self.description += f"; {figures}"
        if peak > planned_bytes + _UNPLANNED_BYTES:
            log.warning(
                "the warm-up exceeded the memory plan on %s, with %s; if steps run out of memory, "
                "lower memory.fraction or engine.max_batch_tokens",
                self.device,
                figures,
            )

    # Between the host and the device.

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device)

    def upload(self, tensor: Tensor, out: Tensor | None = None) -> Tensor:
        if self.device.type == "cpu":
            return super().upload(tensor, out)
        # torch keeps pinned memory for reuse, and hands out none that a copy is still reading.
        pinned = tensor.contiguous().pin_memory()
        if out is None:
            return pinned.to(self.device, non_blocking=True)
        return out.copy_(pinned, non_blocking=True)

    def start_download(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Never frees pinned memory: freeing it on another thread makes torch_npu open card 0."""
        size, is_card = tensor.nbytes, self.device.type != "cpu"
        free = self._free_landings[capacity := 1 << (size - 1).bit_length()]
        if not free:
            free.append(torch.empty(capacity, dtype=torch.uint8, pin_memory=is_card))
            self._landings += free
        landing = free.pop()
        host = landing[:size].view(tensor.dtype).view(tensor.shape)
        host.copy_(tensor, non_blocking=True)
        copied = self.pace.checkpoint("results")

        def finish() -> Tensor:
            copied()
            free.append(landing)
            return host.clone()

        return finish

    def _multiplier(self, kind: str) -> Multiplier[Any]:
        return {"weight_only": self.weight_only, "w8a8": self.w8a8}.get(kind, self._floats)()

    def _floats(self) -> Multiplier[Any]:
        return Floats(self)

    def _normalizer(self, norm: Norm | None) -> Product:
        if norm is None:
            return lambda x: x
        weight, bias, eps = norm.weight, norm.bias, norm.eps
        if norm.centres:
            return lambda x: functional.layer_norm(x, weight.shape, weight, bias, eps)
        if bias is None:
            return lambda x: self.rms_norm(x, weight, eps)
        return lambda x: self.rms_norm(x, weight, eps).add_(bias)

    def _kernel(self, fusion: Fusion, normalize: Product, product: Product) -> Kernel:
        activation, residual = fusion.activation, fusion.residual

        def kernel(x: Tensor, out: Tensor) -> Tensor:
            y = product(normalize(x).to(out.dtype))
            if activation == "swiglu":
                y = self.swiglu(y)
            elif activation == "gelu":
                y = functional.gelu(y, approximate="tanh")
            return out.add_(y) if residual else y

        return kernel

    def _attend_sequence(
        self,
        queries: Tensor,
        pages: Tensor,
        metadata: AttentionMetadata,
        sequence: int,
        rows: slice,
        out: Tensor,
    ) -> None:
        """Gathers the pages of one sequence, which has these `rows` of the step."""
        length, head_dim = metadata.kv_lengths[sequence], metadata.head_dim
        blocks = metadata.block_table[sequence, : -(-length // pages.shape[2])]
        keys, values = pages.index_select(1, blocks).flatten(1, 2)[:, None, :length, :, :head_dim]
        self._attend(queries[None, rows], keys, values, out[None, rows], metadata.rows[rows, 1])

    def _attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor, seen: Tensor | None = None
    ) -> None:
        """All are [sequences, tokens, heads, head_dim]. Each query sees `seen` keys, or all."""
        sequences, count, heads, _ = queries.shape
        length, group = keys.shape[1], heads // keys.shape[2]
        keys, values = (
            each.transpose(1, 2)[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2)
            for each in (keys, values)
        )
        step = max(self.scores_at_once // (sequences * heads * length), 1)
        for start in range(0, count, step):
            if start:
                self.pace.mark("attention")
            rows, mask = slice(start, start + step), None
            if seen is not None:
                mask = torch.arange(length, device=self.device) < seen[rows, None]
            some = queries[:, rows].transpose(1, 2)
            attended = functional.scaled_dot_product_attention(some, keys, values, mask)
            out[:, rows].copy_(attended.transpose(1, 2))
