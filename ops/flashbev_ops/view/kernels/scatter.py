"""The view transform's backward kernel scatters the grid's gradient onto the features and depths.

A program is one warp. Each of its threads holds the geometry of one cell, and a few channels of four sums.
The sums are "slots", one for each parity of a pixel's (row, column), so a sample has one tap in each.
"""

import triton
import triton.language as tl

from flashbev_ops.view.kernels.depth import add_to_depth, depth_window, read_depth
from flashbev_ops.view.kernels.geometry import (
    cameras_near,
    centre,
    first_camera,
    load_matrix,
    nth_sighting,
    project,
    span,
)
from flashbev_ops.view.kernels.tiles import divide, locate_tile


@triton.jit
def _at(table: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Broadcast one cell's entry (1,) to all threads, with a warp shuffle."""
    return tl.gather(table, tl.full((1,), 0, tl.int32) + step, 0)


@triton.jit
def _walk_order(u: tl.tensor, v: tl.tensor, seen: tl.tensor, cell: tl.tensor) -> tl.tensor:
    """Order the cells by pixel, going down one image column and up the next, with unseen cells last."""
    column, row = tl.floor(tl.where(seen, u, 0.0)).to(tl.int32), tl.floor(tl.where(seen, v, 0.0)).to(tl.int32)
    # Coordinates wrap at 2048. A collision only merges fewer atomics, and the result stays correct.
    key = (((column + 1) & 2047) << 19) | ((((row + 1) ^ -(column & 1)) & 2047) << 8)
    return tl.sort(tl.where(seen, key, 1 << 30) | cell) & 255


@triton.jit
def _tap(position: tl.tensor, parity: tl.constexpr, size: tl.tensor) -> tl.tuple:
    """Return the even or odd one of a position's two pixels, its weight, and whether it is inside the map."""
    low = tl.floor(position).to(tl.int32)
    index = low + ((low ^ parity) & 1)
    return index, 1.0 - tl.abs(position - index.to(tl.float32)), (index >= 0) & (index < size)


@triton.jit
def _slot_taps(u: tl.tensor, v: tl.tensor, seen: tl.tensor, H: tl.tensor, W: tl.tensor) -> tl.tuple:
    """Return for each slot the samples' pixel (-1 if none), and its weight, row and column."""
    taps: tl.tuple = ()
    for slot in tl.static_range(4):
        column, column_weight, column_inside = _tap(tl.where(seen, u, 0.0), slot % 2, W)
        row, row_weight, row_inside = _tap(tl.where(seen, v, 0.0), slot // 2, H)
        pixel = tl.where(seen & column_inside & row_inside, row * W + column, -1)
        taps += ((pixel, column_weight * row_weight, row, column),)
    return taps


@triton.jit
def _on_map(bins: tl.tuple, pixel: tl.tensor) -> tl.tuple:
    """Return the result of `depth_window` for the taps that have a pixel."""
    return bins[0], bins[1], bins[2], bins[3] & (pixel >= 0)


@triton.jit
def _run_ends(pixel: tl.tensor, cell: tl.tensor) -> tl.tensor:
    """Return a bit for each step after which a slot's pixel changes. As a scalar, it can steer a branch."""
    LAST: tl.constexpr = cell.shape[0] - 1
    ends = (pixel != tl.gather(pixel, tl.minimum(cell + 1, LAST), 0)) | (cell == LAST)
    return tl.sum(ends.to(tl.int32) << cell)


@triton.jit
def _load_row(source: tl.tensor, has_lane: tl.tensor) -> tl.tensor:
    return (tl.load(source) if has_lane is None else tl.load(source, has_lane, 0.0)).to(tl.float32)


@triton.jit
def _add_to_slot(
    total: tl.tensor, term: tl.tensor, image: tl.tensor, pixels: tl.tensor, ends: tl.tensor, step: tl.tensor,
    has_lane: tl.tensor, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the slot's new sum. At the end of a run that is zero, since the run's sum goes to its pixel."""
    total += term
    if (ends >> step) & 1:
        # The sum spells the broadcast out, since Triton's interpreter misreads an atomic's broadcast mask.
        pixel = _at(pixels, step) + tl.zeros(total.shape, tl.int32)
        due = pixel >= 0 if has_lane is None else (pixel >= 0) & has_lane
        tl.atomic_add(image + pixel.to(tl.int64) * C, total.to(image.dtype.element_ty), due, sem="relaxed")
        total = tl.zeros_like(total)
    return total


@triton.jit
def _sample_product(
    value: tl.tensor, maps: tl.tensor, stride: tl.tensor, taps: tl.tuple, step: tl.tensor, has_lane: tl.tensor
) -> tl.tensor:
    """Return the dot product of a voxel's gradient with its unweighted sample."""
    sample = tl.zeros_like(value)
    for slot in tl.static_range(4):
        pixel, weight = _at(taps[slot][0], step), _at(taps[slot][1], step)
        inside = pixel >= 0 if has_lane is None else (pixel >= 0) & has_lane
        sample += weight * tl.load(maps + pixel.to(tl.int64) * stride, inside, 0.0).to(tl.float32)
    return tl.sum(value * sample)


@triton.jit
def scatter_kernel(
    grad: tl.tensor,  # (B, Z, X, Y, C) in any strides; 0 along Z for a sum over height
    projections: tl.tensor,  # (B, N, 3, 4)
    scales: tl.tensor,  # (B, C), or (B, N, C) with `depth`: from gradient to fixed point. None for floats.
    out: tl.tensor,  # (B, N, H, W, C), zeroed: float32, or int64 with `scales`. None if it is not wanted.
    depth: tl.tensor,  # (B, N, D, H, W) in any strides, or None
    features: tl.tensor,  # (B, N, H * W, C) with contiguous channels, for `depth_out`
    depth_scales: tl.tensor,  # (B, N): like `scales`, for `depth_out`
    depth_out: tl.tensor,  # (B, N, D, H, W): like `out`, for the gradient of `depth`
    stride_b: tl.tensor, stride_z: tl.tensor, stride_x: tl.tensor, stride_y: tl.tensor, stride_c: tl.tensor,
    H: tl.tensor, W: tl.tensor,
    features_b: tl.tensor, features_n: tl.tensor, features_p: tl.tensor,
    depth_b: tl.tensor, depth_n: tl.tensor, depth_d: tl.tensor, depth_h: tl.tensor, depth_w: tl.tensor,
    D: tl.constexpr, NEAR: tl.constexpr, PER_METRE: tl.constexpr,
    N: tl.constexpr, C: tl.constexpr, MARGIN: tl.constexpr,
    X: tl.constexpr, Y: tl.constexpr, Z: tl.constexpr,
    LOW_X: tl.constexpr, LOW_Y: tl.constexpr, LOW_Z: tl.constexpr,
    CELL_X: tl.constexpr, CELL_Y: tl.constexpr, CELL_Z: tl.constexpr,
    BLOCK_N: tl.constexpr, TILE_C: tl.constexpr, TILE_X: tl.constexpr, TILE_Y: tl.constexpr,
    ALIGNMENT: tl.constexpr,  # It divides `stride_x` and `stride_y`, which Triton forgets in a shuffle.
    NARROW: tl.constexpr,  # Whether 32 bits hold a voxel's offset within its height, which saves a shuffle.
) -> None:  # fmt: skip
    """A program visits up to 32 cells at one height, in the order of the pixels that they project to.

    Many cells share a pixel, so a slot is added to memory only when its pixel changes.

    The gradient of a voxel's depth weight is the product of its gradient with its unweighted sample. The
    program has that gradient in registers already, so it reads the features and sums that gradient too.
    """
    OFFSET: tl.constexpr = tl.int32 if NARROW else tl.int64
    rest, iz = divide(tl.program_id(0), Z)
    sample, first_x, first_y, first_c = locate_tile(rest, X, Y, C, TILE_X, TILE_Y, TILE_C)
    cell, lane = tl.arange(0, TILE_X * TILE_Y), first_c + tl.arange(0, TILE_C)
    has_lane = None if C % TILE_C == 0 else lane < C
    source = grad + sample * stride_b + iz.to(tl.int64) * stride_z + lane.to(tl.int64) * stride_c

    matrices, z = projections + sample * (N * 12), centre(iz, LOW_Z, CELL_Z)
    view = (-MARGIN, W - 1.0 + MARGIN, H - 1.0 + MARGIN)
    box = span(first_x, TILE_X, LOW_X, CELL_X), span(first_y, TILE_Y, LOW_Y, CELL_Y), (z, z)
    cameras = cameras_near(matrices, box, view, N, BLOCK_N)
    if depth is not None:
        volume = depth + sample * depth_b, (depth_n, depth_d, depth_h, depth_w), (D, NEAR, PER_METRE)

    pending = cameras
    while pending != 0:
        camera, others = first_camera(pending), cameras ^ (pending & -pending)
        pending &= pending - 1
        picture, ix, iy = sample * N + camera, first_x + cell // TILE_Y, first_y + cell % TILE_Y
        x, y = centre(ix, LOW_X, CELL_X), centre(iy, LOW_Y, CELL_Y)
        u, v, distance, seen = project(load_matrix(matrices, camera), x, y, z, view)
        seen &= (ix < X) & (iy < Y)
        share = 1.0 / (1 + nth_sighting(matrices, others, 0, x, y, z, view)[0])
        voxel = tl.minimum(ix, X - 1).to(OFFSET) * (stride_x // ALIGNMENT)
        voxel += tl.minimum(iy, Y - 1).to(OFFSET) * (stride_y // ALIGNMENT)

        # From here on, a cell's entry is at the step that visits it.
        order, steps = _walk_order(u, v, seen, cell), tl.sum(seen.to(tl.int32))
        share, voxel, seen = tl.gather(share, order, 0), tl.gather(voxel, order, 0), cell < steps
        taps, factor = _slot_taps(tl.gather(u, order, 0), tl.gather(v, order, 0), seen, H, W), share
        if depth is not None:
            bins, factor = depth_window(volume[2], tl.gather(distance, order, 0), seen), tl.zeros_like(share)
            for slot in tl.static_range(4):
                pixel, bilinear, row, column = taps[slot]
                factor += bilinear * read_depth(volume, camera, row, column, _on_map(bins, pixel))
            factor *= share
        if out is not None:
            image = out + picture * H * W * C + lane
            weights: tl.tuple = ()
            ends: tl.tuple = ()
            sums: tl.tuple = ()
            for slot in tl.static_range(4):
                weights += (taps[slot][1] * factor,)
                ends += (_run_ends(taps[slot][0], cell),)
                sums += (tl.zeros((TILE_C,), tl.float32),)
            if scales is not None:
                scale = _load_row(scales + (sample if depth is None else picture) * C + lane, has_lane)
        if depth_out is not None:
            maps = features + sample * features_b + camera.to(tl.int64) * features_n + lane
            products = tl.zeros_like(share)

        # Each gradient is loaded two steps ahead, so that the sums in between hide its latency.
        upcoming = _load_row(source + _at(voxel, 0) * ALIGNMENT, has_lane)
        later = _load_row(source + _at(voxel, 1) * ALIGNMENT, has_lane)
        for step in tl.range(steps, loop_unroll_factor=2):
            value, following = upcoming, _at(voxel, (step + 2) & (TILE_X * TILE_Y - 1))
            upcoming = later
            later = _load_row(source + following * ALIGNMENT, has_lane)
            if depth_out is not None:
                product = _sample_product(value, maps, features_p, taps, step, has_lane)
                products = tl.where(cell == step, product, products)
            if out is not None:
                scaled = value if scales is None else value * scale
                added: tl.tuple = ()
                for slot in tl.static_range(4):
                    term = _at(weights[slot], step) * scaled
                    added += (
                        _add_to_slot(sums[slot], term, image, taps[slot][0], ends[slot], step, has_lane, C),
                    )
                sums = added

        if depth_out is not None:
            products *= share if depth_scales is None else share * tl.load(depth_scales + picture)
            plane = tl.cast(H, tl.int64) * W
            for slot in tl.static_range(4):
                target = depth_out + picture * D * plane + taps[slot][0]
                add_to_depth(target, plane, _on_map(bins, taps[slot][0]), taps[slot][1] * products)
