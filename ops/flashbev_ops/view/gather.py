"""Without a GPU, the fused view transform is a weighted sum over the visible samples alone."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flashbev_ops.grid import BEVGrid
from flashbev_ops.operators import register_gradient
from flashbev_ops.view.operator import as_grid, depth_gradient, plain_gradient, volume_shape
from flashbev_ops.view.tensorized import bin_position, locate, project

_BLOCK = 1 << 12  # The hits whose samples are held at once in the backward pass: 2 MiB with 128 channels.


class _Hits(NamedTuple):
    """Hits are one sample's T pairs of a voxel and a camera that sees it, sorted by output cell."""

    cells: Tensor  # (T,)
    pixels: Tensor  # (4T,): the bilinear taps, as indices into (N, H, W).
    weights: Tensor  # (4T,): the taps' weights, divided by `counts`.
    counts: Tensor  # (T,): how many cameras see the voxel.
    pairs: Tensor  # (T,): indices into (N, Z, X, Y).


@torch.library.custom_op("flashbev::view_transform_gather", mutates_args=())
def view_transform(
    features: list[Tensor], projections: list[Tensor], axes: list[float], stack: bool, margin: float
) -> Tensor:
    return _volume(features, projections, as_grid(axes), stack, margin, None, 0.0, 0.0)


@torch.library.custom_op("flashbev::view_transform_depth_gather", mutates_args=())
def depth_view_transform(
    features: list[Tensor],
    projections: list[Tensor],
    axes: list[float],
    stack: bool,
    margin: float,
    depth: list[Tensor],
    near: float,
    far: float,
) -> Tensor:
    return _volume(features, projections, as_grid(axes), stack, margin, depth, near, far)


@torch.library.custom_op("flashbev::view_transform_gather_backward", mutates_args=())
def level_gradient(
    grad: Tensor, projections: Tensor, height: int, width: int, axes: list[float], stack: bool, margin: float
) -> Tensor:
    result = grad.new_empty(*projections.shape[:2], height, width, grad.shape[-1])
    for sample, out in enumerate(result.flatten(1, -2)):
        cells, pixels, weights = view_taps(projections[sample], as_grid(axes), height, width, stack, margin)
        out.copy_(
            _pixel_sums(grad[sample].flatten(0, -2).to(weights.dtype), cells, pixels, weights, len(out))
        )
    return result


@torch.library.custom_op("flashbev::view_transform_depth_gather_backward", mutates_args=())
def depth_level_gradients(
    grad: Tensor,
    features: Tensor,
    projections: Tensor,
    axes: list[float],
    stack: bool,
    margin: float,
    depth: Tensor,
    near: float,
    far: float,
    for_features: bool,
    for_depth: bool,
) -> tuple[Tensor, Tensor]:
    by_features, by_depth = _empty_gradients(features, depth, for_features, for_depth)
    for sample, matrices in enumerate(projections):
        hits, entries, shares = view_depth_taps(
            matrices, as_grid(axes), stack, margin, depth.shape[2:], near, far
        )
        table = grad[sample].flatten(0, -2).to(shares.dtype)
        if for_features:
            out = by_features[sample].flatten(0, 2)
            weights = _weigh(hits, depth[sample], entries, shares)
            out.copy_(_pixel_sums(table, hits.cells, hits.pixels, weights, len(out)))
        if for_depth:
            out = by_depth[sample].flatten()
            terms = shares * _sample_products(table, _pixel_table(features[sample], table.dtype), hits)
            out.copy_(table.new_zeros(len(out)).index_add_(0, entries.flatten(), terms.flatten()))
    return by_features, by_depth


def _fake_volume(
    features: list[Tensor], projections: list[Tensor], axes: list[float], stack: bool, *rest: object
) -> Tensor:
    return features[0].new_empty(volume_shape(features[0], as_grid(axes), stack))


@level_gradient.register_fake
def _(grad: Tensor, projections: Tensor, height: int, width: int, *settings: object) -> Tensor:
    return grad.new_empty(*projections.shape[:2], height, width, grad.shape[-1])


