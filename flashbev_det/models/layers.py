"""Small pieces that the dense networks share."""

import torch.nn.functional as F
from torch import Tensor, nn


def instance_norm(channels: int) -> nn.Module:
    """Not `nn.InstanceNorm2d`: on a CPU its gradient is wrong for a channels-last batch of one."""
    return nn.GroupNorm(channels, channels, affine=False)


def conv_block(in_channels: int, out_channels: int) -> nn.Sequential:
    """SimpleBEV's 3 x 3 convolution, instance norm and ReLU."""
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False),
        instance_norm(out_channels),
        nn.ReLU(inplace=True),
    )


def upsample(coarse: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(coarse, like.shape[-2:], mode="bilinear", align_corners=False)
