"""Candidate selection and box decoding in plain PyTorch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def select_candidates(
    logits: Tensor, groups: Sequence[int], k: int, threshold: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Each group's best `k` (row, class) pairs whose score, a float32 sigmoid, exceeds `threshold`.

    Args:
        logits: (B, R, classes).
        groups: How many consecutive classes each of the G groups has.
        k: Places in a group.
        threshold: Not negative.

    Returns:
        Rows (int32), labels (int32) and scores, each (B, G, k), best first; ties go to the lower row,
        then the lower class. Unused places have row -1, label -1 and score 0.
    """
    scores = logits.float().sigmoid()
    scores = torch.where(scores > threshold, scores, 0.0)
    ranked, first_label = [], 0
    for classes in groups:
        flat = scores[..., first_label : first_label + classes].flatten(1)
        best, index = F.pad(flat, (0, max(0, k - flat.shape[1]))).sort(descending=True, stable=True)
        best, index = best[:, :k], index[:, :k].int()
        rows, labels = index // classes, first_label + index % classes
        ranked.append((rows.where(best > 0, -1), labels.where(best > 0, -1), best))
        first_label += classes
    rows, labels, best = [torch.stack(field, dim=1) for field in zip(*ranked, strict=True)]
    return rows, labels, best


def decode_boxes(
    codes: Tensor, rows: Tensor, cells: Tensor, frame: list[float], reach: list[float]
) -> tuple[Tensor, Tensor]:
    """See `flashbev_ops.decode.decode_boxes`; `frame` is the origin and then the cell size."""
    # Row -1 reads the padding, which also serves a sample without rows.
    place = F.pad(cells, (0, 0, 0, 1))[torch.arange(len(rows), device=rows.device)[:, None, None], rows]
    x = (place[..., :1] + codes[..., :1]) * frame[2] + frame[0]
    y = (place[..., 1:] + codes[..., 1:2]) * frame[3] + frame[1]
    yaw = torch.atan2(codes[..., 7:8], codes[..., 6:7])
    boxes = torch.cat([x, y, codes[..., 2:3], codes[..., 3:6].exp(), yaw, codes[..., 8:]], dim=-1)
    valid = (rows >= 0) & codes.isfinite().all(-1) & boxes.isfinite().all(-1) & (boxes[..., 3:6] > 0).all(-1)
    for axis, bound in enumerate(reach):
        valid &= boxes[..., axis].abs() <= bound
    return boxes.where(valid[..., None], 0.0), valid
