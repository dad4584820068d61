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


def map_head(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(conv_block(in_channels, in_channels), nn.Conv2d(in_channels, out_channels, 1))


def upsample(coarse: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(coarse, like.shape[-2:], mode="bilinear", align_corners=False)