@depth_level_gradients.register_fake
def _(grad: Tensor, features: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, depth, _near, _far, for_features, for_depth = rest
    return _empty_gradients(features, depth, for_features, for_depth)


view_transform.register_fake(_fake_volume)
depth_view_transform.register_fake(_fake_volume)
register_gradient(view_transform, plain_gradient(level_gradient))
register_gradient(depth_view_transform, depth_gradient(depth_level_gradients))


def _volume(
    features: list[Tensor],
    projections: list[Tensor],
    grid: BEVGrid,
    stack: bool,
    margin: float,
    depth: list[Tensor] | None,
    near: float,
    far: float,
) -> Tensor:
    volume = features[0].new_empty(volume_shape(features[0], grid, stack))
    for sample, out in enumerate(volume.flatten(1, -2)):
        total = None
        for index, (level, matrices) in enumerate(zip(features, projections, strict=True)):
            if depth is None:
                height, width = level.shape[-2:]
                cells, pixels, weights = view_taps(matrices[sample], grid, height, width, stack, margin)
            else:
                own = depth[index][sample]
                hits, entries, shares = view_depth_taps(
                    matrices[sample], grid, stack, margin, own.shape[1:], near, far
                )
                cells = hits.cells
                pixels = hits.pixels
                weights = _weigh(hits, own, entries, shares)
            table = _pixel_table(level[sample], weights.dtype)
            rows = _weighted_rows(table, pixels, weights, torch.bincount(cells, minlength=len(out)) * 4)
            total = rows if total is None else total.add_(rows)
        assert total is not None
        out.copy_(total)
    return volume


def _empty_gradients(
    features: Tensor, depth: Tensor, for_features: bool, for_depth: bool
) -> tuple[Tensor, Tensor]:
    return (
        features.new_empty(features.movedim(2, -1).shape if for_features else (0,)),
        depth.new_empty(depth.shape if for_depth else (0,)),
    )


def _pixel_table(features: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn (N, C, H, W) into a matrix with one row for each pixel."""
    return features.movedim(1, -1).flatten(0, 2).to(dtype).contiguous()


def _pixel_sums(grad: Tensor, cells: Tensor, pixels: Tensor, weights: Tensor, count: int) -> Tensor:
    """Sum the rows of `grad` (cells, C) into `count` pixels, through the taps that read those pixels."""
    order = pixels.argsort(stable=True)
    return _weighted_rows(grad, cells[order // 4], weights[order], torch.bincount(pixels, minlength=count))


def _sample_products(grad: Tensor, table: Tensor, hits: _Hits) -> Tensor:
    """Return the gradient (T,) of each hit's depth weight: its sample times its cell's row of `grad`."""
    pixels = hits.pixels.view(-1, 4)
    weights = hits.weights.view(-1, 4)
    products = [
        F.embedding_bag(rows, table, mode="sum", per_sample_weights=shares).mul_(grad[cells]).sum(1)
        for cells, rows, shares in zip(
            *(each.split(_BLOCK) for each in (hits.cells, pixels, weights)), strict=True
        )
    ]
    return torch.cat(products)


def _weighted_rows(table: Tensor, rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Weight the given rows of the matrix `table`, and sum them in consecutive groups of sizes `counts`."""
    return F.embedding_bag(
        rows, table.contiguous(), counts.cumsum(0) - counts, mode="sum", per_sample_weights=weights
    )


def view_taps(
    projections: Tensor, grid: BEVGrid, height: int, width: int, stack: bool, margin: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Find one sample's T hits (pairs of a voxel and a camera that sees it), sorted by output cell.

    Returns each hit's cell (T,), and the pixel indices (4T,) and weights (4T,) of its four bilinear taps. The
    pixel indices run over all cameras.
    """
    return _find_hits(*project(projections, grid, height, width, margin), height, width, stack)[:3]


def view_depth_taps(
    projections: Tensor, grid: BEVGrid, stack: bool, margin: float, size: torch.Size, near: float, far: float
) -> tuple[_Hits, Tensor, Tensor]:
    """Find one sample's hits, and the eight depth weights that each one reads, of `size` (D, H, W) a camera.

    Returns the hits, those entries' indices (8, T) into (N, D, H, W), and their trilinear shares (8, T).
    """
    bins, height, width = size
    u, v, distance, seen = locate(projections, grid, height, width, margin)
    hits = _find_hits(u, v, seen, height, width, stack)
    layers, linear = _neighbours(bin_position(distance.flatten()[hits.pairs], bins, near, far), bins)
    pixels = hits.pixels.view(-1, 4).T
    bilinear = hits.weights.view(-1, 4).T * hits.counts
    plane = height * width
    entries = pixels + ((pixels[0] // plane * (bins - 1) + layers) * plane)[:, None]
    return hits, entries.flatten(0, 1), (linear[:, None] * bilinear).flatten(0, 1)


def _weigh(hits: _Hits, depth: Tensor, entries: Tensor, shares: Tensor) -> Tensor:
    """Return the taps' weights (4T,), each multiplied by its hit's weight in `depth` (N, D, H, W)."""
    return (
        hits.weights.view(-1, 4) * (depth.flatten()[entries].to(shares.dtype) * shares).sum(0)[:, None]
    ).flatten()


def _find_hits(u: Tensor, v: Tensor, seen: Tensor, height: int, width: int, stack: bool) -> _Hits:
    _, Z, X, Y = seen.shape
    u, v, seen = u.flatten(), v.flatten(), seen.flatten(1)
    if stack:
        cells, camera = seen.T.nonzero().unbind(1)
        voxel = cells
    else:
        cells, layer = seen.view(-1, X * Y).T.nonzero().unbind(1)
        camera = layer // Z
        voxel = layer % Z * (X * Y) + cells
    hit = camera * (Z * X * Y) + voxel
    columns, column_weights = _neighbours(u[hit], width)
    rows, row_weights = _neighbours(v[hit], height)
    counts = seen.sum(0, dtype=torch.uint8)[voxel]
    row_weights /= counts
    pixels = ((camera * height + rows) * width)[:, None] + columns
    weights = row_weights[:, None] * column_weights
    return _Hits(cells, pixels.flatten(0, 1).T.flatten(), weights.flatten(0, 1).T.flatten(), counts, hit)


def _neighbours(position: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return the pixels on both sides of each position (2, T), and their weights, zero outside the map."""
    low = position.floor()
    index = torch.stack([low, low + 1])
    inside = index.clamp(0, size - 1)
    return inside.long(), (1 - (position - index).abs()) * (inside == index)
