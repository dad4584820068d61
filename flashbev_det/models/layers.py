"""Small pieces that the dense networks share."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class BatchNorm(nn.BatchNorm2d):
    """Evaluates without cuDNN, whose channels-last float32 kernel adds 4 ms to an 11 ms ResNet-101."""

    def forward(self, maps: Tensor) -> Tensor:
        if self.training:
            return super().forward(maps)
        statistics = self.running_mean, self.running_var
        return torch.native_batch_norm(maps, self.weight, self.bias, *statistics, False, 0.0, self.eps)[0]


class InstanceNorm(nn.GroupNorm):
    """Not `nn.InstanceNorm2d`: on a CPU its gradient is wrong for a channels-last batch of one."""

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


class StridedPointwise(nn.Conv2d):
    """A 1 x 1 convolution with a stride, as in a ResNet's shortcut, that is safe to train on a CPU.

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
    """Makes a `StridedPointwise` of each such convolution. Its weights and their names stay as they are."""
    for layer in network.modules():
        if type(layer) is not nn.Conv2d or layer.stride == (1, 1):
            continue
        if layer.kernel_size == (1, 1) and layer.padding in ((0, 0), "valid"):
            layer.__class__ = StridedPointwise


def conv_block(in_channels: int, out_channels: int) -> nn.Sequential:
    """SimpleBEV's 3 x 3 convolution, instance norm and ReLU."""
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False),
        InstanceNorm(out_channels),
        nn.ReLU(inplace=True),
    )


def silent_start(in_channels: int, out_channels: int) -> nn.Sequential:
    """A 3 x 3 convolution and a batch norm whose scale is zero, so that at first it adds nothing to a map."""
    norm = BatchNorm(out_channels)
    nn.init.zeros_(norm.weight)
    return nn.Sequential(nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False), norm)


def map_head(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(conv_block(in_channels, in_channels), nn.Conv2d(in_channels, out_channels, 1))


def upsample(coarse: Tensor, like: Tensor) -> Tensor:
    """Resizes bilinearly to the height and width of `like`."""
    if _compiles_gradient(coarse) and like.shape[-2:] == (2 * coarse.shape[-2], 2 * coarse.shape[-1]):
        # The gradient of slices is gathered. That of `interpolate` would be scattered, by slow atomics.
        return _double(_double(coarse.movedim(1, -1), 1), 2).movedim(-1, 1)
    return F.interpolate(coarse, like.shape[-2:], mode="bilinear", align_corners=False)


def flip(maps: Tensor, chosen: Tensor | None, axis: int) -> Tensor:
    """Reverses along `axis` those of the maps (..., C, H, W) that `chosen` (...) marks."""
    return maps if chosen is None else torch.where(chosen[..., None, None, None], maps.flip(axis), maps)


def _double(maps: Tensor, axis: int) -> Tensor:
    size = maps.shape[axis]
    padded = torch.cat([maps.narrow(axis, 0, 1), maps, maps.narrow(axis, size - 1, 1)], axis)
    halves = [0.75 * maps + 0.25 * padded.narrow(axis, start, size) for start in (0, 2)]
    return torch.stack(halves, axis + 1).flatten(axis, axis + 1)


def _compiles_gradient(maps: Tensor) -> bool:
    return torch.compiler.is_compiling() and maps.requires_grad
