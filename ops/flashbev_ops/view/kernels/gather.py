"""The view transform's forward kernel gathers image features into the grid."""

import triton
import triton.language as tl

from flashbev_ops.view.kernels.depth import depth_window, read_depth
from flashbev_ops.view.kernels.geometry import cameras_near, centre, nth_sighting, span, window
from flashbev_ops.view.kernels.tiles import locate_tile, pick, widened, zero_tile


@triton.jit
def _taps(sighting: tl.tuple, layout: tl.tuple, volume: tl.tuple, on_grid: tl.tensor) -> tl.tuple:
    """Return a 2 x 2 window's offset in the units of `layout` (-1 if unseen), and its four taps' weights."""
    H, W, steps = layout
    count, camera, u, v, distance = sighting
    column, left, right = window(u, W)
    row, top, bottom = window(v, H)
    if volume is not None:
        bins = depth_window(volume[2], distance, on_grid & (camera >= 0))
        next_row, next_column = tl.minimum(row + 1, H - 1), tl.minimum(column + 1, W - 1)
        upper = left * read_depth(volume, camera, row, column, bins)
        upper += right * read_depth(volume, camera, row, next_column, bins)
        lower = left * read_depth(volume, camera, next_row, column, bins)
        lower += right * read_depth(volume, camera, next_row, next_column, bins)
        weight = top * upper + bottom * lower
        top, bottom = top * weight, bottom * weight
    share = 1.0 / tl.maximum(count, 1)
    top, bottom = top * share, bottom * share
    offset = camera * steps[0] + row * steps[1] + column * steps[2]
    return tl.where(camera >= 0, offset, -1), top * left, top * right, bottom * left, bottom * right


