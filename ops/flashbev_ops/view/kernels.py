"""Triton kernels of the view transform.

Channels are cut into CHUNKS of LANES, and a tile is a tuple with one (rows, LANES) tensor a chunk.
A few threads share a row, and the same ones hold it in every chunk, so they compute its geometry
once for all its channels. A third tensor axis would leave that to a choice that differs between
Triton's versions.
"""

import triton
import triton.language as tl

from flashbev_ops.view.geometry import (
    apply_row,
    camera_share,
    cameras_near,
    centre,
    first_camera,
    load_matrix,
    project,
)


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
def gather_kernel(
    features: tl.tensor,  # (B, N, H, W, C), with adjacent channels
    projections: tl.tensor,  # (B, N, 3, 4)
    partial: tl.tensor,  # like `out`: the sum of the pyramid's earlier levels, if ADD
    out: tl.tensor,  # (B, Z / HEIGHTS, X, Y, C)
    stride_b: tl.tensor, stride_n: tl.tensor, stride_h: tl.tensor, stride_w: tl.tensor,
    H: tl.tensor, W: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, MARGIN: tl.constexpr,
    X: tl.constexpr, Y: tl.constexpr, Z: tl.constexpr,
    LOW_X: tl.constexpr, LOW_Y: tl.constexpr, LOW_Z: tl.constexpr,
    CELL_X: tl.constexpr, CELL_Y: tl.constexpr, CELL_Z: tl.constexpr,
    BLOCK_N: tl.constexpr, CHUNKS: tl.constexpr, LANES: tl.constexpr,
    TILE_X: tl.constexpr, TILE_Y: tl.constexpr,
    HEIGHTS: tl.constexpr,  # how many are summed: Z or 1
    ADD: tl.constexpr,
) -> None:  # fmt: skip
    """A program sums a tile of neighbouring columns, whose taps mostly share pixels in the L1 cache."""
    rest, tile_y = _split(tl.program_id(0), (Y + TILE_Y - 1) // TILE_Y)
    rest, tile_x = _split(rest, (X + TILE_X - 1) // TILE_X)
    sample, block_c = _split(rest, (C + CHUNKS * LANES - 1) // (CHUNKS * LANES))
    sample = sample.to(tl.int64)

    cell = tl.arange(0, TILE_X * TILE_Y)[:, None]
    ix, iy = tile_x * TILE_X + cell // TILE_Y, tile_y * TILE_Y + cell % TILE_Y
    x, y = centre(ix, LOW_X, CELL_X), centre(iy, LOW_Y, CELL_Y)
    lane = block_c * (CHUNKS * LANES) + tl.arange(0, LANES)[None, :]
    WHOLE: tl.constexpr = C % (CHUNKS * LANES) == 0

    matrices = projections + sample * (N * 12)
    view = (-MARGIN, W - 1.0 + MARGIN, H - 1.0 + MARGIN)
    span_x = _span(tile_x * TILE_X, TILE_X, LOW_X, CELL_X)
    span_y = _span(tile_y * TILE_Y, TILE_Y, LOW_Y, CELL_Y)
    cameras = cameras_near(matrices, (span_x, span_y, _span(0, Z, LOW_Z, CELL_Z)), view, N, BLOCK_N)
    across, down = stride_w * (W > 1), stride_h * (H > 1)

    for layer in range(Z // HEIGHTS):
        tile = _zeros(TILE_X * TILE_Y, CHUNKS, LANES)
        pending = cameras
        while pending != 0:
            camera = first_camera(pending)
            others = cameras ^ (pending & -pending)
            pending &= pending - 1
            matrix = load_matrix(matrices, camera)
            image = features + sample * stride_b + camera.to(tl.int64) * stride_n
            for iz in range(HEIGHTS):
                z = centre(layer * HEIGHTS + iz, LOW_Z, CELL_Z)
                u, v, seen = project(matrix, x, y, z, view)
                column, left, right = _window(tl.where(seen, u, 0.0), W)
                row, top, bottom = _window(tl.where(seen, v, 0.0), H)
                share = camera_share(matrices, others, x, y, z, view, N)
                top, bottom = top * share, bottom * share
                upper = image + row.to(tl.int64) * stride_h + column.to(tl.int64) * stride_w + lane
                taps = upper, upper + across, upper + down, upper + down + across
                weights = top * left, top * right, bottom * left, bottom * right
                added: tl.tuple = ()
                for chunk in tl.static_range(CHUNKS):
                    total = tile[chunk]
                    inside = None if WHOLE else lane + chunk * LANES < C
                    for tap in tl.static_range(4):
                        total += tl.load(taps[tap] + chunk * LANES, inside).to(tl.float32) * weights[tap]
                    added += (tl.where(seen, total, tile[chunk]),)
                tile = added

        offset = (((sample * (Z // HEIGHTS) + layer) * X + ix) * Y + iy) * C + lane
        for chunk in tl.static_range(CHUNKS):
            result, stored = tile[chunk], (ix < X) & (iy < Y) & (lane + chunk * LANES < C)
            if ADD:
                result += tl.load(partial + offset + chunk * LANES, stored)
            tl.store(out + offset + chunk * LANES, result, stored)


@triton.jit
def _drift(matrix: tl.tuple, point: tl.tuple, axis: tl.constexpr) -> tl.tensor:
    """How fast a point's pixel moves as the point moves along `axis`, times its squared depth."""
    x, y, z = point
    depth = apply_row(matrix[2], x, y, z)
    du = matrix[0][axis] * depth - apply_row(matrix[0], x, y, z) * matrix[2][axis]
    dv = matrix[1][axis] * depth - apply_row(matrix[1], x, y, z) * matrix[2][axis]
    return tl.abs(du) + tl.abs(dv)


@triton.jit
def _tap(position: tl.tensor, parity: tl.tensor, size: tl.tensor) -> tl.tuple:
    """The even or the odd one of a position's two pixels, its weight, and whether it is in the map."""
    low = tl.floor(position).to(tl.int32)
    index = low + ((low ^ parity) & 1)
    return index, 1.0 - tl.abs(position - index.to(tl.float32)), (index >= 0) & (index < size)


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
    TILE: tl.constexpr, LINES: tl.constexpr, HEIGHTS: tl.constexpr,
    FIXED_POINT: tl.constexpr,
) -> None:  # fmt: skip
    """A program walks a strip of LINES x TILE cells, to and fro, at HEIGHTS heights at once.

    Atomics bound this pass, and cells along a viewing ray share pixels. So each square tile is cut
    into strips along the axis nearer to the ray, and a walk sums into four slots, one for each
    parity of (row, column). A slot is written out only when its pixel changes.
    """
    rest, block_z = _split(tl.program_id(0), (Z + HEIGHTS - 1) // HEIGHTS)
    rest, strip = _split(rest, TILE // LINES)
    rest, tile_y = _split(rest, (Y + TILE - 1) // TILE)
    rest, tile_x = _split(rest, (X + TILE - 1) // TILE)
    sample, block_c = _split(rest, (C + CHUNKS * LANES - 1) // (CHUNKS * LANES))
    sample = sample.to(tl.int64)

    iz, slot = _split(block_z * (HEIGHTS * 4) + tl.arange(0, HEIGHTS * 4)[:, None], 4)
    z = centre(iz, LOW_Z, CELL_Z)
    lane = block_c * (CHUNKS * LANES) + tl.arange(0, LANES)[None, :]
    WHOLE: tl.constexpr = C % (CHUNKS * LANES) == 0
    source = grad + sample * stride_b + tl.minimum(iz, Z - 1).to(tl.int64) * stride_z

    matrices = projections + sample * (N * 12)
    view = (-MARGIN, W - 1.0 + MARGIN, H - 1.0 + MARGIN)
    first_x, first_y = tile_x * TILE, tile_y * TILE
    span_x, span_y = _span(first_x, TILE, LOW_X, CELL_X), _span(first_y, TILE, LOW_Y, CELL_Y)
    span_z = _span(block_z * HEIGHTS, HEIGHTS, LOW_Z, CELL_Z)
    # All strips of a tile reach the same choice, from the tile's first camera.
    cameras = cameras_near(matrices, (span_x, span_y, span_z), view, N, BLOCK_N)
    guide = load_matrix(matrices, tl.maximum(first_camera(cameras), 0))
    middle = (span_x[0] + span_x[1]) / 2, (span_y[0] + span_y[1]) / 2, (span_z[0] + span_z[1]) / 2
    along_x = _drift(guide, middle, 0) * CELL_X < _drift(guide, middle, 1) * CELL_Y
    first_x += tl.where(along_x, 0, strip * LINES)
    first_y += tl.where(along_x, strip * LINES, 0)
    span_x = _span(first_x, tl.where(along_x, TILE, LINES), LOW_X, CELL_X)
    span_y = _span(first_y, tl.where(along_x, LINES, TILE), LOW_Y, CELL_Y)
    cameras = cameras_near(matrices, (span_x, span_y, span_z), view, N, BLOCK_N)
    length = tl.minimum(tl.where(along_x, X - first_x, Y - first_y), TILE)
    lines = tl.minimum(tl.where(along_x, Y - first_y, X - first_x), LINES)

    pending = tl.where(lines > 0, cameras, 0)
    while pending != 0:
        camera = first_camera(pending)
        others = cameras ^ (pending & -pending)
        pending &= pending - 1
        matrix = load_matrix(matrices, camera)
        image = out + (sample * N + camera) * H * W * C + lane
        held = tl.full((HEIGHTS * 4, 1), -1, tl.int32)
        tile = _zeros(HEIGHTS * 4, CHUNKS, LANES)
        line, place = 0, 0
        # The extra step sees nothing, and so empties the slots.
        for step in range(lines * length + 1):
            ix, iy = first_x + tl.where(along_x, place, line), first_y + tl.where(along_x, line, place)
            cell = source + ix.to(tl.int64) * stride_x + iy.to(tl.int64) * stride_y
            x, y = centre(ix, LOW_X, CELL_X), centre(iy, LOW_Y, CELL_Y)
            u, v, seen = project(matrix, x, y, z, view)
            seen &= (iz < Z) & (step < lines * length)
            column, column_weight, column_inside = _tap(tl.where(seen, u, 0.0), slot, W)
            row, row_weight, row_inside = _tap(tl.where(seen, v, 0.0), slot // 2, H)
            pixel = tl.where(seen & column_inside & row_inside, row * W + column, -1)
            weight = column_weight * row_weight * camera_share(matrices, others, x, y, z, view, N)

            values: tl.tuple = ()
            for chunk in tl.static_range(CHUNKS):
                channel = lane + chunk * LANES
                inside = None if WHOLE else channel < C
                value = tl.load(cell + channel.to(tl.int64) * stride_c, inside).to(tl.float32)
                values += (value * tl.load(scales + sample * C + channel, inside) if FIXED_POINT else value,)
            target, due = image + held.to(tl.int64) * C, (pixel != held) & (held >= 0)
            added: tl.tuple = ()
            for chunk in tl.static_range(CHUNKS):
                flushed = due if WHOLE else due & (lane + chunk * LANES < C)
                total = tile[chunk].to(out.dtype.element_ty)
                tl.atomic_add(target + chunk * LANES, total, flushed, sem="relaxed")
                added += (tl.where(pixel == held, tile[chunk], 0.0) + weight * values[chunk],)
            tile, held = added, pixel

            ahead = place + 1 - 2 * (line % 2)
            turns = (ahead < 0) | (ahead == length)
            line, place = tl.minimum(line + turns, lines - 1), tl.where(turns, place, ahead)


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
