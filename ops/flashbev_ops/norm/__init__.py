"""This op trains a batch norm or an instance norm, together with the sum and the activation after it.

Apart, each of the three is a pass over the maps, and together those passes outlast a ResNet's convolutions.
"""

from torch import Tensor

from flashbev_ops.backend import HAS_TRITON, Backend, suits_row_kernels
from flashbev_ops.norm import tensorized
from flashbev_ops.norm.state import Activation, NormState

if HAS_TRITON:
    from flashbev_ops.norm import fused


def normalize(
    values: Tensor,
    norm: NormState,
    residual: Tensor | None = None,
    activation: Activation = None,
    mask: Tensor | None = None,
    synchronised: bool = False,
    backend: Backend = "fused",
) -> Tensor:
    """Compute `activation(norm(values) + residual)` with the statistics of `values`, and in their dtype.

    With fewer than two values of a channel, a batch norm has no statistics, so its running ones stand in.
    That is decided on the device, and the same way in every process, so that none waits for another.

    Args:
        values: (N, C, ...). The kernels take them if their channels come last in memory.
        residual: Like `values`.
        mask: (N,), for a batch norm: the entries that count. The others' results are zeros.
        synchronised: Whether a batch norm's statistics are those of all processes. That takes no kernel.
    """
    if not synchronised and suits_row_kernels(values, backend):
        return fused.Normalize.apply(values, norm.scale, norm.shift, residual, norm, activation, mask)
    return tensorized.normalize(values, norm, residual, activation, mask, synchronised)
