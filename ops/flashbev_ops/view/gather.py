"""The fused view transform without a GPU: a weighted sum over the visible samples alone."""

import torch
import torch.nn.functional as F
from torch import Tensor

from flashbev_ops.grid import BEVGrid
from flashbev_ops.view.operator import as_grid, register_gradient, volume_shape
from flashbev_ops.view.tensorized import project


@torch.library.custom_op("flashbev::view_transform_gather", mutates_args=())
def view_transform(
    features: list[Tensor], projections: list[Tensor], axes: list[float], stack: bool, margin: float
) -> Tensor:
    grid = as_grid(axes)
    volume = features[0].new_empty(volume_shape(features[0], grid, stack))
    for sample, out in enumerate(volume.flatten(1, -2)):
        total = None
        for level, matrices in zip(features, projections, strict=True):
            height, width = level.shape[-2:]
            cells, pixels, weights = taps(matrices[sample], grid, height, width, stack, margin)
            table = level[sample].movedim(1, -1).flatten(0, 2).to(weights.dtype)
            rows = _weighted_rows(table, pixels, weights, torch.bincount(cells, minlength=len(out)) * 4)
            total = rows if total is None else total.add_(rows)
        assert total is not None
        out.copy_(total)
    return volume


@torch.library.custom_op("flashbev::view_transform_gather_backward", mutates_args=())
def level_gradient(
    grad: Tensor, projections: Tensor, height: int, width: int, axes: list[float], stack: bool, margin: float
) -> Tensor:
    result = grad.new_empty(*projections.shape[:2], height, width, grad.shape[-1])
    for sample, out in enumerate(result.flatten(1, -2)):
        cells, pixels, weights = taps(projections[sample], as_grid(axes), height, width, stack, margin)
        order = pixels.argsort(stable=True)
        table = grad[sample].flatten(0, -2).to(weights.dtype)
        counts = torch.bincount(pixels, minlength=len(out))
        out.copy_(_weighted_rows(table, cells[order // 4], weights[order], counts))
    return result


@view_transform.register_fake
def _(
    features: list[Tensor], projections: list[Tensor], axes: list[float], stack: bool, margin: float
) -> Tensor:
    return features[0].new_empty(volume_shape(features[0], as_grid(axes), stack))


@level_gradient.register_fake
def _(grad: Tensor, projections: Tensor, height: int, width: int, *settings: object) -> Tensor:
    return grad.new_empty(*projections.shape[:2], height, width, grad.shape[-1])


register_gradient(view_transform, level_gradient)


def _weighted_rows(table: Tensor, rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Weight the given rows of the matrix `table`, and sum them in consecutive groups of sizes `counts`."""
    return F.embedding_bag(
        rows, table.contiguous(), counts.cumsum(0) - counts, mode="sum", per_sample_weights=weights
    )


def taps(
    projections: Tensor, grid: BEVGrid, height: int, width: int, stack: bool, margin: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Find one sample's T hits (pairs of a voxel and a camera that sees it), sorted by output cell.

    Returns each hit's cell (T,), and the pixel indices (4T,) and weights (4T,) of its four bilinear taps. The
    pixel indices run over all cameras.
    """
    X, Y, Z = grid.shape
    u, v, seen = project(projections, grid, height, width, margin)
    u, v, seen = u.flatten(), v.flatten(), seen.flatten(1)
    if stack:
        cells, camera = seen.T.nonzero().unbind(1)
        voxel = cells
    else:
        cells, layer = seen.view(-1, X * Y).T.nonzero().unbind(1)
        camera, voxel = layer // Z, layer % Z * (X * Y) + cells
    hit = camera * (Z * X * Y) + voxel
    columns, column_weights = _neighbours(u[hit], width)
    rows, row_weights = _neighbours(v[hit], height)
    row_weights /= seen.sum(0, dtype=torch.uint8)[voxel]
    pixels = ((camera * height + rows) * width)[:, None] + columns
    weights = row_weights[:, None] * column_weights
    return cells, pixels.flatten(0, 1).T.flatten(), weights.flatten(0, 1).T.flatten()


def _neighbours(position: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return the pixels on both sides of each position (2, T), and their weights, zero outside the map."""
    low = position.floor()
    index = torch.stack([low, low + 1])
    inside = index.clamp(0, size - 1)
    return inside.long(), (1 - (position - index).abs()) * (inside == index)
