"""One Triton kernel doubles a map, and halves its gradient."""

import triton
import triton.language as tl


@triton.jit
def _tap(index: tl.tensor, size: tl.tensor, TAP: tl.constexpr, HALVES: tl.constexpr) -> tl.tuple:
    """Return the source's index and the weight of one tap along an axis. The border's pixels repeat."""
    if HALVES:
        source = 2 * index - 1 + TAP
        weight = 0.25 if TAP % 3 == 0 else 0.75
    else:
        source = (index + 1) // 2 - 1 + TAP
        weight = tl.where(index % 2 == TAP, 0.25, 0.75)
    return tl.minimum(tl.maximum(source, 0), size - 1).to(tl.int64), weight


@triton.jit(do_not_specialize=["PIXELS", "H", "W"])
def doubling_kernel(
    maps: tl.tensor,  # (B, H, W, C), with contiguous channels
    out: tl.tensor,  # (B, H / 2, W / 2, C) if HALVES, else (B, 2H, 2W, C); PIXELS of C in all
    PIXELS: tl.tensor, H: tl.tensor, W: tl.tensor,
    C: tl.tensor, stride_b: tl.tensor, stride_h: tl.tensor, stride_w: tl.tensor,
    HALVES: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    TAPS: tl.constexpr = 4 if HALVES else 2
    height, width = (H // 2, W // 2) if HALVES else (2 * H, 2 * W)
    parts = tl.cdiv(C, BLOCK_C)
    pixel = tl.program_id(0) // parts * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]
    channel = tl.program_id(0) % parts * BLOCK_C + tl.arange(0, BLOCK_C)
    exists = (pixel < PIXELS) & (channel < C)
    own = maps + (pixel // (height * width)).to(tl.int64) * stride_b + channel
    total = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for down in tl.static_range(TAPS):
        row, by_row = _tap(pixel // width % height, H, down, HALVES)
        for across in tl.static_range(TAPS):
            column, by_column = _tap(pixel % width, W, across, HALVES)
            value = tl.load(own + row * stride_h + column * stride_w, exists, 0.0)
            total += (by_row * by_column) * value.to(tl.float32)
    tl.store(out + pixel.to(tl.int64) * C + channel, total, exists)
