"""The gated delta net in three kernels, of which only the second must go token by token.

The state's columns do not depend on one another, so that kernel keeps a few of them in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from npu.backends.delta_net.weights import UNIT_EPS, DeltaWeights
from npu.runner.state_cache import StateMetadata

_ROWS = 16  # of one program of the convolution or of the norm
_COLUMNS = 32  # of the state, in one program of the recurrence
_TILE = 1024


def delta_net(
    x: Tensor, weights: DeltaWeights, states: Tensor, metadata: StateMetadata, out: Tensor
) -> Tensor:
    shape, rows = weights.shape, len(x)
    # [rows, key_heads, head_channels]. The recurrence leaves its results in place of the values.
    mixed = x.new_empty(rows, shape.key_heads, shape.head_channels, dtype=torch.float32)
    sizes = {
        "ROW": x.shape[1],
        "HEADS": shape.key_heads,
        "GROUP": shape.group,
        "KEY": shape.key_dim,
        "VALUE": shape.value_dim,
    }
    padded = triton.next_power_of_2(max(shape.key_dim, shape.value_dim))
    table, unread = (metadata.table, rows + 1), len(states) - 1
    _convolve[(triton.cdiv(rows, _ROWS), shape.key_heads, 2 + shape.group)](
        *(x, weights.convolution, states, mixed, *table, unread, UNIT_EPS),
        **sizes,
        TAPS=shape.conv_width,
        PADDED=padded,
        AT_ONCE=_ROWS,
    )
    parts = triton.cdiv(shape.group * shape.value_dim, _COLUMNS)
    _recur[(len(metadata.lengths), shape.key_heads, parts)](
        *(x, weights.decay_rates, weights.decay_biases, states, mixed, *table, unread),
        **sizes,
        FLOATS=shape.head_floats,
        PADDED=triton.next_power_of_2(shape.key_dim),
        AT_ONCE=_COLUMNS,
    )
    count = rows * shape.value_heads
    _normalize_and_gate[(triton.cdiv(count, _ROWS),)](
        *(x, weights.norm, mixed, out, count, weights.eps), **sizes, PADDED=padded, AT_ONCE=_ROWS
    )
    return out


def gate_attention(attended: Tensor, gates: Tensor) -> None:
    rows, width = attended.shape
    _gate[(rows, triton.cdiv(width, _TILE))](attended, gates, WIDTH=width, AT_ONCE=_TILE)


@triton.jit(do_not_specialize=["stride", "unread"])
def _convolve(
    x: tl.tensor,
    weights: tl.tensor,
    states: tl.tensor,
    mixed: tl.tensor,
    table: tl.tensor,
    stride: tl.tensor,
    unread: tl.tensor,
    eps: tl.tensor,
    ROW: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    TAPS: tl.constexpr,
    PADDED: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """A program has some rows of a key head's query (part 0), its key, or one of its values."""
    CHANNELS: tl.constexpr = 2 * KEY + GROUP * VALUE
    FLOATS: tl.constexpr = KEY * GROUP * VALUE + (TAPS - 1) * CHANNELS
    row = (tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]).to(tl.int64)
    head, part, feature = tl.program_id(1), tl.program_id(2), tl.arange(0, PADDED)[None, :]
    is_value, is_row = part >= 2, row < stride - 1
    is_feature = feature < tl.where(is_value, VALUE, KEY)
    inside = is_row & is_feature
    channel = tl.where(is_value, 2 * KEY + (part - 2) * VALUE, part * KEY) + feature
    of_value = 2 * HEADS * KEY + (head * GROUP + part - 2) * VALUE
    column = tl.where(is_value, of_value, (part * HEADS + head) * KEY) + feature
    source = tl.load(table + row, is_row, 0)
    target = tl.load(table + stride + row, is_row, 0)
    offset = tl.load(table + 2 * stride + row, is_row, 0)
    history = states + (head * FLOATS + KEY * GROUP * VALUE + channel)
    total = tl.zeros((AT_ONCE, PADDED), tl.float32)
    for tap in tl.static_range(TAPS):
        is_new = offset >= TAPS - 1 - tap
        new = tl.load(x + (row - (TAPS - 1 - tap)) * ROW + column, inside & is_new, 0.0)
        place = source * (HEADS * FLOATS) + (offset + tap) * CHANNELS
        value = new.to(tl.float32) + tl.load(history + place, inside & ~is_new, 0.0)
        total += value * tl.load(
            weights + (head * TAPS + tap) * CHANNELS + channel, is_feature, 0.0
        )
        if tap > 0:
            place = target * (HEADS * FLOATS) + (tap - 1) * CHANNELS
            tl.store(history + place, value, inside & (target != unread))
    total *= tl.sigmoid(total)
    length = (tl.sum(total * total, 1)[:, None] + eps) * tl.where(part == 0, KEY, 1)
    total = tl.where(is_value, total, total * tl.rsqrt(length))
    tl.store(mixed + (row * HEADS + head) * CHANNELS + channel, total, inside)