@triton.jit
def _add_sample(
    tile: tl.tuple, maps: tl.tensor, strides: tl.tuple, taps: tl.tuple, height: tl.tensor,
    lane: tl.tensor, C: tl.constexpr, CHUNKS: tl.constexpr, LANES: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Add to `tile` the bilinear samples of one voxel per cell, which column `height` of `taps` describes."""
    UNIT, down, right = strides
    offset = pick(taps[0], height)
    seen, upper = offset >= 0, maps + tl.maximum(offset, 0).to(tl.int64) * UNIT + lane
    corners = upper, upper + right, upper + down, upper + down + right
    weights = pick(taps[1], height), pick(taps[2], height), pick(taps[3], height), pick(taps[4], height)
    added: tl.tuple = ()
    for chunk in tl.static_range(CHUNKS):
        total = tile[chunk]
        inside = None if C % (CHUNKS * LANES) == 0 else lane + chunk * LANES < C
        for corner in tl.static_range(4):
            total += widened(tl.load(corners[corner] + chunk * LANES, inside)) * weights[corner]
        added += (tl.where(seen, total, tile[chunk]),)
    return added


@triton.jit
def _store(
    tile: tl.tuple, partial: tl.tensor, out: tl.tensor, offset: tl.tensor, on_grid: tl.tensor,
    lane: tl.tensor, C: tl.constexpr, CHUNKS: tl.constexpr, LANES: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
    for chunk in tl.static_range(CHUNKS):
        result, inside = tile[chunk], on_grid & (lane + chunk * LANES < C)
        if ADD:
            result += tl.load(partial + offset + chunk * LANES, inside)
        tl.store(out + offset + chunk * LANES, result, inside)


@triton.jit
def gather_kernel(
    features: tl.tensor,  # (B, N, C, H, W), with contiguous channels
    projections: tl.tensor,  # (B, N, 3, 4)
    partial: tl.tensor,  # like `out`: the sum of the pyramid's earlier levels, if ADD
    out: tl.tensor,  # (B, Z, X, Y, C) if STACK, else (B, X, Y, C)
    depth: tl.tensor,  # (B, N, D, H, W) in any strides, or None
    stride_b: tl.tensor, stride_n: tl.tensor, stride_h: tl.tensor, STRIDE_W: tl.constexpr,
    H: tl.tensor, W: tl.tensor,
    depth_b: tl.tensor, depth_n: tl.tensor, depth_d: tl.tensor, depth_h: tl.tensor, depth_w: tl.tensor,
    D: tl.constexpr, NEAR: tl.constexpr, PER_METRE: tl.constexpr,
    N: tl.constexpr, C: tl.constexpr, MARGIN: tl.constexpr,
    X: tl.constexpr, Y: tl.constexpr, Z: tl.constexpr,
    LOW_X: tl.constexpr, LOW_Y: tl.constexpr, LOW_Z: tl.constexpr,
    CELL_X: tl.constexpr, CELL_Y: tl.constexpr, CELL_Z: tl.constexpr,
    BLOCK_N: tl.constexpr, TILE_C: tl.constexpr, TILE_X: tl.constexpr, TILE_Y: tl.constexpr,
    LANES: tl.constexpr, HEIGHTS: tl.constexpr, STACK: tl.constexpr, ADD: tl.constexpr,
    UNIT: tl.constexpr,  # Offsets are shuffled in this unit, so Triton still knows their alignment.
    NARROW: tl.constexpr,  # Whether 32 bits hold an offset in that unit, which saves a shuffle.
) -> None:  # fmt: skip
    """A program handles a tile of neighbouring BEV cells, whose taps mostly share pixels in the L1 cache.

    In round n, each voxel samples the nth camera that sees it. Most tiles need a single round.
    """
    CHUNKS: tl.constexpr = TILE_C // LANES
    sample, first_x, first_y, first_c = locate_tile(tl.program_id(0), X, Y, C, TILE_X, TILE_Y, TILE_C)
    cell = tl.arange(0, TILE_X * TILE_Y)[:, None]
    ix, iy = first_x + cell // TILE_Y, first_y + cell % TILE_Y
    x, y = centre(ix, LOW_X, CELL_X), centre(iy, LOW_Y, CELL_Y)
    lane = first_c + tl.arange(0, LANES)[None, :]
    offset = ((sample * (Z if STACK else 1) * X + ix) * Y + iy) * C + lane
    on_grid = (ix < X) & (iy < Y)

    matrices, maps = projections + sample * (N * 12), features + sample * stride_b
    view = (-MARGIN, W - 1.0 + MARGIN, H - 1.0 + MARGIN)
    box = (
        span(first_x, TILE_X, LOW_X, CELL_X),
        span(first_y, TILE_Y, LOW_Y, CELL_Y),
        span(0, Z, LOW_Z, CELL_Z),
    )
    cameras = cameras_near(matrices, box, view, N, BLOCK_N)
    OFFSET: tl.constexpr = tl.int32 if NARROW else tl.int64
    steps = (
        tl.cast(stride_n // UNIT, OFFSET),
        tl.cast(stride_h // UNIT, OFFSET),
        tl.cast(STRIDE_W // UNIT, OFFSET),
    )
    layout, strides = (H, W, steps), (UNIT, steps[1].to(tl.int64) * UNIT, STRIDE_W)
    volume = None
    if depth is not None:
        volume = depth + sample * depth_b, (depth_n, depth_d, depth_h, depth_w), (D, NEAR, PER_METRE)

    tile = zero_tile(TILE_X * TILE_Y, CHUNKS, LANES)
    for first_z in range(0, Z, HEIGHTS):
        iz = first_z + tl.arange(0, HEIGHTS)[None, :]
        z = centre(iz, LOW_Z, CELL_Z)
        sighting = nth_sighting(matrices, cameras, 0, x, y, z, view)
        first_taps, sightings = _taps(sighting, layout, volume, iz < Z), 1
        if cameras & (cameras - 1):  # Most tiles have one camera, and are spared the barrier.
            sightings = tl.max(sighting[0])
        heights = tl.minimum(Z - first_z, HEIGHTS)
        if STACK:
            for height in range(heights):
                tile = zero_tile(TILE_X * TILE_Y, CHUNKS, LANES)
                taps = first_taps
                for nth in range(sightings):
                    if nth > 0:
                        taps = _taps(
                            nth_sighting(matrices, cameras, nth, x, y, z, view), layout, volume, iz < Z
                        )
                    tile = _add_sample(tile, maps, strides, taps, height, lane, C, CHUNKS, LANES)
                layer = tl.cast(first_z + height, tl.int64) * (X * Y * C)
                _store(tile, partial, out, offset + layer, on_grid, lane, C, CHUNKS, LANES, ADD)
        else:
            taps = first_taps
            for nth in range(sightings):
                if nth > 0:
                    taps = _taps(nth_sighting(matrices, cameras, nth, x, y, z, view), layout, volume, iz < Z)
                for height in range(heights):
                    tile = _add_sample(tile, maps, strides, taps, height, lane, C, CHUNKS, LANES)
    if not STACK:
        _store(tile, partial, out, offset, on_grid, lane, C, CHUNKS, LANES, ADD)
