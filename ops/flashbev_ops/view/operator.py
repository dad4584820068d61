"""Code shared by the view transform's two `torch.library` operators, in `fused` (GPU) and `gather` (CPU).

Both take `(features, projections, axes, stack, margin)`, where `axes` is (low, high, cells) for x, y and z in
one list. Both return a channels-last volume: (B, Z, X, Y, C) if `stack`, else (B, X, Y, C).
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.library import CustomOpDef

from flashbev_ops.grid import BEVGrid


def as_grid(axes: Sequence[float]) -> BEVGrid:
    x, y, z = [(axes[i], axes[i + 1], int(axes[i + 2])) for i in (0, 3, 6)]
    return BEVGrid(x, y, z)


def volume_shape(features: Tensor, grid: BEVGrid, stack: bool) -> tuple[int, ...]:
    X, Y, Z = grid.shape
    batch, _, channels = features.shape[:3]
    return (batch, Z, X, Y, channels) if stack else (batch, X, Y, channels)


def register_gradient(op: CustomOpDef, level_gradient: Callable[..., Tensor]) -> None:
    """Give `op` a backward pass that calls `level_gradient(grad, projections, H, W, axes, stack, margin)`.

    That function returns one pyramid level's gradient as (B, N, H, W, C). The op is linear in the features,
    so only the projections are saved.
    """

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        features, projections, *ctx.settings = inputs
        ctx.sizes = [level.shape[-2:] for level in features]
        ctx.save_for_backward(*projections)

    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        levels = zip(ctx.saved_tensors, ctx.sizes, ctx.needs_input_grad[0], strict=True)
        grads = [
            level_gradient(grad, matrices, *size, *ctx.settings).movedim(-1, 2) if needed else None
            for matrices, size, needed in levels
        ]
        return grads, [None] * len(grads), None, None, None

    op.register_autograd(backward, setup_context=setup_context)
