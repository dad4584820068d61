"""This kernel copies features into channels-last layout, one tile per program."""

import triton
import triton.language as tl

from flashbev_ops.view.kernels.tiles import divide


@triton.jit
def channels_last_kernel(
    features: tl.tensor,  # (B, N, C, H, W) in any strides
    out: tl.tensor,  # (B, N, H, W, C)
    stride_b: tl.tensor, stride_n: tl.tensor, stride_c: tl.tensor, stride_h: tl.tensor, stride_w: tl.tensor,
    pixels: tl.tensor, W: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
    FLAT: tl.constexpr,  # whether image rows follow each other without a gap, which allows wide loads
) -> None:  # fmt: skip
    rest, block_c = divide(tl.program_id(0), (C + BLOCK_C - 1) // BLOCK_C)
    image, block_p = divide(rest, tl.cdiv(pixels, BLOCK_P))
    pixel = block_p * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]
    channel = block_c * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    inside = (pixel < pixels) & (channel < C)
    image, pixel = image.to(tl.int64), pixel.to(tl.int64)
    offset = pixel * stride_w if FLAT else pixel // W * stride_h + pixel % W * stride_w
    source = features + image // N * stride_b + image % N * stride_n + channel.to(tl.int64) * stride_c
    tl.store(out + (image * pixels + pixel) * C + channel, tl.load(source + offset, inside), inside)
