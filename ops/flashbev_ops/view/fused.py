"""The view transform's Triton kernels are registered here as differentiable operators."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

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
_FORWARD_TILE = (2, 4)
_BACKWARD_TILE = (4, 8)
_TILE_CHANNELS = 128
_FORWARD_LANES = 64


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
    maps = _channels_last(features).movedim(2, -1).flatten(2, 3) if for_depth else None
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
    """The backward kernel takes these of the depth weights. The last three are for their own gradient."""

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
    first = features[0]
    last = len(features) - 1
    batch, cameras, channels, _, _ = first.shape
    out = first.new_empty(volume_shape(first, grid, stack))
    # A pyramid's running sum stays in float32 until its last level.
    partial = torch.empty_like(out, dtype=torch.float32) if last and out.dtype != torch.float32 else out
    tiles, constants = _tiling(int(cameras), int(channels), grid, float(margin), _FORWARD_TILE)
    lanes = power_of_two(channels, _FORWARD_LANES)
    row_threads = max(8, lanes * out.element_size() // 16)  # A thread loads 16 bytes.
    for index, level in enumerate(features):
        level = _channels_last(level)
        weights = depth[index] if depth else None
        strides, unit, is_narrow = _layout(level)
        wrap_triton(gather_kernel, out)[(batch * tiles,)](
            *(level, projections[index].contiguous(), partial, out if index == last else partial, weights),
            *(*strides, level.shape[3], level.shape[4]),
            *_depth_arguments(weights, near, far),
            *constants,
            *(lanes, row_threads, stack, index > 0, unit, is_narrow),
            num_warps=math.prod(_FORWARD_TILE) * row_threads // 32,
        )
    return out


def _layout(level: Tensor) -> tuple[tuple[int, ...], int, bool]:
    """Return the forward kernel's four strides, its UNIT and NARROW. A side of one pixel gets no stride."""
    _, cameras, _, height, width = level.shape
    stride_b, stride_n, _, stride_h, stride_w = level.stride()
    stride_h = stride_h if height > 1 else 0
    stride_w = int(stride_w) if width > 1 else 0
    unit = math.gcd(16, stride_w)
    unit = 1 if stride_n % unit or stride_h % unit else unit
    is_narrow = bool(cameras * stride_n + height * stride_h + width * stride_w < 2**31 * unit)
    return (stride_b, stride_n, stride_h, stride_w), unit, is_narrow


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
    batch, cameras, _, _ = projections.shape
    strides = grad.stride()
    depth, near, far, features, depth_scales, depth_out = weighting
    stride_x, stride_y = int(strides[-3]), int(strides[-2])
    tiles, constants = _tiling(int(cameras), int(grad.shape[-1]), grid, float(margin), _BACKWARD_TILE)
    wrap_triton(scatter_kernel, grad)[(batch * tiles * grid.z[2],)](
        *(grad, projections.contiguous(), scales, out, depth, features, depth_scales, depth_out),
        *(strides if stack else (strides[0], 0, *strides[1:])),
        *(height, width),
        *((0, 0, 0) if features is None else features.stride()[:3]),
        *_depth_arguments(depth, near, far),
        *constants,
        *(math.gcd(16, stride_x, stride_y), grid.x[2] * stride_x + grid.y[2] * stride_y < 2**31),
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
    cameras: int, channels: int, grid: BEVGrid, margin: float, tile: tuple[int, int]
) -> tuple[int, tuple[float, ...]]:
    """Return the number of tiles per sample, and the arguments of both kernels from N to TILE_Y."""
    tile_channels = power_of_two(channels, _TILE_CHANNELS)
    tiles = blocks(channels, tile_channels) * blocks(grid.x[2], tile[0]) * blocks(grid.y[2], tile[1])
    geometry = margin, *grid.shape, *grid.low, *grid.cell
    return tiles, (cameras, channels, *geometry, power_of_two(cameras), tile_channels, *tile)


def _channels_last(features: Tensor) -> Tensor:
    """Return the features (B, N, C, H, W) with contiguous channels, copying only if necessary."""
    batch, cameras, channels, height, width = features.shape
    if features.stride(2) == 1 or channels == 1:
        return features
    out = features.new_empty(batch, cameras, height, width, channels)
    block_p = 32
    block_c = power_of_two(channels, _TILE_CHANNELS)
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
    return out.movedim(-1, 2)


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
