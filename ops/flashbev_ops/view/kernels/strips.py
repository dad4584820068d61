"""In half precision, the gradient of a sum over height is a matrix product on the tensor cores.

A program owns a strip of one image column. The cells that project into it form a thin wedge, and an upright
camera sees all of a cell's heights in the same few strips. So the strip's gradient is a matrix of weights
(rows x cells), built in registers, times those cells' gradients (cells x channels). It needs no atomics.
"""

import triton
import triton.language as tl

from flashbev_ops.view.kernels.geometry import (
    centre,
    inside_edge,
    load_matrix,
    meets_view,
    nth_sighting,
    project,
    span,
)
from flashbev_ops.view.kernels.tiles import divide, either

_FAN = tl.constexpr(16)  # Each of the two rounds of `_line_of` picks one of so many.
_LINES = tl.constexpr(256)  # A line is all the cells at one x. So many are handled at a time.


@triton.jit
def _narrowed(ends: tl.tuple, plane: tl.tuple, x: tl.tensor, heights: tl.tuple) -> tl.tuple:
    """Cut the lines' (low, high) along y down to where `plane` is positive at some height."""
    slope = plane[1] + tl.zeros_like(x)
    rest = plane[0] * x + plane[3] + tl.maximum(plane[2] * heights[0], plane[2] * heights[1])
    crossing = -rest / tl.where(slope == 0, 1.0, slope)
    low = tl.where((slope > 0) & (crossing > ends[0]), crossing, ends[0])
    high = tl.where((slope < 0) & (crossing < ends[1]), crossing, ends[1])
    return low, tl.where((slope > 0) | (slope < 0) | (rest > 0), high, -float("inf"))


@triton.jit
def _other_cameras(
    matrices: tl.tensor, own: tl.tensor, boxes: tl.tuple, is_used: tl.tensor, view: tl.tuple, N: tl.constexpr
) -> tl.tensor:
    """Return the set of cameras but `own` that may see one of the lines' `boxes`. Mostly it is empty."""
    sets = tl.zeros(is_used.shape, tl.int64 if N > 32 else tl.int32)
    for number in range(N - 1):
        camera = number + (number >= own)
        meets = is_used & meets_view(load_matrix(matrices, camera), boxes, view)
        sets |= meets.to(sets.dtype) << camera.to(sets.dtype)
    return tl.reduce(sets, 0, either)


@triton.jit
def _line_of(entry: tl.tensor, starts: tl.tensor) -> tl.tensor:
    """Find the last line whose start is at most `entry`. A binary search would take eight barriers."""
    line = tl.zeros_like(entry)
    for round in tl.static_range(2):
        step = _FAN if round == 0 else 1
        probes = line + tl.arange(0, _FAN)[:, None] * step
        reached = tl.gather(starts, tl.ravel(probes), 0).reshape(probes.shape) <= entry
        line += (tl.sum(reached.to(tl.int32), 0) - 1) * step
    return line


@triton.jit
def _bilinear(distance: tl.tensor) -> tl.tensor:
    return tl.clamp(1.0 - tl.abs(distance), 0.0, 1.0)


