"""The rotated IoU and NMS kernels are registered here as PyTorch operators."""

import math

import torch
from torch import Tensor

from flashbev_ops.backend import blocks, power_of_two
from flashbev_ops.launch import wrap_triton
from flashbev_ops.nms.kernels import greedy_kernel, iou_kernel, keep_kernel, overlap_kernel
from flashbev_ops.operators import operator

_ROWS = 16  # A tile of the IoU matrix has 16 rows and 32 columns, which gives each thread four pairs.


@operator("rotated_iou")
def pairwise_iou(a: Tensor, b: Tensor) -> Tensor:
    """Return the IoU (M, K) of every pair of boxes from (M, 5) and (K, 5)."""
    M, K = a.shape[0], b.shape[0]
    out = a.new_empty(M, K)
    wrap_triton(iou_kernel, out)[(blocks(M, _ROWS), blocks(K, 32))](
        a.contiguous(), b.contiguous(), out, M, K, ROWS=_ROWS
    )
    return out


@operator("suppress")
def suppress(boxes: Tensor, valid: Tensor, threshold: float, limit: int) -> Tensor:
    """Run greedy NMS on S sorted sets (S, K, 5). Return the kept indices (S, limit), padded with -1."""
    sets, K = valid.shape
    valid = valid.contiguous()
    kept = boxes.new_empty(sets, limit, dtype=torch.int32)
    overlaps = _overlaps(boxes.contiguous(), valid, threshold)
    wrap_triton(greedy_kernel, kept)[(sets,)](overlaps, valid, kept, K, limit, **_greedy_settings(K))
    return kept


@operator("keep_best")
def keep_best(
    boxes: Tensor, valid: Tensor, scores: Tensor, labels: Tensor, threshold: float, limit: int
) -> tuple[Tensor, Tensor, Tensor]:
    """See `flashbev_ops.nms.keep_best`."""
    batch, groups, K = valid.shape
    boxes = boxes.contiguous()
    valid = valid.contiguous()
    overlaps = _overlaps(boxes, valid, threshold)
    sets = batch * groups
    shape = (batch, groups * limit)
    results = boxes.new_empty((*shape, 9)), scores.new_empty(shape), labels.new_empty(shape)
    kept = overlaps.new_empty(shape)
    inputs = overlaps, valid, kept, boxes, scores.contiguous(), labels.contiguous()
    settings = {"BLOCK": power_of_two(limit), **_greedy_settings(K)}
    wrap_triton(keep_kernel, kept)[(sets,)](*inputs, *results, K, limit, **settings)
    return results


def _overlaps(boxes: Tensor, valid: Tensor, threshold: float) -> Tensor:
    *leading, K, columns = boxes.shape
    sets = math.prod(leading)
    overlaps = boxes.new_empty((sets, K, blocks(K, 32)), dtype=torch.int32)
    wrap_triton(overlap_kernel, overlaps)[(sets, blocks(K, _ROWS), blocks(K, 32))](
        boxes, valid, overlaps, K, threshold, int(columns), _ROWS
    )
    return overlaps


def _greedy_settings(boxes: int) -> dict[str, int]:
    # One warp needs no barriers, and has the registers for up to 1,024 boxes.
    return {"WORDS": power_of_two(blocks(boxes, 32)), "num_warps": 1 if boxes <= 1024 else 16}
