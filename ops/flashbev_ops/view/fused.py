"""The view transform's Triton kernels as differentiable operators."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.library import triton_op, wrap_triton

from flashbev_ops.backend import blocks, power_of_two
from flashbev_ops.grid import BEVGrid
from flashbev_ops.view.kernels.gather import gather_kernel
from flashbev_ops.view.kernels.scatter import scatter_kernel
from flashbev_ops.view.kernels.transpose import channels_last_kernel
from flashbev_ops.view.operator import as_grid, register_gradient, volume_shape

# Tuned by a sweep on an H200. Larger tiles share more pixels, but leave fewer programs to hide latency.
_FORWARD_TILE, _FORWARD_LANES = (2, 4), 64
_BACKWARD_TILE, _BACKWARD_LANES = (4, 8), 32
_TILE_CHANNELS = 128


@triton_op("flashbev::view_transform", mutates_args=())
def view_transform(
    features: list[Tensor], projections: list[Tensor], axes: list[float], stack: bool, margin: float
) -> Tensor:
    grid = as_grid(axes)
    batch, cameras, channels = features[0].shape[:3]
    out = features[0].new_empty(volume_shape(features[0], grid, stack))
    # A pyramid's running sum stays in float32 until its last level.
    rounds = len(features) > 1 and out.dtype != torch.float32
    partial = torch.empty_like(out, dtype=torch.float32) if rounds else out
    tiles, constants = _tiling(cameras, channels, grid, margin, _FORWARD_TILE, _FORWARD_LANES)
    row_threads = max(8, constants["LANES"] * out.element_size() // 16)  # A thread loads 16 bytes.
    with torch.cuda.device_of(out):
        for index, (level, matrices) in enumerate(zip(features, projections, strict=True)):
            level = _channels_last(level)
            wrap_triton(gather_kernel)[(batch * tiles,)](
                level,
                matrices.contiguous(),
                partial,
                out if index == len(features) - 1 else partial,
                *level.stride()[:4],
                *level.shape[2:4],
                **constants,
                HEIGHTS=row_threads,
                STACK=stack,
                ADD=index > 0,
                num_warps=math.prod(_FORWARD_TILE) * row_threads // 32,
            )
    return out


@triton_op("flashbev::view_transform_backward", mutates_args=())
def level_gradient(
    grad: Tensor, projections: Tensor, height: int, width: int, axes: list[float], stack: bool, margin: float
) -> Tensor:
    grid = as_grid(axes)
    X, Y, Z = grid.shape
    batch, cameras, channels = *projections.shape[:2], grad.shape[-1]
    # Integer sums, unlike float ones, do not depend on the order in which the atomics land.
    fixed_point = torch.are_deterministic_algorithms_enabled()
    scales = _fixed_point_scales(grad, X * Y * Z) if fixed_point else projections
    dtype = torch.int64 if fixed_point else torch.float32
    out = grad.new_zeros(batch, cameras, height, width, channels, dtype=dtype)
    volume = grad if stack else grad[:, None].expand(-1, Z, -1, -1, -1)
    tiles, constants = _tiling(cameras, channels, grid, margin, _BACKWARD_TILE, _BACKWARD_LANES)
    with torch.cuda.device_of(out):
        wrap_triton(scatter_kernel)[(batch * tiles * Z,)](
            grad,
            projections.contiguous(),
            scales,
            out,
            *volume.stride(),
            height,
            width,
            **constants,
            STEPS=8,
            FIXED_POINT=fixed_point,
            num_warps=1,
        )
    return (out / scales[:, None, None, None] if fixed_point else out).to(grad.dtype)


register_gradient(view_transform, level_gradient)


def _tiling(
    cameras: int, channels: int, grid: BEVGrid, margin: float, tile: tuple[int, int], lanes: int
) -> tuple[int, dict[str, Any]]:
    """Return the number of tiles per sample, and the compile-time arguments that both kernels take."""
    cameras, channels = int(cameras), int(channels)
    lanes, tile_channels = power_of_two(channels, lanes), power_of_two(channels, _TILE_CHANNELS)
    tiles = blocks(channels, tile_channels) * blocks(grid.x[2], tile[0]) * blocks(grid.y[2], tile[1])
    names = ("X", "Y", "Z", "LOW_X", "LOW_Y", "LOW_Z", "CELL_X", "CELL_Y", "CELL_Z", "TILE_X", "TILE_Y")
    return tiles, {
        "N": cameras,
        "C": channels,
        "MARGIN": float(margin),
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
    wrap_triton(channels_last_kernel)[(programs,)](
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


def _fixed_point_scales(grad: Tensor, terms: int) -> Tensor:
    """Return scale factors (B, C) such that a sum of `terms` scaled gradients cannot overflow 63 bits.

    A channel whose gradient is not finite gets NaN, so that mixed-precision loss scaling still sees the
    overflow.
    """
    largest = torch.linalg.vector_norm(grad, math.inf, dim=tuple(range(1, grad.ndim - 1))).float()
    scales = (2.0**62 / terms / largest).clamp(max=2.0**126)
    return scales.where(largest.isfinite(), math.nan).contiguous()