@triton.jit(do_not_specialize=["stride", "unread"])
def _recur(
    x: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    states: tl.tensor,
    mixed: tl.tensor,
    table: tl.tensor,
    stride: tl.tensor,
    unread: tl.tensor,
    ROW: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    FLOATS: tl.constexpr,
    PADDED: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    head, feature = tl.program_id(1), tl.arange(0, PADDED)
    column = tl.program_id(2) * AT_ONCE + tl.arange(0, AT_ONCE)
    is_feature, is_column = feature < KEY, column < GROUP * VALUE
    inside = is_feature[:, None] & is_column[None, :]
    own = head * GROUP + column // VALUE
    rate, bias = tl.load(rates + own, is_column, 0.0), tl.load(biases + own, is_column, 0.0)
    row = tl.load(table + 3 * stride + tl.program_id(0))
    end = tl.load(table + 3 * stride + tl.program_id(0) + 1)
    cells = states + (head * FLOATS + feature[:, None] * (GROUP * VALUE) + column[None, :])
    state = tl.load(cells + tl.load(table + row) * (HEADS * FLOATS), inside, 0.0)
    while row < end:
        own_row = mixed + (row * HEADS + head) * (2 * KEY + GROUP * VALUE)
        query = tl.load(own_row + feature, is_feature, 0.0)[:, None]
        key = tl.load(own_row + KEY + feature, is_feature, 0.0)[:, None]
        value = tl.load(own_row + 2 * KEY + column, is_column, 0.0)
        decays = x + (row + 1) * ROW - HEADS * GROUP + own
        strength = tl.sigmoid(tl.load(decays - HEADS * GROUP, is_column, 0.0).to(tl.float32))
        time = tl.load(decays, is_column, 0.0).to(tl.float32) + bias
        softplus = tl.maximum(time, 0.0) + tl.log(1 + tl.exp(-tl.abs(time)))
        state *= tl.exp(rate * softplus)[None, :]
        state += key * (strength * (value - tl.sum(state * key, 0)))[None, :]
        # Several warps may hold a value, and all must have read it before one overwrites it.
        tl.debug_barrier()
        tl.store(own_row + 2 * KEY + column, tl.sum(state * query, 0), is_column)
        target = tl.load(table + stride + row)
        if target != unread:
            tl.store(cells + target * (HEADS * FLOATS), state, inside)
        row += 1


@triton.jit(do_not_specialize=["count"])
def _normalize_and_gate(
    x: tl.tensor,
    norm: tl.tensor,
    mixed: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    ROW: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    index = (tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]).to(tl.int64)
    feature = tl.arange(0, PADDED)[None, :]
    inside = (index < count) & (feature < VALUE)
    result = tl.load(mixed + index * VALUE + (index // GROUP + 1) * 2 * KEY + feature, inside, 0.0)
    row, head = index // (HEADS * GROUP), index % (HEADS * GROUP)
    gates = x + row * ROW + HEADS * (2 * KEY + GROUP * VALUE) + head * VALUE
    gate = tl.load(gates + feature, inside, 0.0).to(tl.float32)
    result *= tl.rsqrt(tl.sum(result * result, 1)[:, None] / VALUE + eps)
    result *= tl.load(norm + feature, feature < VALUE, 0.0) * gate * tl.sigmoid(gate)
    tl.store(out + index * VALUE + feature, result, inside)


@triton.jit
def _gate(x: tl.tensor, gates: tl.tensor, WIDTH: tl.constexpr, AT_ONCE: tl.constexpr) -> None:
    column = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    place, inside = tl.program_id(0) * WIDTH + column, column < WIDTH
    gate = tl.sigmoid(tl.load(gates + place, inside, 0.0).to(tl.float32))
    tl.store(x + place, tl.load(x + place, inside, 0.0).to(tl.float32) * gate, inside)
