"""The FlashBEV view transform turns camera features into a bird's-eye view."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, Literal

import torch
from torch import Tensor

from flashbev_ops.backend import FLOAT_DTYPES, HAS_TRITON, Backend, as_share, refuse_tangents, uses_kernels
from flashbev_ops.grid import BEVGrid
from flashbev_ops.view import gather, tensorized

if HAS_TRITON:
    from flashbev_ops.view import fused

Height = Literal["sum", "stack"]

MAX_CAMERAS = 64  # The kernels keep the cameras that see a tile in one 64-bit word.


def view_transform(
    features: Tensor | Sequence[Tensor],
    projections: Tensor | Sequence[Tensor],
    grid: BEVGrid,
    height: Height = "sum",
    margin: float = 0.5,
    backend: Backend = "fused",
    *,
    depth: Tensor | Sequence[Tensor] | None = None,
    depth_range: tuple[float, float] | None = None,
) -> Tensor:
    """Sample each voxel's centre in the cameras that see it, and take their mean.

    A camera sees a voxel if its depth is positive, `-margin < u < W - 1 + margin`, and likewise v.
    Sampling is bilinear, with zeros outside the map. Geometry and sums are at least float32,
    whatever the features' dtype, autocast and TF32 say. A NaN or all-zero matrix sees nothing.

    Args:
        features: (B, N, C, H, W) in any strides; channels-last is fastest. float32, float16 or
            bfloat16, or float64 outside the kernels. A sequence is a pyramid, whose levels may
            differ in H and W; their results are added.
        projections: (B, N, 3, 4), from grid metres to homogeneous feature pixels (u, v, 1) * depth,
            with pixel centres at integers. One for each level. They receive no gradient.
        grid: The voxels.
        height: "sum" adds a column's voxels; "stack" keeps them.
        margin: How far past the outermost pixel centres a camera sees, from 0 to 1.
        backend: "fused", or "tensorized" for the plain PyTorch form of the same sum.
        depth: (B, N, D, H, W) in any strides and float dtype, one for each level: each feature pixel's
            weights for D >= 2 evenly spaced depths. A sample is multiplied by the weight at its pixel
            position and depth, which is interpolated linearly along all three, with zeros outside. So
            it fades to zero over one step past each end. The mean still counts every camera that sees.
        depth_range: The first and the last of those depths, (near, far), in the projections' unit.

    Returns:
        (B, C, X, Y) for "sum" or (B, C, Z, X, Y) for "stack", in the features' dtype, and zero where
        no camera sees. The fused result is channels-last in memory.
    """
    levels = _as_levels("features", features)
    matrices = _as_levels("projections", projections)
    _check_levels(levels, matrices)
    if not isinstance(grid, BEVGrid):
        raise TypeError(f"grid must be a BEVGrid, not {type(grid).__name__}")
    if height not in ("sum", "stack"):
        raise ValueError(f"height must be 'sum' or 'stack', not {height!r}")
    margin = as_share("margin", margin)
    weights: list[Tensor] = []
    weighting: tuple[Any, ...] = ()
    if depth is not None or depth_range is not None:
        if depth is None or depth_range is None:
            raise ValueError("depth and depth_range must be given together")
        weights = _as_levels("depth", depth)
        _check_depth(levels, weights)
        weighting = weights, *_as_range(depth_range)

    kernels = uses_kernels(backend, levels[0].device)
    if kernels and levels[0].dtype == torch.float64:
        raise TypeError("features in float64 need backend='tensorized' on a GPU")
    if kernels and weights and any(level.dtype == torch.float64 for level in weights):
        raise TypeError("depth in float64 needs backend='tensorized' on a GPU")
    precision = torch.float64 if levels[0].dtype == torch.float64 else torch.float32
    matrices = [matrix if matrix.dtype == precision else matrix.to(precision) for matrix in matrices]
    stack = height == "stack"
    if backend == "tensorized":
        return tensorized.view_transform(levels, matrices, grid, stack, margin, *weighting)
    refuse_tangents(*levels, *matrices, *weights)
    form = fused if kernels else gather
    op = form.depth_view_transform if weights else form.view_transform
    volume = op(levels, matrices, [*grid.x, *grid.y, *grid.z], stack, margin, *weighting)
    return volume.movedim(-1, 1)


def _as_levels(name: str, value: Tensor | Sequence[Tensor]) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    levels = list(value) if isinstance(value, Sequence) else []
    if not levels or not all(isinstance(level, Tensor) for level in levels):
        raise TypeError(f"{name} must be a tensor or a non-empty sequence of tensors")
    return levels


def _check_levels(levels: list[Tensor], matrices: list[Tensor]) -> None:
    if len(levels) != len(matrices):
        raise ValueError(f"features has {len(levels)} levels but projections has {len(matrices)}")
    first = levels[0]
    for level, matrix in zip(levels, matrices, strict=True):
        shape = tuple(level.shape)
        if level.ndim != 5 or 0 in shape[1:]:
            raise ValueError(f"features must be (B, N, C, H, W), where only B may be 0, not {shape}")
        if shape[1] > MAX_CAMERAS:
            raise ValueError(f"features has {shape[1]} cameras; the limit is {MAX_CAMERAS}")
        if level.dtype not in FLOAT_DTYPES:
            raise TypeError(f"features must be float32, float16, bfloat16 or float64, not {level.dtype}")
        if level is not first and _kind(level) != _kind(first):
            raise ValueError("every level of features must have the same B, N, C, dtype and device")
        if matrix.shape != (*shape[:2], 3, 4):
            raise ValueError(f"projections must be {(*shape[:2], 3, 4)}, not {tuple(matrix.shape)}")
        if matrix.device != level.device:
            raise ValueError(f"projections is on {matrix.device} but features is on {level.device}")
        check_geometry("projections", matrix)


def _kind(level: Tensor) -> tuple[object, ...]:
    return *level.shape[:3], level.dtype, level.device


def _check_depth(levels: list[Tensor], weights: list[Tensor]) -> None:
    if len(levels) != len(weights):
        raise ValueError(f"features has {len(levels)} levels but depth has {len(weights)}")
    for level, depth in zip(levels, weights, strict=True):
        batch, cameras, _, height, width = level.shape
        shape = tuple(depth.shape)
        if depth.ndim != 5 or (*shape[:2], *shape[3:]) != (batch, cameras, height, width):
            raise ValueError(f"depth must be ({batch}, {cameras}, D, {height}, {width}), not {shape}")
        if shape[2] < 2:
            raise ValueError(f"depth needs at least 2 depths, one at each end of depth_range, not {shape[2]}")
        if depth.dtype not in FLOAT_DTYPES:
            raise TypeError(f"depth must be float32, float16, bfloat16 or float64, not {depth.dtype}")
        if depth.device != level.device:
            raise ValueError(f"depth is on {depth.device} but features is on {level.device}")


def _as_range(ends: object) -> tuple[float, float]:
    if isinstance(ends, Sequence) and len(ends) == 2 and all(isinstance(end, Real) for end in ends):
        near, far = float(ends[0]), float(ends[1])
        if 0 <= near < far < math.inf:
            return near, far
    raise ValueError(f"depth_range must be two finite numbers (near, far) with 0 <= near < far, not {ends!r}")


def check_geometry(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in (torch.float32, torch.float64):
        raise TypeError(
            f"{name} must be float32 or float64, not {tensor.dtype}: compute them outside autocast"
        )
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, which this op does not provide: detach it")
