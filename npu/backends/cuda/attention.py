"""Flash attention that reads the pages where they lie, or an image's keys from its own rows.

A program takes a tile of one sequence's queries, with all the heads that share a KV head, so each
key is read once. Too few tiles to fill the card, as in one long stream, also split their keys, and
a second kernel merges the parts. A launch depends on shapes alone, so a graph can replay it.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from npu.backends.cuda.card import Card
from npu.runner.attention_metadata import AttentionMetadata

_MAX_SPLITS = 32
_SMALLEST_DOT = 16


def attend(
    card: Card,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    metadata: AttentionMetadata,
    out: Tensor,
) -> None:
    """All are [rows, heads, head_dim]. Causal keys and values are the cache's slots."""
    (count, heads, head_dim), kv_heads = queries.shape, keys.shape[1]
    starts = metadata.query_starts
    tables = (metadata.rows, metadata.tables) if metadata.is_causal else (None, None)
    sequences = len(starts) - 1
    padded = max(triton.next_power_of_2(head_dim), _SMALLEST_DOT)
    # Before Ampere, this kernel gets no prompt rows.
    is_decode = metadata.is_causal and (count == sequences or not card.has_matrix_units)
    is_roomy = card.has_matrix_units and padded * out.element_size() <= 256
    lanes = 64 if is_roomy and not is_decode else _SMALLEST_DOT
    lanes = max(lanes, triton.next_power_of_2(heads // kv_heads))
    tokens = 1 if is_decode else lanes // (heads // kv_heads)
    tiles = count if tokens == 1 else count // tokens + sequences
    # An image with few tiles also has few keys.
    splits = card.splits(tiles * kv_heads, _MAX_SPLITS) if metadata.is_causal else 1
    # Each part's result, and the logarithm of its weight.
    kept = (count * heads, splits) if splits > 1 else (1, 1)
    parts = out.new_empty(*kept, head_dim, dtype=torch.float32)
    weights = out.new_empty(kept, dtype=torch.float32)
    _attend[(tiles, kv_heads, splits)](
        *(queries, keys, values, starts, *tables, out, parts, weights, sequences),
        *(queries.stride(0), keys.stride(0), values.stride(0)),
        SCALE=math.log2(math.e) / math.sqrt(head_dim),
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=head_dim,
        PAGE=metadata.block_size if metadata.is_causal else 0,
        PADDED=padded,
        LANES=lanes,
        TOKENS=tokens,
        KEYS=(64 if is_decode else 32) if is_roomy else _SMALLEST_DOT,
        WIDEN=not card.has_matrix_units,
        num_stages=2 if card.has_matrix_units else 1,
    )
    if splits > 1:
        _merge[(count * heads,)](
            parts, weights, out, splits, DIM=head_dim, PADDED=padded, MAX_SPLITS=_MAX_SPLITS
        )


@triton.jit
def _sequence_of(
    tile: tl.tensor, starts: tl.tensor, sequences: tl.tensor, TOKENS: tl.constexpr
) -> tl.tensor:
    """The tiles of sequence `s` begin at `starts[s] // TOKENS + s`, which leaves each enough."""
    low, high = tile * 0, sequences
    while high - low > 1:
        middle = (low + high) // 2
        has_begun = tl.load(starts + middle) // TOKENS + middle <= tile
        low, high = tl.where(has_begun, middle, low), tl.where(has_begun, high, middle)
    return low


@triton.jit(do_not_specialize=["sequences", "rows"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    starts: tl.tensor,
    rows: tl.tensor,
    tables: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    weights: tl.tensor,
    sequences: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,  # 0 without a cache
    PADDED: tl.constexpr,
    LANES: tl.constexpr,  # a lane is one head of one token
    TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    splits = tl.num_programs(2)
    if TOKENS == 1 and PAGE > 0:
        first, last = tile, tile
    else:
        sequence = _sequence_of(tile, starts, sequences, TOKENS)
        begin = tl.load(starts + sequence)
        end = tl.load(starts + sequence + 1)
        first = begin + (tile - begin // TOKENS - sequence) * TOKENS
        last = tl.minimum(first + TOKENS, end) - 1
    if first > last:
        return

    lane, feature = tl.arange(0, LANES), tl.arange(0, PADDED)[None, :]
    is_live = first + lane // GROUP <= last
    row = tl.minimum(first + lane // GROUP, last).to(tl.int64)
    head = kv_head * GROUP + lane % GROUP
    query = tl.load(
        queries + (row * query_stride + head * DIM)[:, None] + feature, feature < DIM, 0.0
    )
    if WIDEN:
        query = query.to(tl.float32)
    if PAGE > 0:
        visible = tl.load(rows + 3 * row + 1)
        table = tables + tl.load(rows + 3 * first + 2)
    else:
        visible = tl.zeros((LANES,), tl.int32) + end - begin
    longest = tl.max(visible, 0)
    span = tl.cdiv(longest, splits * KEYS) * KEYS
    stop = tl.minimum((split + 1) * span, longest)

    # Finite, so that a lane that sees no key of this part makes no NaN.
    peak = tl.full((LANES,), -1e30, tl.float32)
    total = tl.zeros((LANES,), tl.float32)
    result = tl.zeros((LANES, PADDED), tl.float32)
    for start in range(split * span, stop, KEYS):
        key = start + tl.arange(0, KEYS)
        exists = (key < stop)[:, None] & (feature < DIM)
        if PAGE > 0:
            block = tl.load(table + key // PAGE, key < stop, 0).to(tl.int64)
            slot = (block * PAGE + key % PAGE)[:, None]
        else:
            slot = (begin + key).to(tl.int64)[:, None]
        column = kv_head * DIM + feature
        tile_keys = tl.load(keys + slot * key_stride + column, exists, 0.0).to(query.dtype)
        scores = tl.dot(query, tl.trans(tile_keys), input_precision="ieee")
        scores = tl.where(key[None, :] < visible[:, None], scores * SCALE, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        shares, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        peak, total = higher, total * decay + tl.sum(shares, 1)
        result = tl.dot(
            shares.to(query.dtype),
            tl.load(values + slot * value_stride + column, exists, 0.0).to(query.dtype),
            result * decay[:, None],
            input_precision="ieee",
        )

    total = tl.where(total == 0, 1.0, total)
    result *= (1 / total)[:, None]
    index, wanted = row * HEADS + head, is_live[:, None] & (feature < DIM)
    if splits == 1:
        tl.store(out + index[:, None] * DIM + feature, result, wanted)
    else:
        tl.store(parts + (index * splits + split)[:, None] * DIM + feature, result, wanted)
        tl.store(weights + index * splits + split, peak + tl.log2(total), is_live)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    index, split, feature = tl.program_id(0), tl.arange(0, MAX_SPLITS), tl.arange(0, PADDED)
    part = index * splits + split
    logarithms = tl.load(weights + part, split < splits, float("-inf"))
    shares = tl.exp2(logarithms - tl.max(logarithms, 0))
    exists = (split < splits)[:, None] & (feature < DIM)[None, :]
    results = tl.load(parts + part[:, None] * DIM + feature[None, :], exists, 0.0)
    merged = tl.sum(results * shares[:, None], 0) / tl.sum(shares, 0)
    tl.store(out + index * DIM + feature, merged, feature < DIM)
