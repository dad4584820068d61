"""The parts of a model that `compile=true` compiles, one by one."""

from collections.abc import Iterator

from torch import nn

from flashbev_det.models import DenseHead, ImageEncoder, SparseHead


def regions(model: nn.Module) -> Iterator[nn.Module]:
    """Those whose shapes never change. A stage's residual blocks share a graph, which saves minutes."""
    for name, part in model.named_children():
        if isinstance(part, ImageEncoder):
            for layer in part.backbone.children():
                if isinstance(layer, nn.Sequential):
                    yield from layer
                elif isinstance(layer, nn.BatchNorm2d):
                    yield layer
            yield part.neck
        elif isinstance(part, SparseHead | DenseHead):
            yield from (part.heat, part.box)
        elif name in ("encoder", "decoder"):
            yield part
