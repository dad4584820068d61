"""The kernel that sums rows is registered here as an operator, with its gradient."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from flashbev_ops.backend import blocks, power_of_two
from flashbev_ops.launch import wrap_triton
from flashbev_ops.operators import Gradient, operator
from flashbev_ops.sums.kernels import sum_rows_kernel

_TILE = 1024  # Values.
_TILE_CHANNELS = 128


def _launch(rows: Tensor, members: Tensor, sums: Tensor, backward: bool) -> None:
    groups, places = members.shape
    channels = int(rows.shape[1])
    block_c = power_of_two(channels, _TILE_CHANNELS)
    block_g = _TILE // block_c
    launch = wrap_triton(sum_rows_kernel, sums)[(blocks(groups, block_g), blocks(channels, block_c))]
    sizes = rows.shape[0], groups, int(places), channels
    launch(rows, members.contiguous(), sums, *sizes, backward, block_g, block_c)


@operator("sum_rows_backward")
def _sum_rows_backward(grad: Tensor, members: Tensor, count: int) -> Tensor:
    out = grad.new_zeros(count, grad.shape[1])
    _launch(out, members, grad.contiguous(), True)
    return out


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    rows, members = inputs
    ctx.count = rows.shape[0]
    ctx.save_for_backward(members)


def _backward(ctx: Any, grad: Tensor, wanted: Sequence[bool]) -> list[Tensor]:
    [members] = ctx.saved_tensors
    return [_sum_rows_backward(grad, members, ctx.count)]


@operator("sum_rows", Gradient((0,), _save, _backward))
def sum_rows(rows: Tensor, members: Tensor) -> Tensor:
    out = rows.new_empty(members.shape[0], rows.shape[1])
    _launch(rows.contiguous(), members, out, False)
    return out
