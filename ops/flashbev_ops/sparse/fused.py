"""Sparse convolution's Triton products are registered here as operators, with their gradients."""

import math
from typing import Any

import torch
from torch import Tensor

from flashbev_ops.backend import blocks, power_of_two
from flashbev_ops.launch import wrap_triton
from flashbev_ops.operators import operator
from flashbev_ops.sparse.kernels.halves import halves_kernel
from flashbev_ops.sparse.kernels.products import (
    convolve_kernel,
    narrow_convolve_kernel,
    weight_gradient_kernel,
)
from flashbev_ops.sparse.sites import Sites, sorted_keys
from flashbev_ops.sparse.tables import geometry_of, neighbour_table
from flashbev_ops.sparse.tiles import convolution_tiles, gradient_tiles
from flashbev_ops.sparse.window import Window


@operator("sparse_convolve")
def sparse_convolve(
    features: Tensor,
    weight: Tensor,
    table: Tensor,
    mirrored: bool = False,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
    mean: Tensor | None = None,
    variance: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    eps: float = 0.0,
) -> Tensor:
    """See `convolve_kernel`. It has no gradient of its own; `Convolution` gives it one."""
    count = table.shape[1]
    outputs, *kernel, channels = map(int, weight.shape)
    out = features.new_empty((count, outputs))
    taps = math.prod(kernel)
    tiles = convolution_tiles(features, count, channels, outputs, taps)
    weight = weight if weight.dtype == features.dtype else weight.to(features.dtype)
    features, weight = features.contiguous(), weight.contiguous()
    operands: tuple[Tensor | None, ...] = features, weight
    if tiles.is_narrow:
        launch = wrap_triton(narrow_convolve_kernel, out)
    else:
        launch = wrap_triton(convolve_kernel, out)
        operands = _halves(features, weight) if tiles.precision == "halves" else (*operands, None, None)
    launch[(blocks(count, tiles.rows) * blocks(outputs, tiles.outputs),)](
        *(*operands, table, out),
        *(bias, mean, variance, scale, shift, residual),
        *(count, channels, outputs, taps, kernel[-1], eps, relu, mirrored, *tiles[:4]),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    return out


def _halves(features: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    """Run `halves_kernel`. The weight is split in every call, so that no copy can go stale."""
    count, channels = features.shape
    outputs = int(weight.shape[0])
    length = int(weight.numel()) // outputs
    block_c = power_of_two(channels, 512)
    halves = [each.new_empty(2 * each.numel(), dtype=torch.float16) for each in (features, weight)]
    results = (*halves, features.new_empty(count), features.new_empty(outputs))
    block_r = 2048 // block_c
    launch = wrap_triton(halves_kernel, halves[0])[(outputs + blocks(count, block_r),)]
    launch(features, weight, *results, count, int(channels), outputs, length, block_r, block_c)
    return results


@operator("sparse_weight_gradient")
def sparse_weight_gradient(features: Tensor, grad: Tensor, table: Tensor) -> Tensor:
    """Return the gradient (O, taps, C) in float32. Its sums have a fixed order, so every run agrees."""
    taps = int(table.shape[0]) - 1
    count = table.shape[1]
    channels = int(features.shape[1])
    outputs = int(grad.shape[1])
    tiles, programs, share = gradient_tiles(features, count, channels, outputs, taps)
    partial = grad.new_empty(blocks(count, share), outputs, taps, channels, dtype=torch.float32)
    wrap_triton(weight_gradient_kernel, partial)[(programs, partial.shape[0])](
        *(features.contiguous(), grad.contiguous(), table, partial),
        *(count, share, channels, outputs, taps, *tiles[:4]),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    return partial.sum(0)


class Convolution(torch.autograd.Function):
    """The input gradient is again a convolution, from the outputs to the inputs."""

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        table: Tensor,
        inputs: Sites,
        outputs: Sites,
        window: Window,
    ) -> Tensor:
        ctx.save_for_backward(features, weight, table, inputs.indices, sorted_keys(outputs)[0])
        ctx.submanifold = window.submanifold
        ctx.layout = inputs.batch, list(inputs.shape), list(outputs.shape), geometry_of(window)
        return sparse_convolve(features, weight, table)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        features, weight, table, indices, output_keys = ctx.saved_tensors
        grad = grad.contiguous()
        of_features = None
        of_weight = None
        if ctx.needs_input_grad[1]:
            of_weight = sparse_weight_gradient(features, grad, table).view(weight.shape).to(weight.dtype)
        if ctx.needs_input_grad[0]:
            # Being neighbours is mutual among submanifold sites, so their table serves with mirrored taps.
            if not ctx.submanifold:
                layout: tuple[int, list[int], list[int], list[int]] = ctx.layout
                table = neighbour_table(indices, output_keys, None, None, *layout, True)
            transposed = weight.transpose(0, -1).to(grad.dtype, memory_format=torch.contiguous_format)
            of_features = sparse_convolve(grad, transposed, table, ctx.submanifold)
        return of_features, of_weight, None, None, None, None
