"""Registers the top-k selection kernel as a PyTorch operator."""

import torch
from torch import Tensor

from flashbev_ops.backend import power_of_two
from flashbev_ops.columns import pack_runs
from flashbev_ops.launch import wrap_triton
from flashbev_ops.operators import operator
from flashbev_ops.selection.kernels import select_kernel


@operator("select_candidates")
def select_candidates(
    logits: Tensor, counts: Tensor | None, groups: list[int], k: int, threshold: float
) -> tuple[Tensor, Tensor, Tensor]:
    """See `flashbev_ops.selection.select_candidates`."""
    batch, count, classes = logits.shape
    rows, labels = [logits.new_empty(batch, len(groups), k, dtype=torch.int32) for _ in range(2)]
    scores = logits.new_empty(batch, len(groups), k)
    wrap_triton(select_kernel, scores)[(batch, len(groups))](
        logits.contiguous(),
        logits if counts is None else counts.contiguous(),
        logits.new_empty(batch, classes * count, dtype=torch.int64),
        rows,
        labels,
        scores,
        count,
        K=k,
        THRESHOLD=threshold,
        GROUPS=pack_runs(groups),
        CLASSES=int(classes),
        COUNTED=counts is not None,
        INTERPRETED=not logits.is_cuda,
        BLOCK_K=max(2, power_of_two(k)),
        STEPS=16,
        BLOCK=512,
        num_warps=16,
    )
    return rows, labels, scores
