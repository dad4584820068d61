"""Batch norm that can leave out padding, and that can take its statistics over all processes of a run."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from flashbev_det.errors import require
from flashbev_det.models.layers import BatchNorm


class MaskedBatchNorm(_BatchNorm):
    """Batch norm of (R, C, ...) that trains on any number of entries, even on none."""

    synchronised = False

    def forward(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        """Only the entries that `mask` (R,) marks enter the statistics."""
        momentum = self.momentum if self.training else None
        if self.training and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
        state = self.running_mean, self.running_var, self.weight, self.bias
        values = masked_batch_norm(values, mask, *state, momentum, self.eps, self.synchronised)
        for layer in self.children():  # timm's norms hold their activation, and `synchronise` keeps that.
            values = layer(values)
        return values


def masked_batch_norm(
    values: Tensor,
    mask: Tensor | None,
    running_mean: Any,
    running_var: Any,
    scale: Tensor | None,
    shift: Tensor | None,
    momentum: float | None,
    eps: float,
    synchronised: bool,
) -> Tensor:
    """As `F.batch_norm`, which trains if there is a `momentum`.

    With fewer than two values of a channel there are no statistics, so the running ones stand in. That is
    decided on the device, and the same way in every process, so that none waits for another.
    """
    channels, training = values.shape[1], momentum is not None
    if not training or (mask is None and not synchronised and values.numel() > channels):
        return F.batch_norm(values, running_mean, running_var, scale, shift, training, momentum or 0.0, eps)

    axes, trailing = [0, *range(2, values.ndim)], [1] * (values.ndim - 2)
    used = values if mask is None else values.where(mask.view(-1, 1, *trailing), 0.0)
    dtype = torch.promote_types(values.dtype, torch.float32)
    # These two reductions save only their input for the backward pass, and they take an empty batch.
    total, root = used.sum(axes, dtype=dtype), torch.linalg.vector_norm(used, dim=axes, dtype=dtype)
    count = torch.zeros_like(total) + (len(values) if mask is None else mask.sum()) * values.shape[2:].numel()
    sums = torch.stack([total, root.square(), count])
    total, squares, count = _SumOverProcesses.apply(sums) if synchronised else sums
    mean = total / count.clamp(min=1)
    variance = (squares / count.clamp(min=1) - mean.square()).clamp(min=0)
    with torch.no_grad():
        share = momentum * (count > 1).to(dtype)
        running_mean.lerp_(mean, share)
        running_var.lerp_(variance * count / (count - 1).clamp(min=1), share)

    factor = (variance.where(count > 1, running_var) + eps).rsqrt() * (1 if scale is None else scale)
    offset = (0 if shift is None else shift) - mean.where(count > 1, running_mean) * factor
    return torch.addcmul(offset.view(-1, *trailing), used, factor.view(-1, *trailing)).to(values.dtype)


def synchronise(model: nn.Module) -> None:
    """Makes every batch norm of `model` take its statistics over all processes.

    `nn.SyncBatchNorm` would need a GPU, and would miss the norms inside the heads' packed branches.
    """
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if hasattr(layer, "synchronised"):
            layer.synchronised = True
        elif isinstance(layer, _BatchNorm):
            require(
                type(layer).forward in (_BatchNorm.forward, BatchNorm.forward, BatchNormAct2d.forward)
                and None not in (layer.momentum, layer.running_mean),
                f"trainer.sync_batchnorm cannot synchronise {name}, which is a {type(layer).__name__} with a "
                "forward or statistics of its own: use flashbev_det.parts.MaskedBatchNorm there",
            )
            masked = MaskedBatchNorm(layer.num_features)
            vars(masked).update(vars(layer), synchronised=True)  # It takes over the very same parameters.
            model.set_submodule(name, masked)


class _SumOverProcesses(torch.autograd.Function):
    """The gradient of a sum over processes is again a sum over processes."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total)
        return total

    backward = forward
