"""The kernels of a Linear. Weights are [outputs, inputs]: floats, or a SortedMatrix's levels.

4-bit levels lie two to a byte. Each 16 bytes hold 32 inputs: the first 16 in their low halves, and
the next 16 in their high halves. So one load of weights meets two unbroken runs of activations.
"""

import triton
import triton.language as tl


@triton.jit
def _centred(levels: tl.tensor, zeros: tl.tensor) -> tl.tensor:
    """`levels - zeros` as float32. A card converts integers slower than its memory delivers them,
    so each byte is made the mantissa of 2**23 instead."""
    raised = (levels.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
    return raised - (zeros.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def _half(levels: tl.tensor, HALF: tl.constexpr, PER_BYTE: tl.constexpr) -> tl.tensor:
    if PER_BYTE == 2:
        levels = (levels >> (4 * HALF)) & 15
    return levels


@triton.jit
def _input_of(byte: tl.tensor, HALF: tl.constexpr, PER_BYTE: tl.constexpr) -> tl.tensor:
    """The input whose level is in one half of a row's `byte`."""
    if PER_BYTE == 2:
        byte = byte // 16 * 32 + 16 * HALF + byte % 16
    return byte


@triton.jit
def _activate(y: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "swiglu":
        y = y * tl.sigmoid(y) * up
    elif ACTIVATION == "gelu":
        y = y * tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))
    return y


@triton.jit
def _inputs(x: tl.tensor, gamma: tl.tensor, column: tl.tensor, INPUTS: tl.constexpr) -> tl.tensor:
    inputs = tl.load(x + column, column < INPUTS, 0.0).to(tl.float32)
    if gamma is not None:
        inputs *= tl.load(gamma + column, column < INPUTS, 0.0).to(tl.float32)
    return inputs


@triton.jit
def _run_sums(
    inputs: tl.tensor,
    later: tl.tensor,  # the inputs of the high halves, if levels have 4 bits
    weight: tl.tensor,
    zeros: tl.tensor,
    scales: tl.tensor,  # or None
    output: tl.tensor,
    first: tl.tensor,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    PER_BYTE: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """[outputs, runs] of the runs of weights that begin at `first`. A run is one thread's load."""
    column = first[:, :, None] + tl.arange(0, RUN)[None, None, :]
    place = output.to(tl.int64)[:, :, None] * WIDTH + column
    tile = tl.load(weight + place, column < WIDTH, 0, eviction_policy="evict_first")
    if scales is None:
        sums = tl.sum(inputs * tile.to(tl.float32), 2)
    else:
        group = output * tl.cdiv(INPUTS, GROUP) + tl.minimum(first * PER_BYTE, INPUTS - 1) // GROUP
        zero = tl.load(zeros + group[:, :, None])
        terms = inputs * _centred(_half(tile, 0, PER_BYTE), zero)
        if PER_BYTE == 2:
            terms += later * _centred(_half(tile, 1, PER_BYTE), zero)
        sums = tl.sum(terms, 2) * tl.load(scales + group)
    return sums


@triton.jit(do_not_specialize=["out", "rows"])
def one_row(
    x: tl.tensor,
    gamma: tl.tensor,  # or None
    weight: tl.tensor,
    zeros: tl.tensor,
    scales: tl.tensor,  # or None
    bias: tl.tensor,  # or None
    out: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,  # of a row of `weight`
    PER_BYTE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    RESIDUAL: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,  # divides GROUP
    TILE_RUNS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    """A row's whole Linear in one pass over the weights. RMSNorm's factor scales the sums."""
    row = tl.program_id(0) % rows
    x, out = x + row * INPUTS, out + row * OUTPUTS
    target = tl.program_id(0) // rows * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    own = tl.minimum(target, OUTPUTS - 1)
    sums = tl.zeros((TILE_OUTPUTS, TILE_RUNS), tl.float32)
    ups = tl.zeros((TILE_OUTPUTS, TILE_RUNS), tl.float32)
    for step in range(tl.cdiv(WIDTH, TILE_RUNS * RUN)):
        first = (step * TILE_RUNS + tl.arange(0, TILE_RUNS)[None, :]) * RUN
        column = first[:, :, None] * PER_BYTE + tl.arange(0, RUN)[None, None, :]
        inputs = _inputs(x, gamma, column, INPUTS)
        later = inputs
        if PER_BYTE == 2:
            later = _inputs(x, gamma, column + RUN, INPUTS)
        gate = own[:, None]
        sums += _run_sums(
            inputs, later, weight, zeros, scales, gate, first, INPUTS, WIDTH, PER_BYTE, GROUP, RUN
        )
        if ACTIVATION == "swiglu":
            other = gate + OUTPUTS
            ups += _run_sums(
                inputs,
                later,
                weight,
                zeros,
                scales,
                other,
                first,
                INPUTS,
                WIDTH,
                PER_BYTE,
                GROUP,
                RUN,
            )

    y, up = tl.sum(sums, 1), tl.sum(ups, 1)
    if gamma is not None:
        squares = tl.zeros((1024,), tl.float32)
        for start in range(0, INPUTS, 1024):
            feature = start + tl.arange(0, 1024)
            values = tl.load(x + feature, feature < INPUTS, 0.0).to(tl.float32)
            squares += values * values
        factor = tl.rsqrt(tl.sum(squares, 0) / INPUTS + eps)
        y, up = y * factor, up * factor
    if bias is not None:
        y += tl.load(bias + own).to(tl.float32)
        if ACTIVATION == "swiglu":
            up += tl.load(bias + OUTPUTS + own).to(tl.float32)
    y = _activate(y, up, ACTIVATION)
    if RESIDUAL:
        y += tl.load(out + target, target < OUTPUTS, 0.0).to(tl.float32)
    tl.store(out + target, y, target < OUTPUTS)


@triton.jit(do_not_specialize=["rows"])
def few_rows(
    x: tl.tensor,
    levels: tl.tensor,
    zeros: tl.tensor,
    scales: tl.tensor,
    sums: tl.tensor,  # float32 [splits, rows, ROW]
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    BYTES: tl.constexpr,
    PER_BYTE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROW: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    """A centred level is exact in 16 bits, so only the sums are scaled, in float32."""
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    target = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[None, :]
    output, split = tl.minimum(target, OUTPUTS - 1), tl.program_id(2)
    span = tl.cdiv(GROUPS, tl.num_programs(2))
    y = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
    for step in range(split * span, tl.minimum((split + 1) * span, GROUPS)):
        byte = step * (GROUP // PER_BYTE) + tl.arange(0, GROUP // PER_BYTE)
        place, group = output.to(tl.int64) * BYTES + byte[:, None], output * GROUPS + step
        tile, zero = tl.load(levels + place, byte[:, None] < BYTES, 0), tl.load(zeros + group)
        product = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
        for half in tl.static_range(PER_BYTE):
            column = _input_of(byte, half, PER_BYTE)[None, :]
            inputs = tl.load(x + row * INPUTS + column, (row < rows) & (column < INPUTS), 0.0)
            centred = _centred(_half(tile, half, PER_BYTE), zero).to(inputs.dtype)
            product = tl.dot(inputs, centred, product, input_precision="ieee")
        y += product * tl.load(scales + group)
    tl.store(sums + (split * rows + row) * ROW + target, y, (row < rows) & (target < OUTPUTS))


@triton.jit(do_not_specialize=["first", "count"])
def widen(
    levels: tl.tensor,
    zeros: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    INPUTS: tl.constexpr,
    BYTES: tl.constexpr,
    PER_BYTE: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    """The weights of `count` outputs from `first` on, as floats."""
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    target = tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[:, None, None]
    group = tl.program_id(1) * TILE_GROUPS + tl.arange(0, TILE_GROUPS)[None, :, None]
    byte = group * (GROUP // PER_BYTE) + tl.arange(0, GROUP // PER_BYTE)[None, None, :]
    output = first + tl.minimum(target, count - 1)
    tile = tl.load(levels + output.to(tl.int64) * BYTES + byte, byte < BYTES, 0)
    entry = output * GROUPS + tl.minimum(group, GROUPS - 1)
    zero, scale = tl.load(zeros + entry), tl.load(scales + entry)
    for half in tl.static_range(PER_BYTE):
        column = _input_of(byte, half, PER_BYTE)
        weights = _centred(_half(tile, half, PER_BYTE), zero) * scale
        tl.store(out + target * INPUTS + column, weights, (target < count) & (column < INPUTS))


@triton.jit(do_not_specialize=["rows", "splits"])
def finish(
    sums: tl.tensor,  # [splits, rows, ROW]
    bias: tl.tensor,  # or None
    out: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    RESIDUAL: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    """What follows the product. The splits are added in order, so a result can be repeated."""
    ROW: tl.constexpr = 2 * OUTPUTS if ACTIVATION == "swiglu" else OUTPUTS
    row = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]).to(tl.int64)
    output = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[None, :]
    inside = (row < rows) & (output < OUTPUTS)
    y = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
    up = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
    for split in range(splits):
        source = sums + (split * rows + row) * ROW + output
        y += tl.load(source, inside, 0.0).to(tl.float32)
        if ACTIVATION == "swiglu":
            up += tl.load(source + OUTPUTS, inside, 0.0).to(tl.float32)
    y, up = y * scale, up * scale
    if bias is not None:
        y += tl.load(bias + output, output < OUTPUTS, 0.0).to(tl.float32)
        if ACTIVATION == "swiglu":
            up += tl.load(bias + OUTPUTS + output, output < OUTPUTS, 0.0).to(tl.float32)
    y = _activate(y, up, ACTIVATION)
    if RESIDUAL:
        y += tl.load(out + row * OUTPUTS + output, inside, 0.0).to(tl.float32)
    tl.store(out + row * OUTPUTS + output, y, inside)
