"""The networks share these norms, convolutions and operations on maps."""

import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from flashbev_det.core.errors import require
from flashbev_det.settings.arguments import Norm


class BatchNorm(nn.BatchNorm2d):
    """This batch norm evaluates without cuDNN.

    cuDNN's channels-last float32 kernel adds 4 ms to an 11 ms ResNet-101.
    """

    def forward(self, maps: Tensor) -> Tensor:
        if self.training:
            return super().forward(maps)
        statistics = self.running_mean, self.running_var
        return torch.native_batch_norm(maps, self.weight, self.bias, *statistics, False, 0.0, self.eps)[0]


class InstanceNorm(nn.GroupNorm):
    """This replaces `nn.InstanceNorm2d`, whose CPU gradient is wrong for a channels-last batch of one."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, affine=False)

    def forward(self, maps: Tensor) -> Tensor:
        is_tuned = torch.compiler.is_compiling() and torch.is_autocast_enabled(maps.device.type)
        if not (is_tuned or _compiles_gradient(maps)):
            return super().forward(maps)
        # A compiled group norm would sum in NCHW order, across the channels-last strides.
        maps = maps.float()
        variance, mean = torch.var_mean(maps, (2, 3), correction=0, keepdim=True)
        return (maps - mean) * (variance + self.eps).rsqrt()


class MaskedBatchNorm(_BatchNorm):
    """This batch norm of (R, C, ...) trains on any number of entries, even on none."""

    running_mean: Tensor
    running_var: Tensor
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


def norm_layer(norm: Norm, channels: int) -> nn.Module:
    """Build the norm of a map. An instance norm's statistics depend on how full the scene is."""
    if norm not in ("instance", "batch"):
        raise ValueError(f"norm must be instance or batch, not {norm}")
    return BatchNorm(channels) if norm == "batch" else InstanceNorm(channels)


def masked_batch_norm(
    values: Tensor,
    mask: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    momentum: float | None,
    eps: float,
    synchronised: bool,
) -> Tensor:
    """Normalise as `F.batch_norm` does, and train if there is a `momentum`.

    With fewer than two values of a channel there are no statistics, so the running ones stand in. That is
    decided on the device, and the same way in every process, so that none waits for another.
    """
    channels = values.shape[1]
    training = momentum is not None
    if not training or (mask is None and not synchronised and values.numel() > channels):
        return F.batch_norm(values, running_mean, running_var, scale, shift, training, momentum or 0.0, eps)

    axes = [0, *range(2, values.ndim)]
    trailing = [1] * (values.ndim - 2)
    used = values if mask is None else values.where(mask.view(-1, 1, *trailing), 0.0)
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
        share = momentum * (count > 1).to(dtype)
        running_mean.lerp_(mean, share)
        running_var.lerp_(variance * count / (count - 1).clamp(min=1), share)

    factor = (variance.where(count > 1, running_var) + eps).rsqrt() * (1 if scale is None else scale)
    offset = (0 if shift is None else shift) - mean.where(count > 1, running_mean) * factor
    return torch.addcmul(offset.view(-1, *trailing), used, factor.view(-1, *trailing)).to(values.dtype)


def synchronise(model: nn.Module) -> None:
    """Make every batch norm of `model` take its statistics over all processes.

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


class StridedPointwise(nn.Conv2d):
    """This 1 x 1 convolution with a stride, as in a ResNet's shortcut, is safe to train on a CPU.

    For the gradient of the weights, oneDNN copies the pixels that it needs into a scratch buffer. With
    channels-last input of fewer channels than a vector register holds (16 with AVX-512, 8 with AVX2), it
    writes past that buffer's end. So we pick the pixels ourselves, and convolve them without a stride.
    """

    def forward(self, maps: Tensor) -> Tensor:
        if not (maps.is_cpu and torch.is_grad_enabled()):
            return super().forward(maps)
        picked = F.avg_pool2d(maps, 1, self.stride)  # Unlike a slice, it keeps its gradient channels-last.
        return F.conv2d(picked, self.weight, self.bias, groups=self.groups)


def guard_strided_convolutions(network: nn.Module) -> None:
    """Make a `StridedPointwise` of each such convolution. Its weights and their names stay as they are."""
    for layer in network.modules():
        if type(layer) is not nn.Conv2d or layer.stride == (1, 1):
            continue
        if layer.kernel_size == (1, 1) and layer.padding in ((0, 0), "valid"):
            layer.__class__ = StridedPointwise


def conv_block(in_channels: int, out_channels: int, norm: Norm = "instance") -> nn.Sequential:
    """Build a 3 x 3 convolution with its norm and ReLU."""
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False),
        norm_layer(norm, out_channels),
        nn.ReLU(inplace=True),
    )


def zero_init_block(in_channels: int, out_channels: int) -> nn.Sequential:
    """Build a 3 x 3 convolution and a batch norm whose scale is zero, so that at first it adds nothing."""
    norm = BatchNorm(out_channels)
    nn.init.zeros_(norm.weight)
    return nn.Sequential(nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False), norm)


def map_head(in_channels: int, out_channels: int) -> nn.Sequential:
    """Build a small head that predicts `out_channels` values in each cell of a map."""
    return nn.Sequential(conv_block(in_channels, in_channels), nn.Conv2d(in_channels, out_channels, 1))


def upsample(coarse: Tensor, like: Tensor) -> Tensor:
    """Resize bilinearly to the height and width of `like`."""
    if _compiles_gradient(coarse) and like.shape[-2:] == (2 * coarse.shape[-2], 2 * coarse.shape[-1]):
        # The gradient of slices is gathered. That of `interpolate` would be scattered, by slow atomics.
        return _double(_double(coarse.movedim(1, -1), 1), 2).movedim(-1, 1)
    return F.interpolate(coarse, like.shape[-2:], mode="bilinear", align_corners=False)


def flip(maps: Tensor, chosen: Tensor | None, axis: int) -> Tensor:
    """Reverse along `axis` those of the maps (..., C, H, W) that `chosen` (...) marks."""
    return maps if chosen is None else torch.where(chosen[..., None, None, None], maps.flip(axis), maps)


class _SumOverProcesses(torch.autograd.Function):
    """The gradient of a sum over processes is again a sum over processes."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total)
        return total

    backward = forward


def _double(maps: Tensor, axis: int) -> Tensor:
    size = maps.shape[axis]
    padded = torch.cat([maps.narrow(axis, 0, 1), maps, maps.narrow(axis, size - 1, 1)], axis)
    halves = [0.75 * maps + 0.25 * padded.narrow(axis, start, size) for start in (0, 2)]
    return torch.stack(halves, axis + 1).flatten(axis, axis + 1)


def _compiles_gradient(maps: Tensor) -> bool:
    return torch.compiler.is_compiling() and maps.requires_grad
