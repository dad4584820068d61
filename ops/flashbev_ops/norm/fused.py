"""The fused norm launches three Triton kernels in each pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashbev_ops.backend import blocks, channels_last, power_of_two
from flashbev_ops.launch import wrap_triton
from flashbev_ops.norm import kernels
from flashbev_ops.norm.state import Activation, NormState

_TILE = 2048  # Values.
_TILE_CHANNELS = 64
_PROGRAMS = 1056  # More would leave more sums to join, and fewer would not keep the memory busy.
_JOINED = 256, 8  # The programs and the channels in a tile of sums.


class _Layout(NamedTuple):
    groups: int
    rows: int  # Of one group.
    channels: int
    tile: tuple[int, int]  # Rows and channels.
    programs: int  # For one block of channels of one group.

    @staticmethod
    def of(values: Tensor, groups: int) -> "_Layout":
        channels = values.shape[1]
        rows = values.numel() // (groups * channels)
        width = power_of_two(channels, _TILE_CHANNELS)
        programs = min(blocks(rows, _TILE // width), max(_PROGRAMS // (groups * blocks(channels, width)), 1))
        return _Layout(groups, rows, channels, (_TILE // width, width), programs)

    def over_rows(self, kernel: Any, tensors: tuple[Any, ...], *constants: object) -> None:
        grid = blocks(self.channels, self.tile[1]), self.programs, self.groups
        wrap_triton(kernel, tensors[0])[grid](*tensors, self.rows, self.channels, *constants, *self.tile)

    def over_sums(self, kernel: Any, *arguments: Any) -> None:
        grid = blocks(self.channels, _JOINED[1]), 1, self.groups
        wrap_triton(kernel, arguments[0])[grid](*arguments, *_JOINED)

    def floats(self, like: Tensor, *sizes: int) -> Tensor:
        return like.new_empty(self.groups, *sizes, self.channels, dtype=torch.float32)


class Normalize(torch.autograd.Function):
    """The backward pass computes the activation's input again, so only the norm's input is saved."""

    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        scale: Tensor | None,
        shift: Tensor | None,
        residual: Tensor | None,
        norm: NormState,
        activation: Activation,
        mask: Tensor | None,
    ) -> Tensor:
        layout = _Layout.of(values, len(values) if norm.mean is None else 1)
        if mask is not None:
            mask = mask[:, None].expand(-1, values.shape[2:].numel()).contiguous()
        residual = None if residual is None else channels_last(residual)
        sums = layout.floats(values, layout.programs, 3)
        moments = layout.floats(values, 3)
        out = torch.empty_like(values)
        layout.over_rows(kernels.norm_sums_kernel, (values, mask, sums))
        layout.over_sums(
            kernels.norm_moments_kernel,
            *(values, mask, sums, moments, norm.mean, norm.variance, norm.calls),
            *(layout.rows, layout.programs, layout.channels, norm.eps, norm.momentum),
        )
        saved = values, mask, moments, scale, shift, residual
        layout.over_rows(kernels.normalize_kernel, (*saved, out), activation)
        ctx.save_for_backward(*saved)
        ctx.layout = layout
        ctx.activation = activation
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *saved, residual = ctx.saved_tensors
        values, _, _, scale, shift = saved
        layout: _Layout = ctx.layout
        activation = ctx.activation
        grad = channels_last(grad)
        of_residual = None if residual is None else torch.empty_like(residual)
        sums = layout.floats(values, layout.programs, 2)
        layout.over_rows(
            kernels.norm_gradient_sums_kernel, (*saved, residual, grad, of_residual, sums), activation
        )
        if of_residual is not None:  # It has been through the activation, which spares reading the residual.
            grad = of_residual
            activation = None
        totals = layout.floats(values), layout.floats(values)
        layout.over_sums(kernels.norm_totals_kernel, sums, *totals, layout.programs, layout.channels)
        out = torch.empty_like(values)
        layout.over_rows(kernels.norm_gradient_kernel, (*saved, grad, *totals, out), activation)
        of_shift, of_scale = [
            None if weight is None else total.sum_to_size(1, layout.channels)[0]
            for weight, total in zip((shift, scale), totals, strict=True)
        ]
        return out, of_scale, of_shift, of_residual, None, None, None
