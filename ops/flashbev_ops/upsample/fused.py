"""The fused upsampling launches one Triton kernel in each pass."""

from typing import Any

import torch
from torch import Tensor

from flashbev_ops.backend import blocks, channels_last, power_of_two
from flashbev_ops.launch import wrap_triton
from flashbev_ops.upsample.kernels import doubling_kernel

_TILE = 1024  # Values.
_TILE_CHANNELS = 64


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor) -> Tensor:
        return _resampled(maps, halves=False)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _resampled(grad if grad.stride(1) == 1 else channels_last(grad), halves=True)


def _resampled(maps: Tensor, halves: bool) -> Tensor:
    batch, channels, *size = maps.shape
    height, width = [side // 2 if halves else 2 * side for side in size]
    out = torch.empty(
        (batch, channels, height, width),
        dtype=maps.dtype,
        device=maps.device,
        memory_format=torch.channels_last,
    )
    pixels = batch * height * width
    block_c = power_of_two(channels, _TILE_CHANNELS)
    block_p = _TILE // block_c
    stride_b, _, stride_h, stride_w = maps.stride()
    launch = wrap_triton(doubling_kernel, out)[(blocks(pixels, block_p) * blocks(channels, block_c),)]
    launch(maps, out, pixels, *size, channels, stride_b, stride_h, stride_w, halves, block_p, block_c)
    return out
