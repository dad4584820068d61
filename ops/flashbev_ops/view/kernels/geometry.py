"""The forward and backward kernels share these Triton functions for projection and visibility.

`matrices` points at one sample's (N, 3, 4) projections. A set of cameras is a bit mask in one integer. `view`
is (low, u_high, v_high), the open interval of pixel positions that a camera sees.
"""

import triton
import triton.language as tl


@triton.jit
def centre(index: tl.tensor, low: tl.constexpr, cell: tl.constexpr) -> tl.tensor:
    return low + (index + 0.5) * cell


@triton.jit
def span(first: tl.tensor, count: tl.tensor, low: tl.constexpr, cell: tl.constexpr) -> tl.tuple:
    return centre(first, low, cell), centre(first + (count - 1), low, cell)


@triton.jit
def window(position: tl.tensor, size: tl.tensor) -> tl.tuple:
    """Return the index of the first of two adjacent pixels inside the map, and both bilinear weights.

    At a border, the pair slides inwards and the extra pixel gets zero weight, so that loads need no mask.
    """
    first = tl.maximum(tl.minimum(tl.floor(position), size - 2.0), 0.0)
    near = tl.maximum(1.0 - tl.abs(position - first), 0.0)
    far = tl.where(size > 1, tl.maximum(1.0 - tl.abs(position - (first + 1.0)), 0.0), 0.0)
    return first.to(tl.int32), near, far


@triton.jit
def first_camera(cameras: tl.tensor) -> tl.tensor:
    """Return the position of the lowest set bit, read from the exponent of its float representation."""
    return (((cameras & -cameras).to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 255) - 127


@triton.jit
def load_row(row: tl.tensor) -> tl.tuple:
    return tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)


@triton.jit
def load_matrix(matrices: tl.tensor, camera: tl.tensor) -> tl.tuple:
    matrix = matrices + camera * 12
    return load_row(matrix), load_row(matrix + 4), load_row(matrix + 8)


@triton.jit
def apply_row(row: tl.tuple, x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    # Explicit FMAs round the same wherever this is inlined, so sampling and counting agree on visibility.
    return tl.fma(row[2], z, tl.fma(row[1], y, tl.fma(row[0], x, row[3])))


@triton.jit
def project(matrix: tl.tuple, x: tl.tensor, y: tl.tensor, z: tl.tensor, view: tl.tuple) -> tl.tuple:
    """Return a point's pixel (u, v), its depth, and whether it is seen. NaN fails every comparison."""
    depth = apply_row(matrix[2], x, y, z)
    u, v = apply_row(matrix[0], x, y, z) / depth, apply_row(matrix[1], x, y, z) / depth
    return u, v, depth, (depth > 0) & (u > view[0]) & (u < view[1]) & (v > view[0]) & (v < view[2])


@triton.jit
def nth_sighting(
    matrices: tl.tensor,
    cameras: tl.tensor,
    nth: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    z: tl.tensor,
    view: tl.tuple,
) -> tl.tuple:
    """Return how many `cameras` see each point, the `nth` of them (or -1), and its u, v and depth (or 0)."""
    count, chosen = tl.full((x + z).shape, 0, tl.int32), tl.full((x + z).shape, -1, tl.int32)
    chosen_u, chosen_v = tl.full(count.shape, 0.0, tl.float32), tl.full(count.shape, 0.0, tl.float32)
    chosen_depth = tl.full(count.shape, 0.0, tl.float32)
    while cameras != 0:
        camera = first_camera(cameras)
        cameras &= cameras - 1
        u, v, depth, seen = project(load_matrix(matrices, camera), x, y, z, view)
        wanted = seen & (count == nth)
        chosen = tl.where(wanted, camera, chosen)
        chosen_u, chosen_v = tl.where(wanted, u, chosen_u), tl.where(wanted, v, chosen_v)
        chosen_depth = tl.where(wanted, depth, chosen_depth)
        count += seen.to(tl.int32)
    return count, chosen, chosen_u, chosen_v, chosen_depth


@triton.jit
def _inside_edge(row: tl.tuple, depth: tl.tuple, sign: tl.constexpr, edge: tl.tensor) -> tl.tuple:
    """Return the plane `sign * (pixel - edge) * depth`, which is positive on one side of an image's line."""
    # Allow 1/16 pixel for rounding: an extra candidate only costs time, but a missing one is a wrong result.
    edge = edge - sign * 0.0625
    plane: tl.tuple = ()
    for axis in tl.static_range(4):
        plane += (sign * (row[axis] - edge * depth[axis]),)
    return plane


@triton.jit
def _reaches(plane: tl.tuple, box: tl.tuple) -> tl.tensor:
    best = plane[3]
    for axis in tl.static_range(3):
        best += tl.maximum(plane[axis] * box[axis][0], plane[axis] * box[axis][1])
    return best > 0


@triton.jit
def _meets_view(matrix: tl.tuple, box: tl.tuple, view: tl.tuple) -> tl.tensor:
    """Say whether a camera's frustum may meet `box`, which is a (low, high) pair for each of x, y and z."""
    u, v, depth = matrix
    meets = _reaches(_inside_edge(u, depth, 1, view[0]), box)
    meets &= _reaches(_inside_edge(u, depth, -1, view[1]), box)
    meets &= _reaches(_inside_edge(v, depth, 1, view[0]), box)
    return meets & _reaches(_inside_edge(v, depth, -1, view[2]), box)


@triton.jit
def cameras_near(
    matrices: tl.tensor, box: tl.tuple, view: tl.tuple, N: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """Return the set of cameras whose frustum may meet `box`."""
    camera = tl.arange(0, BLOCK_N)
    near = _meets_view(load_matrix(matrices, tl.minimum(camera, N - 1)), box, view) & (camera < N)
    word: tl.constexpr = tl.int64 if N > 32 else tl.int32
    return tl.sum(near.to(word) << camera.to(word))
