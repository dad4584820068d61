"""Box decoding in plain PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_LOG_SIZE = math.log(200)


def decode_boxes(
    codes: Tensor, rows: Tensor, cells: Tensor, frame: list[float], reach: list[float]
) -> tuple[Tensor, Tensor]:
    """See `flashbev_ops.decode.decode_boxes`; `frame` is the origin and then the cell size."""
    # Index -1 reads the cell added as padding, which also makes this work for a sample with no cells.
    sample = torch.arange(len(rows), device=rows.device)[:, None, None]
    cell = F.pad(cells, (0, 0, 0, 1))[sample, rows.long()]  # ONNX wants both indices in one type.
    x = (cell[..., :1] + codes[..., :1]) * frame[2] + frame[0]
    y = (cell[..., 1:] + codes[..., 1:2]) * frame[3] + frame[1]
    yaw = torch.atan2(codes[..., 7:8], codes[..., 6:7])
    size = codes[..., 3:6].clamp(-MAX_LOG_SIZE, MAX_LOG_SIZE).exp()
    boxes = torch.cat([x, y, codes[..., 2:3], size, yaw, codes[..., 8:]], dim=-1)
    valid = (rows >= 0) & codes.isfinite().all(-1) & boxes.isfinite().all(-1)
    for axis, bound in enumerate(reach):
        valid &= boxes[..., axis].abs() <= bound
    return boxes.where(valid[..., None], 0.0), valid
