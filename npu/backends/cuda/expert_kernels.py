"""The kernels of a mixture of experts. npu.backends.experts.operators defines what they do."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows"])
def route(
    logits: tl.tensor,
    weights: tl.tensor,
    experts: tl.tensor,
    rows: tl.tensor,
    ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    TOP_K: tl.constexpr,
    PADDED_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    expert, choice = tl.arange(0, PADDED)[None, :], tl.arange(0, PADDED_K)[None, :]
    source = logits + tl.minimum(row, rows - 1) * ROW + expert
    scores = tl.load(source, expert < EXPERTS, -float("inf")).to(tl.float32)
    shares = tl.exp(scores - tl.max(scores, 1)[:, None])
    # A row of NaN must still choose experts that exist.
    left = tl.where(expert < EXPERTS, tl.where(shares >= 0, shares, 0.0), -1.0)
    picked = tl.zeros((TILE_ROWS, PADDED_K), tl.int32)
    own = tl.zeros((TILE_ROWS, PADDED_K), tl.float32)
    for k in range(TOP_K):
        largest = tl.max(left, 1)[:, None]
        best = tl.min(tl.where(left == largest, expert, PADDED), 1)[:, None]
        picked, own = tl.where(choice == k, best, picked), tl.where(choice == k, largest, own)
        left = tl.where(expert == best, -1.0, left)
    total = tl.sum(own, 1) if RENORMALIZE else tl.sum(shares, 1)
    inside = (row < rows) & (choice < TOP_K)
    tl.store(weights + row * TOP_K + choice, own / total[:, None], inside)
    tl.store(experts + row * TOP_K + choice, picked, inside)


@triton.jit(do_not_specialize=["pairs"])
def sort(
    experts: tl.tensor,
    places: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    FIRST: tl.constexpr,
    END: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program for each expert, which reads all the pairs. No atomics, so the order repeats."""
    own, start = FIRST + tl.program_id(0), 0
    for first in range(0, pairs, TILE):
        pair = first + tl.arange(0, TILE)
        expert = tl.load(experts + pair, pair < pairs, END)
        start += tl.sum(((expert >= FIRST) & (expert < own)).to(tl.int32), 0)
    # The first program also marks the other ranks' pairs.
    end, marked = start, tl.where(own == FIRST, pairs, 0)
    for first in range(0, pairs, TILE):
        pair = first + tl.arange(0, TILE)
        expert = tl.load(experts + pair, pair < pairs, END)
        is_own = expert == own
        marks_foreign = ((expert < FIRST) | (expert >= END)) & (pair < marked)
        place = end - 1 + tl.cumsum(is_own.to(tl.int32), 0)
        tl.store(places + pair, tl.where(is_own, place, -1), is_own | marks_foreign)
        end += tl.sum(is_own.to(tl.int32), 0)
    tl.store(counts + tl.program_id(0), end - start)


@triton.jit(do_not_specialize=["pairs"])
def spread(
    x: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    pairs: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """Copies each pair's row to its place."""
    pair = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]).to(tl.int64)
    column = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    place = tl.load(places + pair, pair < pairs, -1).to(tl.int64)
    inside = (place >= 0) & (column < WIDTH)
    values = tl.load(x + pair // TOP_K * WIDTH + column, inside)
    tl.store(out + place * WIDTH + column, values, inside)


@triton.jit
def multiply(
    x: tl.tensor,
    counts: tl.tensor,
    matrix: tl.tensor,
    zeros: tl.tensor,  # [experts, groups, outputs] for weight-only levels, or None
    scales: tl.tensor,  # the same shape, or None for floats
    sum_bias: tl.tensor,  # or None
    steps: tl.tensor,  # or None
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    PER_BYTE: tl.constexpr,
    IN_FLOAT32: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,  # divides a group, if there are several
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    """Each expert's rows are cut into tiles. A program finds its tile from the counts."""
    index = tl.arange(0, PADDED)
    count = tl.load(counts + index, index < EXPERTS, 0).to(tl.int32)
    tiles = (count + TILE_ROWS - 1) // TILE_ROWS
    is_earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    if expert >= EXPERTS:
        return
    start = tl.sum(tl.where(is_earlier, count, 0), 0)
    end = start + tl.sum(tl.where(index == expert, count, 0), 0)
    start += (tl.program_id(0) - tl.sum(tl.where(is_earlier, tiles, 0), 0)) * TILE_ROWS
    row = (start + tl.arange(0, TILE_ROWS)[:, None]).to(tl.int64)
    target = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[None, :]
    output = tl.minimum(target, OUTPUTS - 1)
    matrix += (expert.to(tl.int64) * OUTPUTS + output) * (INPUTS // PER_BYTE)

    is_w8a8: tl.constexpr = scales is not None and zeros is None
    sums = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.int32 if is_w8a8 else tl.float32)
    for first in range(0, INPUTS, TILE_INPUTS):
        column = first + tl.arange(0, TILE_INPUTS)
        inputs = tl.load(
            x + row * INPUTS + column[None, :], (row < end) & (column[None, :] < INPUTS), 0
        )
        byte = first // PER_BYTE + tl.arange(0, TILE_INPUTS // PER_BYTE)[:, None]
        tile = tl.load(matrix + byte, byte < INPUTS // PER_BYTE, 0)
        if PER_BYTE == 2:
            both = tl.permute(tl.join(tile & 15, tile >> 4), (0, 2, 1))
            tile = tl.reshape(both, (TILE_INPUTS, TILE_OUTPUTS))
        if IN_FLOAT32:
            inputs = inputs.to(tl.float32)
        if zeros is not None:
            # A centred level is exact in 16 bits, so only the sums are scaled.
            entry = (expert * GROUPS + first // (INPUTS // GROUPS)) * OUTPUTS + output
            centred = (tile.to(tl.float32) - tl.load(zeros + entry).to(tl.float32)).to(inputs.dtype)
            sums += tl.dot(inputs, centred, input_precision="ieee") * tl.load(scales + entry)
        elif is_w8a8 and not IN_FLOAT32:
            sums += tl.dot(inputs, tile, out_dtype=tl.int32)
        else:
            sums += tl.dot(inputs, tile.to(inputs.dtype), input_precision="ieee").to(sums.dtype)

    if sum_bias is not None:
        sums += tl.load(sum_bias + expert * OUTPUTS + output)
    y = sums.to(tl.float32)
    if steps is not None:
        y *= tl.load(steps + row, row < end, 0.0)
    if is_w8a8:
        y *= tl.load(scales + expert * OUTPUTS + output)
    tl.store(out + row * OUTPUTS + target, y, (row < end) & (target < OUTPUTS))


@triton.jit(do_not_specialize=["rows"])
def combine(
    results: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,  # or None
    out: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]).to(tl.int64)
    column = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for k in range(TOP_K):
        place = tl.load(places + row * TOP_K + k, row < rows, -1).to(tl.int64)
        result = tl.load(results + place * WIDTH + column, inside & (place >= 0), 0.0)
        total += result.to(tl.float32) * tl.load(weights + row * TOP_K + k, row < rows, 0.0)
    if shared is not None:
        total += tl.load(shared + row * WIDTH + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, total, inside)
