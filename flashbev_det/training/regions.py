"""The modules that `compile=true` compiles, one by one."""

from collections.abc import Iterator

from torch import nn

from flashbev_det.models import DenseHead, DepthNet, ImageEncoder, SparseHead
from flashbev_det.parts import CameraBranch, MaskTask, UNetDecoder


def regions(model: nn.Module) -> Iterator[nn.Module]:
    """Those whose shapes never change."""
    for part in model.modules():
        if isinstance(part, ImageEncoder):
            yield from (*_blocks(part.backbone), part.neck)
        elif isinstance(part, CameraBranch) and not isinstance(part.encoder, ImageEncoder):
            yield part.encoder
        elif isinstance(part, DepthNet):
            yield part
        elif isinstance(part, SparseHead | DenseHead):
            yield from (part.heat, part.box)
        elif isinstance(part, UNetDecoder | MaskTask):
            yield part.head if isinstance(part, MaskTask) else part


def _blocks(backbone: nn.Module) -> Iterator[nn.Module]:
    """Equal blocks of a stage share one compiled graph, which saves minutes."""
    for layer in backbone.children():
        if isinstance(layer, nn.Sequential):
            yield from layer
        else:
            yield from [layer] if isinstance(layer, nn.BatchNorm2d) else _blocks(layer)
