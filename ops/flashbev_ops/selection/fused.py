"""The top-k selection kernel is registered here as a PyTorch operator."""

import torch
from torch import Tensor

from flashbev_ops.backend import power_of_two
from flashbev_ops.columns import pack_runs
from flashbev_ops.launch import wrap_triton
from flashbev_ops.operators import operator
from flashbev_ops.selection.kernels import select_kernel

_STEPS = 16
_BLOCK = 512


@operator("select_candidates")
def select_candidates(
    logits: Tensor, counts: Tensor | None, groups: list[int], k: int, threshold: float
) -> tuple[Tensor, Tensor, Tensor]:
    """See `flashbev_ops.selection.select_candidates`."""
    batch, count, classes = logits.shape
    shape = batch, len(groups), k
    scores = logits.new_empty(shape)
    rows = logits.new_empty(shape, dtype=torch.int32)
    labels = torch.empty_like(rows)
    survivors = logits.new_empty((batch, classes * count), dtype=torch.int64)
    wrap_triton(select_kernel, scores)[shape[:2]](
        *(
            logits.contiguous(),
            None if counts is None else counts.contiguous(),
            survivors,
            rows,
            labels,
            scores,
        ),
        *(count, k, threshold, pack_runs(*groups), int(classes), _STEPS, _BLOCK, max(2, power_of_two(k))),
        INTERPRETED=not logits.is_cuda,
        num_warps=_BLOCK // 32,
    )
    return rows, labels, scores
