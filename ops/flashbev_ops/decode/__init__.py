"""From a centre head's regression codes to boxes."""

from torch import Tensor

from flashbev_ops.backend import HAS_TRITON, Backend, uses_kernels
from flashbev_ops.decode import tensorized

if HAS_TRITON:
    from flashbev_ops.decode import fused


def decode_boxes(
    codes: Tensor,
    rows: Tensor,
    cells: Tensor,
    origin: tuple[float, float],
    cell: tuple[float, float],
    reach: tuple[float, float, float],
    backend: Backend,
) -> tuple[Tensor, Tensor]:
    """Turn the candidates' regression codes into boxes.

    Args:
        codes: (B, G, K, 10) float32: x and y from the cell's low corner, in cells; z; the logarithms
            of length, width and height; cos and sin of the yaw; vx and vy.
        rows: (B, G, K) int32: each candidate's row, or -1 for none.
        cells: (B, R, 2): each row's cell along x and y.
        origin: The low corner of cell (0, 0), in metres.
        cell: A cell's size, in metres.
        reach: The largest |x|, |y| and |z| of a box that counts.
        backend: "fused" or "tensorized".

    Returns:
        Boxes (B, G, K, 9) and whether each counts (B, G, K): a candidate, finite, of a positive size
        and within reach. The others are zero.
    """
    form = fused if uses_kernels(backend, codes.device) else tensorized
    return form.decode_boxes(codes, rows, cells, [*origin, *cell], [*reach])
