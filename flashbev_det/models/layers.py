"""The networks share these norms, convolutions and operations on maps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from flashbev_det.core.errors import require
from flashbev_det.settings.arguments import Norm
from flashbev_ops import Backend
from flashbev_ops.lowlevel import Activation, NormState, normalize, upsample_twice

_backend = ContextVar[Backend]("layers", default="tensorized")


@contextmanager
def layers_in(backend: Backend) -> Iterator[None]:
    """Run the layers within the block in this form. They lie too deep in a network to be passed `Ops`."""
    token = _backend.set(backend)
    try:
        yield
    finally:
        _backend.reset(token)


def layers_backend() -> Backend:
    return "tensorized" if torch.compiler.is_compiling() else _backend.get()


class BatchNorm(nn.BatchNorm2d):
    """This batch norm evaluates without cuDNN.

    cuDNN's channels-last float32 kernel adds 4 ms to an 11 ms ResNet-101.
    """

    def forward(self, maps: Tensor) -> Tensor:
        if self.training:
            return normalized(self, maps) if fuses(self) else super().forward(maps)
        statistics = self.running_mean, self.running_var
        return torch.native_batch_norm(maps, self.weight, self.bias, *statistics, False, 0.0, self.eps)[0]


class InstanceNorm(nn.GroupNorm):
    """This replaces `nn.InstanceNorm2d`, whose CPU gradient is wrong for a channels-last batch of one."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, affine=False)

    def forward(self, maps: Tensor) -> Tensor:
        if fuses(self):
            return normalized(self, maps)
        is_compiled = torch.compiler.is_compiling()
        if not (is_compiled and (maps.requires_grad or torch.is_autocast_enabled(maps.device.type))):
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
        require(self.running_mean is not None, "MaskedBatchNorm needs track_running_stats")
        if self.training:
            values = normalized(self, values, mask=mask)
        else:
            statistics = self.running_mean, self.running_var
            values = F.batch_norm(values, *statistics, self.weight, self.bias, eps=self.eps)
        for layer in self.children():  # timm's norms hold their activation, and `synchronise` keeps that.
            values = layer(values)
        return values


def norm_layer(norm: Norm, channels: int) -> nn.Module:
    """Build the norm of a map. An instance norm's statistics depend on how full the scene is."""
    if norm not in ("instance", "batch"):
        raise ValueError(f"norm must be instance or batch, not {norm}")
    return BatchNorm(channels) if norm == "batch" else InstanceNorm(channels)


def fuses(layer: nn.Module) -> bool:
    """Tell whether `layer` is a norm that should now run as one op with what follows it."""
    return layer.training and layers_backend() == "fused" and is_plain_norm(layer)


def is_plain_norm(layer: nn.Module) -> bool:
    """Tell whether `normalized` does all that this layer does in training."""
    if type(layer) in (BatchNorm, MaskedBatchNorm, nn.BatchNorm1d, nn.BatchNorm2d):
        return bool(layer.track_running_stats) and layer.momentum is not None and not layer._modules
    return type(layer) is InstanceNorm


def normalized(
    norm: Any,
    values: Tensor,
    residual: Tensor | None = None,
    activation: Activation = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Compute `activation(norm(values) + residual)`, for a batch norm or an instance norm in training."""
    state = NormState(norm.eps, norm.weight, norm.bias)
    if isinstance(norm, _BatchNorm):
        state = state._replace(mean=norm.running_mean, variance=norm.running_var)
        state = state._replace(momentum=norm.momentum or 0.0, calls=norm.num_batches_tracked)
    synchronised = getattr(norm, "synchronised", False)
    return normalize(values, state, residual, activation, mask, synchronised, layers_backend())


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


def aligned_conv(conv: nn.Conv2d, pieces: Sequence[Tensor]) -> Tensor:
    """Convolve maps (B, C, X, Y) as if they were joined along their channels, in the dtype of the first.

    Tensor cores take half precision in multiples of 8 channels, to which cuDNN would pad by another copy.
    """
    first = pieces[0]
    spare = -conv.in_channels % 8 if first.is_cuda and torch.is_autocast_enabled("cuda") else 0
    padding = 0, 0, 0, 0, 0, spare
    pieces = [*pieces[:-1], F.pad(pieces[-1], padding)] if spare else pieces
    joined = torch.cat([piece.movedim(1, -1).to(first.dtype) for piece in pieces], -1).movedim(-1, 1)
    return conv._conv_forward(joined, F.pad(conv.weight, padding), conv.bias) if spare else conv(joined)


def map_head(in_channels: int, out_channels: int) -> nn.Sequential:
    """Build a small head that predicts `out_channels` values in each cell of a map."""
    return nn.Sequential(conv_block(in_channels, in_channels), nn.Conv2d(in_channels, out_channels, 1))


def upsample(coarse: Tensor, like: Tensor) -> Tensor:
    """Resize bilinearly to the height and width of `like`."""
    if like.shape[-2:] == (2 * coarse.shape[-2], 2 * coarse.shape[-1]):
        return upsample_twice(coarse, layers_backend())
    return F.interpolate(coarse, like.shape[-2:], mode="bilinear", align_corners=False)


def flip(maps: Tensor, chosen: Tensor | None, axis: int) -> Tensor:
    """Reverse along `axis` those of the maps (..., C, H, W) that `chosen` (...) marks."""
    return maps if chosen is None else torch.where(chosen[..., None, None, None], maps.flip(axis), maps)
