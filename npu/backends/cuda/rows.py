"""Kernels that go over each row once: the norms, and the rotation with the KV write."""

import triton
import triton.language as tl
from torch import Tensor

from npu.backends.base import Norm

_TILE = 2048  # elements of one program, unless a row has more


def normalize(x: Tensor, norm: Norm, out: Tensor) -> None:
    """Normalizes whole rows, or each row's leading heads if the weight is [heads, head_dim]."""
    width = norm.weight.shape[-1]
    heads, padded = norm.weight.numel() // width, triton.next_power_of_2(width)
    at_once, count = max(_TILE // padded, 1), len(x) * heads
    _normalize[(triton.cdiv(count, at_once),)](
        *(x, norm.weight, norm.bias, out, count, norm.eps),
        ROW=x.shape[1],
        CENTRES=norm.centres,
        HEADS=heads,
        WIDTH=width,
        PADDED=padded,
        AT_ONCE=at_once,
        num_warps=8 if padded > _TILE else 4,
    )


def store_kv(
    qkv: Tensor, rotary: Tensor | None, pages: Tensor, slots: Tensor | None, head_dim: int
) -> None:
    """Rotates queries and keys in place. Given `slots`, it also writes keys and values there."""
    heads, padded = qkv.shape[1] // head_dim, triton.next_power_of_2(head_dim // 2)
    at_once = max(_TILE // (8 * padded), 1)
    _store_kv[(triton.cdiv(len(qkv) * heads, at_once),)](
        *(qkv, rotary, *((None, None) if slots is None else pages), slots, len(qkv) * heads),
        HEADS=heads,
        KV_HEADS=pages.shape[3],
        HALF=head_dim // 2,
        TURNED=0 if rotary is None else rotary.shape[1] // 2,
        PADDED=padded,
        AT_ONCE=at_once,
        num_warps=1,
    )


@triton.jit(do_not_specialize=["count"])
def _normalize(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,  # or None
    out: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    ROW: tl.constexpr,
    CENTRES: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    index = tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    feature = tl.arange(0, PADDED)[None, :]
    inside = (index < count) & (feature < WIDTH)
    column = index % HEADS * WIDTH + feature
    place = (index // HEADS).to(tl.int64) * ROW + column
    y = tl.load(x + place, inside, 0.0).to(tl.float32)
    if CENTRES:
        y = tl.where(inside, y - tl.sum(y, 1)[:, None] / WIDTH, 0.0)
    y *= tl.rsqrt(tl.sum(y * y, 1)[:, None] / WIDTH + eps)
    y *= tl.load(weight + column, inside, 0.0).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + column, inside, 0.0).to(tl.float32)
    tl.store(out + place, y, inside)


@triton.jit(do_not_specialize=["count"])
def _store_kv(
    qkv: tl.tensor,
    rotary: tl.tensor,  # or None
    key_pages: tl.tensor,
    value_pages: tl.tensor,
    slots: tl.tensor,  # or None, and so are the pages
    count: tl.tensor,
    HEADS: tl.constexpr,  # of queries, keys and values together
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TURNED: tl.constexpr,  # the pairs that are rotated, whose values lead a head
    PADDED: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    index = tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    row, head, pair = (index // HEADS).to(tl.int64), index % HEADS, tl.arange(0, PADDED)[None, :]
    inside, is_value = (index < count) & (pair < HALF), head >= HEADS - KV_HEADS
    # A pair's first value and the distance to its second. Those that do not turn pair up as well.
    first, apart = pair, HALF
    if TURNED % HALF:
        first = tl.where(pair < TURNED, pair, pair + TURNED)
        apart = tl.where(pair < TURNED, TURNED, HALF - TURNED)
    place = qkv + index.to(tl.int64) * (2 * HALF) + first
    low = tl.load(place, inside, 0.0).to(tl.float32)
    high = tl.load(place + apart, inside, 0.0).to(tl.float32)
    if rotary is not None:
        turns = inside & ~is_value & (pair < TURNED)
        cos = tl.load(rotary + row * (2 * TURNED) + pair, turns, 0.0)
        sin = tl.load(rotary + row * (2 * TURNED) + TURNED + pair, turns, 0.0)
        low, high = (
            tl.where(turns, low * cos - high * sin, low),
            tl.where(turns, high * cos + low * sin, high),
        )
        tl.store(place, low, turns)
        tl.store(place + apart, high, turns)
    if slots is not None:
        slot, own = tl.load(slots + row, index < count, 0).to(tl.int64), head - HEADS + 2 * KV_HEADS
        target = (slot * KV_HEADS + tl.where(is_value, own - KV_HEADS, own)) * (2 * HALF) + first
        is_key = inside & (own >= 0) & ~is_value
        tl.store(key_pages + target, low, is_key)
        tl.store(key_pages + target + apart, high, is_key)
        tl.store(value_pages + target, low, inside & is_value)
        tl.store(value_pages + target + apart, high, inside & is_value)
