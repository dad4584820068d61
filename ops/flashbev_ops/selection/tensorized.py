"""Candidate selection in plain PyTorch, which sorts every score."""

import torch
import torch.nn.functional as F
from torch import Tensor


def select_candidates(
    logits: Tensor, counts: Tensor | None, groups: list[int], k: int, threshold: float
) -> tuple[Tensor, Tensor, Tensor]:
    """See `flashbev_ops.selection.select_candidates`."""
    scores = logits.sigmoid()
    survives = scores > threshold
    if counts is not None:
        survives &= torch.arange(logits.shape[1], device=logits.device)[:, None] < counts[:, None, None]
    scores = scores.where(survives, 0.0)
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
