"""The view transform's Triton kernels as differentiable operators."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashbev_ops.backend import blocks, power_of_two
from flashbev_ops.grid import BEVGrid
from flashbev_ops.launch import wrap_triton
from flashbev_ops.operators import operator
from flashbev_ops.view.kernels.gather import gather_kernel
from flashbev_ops.view.kernels.scatter import scatter_kernel
from flashbev_ops.view.kernels.transpose import channels_last_kernel
from flashbev_ops.view.operator import as_grid, depth_gradient, plain_gradient, volume_shape

# Tuned by a sweep on an H200. Larger tiles share more pixels, but leave fewer programs to hide latency.
_FORWARD_TILE, _FORWARD_LANES = (2, 4), 64
_BACKWARD_TILE, _BACKWARD_LANES = (4, 8), 32
_TILE_CHANNELS = 128


@operator("view_transform_backward")
def level_gradient(
    grad: Tensor, projections: Tensor, height: int, width: int, axes: list[float], stack: bool, margin: float
) -> Tensor:
    grid = as_grid(axes)
    scales = _fixed_point_scales(_largest_by_channel(grad), grid) if _uses_fixed_point() else None
    out = _zero_sums(grad, (*projections.shape[:2], height, width, grad.shape[-1]))
    _scatter(grad, projections, height, width, grid, stack, margin, scales, out)
    return (out if scales is None else out / scales[:, None, None, None]).to(grad.dtype)


@operator("view_transform_depth_backward")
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
    grid = as_grid(axes)
    batch, cameras, channels, height, width = features.shape
    out = _zero_sums(grad, (batch, cameras, height, width, channels)) if for_features else None
    depth_out = _zero_sums(grad, depth.shape) if for_depth else None
    scales = depth_scales = None
    if _uses_fixed_point():
        largest = _largest_by_channel(grad)[:, None]
        if for_features:
            # The kernel scales a gradient before it weights it. The floor keeps that step within float32.
            weight = _largest(depth, (2, 3, 4)).clamp(min=2.0**-60)
            scales = _fixed_point_scales(largest * weight[..., None], grid)
        if for_depth:
            depth_scales = _fixed_point_scales((largest * _largest(features, (3, 4))).sum(2), grid)
    maps = _channels_last(features).flatten(2, 3) if for_depth else None
    weighting = _Weighting(depth, near, far, maps, depth_scales, depth_out)
    _scatter(grad, projections, height, width, grid, stack, margin, scales, out, weighting)
    if out is not None and scales is not None:
        out = out / scales[:, :, None, None]
    if depth_out is not None and depth_scales is not None:
        depth_out = depth_out / depth_scales[:, :, None, None, None]
    return (
        features.new_empty(0) if out is None else out.to(features.dtype),
        depth.new_empty(0) if depth_out is None else depth_out.to(depth.dtype),
    )


@operator("view_transform", plain_gradient(level_gradient))
def view_transform(
    features: list[Tensor], projections: list[Tensor], axes: list[float], stack: bool, margin: float
) -> Tensor:
    return _gather(features, projections, as_grid(axes), stack, margin, None, 0.0, 0.0)


@operator("view_transform_depth", depth_gradient(depth_level_gradients))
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
    return _gather(features, projections, as_grid(axes), stack, margin, depth, near, far)


class _Weighting(NamedTuple):
    """What the backward kernel takes about the depth weights. The last three are for their own gradient."""

    depth: Tensor | None = None
    near: float = 0.0
    far: float = 0.0
    features: Tensor | None = None
    scales: Tensor | None = None
    out: Tensor | None = None


_UNWEIGHTED = _Weighting()


def _gather(
    features: list[Tensor],
    projections: list[Tensor],
    grid: BEVGrid,
    stack: bool,
    margin: float,
    depth: list[Tensor] | None,
    near: float,
    far: float,
) -> Tensor:
    batch, cameras, channels = features[0].shape[:3]
    out = features[0].new_empty(volume_shape(features[0], grid, stack))
    # A pyramid's running sum stays in float32 until its last level.
    rounds = len(features) > 1 and out.dtype != torch.float32
    partial = torch.empty_like(out, dtype=torch.float32) if rounds else out
    tiles, constants = _tiling(
        int(cameras), int(channels), grid, float(margin), _FORWARD_TILE, _FORWARD_LANES
    )
    row_threads = max(8, constants["LANES"] * out.element_size() // 16)  # A thread loads 16 bytes.
    for index, (level, matrices) in enumerate(zip(features, projections, strict=True)):
        level, weights = _channels_last(level), depth[index] if depth else None
        wrap_triton(gather_kernel, out)[(batch * tiles,)](
            level,
            matrices.contiguous(),
            partial,
            out if index == len(features) - 1 else partial,
            weights,
            *level.stride()[:4],
            *level.shape[2:4],
            *_depth_arguments(weights, near, far),
            **constants,
            HEIGHTS=row_threads,
            STACK=stack,
            ADD=index > 0,
            num_warps=math.prod(_FORWARD_TILE) * row_threads // 32,
        )
    return out


def _scatter(
    grad: Tensor,
    projections: Tensor,
    height: int,
    width: int,
    grid: BEVGrid,
    stack: bool,
    margin: float,
    scales: Tensor | None,
    out: Tensor | None,
    weighting: _Weighting = _UNWEIGHTED,
) -> None:
    """Add one level's gradients to `out` and `weighting.out`, in fixed point if they have scales."""
    Z = grid.z[2]
    batch, cameras, channels = *projections.shape[:2], grad.shape[-1]
    strides = grad.stride() if stack else (grad.stride(0), 0, *grad.stride()[1:])
    tiles, constants = _tiling(
        int(cameras), int(channels), grid, float(margin), _BACKWARD_TILE, _BACKWARD_LANES
    )
    wrap_triton(scatter_kernel, grad)[(batch * tiles * Z,)](
        grad,
        projections.contiguous(),
        scales,
        out,
        weighting.depth,
        weighting.features,
        weighting.scales,
        weighting.out,
        *strides,
        height,
        width,
        *((0, 0, 0) if weighting.features is None else weighting.features.stride()[:3]),
        *_depth_arguments(weighting.depth, weighting.near, weighting.far),
        **constants,
        STEPS=8,
        FIXED_POINT=scales is not None or weighting.scales is not None,
        num_warps=1,
    )


