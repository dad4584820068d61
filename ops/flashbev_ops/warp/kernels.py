"""This Triton kernel warps images."""

import triton
import triton.language as tl


@triton.jit
def _axis(row: tl.tensor, x: tl.tensor, y: tl.tensor, size: tl.tensor) -> tl.tuple:
    """Apply a row of the matrix, and return the place, the filter's radius, its first pixel and the fade."""
    by_x, by_y = tl.load(row), tl.load(row + 1)
    place = by_x * x + by_y * y + tl.load(row + 2)
    radius = tl.maximum(tl.sqrt_rn(by_x * by_x + by_y * by_y), 1.0)
    fade = tl.clamp((tl.minimum(place, size - 1 - place) + 0.5) / radius + 0.5, 0.0, 1.0)
    return place, radius, tl.floor(place - radius).to(tl.int32) + 1, fade


@triton.jit
def _tap(axis: tl.tuple, step: tl.tensor, size: tl.tensor) -> tl.tuple:
    pixel = axis[2] + step
    weight = tl.maximum(1 - tl.abs(pixel - axis[0]) * (1 / axis[1]), 0.0)
    return tl.minimum(tl.maximum(pixel, 0), size - 1), tl.where((pixel >= 0) & (pixel < size), weight, 0.0)


@triton.jit(do_not_specialize=["H", "W", "HEIGHT", "WIDTH"])
def warp_kernel(
    images: tl.tensor,  # (N, 3, H, W)
    source_from_target: tl.tensor, colours: tl.tensor,  # (N, 2, 3) and (N, 3, 4)
    out: tl.tensor,  # (N, 3, HEIGHT, WIDTH)
    H: tl.tensor, W: tl.tensor, HEIGHT: tl.tensor, WIDTH: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    image = tl.program_id(1).to(tl.int64)
    pixel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, y = pixel % WIDTH, pixel // WIDTH
    across = _axis(source_from_target + image * 6, x, y, W)
    down = _axis(source_from_target + image * 6 + 3, x, y, H)
    planes = images + image * 3 * H * W
    red, green = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    blue, total = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for i in range(tl.ceil(2 * down[1]).to(tl.int32)):
        row, by_row = _tap(down, i, H)
        for j in range(tl.ceil(2 * across[1]).to(tl.int32)):
            column, by_column = _tap(across, j, W)
            source, weight = planes + (row * W + column), by_row * by_column
            red += weight * tl.load(source).to(tl.float32)
            green += weight * tl.load(source + H * W).to(tl.float32)
            blue += weight * tl.load(source + 2 * H * W).to(tl.float32)
            total += weight
    factor = across[3] * down[3] / tl.maximum(total, 1e-12)
    for plane in tl.static_range(3):
        mix = colours + image * 12 + plane * 4
        value = factor * (tl.load(mix) * red + tl.load(mix + 1) * green + tl.load(mix + 2) * blue)
        value = tl.clamp(value + tl.load(mix + 3) + 0.5, 0.0, 255.0).to(tl.uint8)
        tl.store(out + (image * 3 + plane) * HEIGHT * WIDTH + pixel, value, y < HEIGHT)
