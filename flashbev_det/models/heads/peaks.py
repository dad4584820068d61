"""Peak NMS and circle NMS drop the duplicates of boxes so small that they need not overlap."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from flashbev_det.core.errors import require
from flashbev_ops.lowlevel import Candidates


def distances_by_label(metres: float | Mapping[str, float], names: Sequence[str]) -> Tensor:
    """Give each class its least distance. A class that a mapping does not name gets 0, and keeps all."""
    if not isinstance(metres, Mapping):
        is_number = type(metres) in (int, float)
        require(is_number, f"min_distance must be metres, or metres by class as in {{car:2}}, not {metres}")
        metres = dict.fromkeys(names, metres)
    for name, value in metres.items():
        require(name in names, f"min_distance: the classes are {', '.join(names)}, and not {name}")
        is_valid = type(value) in (int, float) and 0 <= value < math.inf
        require(is_valid, f"min_distance.{name} must be 0 or more metres, not {value}")
    return torch.tensor([float(metres.get(name, 0)) for name in names])


def in_one_window(candidates: Candidates, cells: Tensor, window: int) -> Tensor:
    """Mark the pairs (B, G, K, K) of candidates whose `cells` (B, R, 2) lie within half a `window`."""
    if not cells.shape[1]:
        cells = cells.new_zeros(len(cells), 1, 2)
    rows = candidates.rows.long().clamp(min=0).flatten(1)[..., None].expand(-1, -1, 2)
    x, y = cells.gather(1, rows).unflatten(1, candidates.rows.shape[1:]).float().unbind(-1)
    return (_differences(x).abs() <= window // 2) & (_differences(y).abs() <= window // 2)


def too_close(candidates: Candidates, boxes: Tensor, distances: Tensor) -> Tensor:
    """Mark the pairs (B, G, K, K) of `boxes` (B, G, K, 9) that are nearer than the first's class allows."""
    least = distances[candidates.labels.long().clamp(min=0)]
    return _differences(boxes[..., 0]) ** 2 + _differences(boxes[..., 1]) ** 2 < least[..., None] ** 2


def unbeaten(candidates: Candidates, valid: Tensor, near: Tensor) -> Tensor:
    """Mark the `valid` candidates (B, G, K) that are `near` no better one of their class.

    The better one counts even if it is dropped itself. That is what max pooling does, and it needs no loop.
    """
    rank = torch.arange(valid.shape[-1], device=valid.device)
    labels = candidates.labels
    rivals = near & (labels[..., None] == labels[..., None, :]) & valid[..., None, :] & (rank < rank[:, None])
    return valid & (rivals.float().amax(-1) == 0)  # TensorRT reduces no booleans.


def _differences(values: Tensor) -> Tensor:
    return values[..., None] - values[..., None, :]
