"""The pointwise branch kernel is registered here as a PyTorch operator."""

from functools import lru_cache

import torch
from torch import Tensor

from flashbev_ops import launch
from flashbev_ops.backend import blocks, power_of_two
from flashbev_ops.branches.kernels import branch_kernel
from flashbev_ops.branches.weights import BRANCH_NORM_EPS
from flashbev_ops.columns import pack_runs
from flashbev_ops.launch import wrap_triton
from flashbev_ops.operators import operator


@operator("pointwise_branches")
def pointwise_branches(
    rows: Tensor, weights: list[Tensor], widths: list[int], selected: Tensor | None
) -> Tensor:
    """See `flashbev_ops.branches.pointwise_branches`."""
    batch, count, channels = rows.shape
    groups, outputs, size = map(int, weights[-2].shape)
    wanted = count if selected is None else selected.shape[2]
    out = rows.new_empty((batch, groups, wanted, outputs), dtype=torch.float32)
    block_rows, constants = _constants(launch.architecture_of(out), size, selected is not None, *widths)
    wrap_triton(branch_kernel, out)[(batch * blocks(wanted, block_rows) * groups * len(widths),)](
        *(rows.contiguous(), None if selected is None else selected.contiguous()),
        *[tensor.contiguous() for tensor in weights],
        *(out, count, wanted, int(channels), size, groups, *constants),
    )
    return out


@lru_cache(64)
def _constants(
    architecture: int, size: int, is_selected: bool, *widths: int
) -> tuple[int, tuple[float, ...]]:
    """Return the rows of a tile, and the kernel's arguments from EPS on. They were tuned on an H100."""
    # On sm_100 a tile of 64 rows lives in tensor memory, which cannot hold more than 128 channels of it.
    rows = 32 if size > 128 and 100 <= architecture < 120 else 64
    if (
        architecture == 90 and size <= 128 and not is_selected
    ):  # Taller tiles split fewer copies of the weights.
        rows = 128
    return rows, (
        BRANCH_NORM_EPS,
        len(widths),
        pack_runs(*widths),
        sum(widths),
        rows,
        16,
        max(16, power_of_two(size)),
    )
