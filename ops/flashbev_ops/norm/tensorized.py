"""This is a norm's training in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from flashbev_ops.norm.state import Activation, NormState


def normalize(
    values: Tensor,
    norm: NormState,
    residual: Tensor | None,
    activation: Activation,
    mask: Tensor | None,
    synchronised: bool,
) -> Tensor:
    channels = values.shape[1]
    if norm.calls is not None:
        norm.calls.add_(1)
    if norm.mean is None:
        result = F.group_norm(values, channels, norm.scale, norm.shift, norm.eps)
    elif mask is None and not synchronised and values.numel() > channels:
        state = norm.mean, norm.variance, norm.scale, norm.shift
        result = F.batch_norm(values, *state, True, norm.momentum, norm.eps)
    else:
        result = _from_sums(values, norm, mask, synchronised)
    if residual is not None:
        result = result + residual
    if activation:
        result = result.relu_() if activation == "relu" else F.gelu(result)
    return _masked(result, mask).to(values.dtype)


def _from_sums(values: Tensor, norm: NormState, mask: Tensor | None, synchronised: bool) -> Tensor:
    assert norm.mean is not None and norm.variance is not None
    axes = [0, *range(2, values.ndim)]
    trailing = [1] * (values.ndim - 2)
    used = _masked(values, mask)
    dtype = torch.promote_types(values.dtype, torch.float32)
    # These two reductions save only their input for the backward pass, and they take an empty batch.
    total = used.sum(axes, dtype=dtype)
    root = torch.linalg.vector_norm(used, dim=axes, dtype=dtype)
    count = torch.zeros_like(total) + (len(values) if mask is None else mask.sum()) * values.shape[2:].numel()
    sums = torch.stack([total, root.square(), count])
    total, squares, count = _SumOverProcesses.apply(sums) if synchronised else sums
    mean = total / count.clamp(min=1)
    variance = (squares / count.clamp(min=1) - mean.square()).clamp(min=0)
    with torch.no_grad():
        share = norm.momentum * (count > 1).to(dtype)
        norm.mean.lerp_(mean, share)
        norm.variance.lerp_(variance * count / (count - 1).clamp(min=1), share)

    factor = (variance.where(count > 1, norm.variance) + norm.eps).rsqrt()
    factor = factor if norm.scale is None else factor * norm.scale
    offset = (0 if norm.shift is None else norm.shift) - mean.where(count > 1, norm.mean) * factor
    return torch.addcmul(offset.view(-1, *trailing), used, factor.view(-1, *trailing))


def _masked(values: Tensor, mask: Tensor | None) -> Tensor:
    return values if mask is None else values.where(mask.view(-1, *[1] * (values.ndim - 1)), 0.0)


class _SumOverProcesses(torch.autograd.Function):
    """The gradient of a sum over processes is again a sum over processes."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total)
        return total

    backward = forward
