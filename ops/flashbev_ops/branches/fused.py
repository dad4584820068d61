"""Registers the pointwise branch kernel as a PyTorch operator."""

import torch
from torch import Tensor

from flashbev_ops import launch
from flashbev_ops.backend import blocks, power_of_two
from flashbev_ops.branches.kernels import branch_kernel
from flashbev_ops.branches.weights import EPS, BranchWeights
from flashbev_ops.columns import pack_runs
from flashbev_ops.launch import wrap_triton
from flashbev_ops.operators import operator


@operator("pointwise_branches")
def pointwise_branches(
    rows: Tensor, weights: list[Tensor], widths: list[int], selected: Tensor | None
) -> Tensor:
    """See `flashbev_ops.branches.pointwise_branches`."""
    batch, count, channels = rows.shape
    groups, outputs, size = BranchWeights._make(weights).output.shape
    wanted = count if selected is None else selected.shape[2]
    out = rows.new_empty(batch, groups, wanted, outputs, dtype=torch.float32)
    # On sm_100 a tile of 64 rows lives in tensor memory, which cannot hold more than 128 channels of it.
    block_rows = 32 if size > 128 and 100 <= launch.architecture_of(out) < 120 else 64
    wrap_triton(branch_kernel, out)[(batch * blocks(wanted, block_rows) * groups * len(widths),)](
        rows.contiguous(),
        rows if selected is None else selected.contiguous(),
        *[tensor.contiguous() for tensor in weights],
        out,
        count,
        wanted,
        C=int(channels),
        H=int(size),
        G=int(groups),
        EPS=EPS,
        BRANCHES=len(widths),
        WIDTHS=pack_runs(widths),
        OUTPUTS=int(outputs),
        SELECTED=selected is not None,
        BLOCK_R=block_rows,
        BLOCK_C=16,
        BLOCK_H=max(16, power_of_two(size)),
        num_warps=4,
        num_stages=3,
    )
    return out
