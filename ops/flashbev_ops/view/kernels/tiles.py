"""These Triton helpers divide the volume into tiles, one per program, and work on those tiles."""

import triton
import triton.language as tl


@triton.jit
def divide(index: tl.tensor, size: tl.constexpr) -> tl.tuple:
    return index // size, index % size


@triton.jit
def locate_tile(
    index: tl.tensor, X: tl.constexpr, Y: tl.constexpr, C: tl.constexpr,
    TILE_X: tl.constexpr, TILE_Y: tl.constexpr, TILE_C: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return a tile's sample, its first cell along x and along y, and its first channel."""
    TILES_X: tl.constexpr = (X + TILE_X - 1) // TILE_X
    rest, tile_y = divide(index, (Y + TILE_Y - 1) // TILE_Y)
    rest, turn = divide(rest, TILES_X)
    sample, tile_c = divide(rest, (C + TILE_C - 1) // TILE_C)
    # Go from the middle outwards, because the tiles near the cameras take longest and should start first.
    tile_x = TILES_X // 2 + tl.where(turn % 2 == 0, turn // 2, -1 - turn // 2)
    return sample.to(tl.int64), tile_x * TILE_X, tile_y * TILE_Y, tile_c * TILE_C


@triton.jit
def zero_tile(ROWS: tl.constexpr, CHUNKS: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    tile: tl.tuple = ()
    for _ in tl.static_range(CHUNKS):
        tile += (tl.full((ROWS, LANES), 0.0, tl.float32),)
    return tile


@triton.jit
def pick(table: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Broadcast one column (rows, 1) of a table to every thread of its row, with a warp shuffle.

    Call this before the loads that its result is combined with. Triton gives a sum the layout of whichever
    operand comes last, and only the loads' layout keeps the sum out of shared memory.
    """
    return tl.gather(table, tl.full((table.shape[0], 1), 0, tl.int32) + index, 1)


@triton.jit
def widened(values: tl.tensor) -> tl.tensor:
    """Convert to float32. For a pair of bfloat16, this takes two instructions, and a cast takes three."""
    if values.dtype == tl.bfloat16:
        return (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return values.to(tl.float32)
