"""This op doubles the height and the width of maps, bilinearly.

PyTorch's own works in float32 under autocast, and scatters its gradient with atomics. Ours gathers it.
"""

from torch import Tensor

from flashbev_ops.backend import HAS_TRITON, Backend, suits_row_kernels
from flashbev_ops.upsample import tensorized

if HAS_TRITON:
    from flashbev_ops.upsample import fused


def upsample_twice(maps: Tensor, backend: Backend = "fused") -> Tensor:
    """Turn maps (B, C, H, W) into (B, C, 2H, 2W) over the same area. The kernel needs channels last."""
    return fused.Doubling.apply(maps) if suits_row_kernels(maps, backend) else tensorized.upsample_twice(maps)
