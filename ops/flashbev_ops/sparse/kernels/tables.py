"""These kernels find a convolution's output sites, and each output's neighbours."""

import triton
import triton.language as tl


@triton.jit
def _load_sites(indices: tl.tensor, row: tl.tensor, used: tl.tensor, AXES: tl.constexpr) -> tl.tuple:
    """Return each row's sample, z, y and x. A row that is not `used` gets the sample -1."""
    site = indices + row.to(tl.int64) * (1 + AXES)
    z = tl.load(site + 1, used, 0) if AXES == 3 else tl.zeros_like(row)
    return tl.load(site, used, -1), z, tl.load(site + AXES - 1, used, 0), tl.load(site + AXES, used, 0)


@triton.jit
def _inside(cell: tl.tensor, size: tl.tensor) -> tl.tensor:
    return (cell >= 0) & (cell < size)


@triton.jit
def _under_tap(
    cell: tl.tensor, tap: tl.tensor, size: tl.tensor,
    STRIDE: tl.constexpr, PADDING: tl.constexpr, BACKWARD: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return the input cell that a tap of output `cell` reads, and whether it is one of `size` cells.

    If BACKWARD, `cell` is the input, and the result is the output whose tap reads it.
    """
    if BACKWARD:
        scaled = cell + PADDING - tap
        return scaled // STRIDE, (scaled >= 0) & (scaled % STRIDE == 0) & (scaled // STRIDE < size)
    else:
        other = cell * STRIDE - PADDING + tap
        return other, _inside(other, size)


@triton.jit
def _count_below(keys: tl.tensor, N: tl.tensor, bounds: tl.tuple, SEARCHES: tl.constexpr) -> tl.tuple:
    """Return how many of the N ascending keys are below each bound. The searches hide each other's loads."""
    counts: tl.tuple = ()
    for n in tl.static_range(SEARCHES):
        counts += (tl.zeros(bounds[n].shape, tl.int32),)
    span = tl.zeros((), tl.int32) + N
    while span > 0:
        step = (span + 1) // 2
        moved: tl.tuple = ()
        for n in tl.static_range(SEARCHES):
            key = tl.load(keys + (step - 1) + counts[n]).to(bounds[n].dtype)
            moved += (tl.where(key < bounds[n], counts[n] + step, counts[n]),)
        counts, span = moved, span - step
    return counts


@triton.jit(do_not_specialize=["R", "D", "H", "W"])
def indices_kernel(
    keys: tl.tensor,  # (R,)
    indices: tl.tensor,  # (R, 1 + AXES)
    R: tl.tensor, D: tl.tensor, H: tl.tensor, W: tl.tensor, AXES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    key, site = tl.load(keys + row, row < R, 0), indices + row.to(tl.int64) * (1 + AXES)
    tl.store(site + AXES, key % W, row < R)
    tl.store(site + AXES - 1, key // W % H, row < R)
    if AXES == 3:
        tl.store(site + 1, key // W // H % D, row < R)
    tl.store(site, key // W // H // D, row < R)


@triton.jit(do_not_specialize=["R", "B", "D", "H", "W", "OUT_D", "OUT_H", "OUT_W"])
def reach_kernel(
    indices: tl.tensor,  # (R, 1 + AXES)
    out: tl.tensor,  # If MARK, one flag for each output cell; else (REACH_Z * REACH_Y * REACH_X, R) keys.
    R: tl.tensor, B: tl.tensor, D: tl.tensor, H: tl.tensor, W: tl.tensor,
    OUT_D: tl.tensor, OUT_H: tl.tensor, OUT_W: tl.tensor,
    KZ: tl.constexpr, KY: tl.constexpr, KX: tl.constexpr,
    SZ: tl.constexpr, SY: tl.constexpr, SX: tl.constexpr,
    PZ: tl.constexpr, PY: tl.constexpr, PX: tl.constexpr,
    AXES: tl.constexpr, MARK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Record the outputs that each input reaches: along an axis, at most its kernel size over its stride."""
    REACH_Z: tl.constexpr = (KZ + SZ - 1) // SZ
    REACH_Y: tl.constexpr = (KY + SY - 1) // SY
    REACH_X: tl.constexpr = (KX + SX - 1) // SX
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    sample, z, y, x = _load_sites(indices, row, row < R, AXES)
    real = _inside(sample, B) & _inside(z, D) & _inside(y, H) & _inside(x, W)
    slot = row.to(tl.int64)
    for n in range(REACH_Z * REACH_Y * REACH_X):
        tap_z = (z + PZ) % SZ + n // (REACH_Y * REACH_X) * SZ
        tap_y = (y + PY) % SY + n // REACH_X % REACH_Y * SY
        tap_x = (x + PX) % SX + n % REACH_X * SX
        out_z, has_z = _under_tap(z, tap_z, OUT_D, SZ, PZ, True)
        out_y, has_y = _under_tap(y, tap_y, OUT_H, SY, PY, True)
        out_x, has_x = _under_tap(x, tap_x, OUT_W, SX, PX, True)
        reached = real & has_z & has_y & has_x & (tap_z < KZ) & (tap_y < KY) & (tap_x < KX)
        key = ((sample.to(tl.int64) * OUT_D + out_z) * OUT_H + out_y) * OUT_W + out_x
        if MARK:
            tl.store(out + key, 1, reached)
        else:
            tl.store(out + slot, key, reached)
            slot += R


@triton.jit(do_not_specialize=["R", "B", "D", "H", "W", "N", "KEYS_D", "KEYS_H", "KEYS_W"])
def table_kernel(
    indices: tl.tensor,  # (R, 1 + AXES): the sites that get a column of the table, on maps of D x H x W
    keys: tl.tensor,  # (N,) ascending: the sites that are looked up, on maps of KEYS_D x KEYS_H x KEYS_W
    rows: tl.tensor,  # (N,): each key's row; None if that is its position
    overflow: tl.tensor,  # () or None
    table: tl.tensor,  # (taps + 1, R): the row under each tap, or -1; and last the patterns
    R: tl.tensor, B: tl.tensor, D: tl.tensor, H: tl.tensor, W: tl.tensor,
    N: tl.tensor, KEYS_D: tl.tensor, KEYS_H: tl.tensor, KEYS_W: tl.tensor,
    KZ: tl.constexpr, KY: tl.constexpr, KX: tl.constexpr,
    SZ: tl.constexpr, SY: tl.constexpr, SX: tl.constexpr,
    PZ: tl.constexpr, PY: tl.constexpr, PX: tl.constexpr,
    AXES: tl.constexpr, BACKWARD: tl.constexpr,
    NARROW: tl.constexpr,  # whether 32 bits hold every key, which halves the arithmetic
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One binary search finds a whole line, since its keys are consecutive. A thread does all lines at once.

    Neighbouring sites take nearly the same path through `keys`, so most steps hit the L1 cache.
    """
    KEY: tl.constexpr = tl.int32 if NARROW else tl.int64
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    sample, z, y, x = _load_sites(indices, row, row < R, AXES)
    real = _inside(sample, B) & _inside(z, D) & _inside(y, H) & _inside(x, W)
    first_x = (tl.maximum(x + PX - (KX - 1), 0) + SX - 1) // SX if BACKWARD else tl.maximum(x * SX - PX, 0)
    searched: tl.tuple = ()
    lowest: tl.tuple = ()
    for line in tl.static_range(KZ * KY):
        other_z, has_z = _under_tap(z, line // KY, KEYS_D, SZ, PZ, BACKWARD)
        other_y, has_y = _under_tap(y, line % KY, KEYS_H, SY, PY, BACKWARD)
        line_key = ((sample.to(KEY) * KEYS_D + other_z) * KEYS_H + other_y) * KEYS_W
        searched += (real & has_z & has_y,)
        lowest += (tl.where(searched[line], line_key + first_x, 0),)
    N = tl.where(tl.max(real.to(tl.int32)) > 0, N, 0)  # A block of padding searches nothing.
    starts, pattern = _count_below(keys, N, lowest, KZ * KY), tl.zeros((BLOCK,), tl.int32)

    for line in tl.static_range(KZ * KY):
        position = starts[line]
        for turn in tl.static_range(KX):
            tap = KX - 1 - turn if BACKWARD else turn  # In ascending order of the keys.
            other_x, has_x = _under_tap(x, tap, KEYS_W, SX, PX, BACKWARD)
            wanted = searched[line] & has_x & (position < N)
            key = tl.load(keys + position, wanted, -1).to(KEY)
            found = wanted & (key == lowest[line] + (other_x - first_x))
            neighbour = tl.where(found, position, -1) if rows is None else tl.load(rows + position, found, -1)
            tl.store(table + tl.cast(line * KX + tap, tl.int64) * R + row, neighbour, row < R)
            position += found.to(tl.int32)
        pattern |= tl.where(position > starts[line], 1 << line, 0)

    if overflow is not None:
        pattern |= tl.load(overflow).to(tl.int32) << 31
    tl.store(table + tl.full((), KZ * KY * KX, tl.int64) * R + row, pattern, row < R)
