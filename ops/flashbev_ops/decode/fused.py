"""The box decoding kernel is registered here as a PyTorch operator."""

import torch
from torch import Tensor

from flashbev_ops.backend import blocks
from flashbev_ops.decode.kernels import decode_kernel
from flashbev_ops.decode.tensorized import MAX_LOG_SIZE
from flashbev_ops.launch import wrap_triton
from flashbev_ops.operators import operator


@operator("decode_boxes")
def decode_boxes(
    codes: Tensor, rows: Tensor, cells: Tensor, frame: list[float], max_centre: list[float]
) -> tuple[Tensor, Tensor]:
    """See `flashbev_ops.decode.decode_boxes`; `frame` is the origin and then the cell size."""
    batch, groups, k = shape = rows.shape
    boxes = codes.new_empty((*shape, 9))
    valid = rows.new_empty(shape, dtype=torch.bool)
    wrap_triton(decode_kernel, boxes)[(batch, groups, blocks(k, 128))](
        *(codes.contiguous(), rows.contiguous(), cells.contiguous(), boxes, valid),
        *(cells.shape[1], k, *frame, *max_centre, MAX_LOG_SIZE, codes.shape[3], 128),
    )
    return boxes, valid
