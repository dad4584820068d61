"""The view transform's Triton kernels as differentiable operators."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.library import triton_op, wrap_triton

from flashbev_ops.backend import blocks, power_of_two
from flashbev_ops.grid import BEVGrid
from flashbev_ops.view.kernels import channels_last_kernel, gather_kernel, scatter_kernel
from flashbev_ops.view.operator import as_grid, register_gradient, volume_shape

FORWARD = dict(TILE_X=2, TILE_Y=4, HEIGHTS=16, CH=128, BYTES=256, UNROLL=1, num_warps=4)
BACKWARD = dict(TILE_X=4, TILE_Y=8, HEIGHTS=1, STEPS=8, AHEAD=2, CH=128, BYTES=128, num_warps=1)
TRANSPOSE = dict(BLOCK_P=32, BLOCK_C=128, num_warps=4)


@triton_op("flashbev::view_transform", mutates_args=())
def view_transform(
    features: list[Tensor], projections: list[Tensor], axes: list[float], stack: bool, margin: float
) -> Tensor:
    grid = as_grid(axes)
    X, Y, Z = grid.shape
    batch, cameras, channels = features[0].shape[:3]
    out = features[0].new_empty(volume_shape(features[0], grid, stack))
    # A pyramid's running sum stays in float32 until its last level.
    rounds = len(features) > 1 and out.dtype != torch.float32
    partial = torch.empty_like(out, dtype=torch.float32) if rounds else out
    cfg = dict(FORWARD)
    constants = _constants(
        cameras, channels, out.element_size(), grid, margin, cfg.pop("CH"), cfg.pop("BYTES")
    )
    channel_blocks = blocks(channels, constants["CHUNKS"] * constants["LANES"])
    programs = batch * channel_blocks * blocks(X, cfg["TILE_X"]) * blocks(Y, cfg["TILE_Y"])
    with torch.cuda.device_of(out):
        for index, (level, matrices) in enumerate(zip(features, projections, strict=True)):
            level = _channels_last(level)
            wrap_triton(gather_kernel)[(programs,)](
                level,
                matrices.contiguous(),
                partial,
                out if index == len(features) - 1 else partial,
                *level.stride()[:4],
                *level.shape[2:4],
                **constants,
                **cfg,
                STACK=stack,
                ADD=index > 0,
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
    out = grad.new_zeros(
        batch, cameras, height, width, channels, dtype=torch.int64 if fixed_point else torch.float32
    )
    volume = grad if stack else grad[:, None].expand(-1, Z, -1, -1, -1)
    cfg = dict(BACKWARD)
    constants = _constants(cameras, channels, 4, grid, margin, cfg.pop("CH"), cfg.pop("BYTES"))
    channel_blocks = blocks(channels, constants["CHUNKS"] * constants["LANES"])
    strips = blocks(X, cfg["TILE_X"]) * blocks(Y, cfg["TILE_Y"])
    with torch.cuda.device_of(out):
        wrap_triton(scatter_kernel)[(batch * channel_blocks * strips * blocks(Z, cfg["HEIGHTS"]),)](
            grad,
            projections.contiguous(),
            scales,
            out,
            *volume.stride(),
            height,
            width,
            **constants,
            **cfg,
            FIXED_POINT=fixed_point,
        )
    return (out / scales[:, None, None, None] if fixed_point else out).to(grad.dtype)


register_gradient(view_transform, level_gradient)


def _constants(
    cameras: int, channels: int, element_size: int, grid: BEVGrid, margin: float, ch: int, nbytes: int
) -> dict[str, Any]:
    """The compile-time arguments that both kernels take."""
    lanes = power_of_two(channels, nbytes // element_size)
    names = ("X", "Y", "Z", "LOW_X", "LOW_Y", "LOW_Z", "CELL_X", "CELL_Y", "CELL_Z")
    return {
        "N": int(cameras),
        "C": int(channels),
        "MARGIN": float(margin),
        **dict(zip(names, (*grid.shape, *grid.low, *grid.cell), strict=True)),
        "BLOCK_N": power_of_two(cameras),
        "CHUNKS": power_of_two(channels, ch) // lanes,
        "LANES": lanes,
    }


def _channels_last(features: Tensor) -> Tensor:
    """(B, N, C, H, W) as (B, N, H, W, C) with adjacent channels: a view if they are, else a copy."""
    batch, cameras, channels, height, width = features.shape
    if features.stride(2) == 1 or channels == 1:
        return features.movedim(2, -1)
    out = features.new_empty(batch, cameras, height, width, channels)
    cfg = dict(TRANSPOSE)
    cfg["BLOCK_C"] = power_of_two(channels, cfg["BLOCK_C"])
    programs = batch * cameras * blocks(height * width, cfg["BLOCK_P"]) * blocks(channels, cfg["BLOCK_C"])
    wrap_triton(channels_last_kernel)[(programs,)](
        features,
        out,
        *features.stride(),
        height * width,
        width,
        N=int(cameras),
        C=int(channels),
        FLAT=bool(features.stride(3) == width * features.stride(4)),
        **cfg,
    )
    return out


def _fixed_point_scales(grad: Tensor, terms: int) -> Tensor:
    """(B, C) factors such that `terms` scaled gradients cannot overflow 63 bits.

    A channel whose gradient is not finite gets NaN, which loss scaling must be able to notice.
    """
    largest = torch.linalg.vector_norm(grad, math.inf, dim=tuple(range(1, grad.ndim - 1))).float()
    scales = (2.0**62 / terms / largest).clamp(max=2.0**126)
    return scales.where(largest.isfinite(), math.nan).contiguous()
