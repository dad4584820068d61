"""The view transform's `torch.library` operators, in `fused` (GPU) and `gather` (CPU), share this code.

All take `(features, projections, axes, stack, margin)`, where `axes` is (low, high, cells) for x, y and z in
one list. All return a channels-last volume: (B, Z, X, Y, C) if `stack`, else (B, X, Y, C).

The depth-weighted ones also take `(depth, near, far)`. They are operators of their own because they must save
the features, and because the dispatcher's time grows with each argument.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from torch import Tensor

from flashbev_ops.grid import BEVGrid
from flashbev_ops.operators import Gradient


def as_grid(axes: Sequence[float]) -> BEVGrid:
    return _grid(*map(float, axes))


@lru_cache(64)  # A grid's checks take as long as a launch.
def _grid(*axes: float) -> BEVGrid:
    x, y, z = [(axes[i], axes[i + 1], int(axes[i + 2])) for i in (0, 3, 6)]
    return BEVGrid(x, y, z)


def volume_shape(features: Tensor, grid: BEVGrid, stack: bool) -> tuple[int, ...]:
    X, Y, Z = grid.shape
    batch, _, channels = features.shape[:3]
    return (batch, Z, X, Y, channels) if stack else (batch, X, Y, channels)


def plain_gradient(level_gradient: Callable[..., Tensor]) -> Gradient:
    """Build a backward pass that calls `level_gradient(grad, projections, H, W, axes, stack, margin)`.

    That function returns one pyramid level's gradient as (B, N, H, W, C). The op is linear in the features,
    so only the projections are saved.
    """

    def save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        features, projections, *ctx.settings = inputs
        ctx.sizes = [level.shape[-2:] for level in features]
        ctx.save_for_backward(*projections)

    def backward(ctx: Any, grad: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        return [
            level_gradient(grad, matrices, *size, *ctx.settings).movedim(-1, 2) if needed else None
            for matrices, size, needed in zip(ctx.saved_tensors, ctx.sizes, wanted, strict=True)
        ]

    return Gradient((0,), save, backward)


def depth_gradient(level_gradients: Callable[..., tuple[Tensor, Tensor]]) -> Gradient:
    """Build the backward pass of a depth-weighted op, which calls `level_gradients` for each pyramid level.

    That function takes `grad`, then the op's arguments for one level, then whether the gradients of the
    features and of the depth are wanted. It returns them as (B, N, H, W, C) and (B, N, D, H, W), with an
    empty tensor for one that is not wanted.
    """

    def save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        features, projections, *ctx.settings, depth, near, far = inputs
        ctx.depth_range = near, far
        ctx.save_for_backward(*features, *projections, *depth)

    def backward(ctx: Any, grad: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        saved = ctx.saved_tensors
        levels = len(wanted) // 2
        by_features: list[Tensor | None] = []
        by_depth: list[Tensor | None] = []
        for index in range(levels):
            level, matrices, depth = saved[index::levels]
            needs = wanted[index::levels]
            if any(needs):
                grads = level_gradients(grad, level, matrices, *ctx.settings, depth, *ctx.depth_range, *needs)
            by_features.append(grads[0].movedim(-1, 2) if needs[0] else None)
            by_depth.append(grads[1] if needs[1] else None)
        return by_features + by_depth

    return Gradient((0, 5), save, backward)
