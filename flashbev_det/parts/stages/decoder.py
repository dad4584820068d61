"""The decoder is the dense network on the bird's-eye view."""

from itertools import pairwise

from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock

from flashbev_det.core.errors import UserError
from flashbev_det.models.layers import BatchNorm, InstanceNorm, StridedPointwise, upsample
from flashbev_det.parts.base import Stage
from flashbev_det.settings.arguments import Blocks, Channels, Widths


class UNetDecoder(Stage):
    """This stage is SimpleBEV's U-Net of ResNet-18 stages."""

    def __init__(self, channels: Channels, widths: Widths, blocks: Blocks) -> None:
        super().__init__()
        stem = nn.Sequential(
            nn.Conv2d(channels, widths[0], 7, stride=2, padding=3, bias=False),
            BatchNorm(widths[0]),
            nn.ReLU(inplace=True),
        )
        self.down = nn.ModuleList(
            [nn.Sequential(stem, *[_block(widths[0], widths[0], 1) for _ in range(blocks)])]
        )
        for finer, width in pairwise(widths):
            rest = [_block(width, width, 1) for _ in range(blocks - 1)]
            self.down.append(nn.Sequential(_block(finer, width, 2), *rest))
        self.up = nn.ModuleList(map(_UpSkip, widths, [channels, *widths]))
        self.channels = channels

    def forward(self, bev: Tensor) -> Tensor:
        """Turn a map (B, C, X, Y) into one of the same shape."""
        stride = 2 ** len(self.down)
        if bev.shape[2] <= stride and bev.shape[3] <= stride:  # A norm needs more than one cell.
            raise UserError(f"model.grid needs more than {stride} cells along x or y for this decoder")
        skips = []
        for stage in self.down:
            skips.append(bev)
            bev = stage(bev)
        for up in reversed(self.up):
            bev = up(bev, skips.pop())
        return bev


class _UpSkip(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, 1, bias=False)
        self.norm = InstanceNorm(out_channels)

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        # The 1 x 1 convolution commutes with upsampling, and costs a quarter before it.
        return skip + self.norm(upsample(self.conv(coarse), skip))


def _block(in_channels: int, out_channels: int, stride: int) -> nn.Module:
    shortcut = None
    if stride > 1:
        shortcut = nn.Sequential(
            StridedPointwise(in_channels, out_channels, 1, stride, bias=False), BatchNorm(out_channels)
        )
    block = BasicBlock(in_channels, out_channels, stride, shortcut, norm_layer=BatchNorm)
    nn.init.zeros_(block.bn2.weight)
    return block
