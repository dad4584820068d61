"""This is the view transform in plain PyTorch, which stores a sample for every camera and voxel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from flashbev_ops.grid import BEVGrid


def project(
    projections: Tensor, grid: BEVGrid, height: int, width: int, margin: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return every voxel's pixel (u, v) in every camera, and whether it is visible, each (..., Z, X, Y)."""
    u, v, _, seen = locate(projections, grid, height, width, margin)
    return u, v, seen


def visible_voxels(projections: Tensor, grid: BEVGrid, height: int, width: int, margin: float) -> Tensor:
    """Return whether each camera (..., 3, 4) sees each voxel (..., Z, X, Y), by `view_transform`'s rule."""
    return locate(projections, grid, height, width, margin)[3]


def locate(
    projections: Tensor, grid: BEVGrid, height: int, width: int, margin: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return every voxel's u, v and depth in every camera, and whether it is visible, each (..., Z, X, Y).

    `projections` is (..., 3, 4). Elementwise products stop TF32 and autocast from lowering the precision.
    """
    x, y, z = grid.centres(projections.device, projections.dtype)
    by_x, by_y, by_z, offset = projections[..., None, None, None, :].unbind(-1)
    u, v, depth = (by_x * x[:, None] + (by_y * y + (by_z * z[:, None, None] + offset))).unbind(-4)
    u, v = u / depth, v / depth
    seen = (depth > 0) & (u > -margin) & (u < width - 1 + margin) & (v > -margin) & (v < height - 1 + margin)
    return u, v, depth, seen


def bin_position(distance: Tensor, bins: int, near: float, far: float) -> Tensor:
    """Convert depths to positions among the bins, from 0 at `near` to `bins - 1` at `far`.

    A position more than one bin outside has no weight, so clamping it changes nothing, and keeps it finite.
    """
    return ((distance - near) * ((bins - 1) / (far - near))).clamp(-2, bins + 1)


def view_transform(
    features: list[Tensor],
    projections: list[Tensor],
    grid: BEVGrid,
    stack: bool,
    margin: float,
    depth: list[Tensor] | None = None,
    near: float = 0.0,
    far: float = 0.0,
) -> Tensor:
    """Return (B, C, Z, X, Y) if `stack`, else (B, C, X, Y); see `flashbev_ops.view_transform`."""
    total = None
    for index, (level, matrices) in enumerate(zip(features, projections, strict=True)):
        weights = depth[index].to(matrices.dtype) if depth else None
        volume = _camera_mean(level.to(matrices.dtype), matrices, grid, margin, weights, near, far)
        bev = volume if stack else volume.sum(2, dtype=volume.dtype)
        total = bev if total is None else total + bev
    assert total is not None
    return total.to(features[0].dtype)


def _camera_mean(
    features: Tensor,
    projections: Tensor,
    grid: BEVGrid,
    margin: float,
    depth: Tensor | None,
    near: float,
    far: float,
) -> Tensor:
    batch, cameras, channels, height, width = features.shape
    X, Y, Z = grid.shape
    u, v, distance, seen = locate(projections, grid, height, width, margin)
    position = torch.stack([(2 * u + 1) / width - 1, (2 * v + 1) / height - 1], dim=-1)
    # Unseen voxels may project to NaN or infinity. Moving them far outside the map also saves their reads.
    position = position.masked_fill(~seen[..., None], -4.0).view(batch * cameras, Z * X, Y, 2)
    samples = F.grid_sample(features.flatten(0, 1), position, align_corners=False)
    share = seen.to(features.dtype) / seen.sum(1, keepdim=True).clamp(min=1)
    if depth is not None:
        bins = depth.shape[2]
        along = ((2 * bin_position(distance, bins, near, far) + 1) / bins - 1).masked_fill(~seen, -4.0)
        position = torch.cat([position, along.view(batch * cameras, Z * X, Y, 1)], dim=-1)
        weights = F.grid_sample(depth.flatten(0, 1)[:, None], position[:, None], align_corners=False)
        share = share * weights.view_as(share)
    return (samples.view(batch, cameras, channels, Z, X, Y) * share[:, :, None]).sum(1)
