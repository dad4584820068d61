"""The decoder is the dense network on the bird's-eye view."""

from functools import partial
from itertools import pairwise

from timm import layers
from timm.models.resnet import BasicBlock
from torch import Tensor, nn

from flashbev_det.core.errors import UserError
from flashbev_det.models.layers import BatchNorm, StridedPointwise, norm_layer, upsample
from flashbev_det.parts.base import Stage
from flashbev_det.settings.arguments import Blocks, Channels, DropPath, Norm, Widths


class UNetDecoder(Stage):
    """This stage is SimpleBEV's U-Net of ResNet-18 stages."""

    def __init__(
        self,
        channels: Channels,
        widths: Widths,
        blocks: Blocks,
        norm: Norm = "instance",
        drop_path: DropPath = 0.0,
    ) -> None:
        super().__init__()
        if not (type(drop_path) in (int, float) and 0 <= drop_path < 1):
            raise ValueError(f"drop_path must be from 0 to under 1, not {drop_path}")
        block = partial(_block, drop_path=drop_path)
        stem = nn.Sequential(
            nn.Conv2d(channels, widths[0], 7, stride=2, padding=3, bias=False),
            BatchNorm(widths[0]),
            nn.ReLU(inplace=True),
        )
        self.down = nn.ModuleList(
            [nn.Sequential(stem, *[block(widths[0], widths[0], 1) for _ in range(blocks)])]
        )
        for finer, width in pairwise(widths):
            rest = [block(width, width, 1) for _ in range(blocks - 1)]
            self.down.append(nn.Sequential(block(finer, width, 2), *rest))
        self.up = nn.ModuleList(map(partial(_UpSkip, norm=norm), widths, [channels, *widths]))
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
    def __init__(self, in_channels: int, out_channels: int, norm: Norm) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, 1, bias=False)
        self.norm = norm_layer(norm, out_channels)

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        # The 1 x 1 convolution commutes with upsampling, and costs a quarter before it.
        return skip + self.norm(upsample(self.conv(coarse), skip))


def _block(in_channels: int, out_channels: int, stride: int, drop_path: float) -> nn.Module:
    shortcut = None
    if stride > 1:
        shortcut = nn.Sequential(
            StridedPointwise(in_channels, out_channels, 1, stride, bias=False), BatchNorm(out_channels)
        )
    skipping = layers.DropPath(drop_path) if drop_path else None
    block = BasicBlock(in_channels, out_channels, stride, shortcut, norm_layer=BatchNorm, drop_path=skipping)
    block.zero_init_last()
    return block
