"""Folding makes each convolution of a ResNet one cuDNN kernel with its norm, sum and ReLU.

A compiler leaves convolutions to cuDNN, and so needs another pass over the maps after each of them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from flashbev_det.models.fusing import conv_norm_pairs, is_plain_block, plain_stem, shortcut_steps


def fold_blocks(network: nn.Module) -> None:
    """Replace the plain blocks of a network in evaluation mode. One with any other layer stays as it is."""
    _fold_stem(network)
    for name, child in network.named_children():
        if is_plain_block(child):
            setattr(network, name, _FoldedBlock(child))
        else:
            fold_blocks(child)


def _fold_stem(network: nn.Module) -> None:
    """Replace the first three layers of timm's ResNet, if `network` is one."""
    if not (stem := plain_stem(network)):
        return
    conv, norm, _ = stem
    if (conv.in_channels, *conv.kernel_size, *conv.stride, *conv.padding) == (3, 7, 7, 2, 2, 3, 3):
        network.conv1 = _FoldedStem(fuse_conv_bn_eval(conv, norm))
        network.bn1 = nn.Identity()
        network.act1 = nn.Identity()


class _FoldedStem(nn.Module):
    """Tensor cores are slow on three channels. So each 2 x 2 pixels become one of 16, under 4 x 4 taps."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv
        conv.weight.data = _packed(F.pad(conv.weight, (0, 1, 0, 1)))

    def forward(self, images: Tensor) -> Tensor:
        weight = self.conv.weight
        height, width = images.shape[2:]
        padded = F.pad(images.to(weight.dtype), (3, 3 + width % 2, 3, 3 + height % 2))
        return conv_relu(_packed(padded), weight, self.conv.bias, None, [1, 1, 0, 0, 1, 1, 1])


def _packed(maps: Tensor) -> Tensor:
    """Turn (B, 3, 2H, 2W) into channels-last (B, 16, H, W), with a fourth colour of zeros."""
    pixels = F.pad(maps.movedim(1, -1), (0, 1)).unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
    return pixels.transpose(2, 3).flatten(3).movedim(-1, 1)


class _FoldedBlock(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        layers: dict[str, Any] = dict(block.named_children())
        convs = [fuse_conv_bn_eval(*pair) for pair in conv_norm_pairs(block)]
        self.shortcut: Any = nn.Identity()
        if "downsample" in layers:
            self.shortcut = fuse_conv_bn_eval(*shortcut_steps(layers["downsample"]))
            # A bias without a ReLU would be a pass of its own.
            convs[-1].bias.data += self.shortcut.bias
            self.shortcut.bias = None
        self.convs: Any = nn.ModuleList(convs)

    def forward(self, maps: Tensor) -> Tensor:
        maps = maps.to(self.convs[0].weight.dtype, memory_format=torch.channels_last)
        shortcut = self.shortcut(maps)
        for conv in self.convs:
            window = [*conv.stride, *conv.padding, *conv.dilation, conv.groups]
            maps = conv_relu(
                maps, conv.weight, conv.bias, shortcut if conv is self.convs[-1] else None, window
            )
        return maps


@torch.library.custom_op("flashbev_det::conv_relu", mutates_args=())
def conv_relu(maps: Tensor, weight: Tensor, bias: Tensor, added: Tensor | None, window: list[int]) -> Tensor:
    """Compute `relu(convolution + added)` in channels-last. `window` is stride, padding, dilation, groups."""
    sizes = window[:2], window[2:4], window[4:6], window[6]
    if not maps.is_cuda:
        result = torch.conv2d(maps, weight, bias, *sizes)
        result = (result if added is None else result + added).relu()
    elif added is None:
        result = torch.cudnn_convolution_relu(maps, weight, bias, *sizes)
    else:
        result = torch.cudnn_convolution_add_relu(maps, weight, added, 1, bias, *sizes)
    return result.contiguous(memory_format=torch.channels_last)


@conv_relu.register_fake
def _(maps: Tensor, weight: Tensor, bias: Tensor, added: Tensor | None, window: list[int]) -> Tensor:
    result = torch.conv2d(maps, weight, bias, window[:2], window[2:4], window[4:6], window[6])
    return torch.empty_like(result, memory_format=torch.channels_last)
