"""This Triton kernel evaluates all of a head's pointwise branches in one launch."""

import triton
import triton.language as tl

from flashbev_ops.columns import run_bounds


@triton.jit
def _split(value: tl.tensor) -> tl.tuple:
    """Split a float32 value into the nearest TF32 number and the remainder."""
    high = ((value.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return high, value - high


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Multiply in three TF32 passes with one accumulator. Triton's "tf32x3" keeps two, and is 25% slower."""
    b_high, b_low = _split(b)
    if a.dtype.primitive_bitwidth > 16:
        a_high, a_low = _split(a.to(tl.float32))
        total = tl.dot(a_low, b_high, total, input_precision="tf32")
    else:  # TF32 holds a half-precision number exactly.
        a_high = a.to(tl.float32)
    total = tl.dot(a_high, b_low, total, input_precision="tf32")
    return tl.dot(a_high, b_high, total, input_precision="tf32")


@triton.jit(do_not_specialize=["R", "K"])
def branch_kernel(
    rows: tl.tensor,  # (B, R, C)
    selected: tl.tensor,  # (B, G, K), or None, and then K is R
    hidden: tl.tensor, scale: tl.tensor, shift: tl.tensor, mean: tl.tensor, variance: tl.tensor,
    output: tl.tensor, bias: tl.tensor,  # the fields of BranchWeights
    out: tl.tensor,  # (B, G, K, OUTPUTS)
    R: tl.tensor, K: tl.tensor,
    C: tl.constexpr, H: tl.constexpr, G: tl.constexpr, EPS: tl.constexpr,
    BRANCHES: tl.constexpr, WIDTHS: tl.constexpr, OUTPUTS: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_H: tl.constexpr,
) -> None:  # fmt: skip
    """A program runs one branch on a block of cells, and keeps the hidden activations in registers."""
    branch, rest = tl.program_id(0) % (G * BRANCHES), tl.program_id(0) // (G * BRANCHES)
    group, sample = branch // BRANCHES, (rest // tl.cdiv(K, BLOCK_R)).to(tl.int64)
    rank = rest % tl.cdiv(K, BLOCK_R) * BLOCK_R + tl.arange(0, BLOCK_R)
    slot = (sample * G + group) * K + rank
    row = rank if selected is None else tl.load(selected + slot, rank < K, -1)
    used = (row >= 0) & (row < R)
    start, stop = run_bounds(WIDTHS, OUTPUTS, branch % BRANCHES)

    unit = tl.arange(0, BLOCK_H)
    values = tl.zeros((BLOCK_R, BLOCK_H), tl.float32)
    # Most of `selected` is usually padding, so skip the product for a block that holds nothing else.
    channels = C if selected is None else tl.where(tl.max(used.to(tl.int32)) > 0, C, 0)
    for first in range(0, channels, BLOCK_C):
        channel = first + tl.arange(0, BLOCK_C)
        inputs = tl.load(rows + (sample * R + row[:, None]) * C + channel, used[:, None] & (channel < C), 0.0)
        weight = tl.load(
            hidden + (branch * H + unit) * C + channel[:, None], (unit < H) & (channel[:, None] < C), 0.0
        )
        values = _dot(inputs, weight.to(tl.float32), values)

    norm, inside = branch * H + unit, unit < H
    factor = tl.load(scale + norm, inside, 0.0) / tl.sqrt(
        tl.load(variance + norm, inside, 1.0).to(tl.float32) + EPS
    )
    values = tl.fma(
        values, factor, tl.load(shift + norm, inside, 0.0) - tl.load(mean + norm, inside, 0.0) * factor
    )
    values = tl.maximum(values, 0.0, propagate_nan=tl.PropagateNan.ALL)
    for column in range(start, stop):
        own = group * OUTPUTS + column
        result = tl.sum(values * tl.load(output + own * H + unit, inside, 0.0), 1) + tl.load(bias + own)
        tl.store(out + slot * OUTPUTS + column, tl.where(used, result, 0.0), rank < K)
