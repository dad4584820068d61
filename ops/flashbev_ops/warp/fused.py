"""The fused warp of images is one Triton kernel."""

from torch import Tensor

from flashbev_ops.backend import blocks
from flashbev_ops.launch import wrap_triton
from flashbev_ops.warp.kernels import warp_kernel

_BLOCK = 256


def warp_images(images: Tensor, source_from_target: Tensor, colours: Tensor, size: tuple[int, int]) -> Tensor:
    out = images.new_empty(len(images), 3, *size)
    inputs = [each.contiguous() for each in (images, source_from_target, colours)]
    launch = wrap_triton(warp_kernel, out)[(blocks(size[0] * size[1], _BLOCK), len(images))]
    launch(*inputs, out, *images.shape[2:], *size, _BLOCK)
    return out
