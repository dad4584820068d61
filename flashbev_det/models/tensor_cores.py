"""Dense float32 convolutions can run on tensor cores, without the rounding of TF32.

Without TF32, cuDNN leaves the tensor cores idle. Our sparse convolution uses them at float32's accuracy, and
a channels-last map is a sparse one with a site in every cell.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flashbev_det.settings.ops import Ops
from flashbev_ops import Sites, sparse_conv
from flashbev_ops.lowlevel import MAX_KERNEL, is_traced, sites_from_keys, uses_kernels

_FEWEST_PRODUCTS = 1e9  # A smaller convolution is over before the host has launched ours.


@contextmanager
def on_tensor_cores(model: nn.Module, ops: Ops, device: torch.device) -> Iterator[None]:
    """Run the model's large convolutions as sparse ones within the block, unless TF32 or autocast is on."""
    precision = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    is_exact = not (precision == "tf32" or torch.is_autocast_enabled(device.type))
    is_wanted = is_exact and ops.sparse_conv == "fused" and uses_kernels("fused", device)
    layers = [layer for layer in model.modules() if _is_plain(layer)] if is_wanted else []
    for layer in layers:
        vars(layer)["_conv_forward"] = partial(_convolve, layer)
    try:
        yield
    finally:
        for layer in layers:
            vars(layer).pop("_conv_forward", None)  # A call on another thread may have removed it.


def forget_tables() -> None:
    """Free the device's memory that the calls so far have kept."""
    _every_cell.cache_clear()


def _is_plain(layer: nn.Module) -> TypeGuard[nn.Conv2d]:
    return (
        isinstance(layer, nn.Conv2d)
        and type(layer)._conv_forward is nn.Conv2d._conv_forward
        and "_conv_forward" not in vars(layer)
        and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
        and max(layer.kernel_size) <= MAX_KERNEL
        and layer.padding == tuple((size - 1) / 2 for size in layer.kernel_size)
    )


def _convolve(layer: nn.Conv2d, maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if is_traced(maps) or maps.ndim != 4 or maps.numel() * weight[:, 0].numel() < _FEWEST_PRODUCTS:
        return type(layer)._conv_forward(layer, maps, weight, bias)
    result = _channels_last_result(layer, maps, weight, bias)
    # PyTorch would keep this layout, and a caller may rely on that with `view`.
    return result.contiguous() if maps.is_contiguous() else result


def _channels_last_result(layer: nn.Conv2d, maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if layer.kernel_size == (1, 1):  # cuBLAS is nearly as fast here, and needs no kernel to be compiled.
        pixels = maps[:, :, :: layer.stride[0], :: layer.stride[1]].movedim(1, -1)
        return F.linear(pixels, weight.flatten(1), bias).movedim(-1, 1)
    batch, _, height, width = maps.shape
    rows, sites = sparse_conv(
        maps.movedim(1, -1).flatten(0, 2),
        _every_cell(batch, height, width, maps.device),
        weight.movedim(1, -1).contiguous(),
        bias,
        stride=None if layer.stride == (1, 1) else layer.stride,
    )
    return rows.view(batch, *sites.shape, -1).movedim(-1, 1)


@lru_cache(32)  # The sites keep their neighbour tables.
def _every_cell(batch: int, height: int, width: int, device: torch.device) -> Sites:
    keys = torch.arange(batch * height * width, device=device)
    return sites_from_keys(keys, (height, width), batch, None, "fused")
