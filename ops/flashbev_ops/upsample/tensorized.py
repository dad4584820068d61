"""This is upsampling in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def upsample_twice(maps: Tensor) -> Tensor:
    if torch.compiler.is_compiling() and maps.requires_grad:  # The gradient of slices needs no atomics.
        return _doubled(_doubled(maps.movedim(1, -1), 1), 2).movedim(-1, 1)
    return F.interpolate(maps, [2 * side for side in maps.shape[2:]], mode="bilinear", align_corners=False)


def _doubled(maps: Tensor, axis: int) -> Tensor:
    size = maps.shape[axis]
    padded = torch.cat([maps.narrow(axis, 0, 1), maps, maps.narrow(axis, size - 1, 1)], axis)
    halves = [0.75 * maps + 0.25 * padded.narrow(axis, start, size) for start in (0, 2)]
    return torch.stack(halves, axis + 1).flatten(axis, axis + 1)
