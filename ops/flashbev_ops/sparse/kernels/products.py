"""The matrix products of sparse convolution gather their rows as they go (implicit GEMM)."""

import triton
import triton.language as tl


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if PRECISION == "interpreted":  # The interpreter cannot multiply bfloat16.
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    elif PRECISION == "three passes":
        # A tensor core reads the leading 10 bits of each mantissa, so two more passes add what it missed. It
        # also truncates its sums, so they start afresh, with the small terms. Triton's "tf32x3" is slower.
        a_high = ((a.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
        b_high = (b.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
        part = tl.dot(a - a_high, b, input_precision="tf32")
        part = tl.dot(a_high, b - b_high, part, input_precision="tf32")
        return total + tl.dot(a_high, b, part, input_precision="tf32")
    else:
        return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def _gather(
    features: tl.tensor, source: tl.tensor, channel: tl.tensor, C: tl.constexpr, PARTS: tl.constexpr
) -> tl.tensor:
    """Return the channels of the rows `source`, with zeros where that is -1. A row has PARTS * C numbers."""
    rows = features + source[:, None].to(tl.int64) * (PARTS * C)
    return tl.load(rows + channel, (source[:, None] >= 0) & (channel < C), 0.0)


@triton.jit
def _either(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a | b


@triton.jit
def _lines_of(table: tl.tensor, row: tl.tensor, R: tl.tensor, TAPS: tl.constexpr) -> tl.tuple:
    """Return the rows' patterns, a bit for each line of taps that any row has, and the count of those."""
    pattern = tl.load(table + tl.full((), TAPS, tl.int64) * R + row, row < R, 0)
    lines = tl.reduce(pattern, 0, _either) & 0x7FFFFFFF
    return pattern, lines, tl.sum(lines >> tl.arange(0, 32) & 1)


@triton.jit
def _lowest_bit(bits: tl.tensor) -> tl.tensor:
    return ((bits & -bits).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127


@triton.jit
def _finish(
    total: tl.tensor, out: tl.tensor,
    bias: tl.tensor, mean: tl.tensor, variance: tl.tensor, scale: tl.tensor, shift: tl.tensor,
    residual: tl.tensor, row: tl.tensor, column: tl.tensor, pattern: tl.tensor, line_count: tl.tensor,
    R: tl.tensor, O: tl.constexpr, EPS: tl.constexpr, RELU: tl.constexpr,  # noqa: E741
) -> None:  # fmt: skip
    """Store `relu(norm(total + bias) + residual)`. A row of padding gets zeros, and an overflow NaNs."""
    if bias is not None:
        total += tl.load(bias + column, column < O, 0.0).to(tl.float32)
    # Without a branch on `line_count` the residual is loaded early, and its registers lower the occupancy.
    if mean is not None and line_count > 0:
        factor = tl.rsqrt(tl.load(variance + column, column < O, 1.0).to(tl.float32) + EPS)
        if scale is not None:
            factor *= tl.load(scale + column, column < O, 0.0).to(tl.float32)
        total = (total - tl.load(mean + column, column < O, 0.0).to(tl.float32)) * factor
        if shift is not None:
            total += tl.load(shift + column, column < O, 0.0).to(tl.float32)
    target, stored = row[:, None].to(tl.int64) * O + column, (row[:, None] < R) & (column < O)
    if residual is not None:
        total += tl.load(residual + target, stored, 0.0).to(tl.float32)
    if RELU:
        total = tl.maximum(total, 0.0, propagate_nan=tl.PropagateNan.ALL)
    total = tl.where(pattern[:, None] > 0, total, tl.where(pattern[:, None] < 0, float("nan"), 0.0))
    tl.store(out + target, total, stored)


@triton.jit(do_not_specialize=["R"])
def convolve_kernel(
    features: tl.tensor,  # (any, C), or its halves
    weight: tl.tensor,  # (O, TAPS, C), or its halves
    feature_scales: tl.tensor, weight_scales: tl.tensor,  # See `halves_kernel`. None without halves.
    table: tl.tensor,  # (TAPS + 1, R)
    out: tl.tensor,  # (R, O)
    bias: tl.tensor, mean: tl.tensor, variance: tl.tensor, scale: tl.tensor, shift: tl.tensor,  # (O,) or None
    residual: tl.tensor,  # (R, O) or None
    R: tl.tensor, C: tl.constexpr, O: tl.constexpr, TAPS: tl.constexpr, KX: tl.constexpr,  # noqa: E741
    EPS: tl.constexpr, RELU: tl.constexpr, MIRRORED: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_O: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """A program sums one tile of the result over those lines of taps that any of its rows has."""
    TILES: tl.constexpr = (O + BLOCK_O - 1) // BLOCK_O
    CHUNKS: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    STEPS: tl.constexpr = KX * CHUNKS  # For each line.
    PARTS: tl.constexpr = 1 if feature_scales is None else 2
    row = tl.program_id(0) // TILES * BLOCK_R + tl.arange(0, BLOCK_R)
    column = tl.program_id(0) % TILES * BLOCK_O + tl.arange(0, BLOCK_O)
    pattern, lines, line_count = _lines_of(table, row, R, TAPS)

    total = tl.zeros((BLOCK_R, BLOCK_O), tl.float32)
    # One flat loop without a branch, so that the compiler can prefetch across taps.
    for step in range(line_count * STEPS):
        tap = _lowest_bit(lines) * KX + step % STEPS // CHUNKS
        channel = step % CHUNKS * BLOCK_C + tl.arange(0, BLOCK_C)
        source = tl.load(table + tap.to(tl.int64) * R + row, row < R, -1)
        inputs, inside = _gather(features, source, channel, C, PARTS), (channel[:, None] < C) & (column < O)
        offset = (column * (PARTS * TAPS) + (TAPS - 1 - tap if MIRRORED else tap)) * C + channel[:, None]
        factors = tl.load(weight + offset, inside, 0.0)
        if feature_scales is None:
            total = _dot(inputs, factors, total, PRECISION)
        else:
            # The product of the low halves is below float32's rounding. As in `_dot`, each sum starts afresh.
            scales = tl.load(feature_scales + source, source >= 0, 0.0)
            part = tl.dot(_gather(features + C, source, channel, C, PARTS), factors)
            part = tl.dot(inputs, tl.load(weight + TAPS * C + offset, inside, 0.0), part)
            total += tl.dot(inputs, factors, part) * scales[:, None]
        lines = tl.where(step % STEPS == STEPS - 1, lines & (lines - 1), lines)

    if weight_scales is not None:
        total *= tl.load(weight_scales + column, column < O, 0.0)
    _finish(
        total, out, bias, mean, variance, scale, shift, residual,
        row, column, pattern, line_count, R, O, EPS, RELU,
    )  # fmt: skip


@triton.jit
def _sources(table: tl.tensor, lines: tl.tensor, row: tl.tensor, R: tl.tensor, KX: tl.constexpr) -> tl.tuple:
    """Return the input rows under each tap of the first of `lines`, or -1."""
    first = _lowest_bit(lines).to(tl.int64) * KX
    sources: tl.tuple = ()
    for n in tl.static_range(KX):
        sources += (tl.load(table + (first + n) * R + row, (row < R) & (lines != 0), -1),)
    return sources


@triton.jit
def _operand(
    values: tl.tensor, rows: tl.tensor, STRIDE: tl.constexpr, C: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    """Load C channels of the `rows` (1, N) as (K, N), with zeros where a row is -1.

    Four threads each load a quarter of them. The channels are then renumbered, so that this is just how a
    tensor core wants them spread. Both operands get the same order, so their product is unchanged.
    """
    N: tl.constexpr = rows.shape[1]
    WORD: tl.constexpr = 32 // values.dtype.element_ty.primitive_bitwidth  # The numbers in a register.
    channel = tl.max_contiguous(tl.arange(0, K), K // 4)[:, None]
    loaded = tl.load(values + channel + rows.to(tl.int64) * STRIDE, (rows >= 0) & (channel < C), 0.0)
    return loaded.reshape(4, K // 4 // WORD, WORD, N).permute(1, 0, 2, 3).reshape(K, N)


@triton.jit(do_not_specialize=["R"])
def narrow_convolve_kernel(
    features: tl.tensor, weight: tl.tensor, table: tl.tensor, out: tl.tensor,
    bias: tl.tensor, mean: tl.tensor, variance: tl.tensor, scale: tl.tensor, shift: tl.tensor,
    residual: tl.tensor,
    R: tl.tensor, C: tl.constexpr, O: tl.constexpr, TAPS: tl.constexpr, KX: tl.constexpr,  # noqa: E741
    EPS: tl.constexpr, RELU: tl.constexpr, MIRRORED: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_O: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """This is `convolve_kernel` for channels that fit one tile, with one warp for a program.

    Staging such short rows in shared memory would cost more than their products, so they go straight into
    registers, a line at a time. The result is summed transposed, which spares them a further move.
    """
    row, column = tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R), tl.arange(0, BLOCK_O)
    pattern, lines, line_count = _lines_of(table, row, R, TAPS)

    total = tl.zeros((BLOCK_O, BLOCK_R), tl.float32)
    outputs = tl.where(column < O, column, -1)[None, :]
    coming = _sources(table, lines, row, R, KX)
    for _ in range(line_count):
        first, sources = _lowest_bit(lines) * KX, coming
        lines &= lines - 1
        coming = _sources(table, lines, row, R, KX)  # They arrive during this line's products.
        inputs: tl.tuple = ()
        for n in tl.static_range(KX):
            inputs += (_operand(features, sources[n][None, :], C, C, BLOCK_C),)
        for n in tl.static_range(KX):
            tap = TAPS - 1 - first - n if MIRRORED else first + n
            factors = _operand(weight + tap * C, outputs, TAPS * C, C, BLOCK_C)
            total = _dot(factors.T, inputs[n], total, PRECISION)
    _finish(
        total.T, out, bias, mean, variance, scale, shift, residual,
        row, column, pattern, line_count, R, O, EPS, RELU,
    )  # fmt: skip


@triton.jit(do_not_specialize=["R", "SHARE"])
def weight_gradient_kernel(
    features: tl.tensor,  # (any, C)
    grad: tl.tensor,  # (R, O)
    table: tl.tensor,  # (TAPS + 1, R)
    partial: tl.tensor,  # (shares, O, TAPS, C) float32
    R: tl.tensor, SHARE: tl.tensor, C: tl.constexpr, O: tl.constexpr, TAPS: tl.constexpr,  # noqa: E741
    PRECISION: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_O: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """A program sums one tile of one tap's gradient over SHARE rows. No atomics are needed that way."""
    CHUNKS: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    tap, tile, share = tl.program_id(0) % TAPS, tl.program_id(0) // TAPS, tl.program_id(1)
    column = tile // CHUNKS * BLOCK_O + tl.arange(0, BLOCK_O)
    channel = tile % CHUNKS * BLOCK_C + tl.arange(0, BLOCK_C)

    total = tl.zeros((BLOCK_O, BLOCK_C), tl.float32)
    for start in range(0, tl.minimum(SHARE, R - share * SHARE), BLOCK_R):
        row = share * SHARE + start + tl.arange(0, BLOCK_R)
        source = tl.load(table + tap.to(tl.int64) * R + row, row < R, -1)
        used = (source[:, None] >= 0) & (column < O)
        outputs = tl.load(grad + row[:, None].to(tl.int64) * O + column, used, 0.0)
        total = _dot(tl.trans(outputs), _gather(features, source, channel, C, 1), total, PRECISION)
    target = ((share.to(tl.int64) * O + column[:, None]) * TAPS + tap) * C + channel
    tl.store(partial + target, total, (column[:, None] < O) & (channel < C))
