"""The view transform's backward kernel, which scatters the grid's gradient onto the features and depths."""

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
from flashbev_ops.view.kernels.tiles import divide, locate_tile, pick, zero_tile


@triton.jit
def _tap(position: tl.tensor, parity: tl.tensor, size: tl.tensor) -> tl.tuple:
    """Return the even or odd one of a position's two pixels, its weight, and whether it is inside the map."""
    low = tl.floor(position).to(tl.int32)
    index = low + ((low ^ parity) & 1)
    return index, 1.0 - tl.abs(position - index.to(tl.float32)), (index >= 0) & (index < size)


@triton.jit
def _slot_taps(
    u: tl.tensor, v: tl.tensor, seen: tl.tensor, slot: tl.tensor, H: tl.tensor, W: tl.tensor
) -> tl.tuple:
    """Return the pixel of each sample that accumulates in `slot` (-1 if none), its weight, row and column."""
    column, column_weight, column_inside = _tap(tl.where(seen, u, 0.0), slot, W)
    row, row_weight, row_inside = _tap(tl.where(seen, v, 0.0), slot // 2, H)
    pixel = tl.where(seen & column_inside & row_inside, row * W + column, -1)
    return pixel, column_weight * row_weight, row, column


@triton.jit
def _walk_order(u: tl.tensor, v: tl.tensor, seen: tl.tensor, cell: tl.tensor) -> tl.tensor:
    """Order up to 256 cells by pixel, going down one image column and up the next, with unseen cells last."""
    column, row = tl.floor(tl.where(seen, u, 0.0)).to(tl.int32), tl.floor(tl.where(seen, v, 0.0)).to(tl.int32)
    # Coordinates wrap at 2048. A collision only merges fewer atomics, and the result stays correct.
    key = (((column + 1) & 2047) << 19) | ((((row + 1) ^ -(column & 1)) & 2047) << 8)
    return tl.sort(tl.where(seen, key, 1 << 30) | cell) & 255


@triton.jit
def _flush(
    tile: tl.tuple, image: tl.tensor, pixel: tl.tensor, due: tl.tensor,
    lane: tl.tensor, C: tl.constexpr, CHUNKS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    target, due = image + pixel.to(tl.int64) * C + lane, due & (pixel >= 0)
    for chunk in tl.static_range(CHUNKS):
        inside = due if C % (CHUNKS * LANES) == 0 else due & (lane + chunk * LANES < C)
        tl.atomic_add(target + chunk * LANES, tile[chunk].to(image.dtype.element_ty), inside, sem="relaxed")


@triton.jit
def _sample_product(
    values: tl.tuple, maps: tl.tensor, stride: tl.tensor, pixel: tl.tensor, share: tl.tensor,
    lane: tl.tensor, C: tl.constexpr, CHUNKS: tl.constexpr, LANES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the dot product of a voxel's gradient with its sample, of which each slot holds one tap.

    The result is a scalar. A tensor would pass the loads' layout on to the geometry that it is combined with,
    and every thread would then compute that geometry four times.
    """
    source = maps + tl.maximum(pixel, 0).to(tl.int64) * stride + lane
    total = tl.full((4, LANES), 0.0, tl.float32)
    for chunk in tl.static_range(CHUNKS):
        inside = None if C % (CHUNKS * LANES) == 0 else lane + chunk * LANES < C
        product = values[chunk] * tl.load(source + chunk * LANES, inside).to(tl.float32)
        total += product if inside is None else tl.where(inside, product, 0.0)
    return tl.sum(tl.where(pixel >= 0, share * tl.sum(total, 1)[:, None], 0.0))


@triton.jit
def scatter_kernel(
    grad: tl.tensor,  # (B, Z, X, Y, C) in any strides; 0 along Z for a sum over height
    projections: tl.tensor,  # (B, N, 3, 4)
    scales: tl.tensor,  # (B, C), or (B, N, C) with `depth`: from gradient to fixed point, if FIXED_POINT
    out: tl.tensor,  # (B, N, H, W, C), zeroed: float32, or int64 if FIXED_POINT. None if it is not wanted.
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
    BLOCK_N: tl.constexpr, CHUNKS: tl.constexpr, LANES: tl.constexpr,
    TILE_X: tl.constexpr, TILE_Y: tl.constexpr, STEPS: tl.constexpr, FIXED_POINT: tl.constexpr,
) -> None:  # fmt: skip
    """A program visits a tile of cells at one height, in the order of the pixels that they project to.

    Atomic adds limit this pass's speed, and many cells share a pixel. So the program accumulates in four
    slots, one for each parity of the pixel's (row, column), and writes a slot out only when its pixel
    changes.

    The gradient of a voxel's depth weight is the product of its gradient with its unweighted sample. The
    program has that gradient in registers already, so it reads the features and sums that gradient too.
    """
    rest, iz = divide(tl.program_id(0), Z)
    sample, first_x, first_y, first_c = locate_tile(rest, X, Y, C, TILE_X, TILE_Y, CHUNKS * LANES)
    cell, slot = tl.arange(0, TILE_X * TILE_Y), tl.arange(0, 4)[:, None]
    cell_x, cell_y, z = first_x + cell // TILE_Y, first_y + cell % TILE_Y, centre(iz, LOW_Z, CELL_Z)
    lane = first_c + tl.arange(0, LANES)[None, :]
    source = grad + sample * stride_b + iz.to(tl.int64) * stride_z

    matrices = projections + sample * (N * 12)
    view = (-MARGIN, W - 1.0 + MARGIN, H - 1.0 + MARGIN)
    box = span(first_x, TILE_X, LOW_X, CELL_X), span(first_y, TILE_Y, LOW_Y, CELL_Y), (z, z)
    cameras = cameras_near(matrices, box, view, N, BLOCK_N)
    if depth is not None:
        volume = depth + sample * depth_b, (depth_n, depth_d, depth_h, depth_w), (D, NEAR, PER_METRE)

    pending = cameras
    while pending != 0:
        camera = first_camera(pending)
        others = cameras ^ (pending & -pending)
        pending &= pending - 1
        picture = sample * N + camera
        if out is not None:
            image = out + picture * H * W * C
        cell_u, cell_v, _, cell_seen = project(
            load_matrix(matrices, camera),
            centre(cell_x, LOW_X, CELL_X),
            centre(cell_y, LOW_Y, CELL_Y),
            z,
            view,
        )
        cell_seen &= (cell_x < X) & (cell_y < Y)
        order = _walk_order(cell_u, cell_v, cell_seen, cell)
        held, tile = tl.full((4, 1), -1, tl.int32), zero_tile(4, CHUNKS, LANES)
        for first_step in range(0, tl.sum(cell_seen.to(tl.int32)), STEPS):
            cells = tl.gather(order, first_step + tl.arange(0, STEPS), 0)[None, :].broadcast_to(4, STEPS)
            ix, iy = first_x + cells // TILE_Y, first_y + cells % TILE_Y
            x, y = centre(ix, LOW_X, CELL_X), centre(iy, LOW_Y, CELL_Y)
            u, v, distance, seen = project(load_matrix(matrices, camera), x, y, z, view)
            pixels, bilinear, rows, columns = _slot_taps(u, v, seen & (ix < X) & (iy < Y), slot, H, W)
            shares = bilinear / (1 + nth_sighting(matrices, others, 0, x, y, z, view)[0])
            weights = shares
            if depth is not None:
                bins = depth_window(volume, distance, pixels >= 0)
                weights *= tl.sum(bilinear * read_depth(volume, camera, rows, columns, bins), 0)[None, :]
            if depth_out is not None:
                maps = features + sample * features_b + camera.to(tl.int64) * features_n
                products = tl.full((1, STEPS), 0.0, tl.float32)
            ix, iy = tl.minimum(ix, X - 1), tl.minimum(iy, Y - 1)
            for step in range(STEPS):
                pixel, weight = pick(pixels, step), pick(weights, step)
                voxel = (
                    source + pick(ix, step).to(tl.int64) * stride_x + pick(iy, step).to(tl.int64) * stride_y
                )
                if depth_out is not None:
                    share = pick(shares, step)
                values: tl.tuple = ()
                scaled: tl.tuple = ()
                for chunk in tl.static_range(CHUNKS):
                    channel = lane + chunk * LANES
                    inside = None if C % (CHUNKS * LANES) == 0 else channel < C
                    value = tl.load(voxel + channel.to(tl.int64) * stride_c, inside).to(tl.float32)
                    values += (value,)
                    if FIXED_POINT and out is not None:
                        value *= tl.load(
                            scales + (sample if depth is None else picture) * C + channel, inside
                        )
                    scaled += (value,)
                if depth_out is not None:
                    product = _sample_product(values, maps, features_p, pixel, share, lane, C, CHUNKS, LANES)
                    products = tl.where(tl.arange(0, STEPS)[None, :] == step, product, products)
                if out is not None:
                    _flush(tile, image, held, pixel != held, lane, C, CHUNKS, LANES)
                    added: tl.tuple = ()
                    for chunk in tl.static_range(CHUNKS):
                        added += (tl.where(pixel == held, tile[chunk], 0.0) + weight * scaled[chunk],)
                    tile, held = added, pixel
            if depth_out is not None:
                if FIXED_POINT:
                    products *= tl.load(depth_scales + picture)
                plane = tl.cast(H, tl.int64) * W
                add_to_depth(depth_out + picture * D * plane + pixels, plane, bins, bilinear * products)
        if out is not None:
            _flush(tile, image, held, True, lane, C, CHUNKS, LANES)
