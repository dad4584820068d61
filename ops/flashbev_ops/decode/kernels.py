"""This Triton kernel decodes boxes."""

import triton
import triton.language as tl


@triton.jit
def _atan2(y: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Compute atan2 to within 3e-7. Triton has it only in libdevice, which its interpreter cannot run."""
    small, large = tl.minimum(tl.abs(x), tl.abs(y)), tl.maximum(tl.abs(x), tl.abs(y))
    tangent = small / tl.where(large == 0, 1.0, large)
    # Halving the angle twice leaves a tangent under 0.2, where five terms of the series are enough.
    for _ in tl.static_range(2):
        tangent = tangent / (1.0 + tl.sqrt(1.0 + tangent * tangent))
    square = tangent * tangent
    angle = 4 * tangent * (1 - square * (1 / 3 - square * (1 / 5 - square * (1 / 7 - square / 9))))
    angle = tl.where(tl.abs(y) > tl.abs(x), 1.5707963267948966 - angle, angle)
    angle = tl.where(x.to(tl.int32, bitcast=True) < 0, 3.141592653589793 - angle, angle)
    return tl.where(y.to(tl.int32, bitcast=True) < 0, -angle, angle)


@triton.jit
def _finite(value: tl.tensor) -> tl.tensor:
    return tl.abs(value) < float("inf")


@triton.jit
def _size(code: tl.tensor, limit: tl.constexpr) -> tl.tensor:
    """A code that is not finite is passed on, so that its box is dropped."""
    return tl.where(_finite(code), tl.exp(tl.minimum(tl.maximum(code, -limit), limit)), code)


@triton.jit(do_not_specialize=["R", "K"])
def decode_kernel(
    codes: tl.tensor,  # (B, G, K, WIDTH)
    rows: tl.tensor,  # (B, G, K)
    cells: tl.tensor,  # (B, R, 2)
    boxes: tl.tensor,  # (B, G, K, 9)
    valid: tl.tensor,  # (B, G, K)
    R: tl.tensor, K: tl.tensor,
    LOW_X: tl.constexpr, LOW_Y: tl.constexpr, CELL_X: tl.constexpr, CELL_Y: tl.constexpr,
    REACH_X: tl.constexpr, REACH_Y: tl.constexpr, REACH_Z: tl.constexpr,
    MAX_LOG_SIZE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The launch grid is (sample, group, block of candidates)."""
    sample = tl.program_id(0).to(tl.int64)
    rank = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    slot = (sample * tl.num_programs(1) + tl.program_id(1)) * K + rank
    row = tl.load(rows + slot, rank < K, -1)
    used = row >= 0
    code, cell = codes + slot * WIDTH, cells + (sample * R + row) * 2

    cos, sin = tl.load(code + 6, used, 1.0), tl.load(code + 7, used, 0.0)
    has_yaw = _finite(cos) & _finite(sin)
    if WIDTH >= 12:
        double_cos, double_sin = tl.load(code + 10, used, 1.0), tl.load(code + 11, used, 0.0)
        has_yaw &= _finite(double_cos) & _finite(double_sin)
        axis = _atan2(double_sin, double_cos) / 2
        opposite = tl.where(axis > 0, axis - 3.141592653589793, axis + 3.141592653589793)
        yaw = tl.where(cos * tl.cos(axis) + sin * tl.sin(axis) < 0, opposite, axis)
    else:
        yaw = _atan2(sin, cos)
    box = (
        (tl.load(cell, used, 0) + tl.load(code, used, 0.0)) * CELL_X + LOW_X,
        (tl.load(cell + 1, used, 0) + tl.load(code + 1, used, 0.0)) * CELL_Y + LOW_Y,
        tl.load(code + 2, used, 0.0),
        _size(tl.load(code + 3, used, 0.0), MAX_LOG_SIZE),
        _size(tl.load(code + 4, used, 0.0), MAX_LOG_SIZE),
        _size(tl.load(code + 5, used, 0.0), MAX_LOG_SIZE),
        yaw,
        tl.load(code + 8, used, 0.0),
        tl.load(code + 9, used, 0.0),
    )
    counts = used & (tl.abs(box[0]) <= REACH_X) & (tl.abs(box[1]) <= REACH_Y) & (tl.abs(box[2]) <= REACH_Z)
    counts &= has_yaw
    for column in tl.static_range(9):
        counts &= _finite(box[column])
    for column in tl.static_range(9):
        tl.store(boxes + slot * 9 + column, tl.where(counts, box[column], 0.0), rank < K)
    tl.store(valid + slot, counts, rank < K)
