"""Triton kernels of the view transform.

Channels are cut into CHUNKS of LANES, and a tile is a tuple with one (rows, LANES) tensor a chunk.
(A third tensor axis would be spread over the threads differently by each version of Triton.) The few
threads that share a row first work out the geometry of one voxel each, then pass it round by
shuffles while they take those voxels in turn. So no geometry is computed twice for the channels.
"""

import triton
import triton.language as tl

from flashbev_ops.view.geometry import cameras_near, centre, first_camera, load_matrix, nth_sighting, project


@triton.jit
def _split(index: tl.tensor, size: tl.constexpr) -> tl.tuple:
    return index // size, index % size


@triton.jit
def _span(first: tl.tensor, count: tl.tensor, low: tl.constexpr, cell: tl.constexpr) -> tl.tuple:
    return centre(first, low, cell), centre(first + (count - 1), low, cell)


@triton.jit
def _zeros(ROWS: tl.constexpr, CHUNKS: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    tile: tl.tuple = ()
    for _ in tl.static_range(CHUNKS):
        tile += (tl.full((ROWS, LANES), 0.0, tl.float32),)
    return tile


@triton.jit
def _window(position: tl.tensor, size: tl.tensor) -> tl.tuple:
    """Two adjacent pixels inside the map, as the first's index and both bilinear weights.

    At a border the window slides inwards and its far pixel weighs nothing, so loads need no mask.
    """
    first = tl.maximum(tl.minimum(tl.floor(position), size - 2.0), 0.0)
    near = tl.maximum(1.0 - tl.abs(position - first), 0.0)
    far = tl.where(size > 1, tl.maximum(1.0 - tl.abs(position - (first + 1.0)), 0.0), 0.0)
    return first.to(tl.int32), near, far


@triton.jit
def _outwards(index: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """Count from the middle outwards. Tiles among the cameras take longest, so they start first."""
    return size // 2 + tl.where(index % 2 == 0, index // 2, -1 - index // 2)


@triton.jit
def _column(table: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.gather(table, tl.full((table.shape[0], 1), 0, tl.int32) + index, 1)


@triton.jit
def _taps(sighting: tl.tuple, H: tl.tensor, W: tl.tensor) -> tl.tuple:
    """A window's row * 64 + camera (-1 if unseen), its column, and its four shares of the mean."""
    count, camera, u, v = sighting
    column, left, right = _window(u, W)
    row, top, bottom = _window(v, H)
    top, bottom = top / tl.maximum(count, 1), bottom / tl.maximum(count, 1)
    return row * 64 + camera, column, top * left, top * right, bottom * left, bottom * right


@triton.jit
def _add_sample(
    tile: tl.tuple, maps: tl.tensor, strides: tl.tuple, taps: tl.tuple, height: tl.tensor,
    lane: tl.tensor, C: tl.constexpr, CHUNKS: tl.constexpr, LANES: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`tile` plus the bilinear samples at column `height` of `taps`."""
    stride_n, stride_h, stride_w = strides
    place, column = _column(taps[0], height), _column(taps[1], height)
    seen, place = place >= 0, tl.maximum(place, 0).to(tl.int64)
    upper = maps + (place & 63) * stride_n + (place >> 6) * stride_h + column.to(tl.int64) * stride_w + lane
    corners = upper, upper + stride_w, upper + stride_h, upper + stride_h + stride_w
    weights = (
        _column(taps[2], height),
        _column(taps[3], height),
        _column(taps[4], height),
        _column(taps[5], height),
    )
    added: tl.tuple = ()
    for chunk in tl.static_range(CHUNKS):
        total = tile[chunk]
        inside = None if C % (CHUNKS * LANES) == 0 else lane + chunk * LANES < C
        for corner in tl.static_range(4):
            total += tl.load(corners[corner] + chunk * LANES, inside).to(tl.float32) * weights[corner]
        added += (tl.where(seen, total, tile[chunk]),)
    return added


@triton.jit
def _store(
    tile: tl.tuple, partial: tl.tensor, out: tl.tensor, offset: tl.tensor, channels_left: tl.tensor,
    CHUNKS: tl.constexpr, LANES: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
    for chunk in tl.static_range(CHUNKS):
        result, inside = tile[chunk], channels_left[0] & (channels_left[1] + chunk * LANES < channels_left[2])
        if ADD:
            result += tl.load(partial + offset + chunk * LANES, inside)
        tl.store(out + offset + chunk * LANES, result, inside)


@triton.jit
def gather_kernel(
    features: tl.tensor,  # (B, N, H, W, C), with adjacent channels
    projections: tl.tensor,  # (B, N, 3, 4)
    partial: tl.tensor,  # like `out`: the sum of the pyramid's earlier levels, if ADD
    out: tl.tensor,  # (B, Z, X, Y, C) if STACK, else (B, X, Y, C)
    stride_b: tl.tensor, stride_n: tl.tensor, stride_h: tl.tensor, stride_w: tl.tensor,
    H: tl.tensor, W: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, MARGIN: tl.constexpr,
    X: tl.constexpr, Y: tl.constexpr, Z: tl.constexpr,
    LOW_X: tl.constexpr, LOW_Y: tl.constexpr, LOW_Z: tl.constexpr,
    CELL_X: tl.constexpr, CELL_Y: tl.constexpr, CELL_Z: tl.constexpr,
    BLOCK_N: tl.constexpr, CHUNKS: tl.constexpr, LANES: tl.constexpr,
    TILE_X: tl.constexpr, TILE_Y: tl.constexpr, HEIGHTS: tl.constexpr,
    UNROLL: tl.constexpr, STACK: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
    """A program sums a tile of neighbouring columns, whose taps mostly share pixels in the L1 cache."""
    TILES_X: tl.constexpr = (X + TILE_X - 1) // TILE_X
    rest, tile_y = _split(tl.program_id(0), (Y + TILE_Y - 1) // TILE_Y)
    rest, tile_x = _split(rest, TILES_X)
    sample, block_c = _split(rest, (C + CHUNKS * LANES - 1) // (CHUNKS * LANES))
    sample, first_x, first_y = sample.to(tl.int64), _outwards(tile_x, TILES_X) * TILE_X, tile_y * TILE_Y

    cell = tl.arange(0, TILE_X * TILE_Y)[:, None]
    ix, iy = first_x + cell // TILE_Y, first_y + cell % TILE_Y
    x, y = centre(ix, LOW_X, CELL_X), centre(iy, LOW_Y, CELL_Y)
    lane = block_c * (CHUNKS * LANES) + tl.arange(0, LANES)[None, :]
    offset = ((sample * (Z if STACK else 1) * X + ix) * Y + iy) * C + lane
    bounds = (ix < X) & (iy < Y), lane, C

    matrices, maps = projections + sample * (N * 12), features + sample * stride_b
    view = (-MARGIN, W - 1.0 + MARGIN, H - 1.0 + MARGIN)
    box = (
        _span(first_x, TILE_X, LOW_X, CELL_X),
        _span(first_y, TILE_Y, LOW_Y, CELL_Y),
        _span(0, Z, LOW_Z, CELL_Z),
    )
    cameras = cameras_near(matrices, box, view, N, BLOCK_N)
    strides = stride_n, stride_h * (H > 1), stride_w * (W > 1)

    tile = _zeros(TILE_X * TILE_Y, CHUNKS, LANES)
    for first_z in range(0, Z, HEIGHTS):
        z = centre(first_z + tl.arange(0, HEIGHTS)[None, :], LOW_Z, CELL_Z)
        sighting = nth_sighting(matrices, cameras, 0, x, y, z, view)
        first_taps, sightings = _taps(sighting, H, W), tl.max(sighting[0])
        heights = tl.minimum(Z - first_z, HEIGHTS)
        if STACK:
            for height in range(heights):
                tile = _zeros(TILE_X * TILE_Y, CHUNKS, LANES)
                taps = first_taps
                for nth in range(sightings):
                    if nth > 0:
                        taps = _taps(nth_sighting(matrices, cameras, nth, x, y, z, view), H, W)
                    tile = _add_sample(tile, maps, strides, taps, height, lane, C, CHUNKS, LANES)
                layer = tl.cast(first_z + height, tl.int64) * (X * Y * C)
                _store(tile, partial, out, offset + layer, bounds, CHUNKS, LANES, ADD)
        else:
            taps = first_taps
            for nth in range(sightings):
                if nth > 0:
                    taps = _taps(nth_sighting(matrices, cameras, nth, x, y, z, view), H, W)
                for height in tl.range(heights, loop_unroll_factor=UNROLL):
                    tile = _add_sample(tile, maps, strides, taps, height, lane, C, CHUNKS, LANES)
    if not STACK:
        _store(tile, partial, out, offset, bounds, CHUNKS, LANES, ADD)


@triton.jit
def _tap(position: tl.tensor, parity: tl.tensor, size: tl.tensor) -> tl.tuple:
    """The even or the odd one of a position's two pixels, its weight, and whether it is in the map."""
    low = tl.floor(position).to(tl.int32)
    index = low + ((low ^ parity) & 1)
    return index, 1.0 - tl.abs(position - index.to(tl.float32)), (index >= 0) & (index < size)


@triton.jit
def _walk_order(u: tl.tensor, v: tl.tensor, seen: tl.tensor, cell: tl.tensor) -> tl.tensor:
    """Each row's cells, down one pixel column and up the next, and the unseen ones last."""
    column, row = tl.floor(tl.where(seen, u, 0.0)).to(tl.int32), tl.floor(tl.where(seen, v, 0.0)).to(tl.int32)
    # Pixels that the masks confuse only merge less well.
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
def scatter_kernel(
    grad: tl.tensor,  # (B, Z, X, Y, C) in any strides; 0 along Z for a sum over height
    projections: tl.tensor,  # (B, N, 3, 4)
    scales: tl.tensor,  # (B, C): from gradient to fixed point, if FIXED_POINT
    out: tl.tensor,  # (B, N, H, W, C), zeroed: float32, or int64 if FIXED_POINT
    stride_b: tl.tensor, stride_z: tl.tensor, stride_x: tl.tensor, stride_y: tl.tensor, stride_c: tl.tensor,
    H: tl.tensor, W: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, MARGIN: tl.constexpr,
    X: tl.constexpr, Y: tl.constexpr, Z: tl.constexpr,
    LOW_X: tl.constexpr, LOW_Y: tl.constexpr, LOW_Z: tl.constexpr,
    CELL_X: tl.constexpr, CELL_Y: tl.constexpr, CELL_Z: tl.constexpr,
    BLOCK_N: tl.constexpr, CHUNKS: tl.constexpr, LANES: tl.constexpr,
    TILE_X: tl.constexpr, TILE_Y: tl.constexpr, HEIGHTS: tl.constexpr,
    STEPS: tl.constexpr, AHEAD: tl.constexpr, FIXED_POINT: tl.constexpr,
) -> None:  # fmt: skip
    """A program walks over a tile of cells in the order of their pixels, at HEIGHTS heights at once.

    Atomics bound this pass, and many cells share a pixel. So a walk sums into four slots, one for
    each parity of (row, column), and a slot is written out only when its pixel changes.
    """
    TILES_X: tl.constexpr = (X + TILE_X - 1) // TILE_X
    rest, block_z = _split(tl.program_id(0), (Z + HEIGHTS - 1) // HEIGHTS)
    rest, tile_y = _split(rest, (Y + TILE_Y - 1) // TILE_Y)
    rest, tile_x = _split(rest, TILES_X)
    sample, block_c = _split(rest, (C + CHUNKS * LANES - 1) // (CHUNKS * LANES))
    sample, first_x, first_y = sample.to(tl.int64), _outwards(tile_x, TILES_X) * TILE_X, tile_y * TILE_Y

    cell, layer = tl.arange(0, TILE_X * TILE_Y)[None, :], block_z * HEIGHTS + tl.arange(0, HEIGHTS)[:, None]
    cell_x, cell_y = first_x + cell // TILE_Y, first_y + cell % TILE_Y
    iz, slot = _split(block_z * (HEIGHTS * 4) + tl.arange(0, HEIGHTS * 4)[:, None], 4)
    z = centre(iz, LOW_Z, CELL_Z)
    lane = block_c * (CHUNKS * LANES) + tl.arange(0, LANES)[None, :]
    source = grad + sample * stride_b + tl.minimum(iz, Z - 1).to(tl.int64) * stride_z

    matrices = projections + sample * (N * 12)
    view = (-MARGIN, W - 1.0 + MARGIN, H - 1.0 + MARGIN)
    span_z = _span(block_z * HEIGHTS, HEIGHTS, LOW_Z, CELL_Z)
    box = _span(first_x, TILE_X, LOW_X, CELL_X), _span(first_y, TILE_Y, LOW_Y, CELL_Y), span_z
    cameras = cameras_near(matrices, box, view, N, BLOCK_N)

    pending = cameras
    while pending != 0:
        camera = first_camera(pending)
        others = cameras ^ (pending & -pending)
        pending &= pending - 1
        image = out + (sample * N + camera) * H * W * C
        cell_u, cell_v, cell_seen = project(
            load_matrix(matrices, camera),
            centre(cell_x, LOW_X, CELL_X), centre(cell_y, LOW_Y, CELL_Y), centre(layer, LOW_Z, CELL_Z),
            view,
        )  # fmt: skip
        cell_seen &= (cell_x < X) & (cell_y < Y) & (layer < Z)
        order = _walk_order(cell_u, cell_v, cell_seen, cell)
        held = tl.full((HEIGHTS * 4, 1), -1, tl.int32)
        tile = _zeros(HEIGHTS * 4, CHUNKS, LANES)
        for first_step in range(0, tl.max(tl.sum(cell_seen.to(tl.int32), 1)), STEPS):
            steps = tl.broadcast_to(first_step + tl.arange(0, STEPS)[None, :], HEIGHTS, STEPS)
            cells = (
                tl.gather(order, steps, 1)[:, None, :]
                .broadcast_to(HEIGHTS, 4, STEPS)
                .reshape(HEIGHTS * 4, STEPS)
            )
            ix, iy = first_x + cells // TILE_Y, first_y + cells % TILE_Y
            x, y = centre(ix, LOW_X, CELL_X), centre(iy, LOW_Y, CELL_Y)
            u, v, seen = project(load_matrix(matrices, camera), x, y, z, view)
            seen &= (ix < X) & (iy < Y) & (iz < Z)
            column, column_weight, column_inside = _tap(tl.where(seen, u, 0.0), slot, W)
            row, row_weight, row_inside = _tap(tl.where(seen, v, 0.0), slot // 2, H)
            pixels = tl.where(seen & column_inside & row_inside, row * W + column, -1)
            weights = column_weight * row_weight / (1 + nth_sighting(matrices, others, 0, x, y, z, view)[0])
            ix, iy = tl.minimum(ix, X - 1), tl.minimum(iy, Y - 1)
            for step in range(0, STEPS, AHEAD):
                # Several steps' loads go out together, since none may pass an atomic. Their shuffles
                # come first: the sums take the layout of whichever is last, and need that of the loads.
                taps: tl.tuple = ()
                for ahead in tl.static_range(AHEAD):
                    voxel = source + _column(ix, step + ahead).to(tl.int64) * stride_x
                    voxel += _column(iy, step + ahead).to(tl.int64) * stride_y
                    taps += ((voxel, _column(pixels, step + ahead), _column(weights, step + ahead)),)
                values: tl.tuple = ()
                for ahead in tl.static_range(AHEAD):
                    for chunk in tl.static_range(CHUNKS):
                        channel = lane + chunk * LANES
                        inside = None if C % (CHUNKS * LANES) == 0 else channel < C
                        value = tl.load(taps[ahead][0] + channel.to(tl.int64) * stride_c, inside).to(
                            tl.float32
                        )
                        values += (
                            value * tl.load(scales + sample * C + channel, inside) if FIXED_POINT else value,
                        )
                for ahead in tl.static_range(AHEAD):
                    _, pixel, weight = taps[ahead]
                    _flush(tile, image, held, pixel != held, lane, C, CHUNKS, LANES)
                    added: tl.tuple = ()
                    for chunk in tl.static_range(CHUNKS):
                        added += (
                            tl.where(pixel == held, tile[chunk], 0.0)
                            + weight * values[ahead * CHUNKS + chunk],
                        )
                    tile, held = added, pixel
        _flush(tile, image, held, True, lane, C, CHUNKS, LANES)


@triton.jit
def channels_last_kernel(
    features: tl.tensor,  # (B, N, C, H, W) in any strides
    out: tl.tensor,  # (B, N, H, W, C)
    stride_b: tl.tensor, stride_n: tl.tensor, stride_c: tl.tensor, stride_h: tl.tensor, stride_w: tl.tensor,
    pixels: tl.tensor, W: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
    FLAT: tl.constexpr,  # whether rows follow each other without a gap, which allows wide loads
) -> None:  # fmt: skip
    """A tiled transposition."""
    rest, block_c = _split(tl.program_id(0), (C + BLOCK_C - 1) // BLOCK_C)
    image, block_p = _split(rest, tl.cdiv(pixels, BLOCK_P))
    pixel = block_p * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]
    channel = block_c * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    inside = (pixel < pixels) & (channel < C)
    image, pixel = image.to(tl.int64), pixel.to(tl.int64)
    offset = pixel * stride_w if FLAT else pixel // W * stride_h + pixel % W * stride_w
    source = features + image // N * stride_b + image % N * stride_n + channel.to(tl.int64) * stride_c
    tl.store(out + (image * pixels + pixel) * C + channel, tl.load(source + offset, inside), inside)
