"""Kernels that go over each row once: the norms, the rotation and the KV write."""

import triton
import triton.language as tl
from torch import Tensor

from npu.backends.base import Norm

_TILE = 2048  # elements of one program, unless a row has more


def normalize(x: Tensor, norm: Norm, out: Tensor) -> None:
    """Of whole rows, or if the weight is [heads, head_dim], of each row's leading heads."""
    width = norm.weight.shape[-1]
    heads, padded = norm.weight.numel() // width, triton.next_power_of_2(width)
    at_once, count = max(_TILE // padded, 1), len(x) * heads
    _normalize[(triton.cdiv(count, at_once),)](
        *(x, norm.weight, norm.bias, out, count, norm.eps),
        ROW=x.shape[1],
        HEADS=heads,
        WIDTH=width,
        PADDED=padded,
        AT_ONCE=at_once,
        num_warps=8 if padded > _TILE else 4,
    )


def rotate(heads: Tensor, rotary: Tensor) -> None:
    rows, per_row, head_dim = heads.shape
    padded = triton.next_power_of_2(head_dim // 2)
    at_once = max(_TILE // (2 * padded), 1)
    _rotate[(triton.cdiv(rows * per_row, at_once),)](
        *(heads, rotary, rows * per_row, heads.stride(0)),
        HEADS=per_row,
        HALF=head_dim // 2,
        PADDED=padded,
        AT_ONCE=at_once,
    )


def write_kv(keys: Tensor, values: Tensor, pages: Tensor, slots: Tensor) -> None:
    width = keys[0].numel()
    padded = triton.next_power_of_2(width)
    at_once = max(_TILE // padded, 1)
    _write_kv[(triton.cdiv(len(keys), at_once),)](
        *(keys, values, *pages, slots, len(keys), keys.stride(0), values.stride(0)),
        WIDTH=width,
        PADDED=padded,
        AT_ONCE=at_once,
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
    if bias is not None:
        y = tl.where(inside, y - tl.sum(y, 1)[:, None] / WIDTH, 0.0)
    y *= tl.rsqrt(tl.sum(y * y, 1)[:, None] / WIDTH + eps)
    y *= tl.load(weight + column, inside, 0.0).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + column, inside, 0.0).to(tl.float32)
    tl.store(out + place, y, inside)


@triton.jit(do_not_specialize=["count"])
def _rotate(
    heads: tl.tensor,
    rotary: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    index = tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    row, pair = (index // HEADS).to(tl.int64), tl.arange(0, PADDED)[None, :]
    inside = (index < count) & (pair < HALF)
    place = heads + row * stride + index % HEADS * (2 * HALF) + pair
    low = tl.load(place, inside, 0.0).to(tl.float32)
    high = tl.load(place + HALF, inside, 0.0).to(tl.float32)
    cos = tl.load(rotary + row * (2 * HALF) + pair, inside, 0.0)
    sin = tl.load(rotary + row * (2 * HALF) + HALF + pair, inside, 0.0)
    tl.store(place, low * cos - high * sin, inside)
    tl.store(place + HALF, high * cos + low * sin, inside)


@triton.jit(do_not_specialize=["count"])
def _write_kv(
    keys: tl.tensor,
    values: tl.tensor,
    key_pages: tl.tensor,
    value_pages: tl.tensor,
    slots: tl.tensor,
    count: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]).to(tl.int64)
    feature = tl.arange(0, PADDED)[None, :]
    inside = (row < count) & (feature < WIDTH)
    place = tl.load(slots + row, row < count, 0).to(tl.int64) * WIDTH + feature
    tl.store(key_pages + place, tl.load(keys + row * key_stride + feature, inside), inside)
    tl.store(value_pages + place, tl.load(values + row * value_stride + feature, inside), inside)
