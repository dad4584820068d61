"""The overlap and suppression kernels as operators."""

import torch
from torch import Tensor
from torch.library import triton_op, wrap_triton
from triton import cdiv

from flashbev_ops.backend import power_of_two
from flashbev_ops.nms.kernels import greedy_kernel, iou_kernel, overlap_kernel

_ROWS = 8  # Of 32 pairs each: two pairs a thread.


@triton_op("flashbev::rotated_iou", mutates_args=())
def pairwise_iou(a: Tensor, b: Tensor) -> Tensor:
    """(M, 5) and (K, 5) to (M, K)."""
    M, K = a.shape[0], b.shape[0]
    out = a.new_empty(M, K)
    with torch.cuda.device_of(out):
        wrap_triton(iou_kernel)[(cdiv(M, _ROWS), cdiv(K, 32))](
            a.contiguous(), b.contiguous(), out, M, K, ROWS=_ROWS
        )
    return out


@triton_op("flashbev::suppress", mutates_args=())
def suppress(boxes: Tensor, valid: Tensor, threshold: float, limit: int) -> Tensor:
    """See `flashbev_ops.nms.suppress`."""
    sets, K = valid.shape
    words = cdiv(K, 32)
    valid = valid.contiguous()
    overlaps = boxes.new_empty(sets, K, words, dtype=torch.int32)
    out = boxes.new_empty(sets, limit, dtype=torch.int32)
    with torch.cuda.device_of(out):
        wrap_triton(overlap_kernel)[(sets, cdiv(K, _ROWS), words)](
            boxes.contiguous(), valid, overlaps, K, threshold, ROWS=_ROWS
        )
        # One warp needs no barriers, and has the registers for up to 1,024 boxes.
        wrap_triton(greedy_kernel)[(sets,)](
            overlaps, valid, out, K, limit, WORDS=power_of_two(words), num_warps=1 if words <= 32 else 16
        )
    return out
