"""A float32 splits into two float16 halves, whose products a tensor core makes twice as fast as TF32's.

The halves' sum has 22 bits of the number. float16 has a narrow range, so each row is first scaled by the
power of two that brings its largest number to between 2**14 and 2**15.
"""

import triton
import triton.language as tl


@triton.jit
def _split_rows(
    values: tl.tensor, halves: tl.tensor, scales: tl.tensor, first: tl.tensor, R: tl.tensor,
    C: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    row, lane = first.to(tl.int64) + tl.arange(0, BLOCK_R)[:, None], tl.arange(0, BLOCK_C)[None, :]
    largest = tl.zeros((BLOCK_R, BLOCK_C), tl.float32)
    for start in range(0, C, BLOCK_C):
        value = tl.load(values + row * C + start + lane, (row < R) & (start + lane < C), 0.0)
        largest = tl.maximum(largest, tl.abs(value))
    # The clamp keeps both the factor and its inverse normal numbers.
    exponent = tl.minimum(tl.maximum(tl.max(largest, 1)[:, None].to(tl.int32, bitcast=True) >> 23, 15), 254)
    factor = ((268 - exponent) << 23).to(tl.float32, bitcast=True)
    tl.store(scales + row, ((exponent - 14) << 23).to(tl.float32, bitcast=True), row < R)
    for start in range(0, C, BLOCK_C):
        inside, target = (row < R) & (start + lane < C), halves + row * (2 * C) + start + lane
        value = tl.load(values + row * C + start + lane, inside, 0.0) * factor
        high = value.to(tl.float16)
        tl.store(target, high, inside)
        tl.store(target + C, value - high.to(tl.float32), inside)


@triton.jit(do_not_specialize=["R"])
def halves_kernel(
    features: tl.tensor, weight: tl.tensor,  # (R, C) and (O, LENGTH) float32
    feature_halves: tl.tensor, weight_halves: tl.tensor,  # (R, 2, C) and (O, 2, LENGTH) float16: high, low
    feature_scales: tl.tensor, weight_scales: tl.tensor,  # (R,) and (O,): what undoes each row's scaling
    R: tl.tensor, C: tl.constexpr, O: tl.constexpr, LENGTH: tl.constexpr,  # noqa: E741
    BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """The first O programs split one row of the weight each, and the others a block of the features."""
    program = tl.program_id(0)
    if program < O:
        _split_rows(weight, weight_halves, weight_scales, program, O, LENGTH, 1, BLOCK_R * BLOCK_C)
    else:
        _split_rows(features, feature_halves, feature_scales, (program - O) * BLOCK_R, R, C, BLOCK_R, BLOCK_C)
