"""These Triton kernels voxelise. A stable sort of the points by their voxels' keys runs between them."""

import triton
import triton.language as tl


@triton.jit
def _cell(value: tl.tensor, LOW: tl.constexpr, CELL: tl.constexpr, SIZE: tl.constexpr) -> tl.tuple:
    """Return the cell of each coordinate, and whether it is inside. The division rounds as PyTorch's does."""
    cell = tl.floor(tl.div_rn(value - tl.full((), LOW, tl.float32), tl.full((), CELL, tl.float32)))
    inside = (cell >= 0) & (cell < SIZE)
    return tl.where(inside, cell, 0.0).to(tl.int64), inside


@triton.jit(do_not_specialize=["N", "P"])
def point_keys_kernel(
    points: tl.tensor,  # (N, C), P for each sample
    keys: tl.tensor,  # (N,)
    N: tl.tensor, P: tl.tensor, C: tl.constexpr, DEPTH: tl.constexpr,
    X: tl.constexpr, Y: tl.constexpr, Z: tl.constexpr,
    LOW_X: tl.constexpr, LOW_Y: tl.constexpr, LOW_Z: tl.constexpr,
    CELL_X: tl.constexpr, CELL_Y: tl.constexpr, CELL_Z: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A point that is left out gets the key of padding."""
    number = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    point, used = points + number.to(tl.int64) * C, number < N
    x, has_x = _cell(tl.load(point, used, 0.0), LOW_X, CELL_X, X)
    y, has_y = _cell(tl.load(point + 1, used, 0.0), LOW_Y, CELL_Y, Y)
    z, has_z = _cell(tl.load(point + 2, used, 0.0), LOW_Z, CELL_Z, Z)
    inside = has_x & has_y & has_z
    for channel in tl.static_range(3, C):
        inside &= tl.abs(tl.load(point + channel, used, 0.0)) < float("inf")
    sample = tl.where(inside, number // P, N // P).to(tl.int64)
    tl.store(keys + number, sample * DEPTH * Y * X + tl.where(inside, (z * Y + y) * X + x, 0), used)


@triton.jit(do_not_specialize=["N", "P", "VOLUME", "LIMIT"])
def voxel_starts_kernel(
    keys: tl.tensor, numbers: tl.tensor,  # (N,): the sorted keys, and the point of each
    opened: tl.tensor,  # (N,): how many voxels the points up to each one open; None for no limit
    marks: tl.tensor,  # (N,) zeros
    N: tl.tensor, P: tl.tensor, VOLUME: tl.tensor, LIMIT: tl.tensor,
    BY_POINT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Mark each voxel's first point: at its sorted position, or if BY_POINT at its own number."""
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    used = position < N
    key, number = tl.load(keys + position, used, 0), tl.load(numbers + position, used, 0).to(tl.int32)
    first = used & (key < VOLUME) & (key != tl.load(keys + position - 1, used & (position > 0), -1))
    if opened is not None:
        earlier = tl.load(opened + number // P * P - 1, first & (number >= P), 0)  # By earlier samples.
        first &= tl.load(opened + number, first, 0) - earlier <= LIMIT
    tl.store(marks + (number if BY_POINT else position), 1, first)


@triton.jit(do_not_specialize=["R", "N", "VOLUME"])
def voxel_means_kernel(
    points: tl.tensor,  # (N, C)
    keys: tl.tensor, numbers: tl.tensor,  # (N,): the sorted keys, and the point of each
    starts: tl.tensor,  # (R,): each voxel's first position among those, or -1 for padding
    means: tl.tensor, voxel_keys: tl.tensor,  # (R, C) and (R,)
    R: tl.tensor, N: tl.tensor, VOLUME: tl.tensor,
    C: tl.constexpr, MEMBERS: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK_C)[None, :]
    start = tl.load(starts + row, row < R, -1)
    key = tl.load(keys + start, start >= 0, 0).to(tl.int64)
    total, count = tl.zeros((BLOCK, BLOCK_C), tl.float32), tl.zeros((BLOCK, 1), tl.float32)
    for member in tl.range(MEMBERS, loop_unroll_factor=5):
        used = (start >= 0) & (start + member < N)
        number = tl.load(numbers + start + member, used, 0)
        used &= tl.load(keys + start + member, used, 0) == key
        total += tl.load(points + number * C + channel, used & (channel < C), 0.0)
        count += used.to(tl.float32)
    mean = tl.div_rn(total, tl.broadcast_to(tl.maximum(count, 1.0), (BLOCK, BLOCK_C)))
    tl.store(means + row.to(tl.int64) * C + channel, mean, (row < R) & (channel < C))
    tl.store(voxel_keys + row, tl.where(start >= 0, key, VOLUME), row < R)
