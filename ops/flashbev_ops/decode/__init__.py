"""This op decodes the regression outputs of a centre-based head into boxes."""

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
    max_centre: tuple[float, float, float],
    backend: Backend,
) -> tuple[Tensor, Tensor]:
    """Decode the regression outputs of K candidates in each of G groups into boxes in the grid's frame.

    Args:
        codes: (B, G, K, 10 or more) float32: x and y from the cell's low corner, in cells; z; the logarithms
            of length, width and height; cos and sin of the yaw; vx and vy. With 12 or more columns, the next
            two are cos and sin of twice the yaw. They give the box's axis, and the first pair only chooses
            between the axis' two directions.
        rows: (B, G, K) int32: each candidate's index into `cells`, or -1 for an unused slot.
        cells: (B, R, 2): the integer x and y coordinates of each cell.
        origin: The low corner of cell (0, 0), in metres.
        cell: A cell's size, in metres.
        max_centre: The largest |x|, |y| and |z| of a valid box's centre, in metres.

    Returns:
        Boxes (B, G, K, 9) and a validity mask (B, G, K). Sizes are clamped to between 5 mm and 200 m. A box
        is valid if its slot is used, its codes are finite and `max_centre` holds. Others are zero.
    """
    form = fused if uses_kernels(backend, codes.device) else tensorized
    return form.decode_boxes(codes, rows, cells, [*origin, *cell], [*max_centre])