@triton.jit
def _product(weights: tl.tensor, values: tl.tensor, total: tl.tensor, INTERPRETED: tl.constexpr) -> tl.tensor:
    """The weights go in as two terms of the values' dtype, so that only the result is rounded."""
    if INTERPRETED:  # The interpreter cannot multiply bfloat16.
        return tl.dot(weights, values.to(tl.float32), total, input_precision="ieee")
    else:
        high = (weights.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
        total = tl.dot((weights - high).to(values.dtype), values, total)
        return tl.dot(high.to(values.dtype), values, total)


@triton.jit
def strip_kernel(
    grad: tl.tensor,  # (B, X, Y, C) in any strides
    projections: tl.tensor,  # (B, N, 3, 4)
    out: tl.tensor,  # (B, N, H, W, C)
    stride_b: tl.tensor, stride_x: tl.tensor, stride_y: tl.tensor, stride_c: tl.tensor,
    H: tl.tensor, W: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, MARGIN: tl.constexpr,
    X: tl.constexpr, Y: tl.constexpr, Z: tl.constexpr,
    LOW_X: tl.constexpr, LOW_Y: tl.constexpr, LOW_Z: tl.constexpr,
    CELL_X: tl.constexpr, CELL_Y: tl.constexpr, CELL_Z: tl.constexpr,
    TILE_C: tl.constexpr, ROWS: tl.constexpr, CELLS: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> None:  # fmt: skip
    """The wedge's cells are numbered line by line, and each product takes CELLS of them."""
    rest, column = divide(tl.program_id(0), W)
    rest, strip = divide(rest, tl.cdiv(H, ROWS))
    rest, tile_c = divide(rest, tl.cdiv(C, TILE_C))
    picture = rest.to(tl.int64)
    sample, camera = picture // N, rest % N
    top, lane = strip * ROWS, tile_c * TILE_C + tl.arange(0, TILE_C)
    rows = tl.arange(0, ROWS)[:, None]
    source = grad + sample * stride_b + lane.to(tl.int64) * stride_c

    matrices = projections + sample * (N * 12)
    own, heights = load_matrix(matrices, camera), span(0, Z, LOW_Z, CELL_Z)
    view = (-MARGIN, W - 1.0 + MARGIN, H - 1.0 + MARGIN)
    planes = (
        inside_edge(own[0], own[2], 1, column - 1.0),
        inside_edge(own[0], own[2], -1, column + 1.0),
        inside_edge(own[1], own[2], 1, top - 1.0),
        inside_edge(own[1], own[2], -1, tl.minimum(top + ROWS, H) + 0.0),
    )

    total = tl.zeros((ROWS, TILE_C), tl.float32)
    for first_x in range(0, X, _LINES):
        lines = first_x + tl.arange(0, _LINES)
        line_x = centre(lines, LOW_X, CELL_X)
        ends = tl.full((_LINES,), LOW_Y, tl.float32), tl.full((_LINES,), LOW_Y + Y * CELL_Y, tl.float32)
        for side in tl.static_range(4):
            ends = _narrowed(ends, planes[side], line_x, heights)
        is_met = (lines < X) & (ends[0] <= ends[1])
        firsts = tl.ceil(tl.where(is_met, ends[0] - LOW_Y, 0.0) * (1 / CELL_Y) - 0.5).to(tl.int32)
        lasts = tl.floor(tl.where(is_met, ends[1] - LOW_Y, 0.0) * (1 / CELL_Y) - 0.5).to(tl.int32)
        counts = lasts + 1 - firsts
        starts, entries = tl.cumsum(counts) - counts, tl.sum(counts)

        others = _other_cameras(matrices, camera, ((line_x, line_x), ends, heights), counts > 0, view, N)

        for first in range(0, entries, CELLS):
            entry = first + tl.arange(0, CELLS)
            line = _line_of(entry, starts)
            ix, iy = first_x + line, entry + tl.gather(firsts - starts, line, 0)
            x, y = centre(ix, LOW_X, CELL_X), centre(iy, LOW_Y, CELL_Y)
            weights = tl.zeros((ROWS, CELLS), tl.float32)
            is_seen = tl.zeros((CELLS,), tl.int1)  # The others' gradients may be NaN, and are not read.
            for iz in range(Z):
                z = centre(iz, LOW_Z, CELL_Z)
                u, v, _, seen = project(own, x, y, z, view)
                is_seen |= seen
                share = tl.where(seen, _bilinear(u - column), 0.0)
                if others != 0:
                    share /= 1 + nth_sighting(matrices, others, 0, x, y, z, view)[0]
                weights += share * _bilinear(tl.where(seen, v - top, 0.0) - rows.to(tl.float32))
            cells = ix.to(tl.int64) * stride_x + iy.to(tl.int64) * stride_y
            values = tl.load(
                source + cells[:, None], (is_seen & (entry < entries))[:, None] & (lane < C), 0.0
            )
            total = _product(weights, values, total, INTERPRETED)

    target = ((picture * H + top + rows) * W + column) * C + lane
    tl.store(out + target, total, (top + rows < H) & (lane < C))
