"""This is box decoding in plain PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_LOG_SIZE = math.log(200)


def decode_boxes(
    codes: Tensor, rows: Tensor, cells: Tensor, frame: list[float], max_centre: list[float]
) -> tuple[Tensor, Tensor]:
    """See `flashbev_ops.decode.decode_boxes`; `frame` is the origin and then the cell size."""
    # Index -1 reads the cell added as padding, which also makes this work for a sample with no cells.
    sample = torch.arange(len(rows), device=rows.device)[:, None, None]
    cell = F.pad(cells, (0, 0, 0, 1))[sample, rows.long()]  # ONNX wants both indices in one type.
    x = (cell[..., :1] + codes[..., :1]) * frame[2] + frame[0]
    y = (cell[..., 1:] + codes[..., 1:2]) * frame[3] + frame[1]
    size = codes[..., 3:6].clamp(-MAX_LOG_SIZE, MAX_LOG_SIZE).exp()
    boxes = torch.cat([x, y, codes[..., 2:3], size, _yaw(codes), codes[..., 8:10]], dim=-1)
    valid = (rows >= 0) & codes[..., :12].isfinite().all(-1) & boxes.isfinite().all(-1)
    for axis, bound in enumerate(max_centre):
        valid &= boxes[..., axis].abs() <= bound
    return boxes.where(valid[..., None], 0.0), valid


def _yaw(codes: Tensor) -> Tensor:
    cos, sin = codes[..., 6:7], codes[..., 7:8]
    if codes.shape[-1] < 12:
        return torch.atan2(sin, cos)
    axis = torch.atan2(codes[..., 11:12], codes[..., 10:11]) / 2
    opposite = torch.where(axis > 0, axis - math.pi, axis + math.pi)
    return torch.where(cos * axis.cos() + sin * axis.sin() < 0, opposite, axis)