def _depth_arguments(depth: Tensor | None, near: float, far: float) -> tuple[float, ...]:
    """Return what both kernels take about `depth`: its strides, D, `near`, and the bins per metre."""
    if depth is None:
        return 0, 0, 0, 0, 0, 0, 0.0, 0.0
    bins = int(depth.shape[2])
    return *depth.stride(), bins, float(near), (bins - 1) / float(far - near)


@lru_cache(64)
def _tiling(
    cameras: int, channels: int, grid: BEVGrid, margin: float, tile: tuple[int, int], lanes: int
) -> tuple[int, dict[str, Any]]:
    """Return the number of tiles per sample, and the compile-time arguments that both kernels take."""
    lanes, tile_channels = power_of_two(channels, lanes), power_of_two(channels, _TILE_CHANNELS)
    tiles = blocks(channels, tile_channels) * blocks(grid.x[2], tile[0]) * blocks(grid.y[2], tile[1])
    names = ("X", "Y", "Z", "LOW_X", "LOW_Y", "LOW_Z", "CELL_X", "CELL_Y", "CELL_Z", "TILE_X", "TILE_Y")
    return tiles, {
        "N": cameras,
        "C": channels,
        "MARGIN": margin,
        **dict(zip(names, (*grid.shape, *grid.low, *grid.cell, *tile), strict=True)),
        "BLOCK_N": power_of_two(cameras),
        "CHUNKS": tile_channels // lanes,
        "LANES": lanes,
    }


def _channels_last(features: Tensor) -> Tensor:
    """Turn (B, N, C, H, W) into (B, N, H, W, C) with contiguous channels, copying only if necessary."""
    batch, cameras, channels, height, width = features.shape
    if features.stride(2) == 1 or channels == 1:
        return features.movedim(2, -1)
    out = features.new_empty(batch, cameras, height, width, channels)
    block_p, block_c = 32, power_of_two(channels, _TILE_CHANNELS)
    programs = batch * cameras * blocks(height * width, block_p) * blocks(channels, block_c)
    wrap_triton(channels_last_kernel, out)[(programs,)](
        features,
        out,
        *features.stride(),
        height * width,
        width,
        N=int(cameras),
        C=int(channels),
        FLAT=bool(features.stride(3) == width * features.stride(4)),
        BLOCK_P=block_p,
        BLOCK_C=block_c,
    )
    return out


def _uses_fixed_point() -> bool:
    """Integer sums, unlike float ones, do not depend on the order in which the atomics land."""
    return torch.are_deterministic_algorithms_enabled()


def _zero_sums(grad: Tensor, shape: Sequence[int]) -> Tensor:
    return grad.new_zeros(shape, dtype=torch.int64 if _uses_fixed_point() else torch.float32)


def _largest(tensor: Tensor, dims: tuple[int, ...]) -> Tensor:
    return torch.linalg.vector_norm(tensor, math.inf, dim=dims).float()


def _largest_by_channel(grad: Tensor) -> Tensor:
    return _largest(grad, tuple(range(1, grad.ndim - 1)))


def _fixed_point_scales(largest: Tensor, grid: BEVGrid) -> Tensor:
    """Return scale factors such that a sum of one term per voxel, each up to `largest`, fits in 63 bits.

    A bound that is not finite gets NaN, so that mixed-precision loss scaling still sees the overflow.
    """
    scales = (2.0**62 / math.prod(grid.shape) / largest).clamp(max=2.0**126)
    return scales.where(largest.isfinite(), math.nan).contiguous()
