"""This is candidate selection in plain PyTorch, which sorts every score."""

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
    ranked = []
    first_label = 0
    for classes in groups:
        flat = scores[..., first_label : first_label + classes].flatten(1)
        best, index = _best(F.pad(flat, (0, max(0, k - flat.shape[1]))), k)
        rows = index // classes
        labels = first_label + index % classes
        ranked.append((rows.where(best > 0, -1), labels.where(best > 0, -1), best))
        first_label += classes
    rows, labels, best = [torch.stack(field, dim=1) for field in zip(*ranked, strict=True)]
    return rows, labels, best


def _best(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the `k` highest of each row and their int32 indices. Ties go to the lower index."""
    if torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export():
        best, index = scores.topk(k)  # ONNX's TopK breaks ties that way, whereas PyTorch's does not.
        return best, index.int()
    best, index = scores.sort(descending=True, stable=True)
    return best[:, :k], index[:, :k].int()
