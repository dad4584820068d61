"""A sparse convolution reads and writes only the active cells of a map."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from flashbev_ops.backend import HAS_TRITON, Backend, uses_kernels
from flashbev_ops.sparse import tensorized
from flashbev_ops.sparse.sites import MAX_SITES, Sites, is_site, sorted_keys
from flashbev_ops.sparse.streams import beside_products
from flashbev_ops.sparse.window import Sizes, Window, per_axis, window_of

if HAS_TRITON:
    from flashbev_ops.sparse import fused, tables

__all__ = ["Sites", "SparseConv", "sparse_conv"]

_KERNEL_DTYPES = torch.float32, torch.float16, torch.bfloat16


def sparse_conv(
    features: Tensor,
    sites: Sites,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Sizes | None = None,
    padding: Sizes | None = None,
    capacity: int | None = None,
    norm: nn.Module | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
    backend: Backend = "fused",
) -> tuple[Tensor, Sites]:
    """Compute `relu(norm(convolution + bias) + residual)`, where the cells without a site count as zeros.

    If no gradient is needed and `norm` is a batch norm in evaluation mode, all that is one kernel.

    Args:
        features: (R, C), one row for each site.
        sites: Where the rows lie, on maps of D = 2 or 3 axes.
        weight: (O, *kernel, C), which is spconv's layout. The kernel has D sizes from 1 to 5.
        bias: (O,).
        stride: None for a submanifold convolution, whose outputs are at the input's sites. With a stride,
            even of 1, every output cell whose window holds a site becomes a site.
        padding: As in a dense convolution. By default it is half of the kernel, rounded down.
        capacity: A fixed number of rows for a strided convolution's result, which is filled up with padding.
            The count of sites is then not read from the device, so the call fits a CUDA graph. If there
            are more sites, `overflow` of the returned sites is true, and the features are all NaN.
        norm: A module that takes the convolution's result (R', O).
        residual: (R', O).
        relu: Whether a ReLU comes last.
        backend: "fused", or "tensorized" for the plain PyTorch form.

    Returns:
        The features (R', O), in autocast's dtype or else in that of `features`, and their sites. New sites
        are sorted by sample and cell. Rows of padding are zero.
    """
    _check(features, sites, weight, bias, capacity)
    window = window_of(tuple(weight.shape[1:-1]), stride, padding)
    return convolve(features, sites, weight, bias, window, capacity, norm, residual, relu, backend)


class SparseConv(nn.Module):
    """This is `sparse_conv` as a module. Its `weight` and `bias` have spconv's names and layout.

    Args:
        axes: 2 or 3.
        stride: None makes it submanifold.

    Attributes:
        capacity: None, or as in `sparse_conv`. It may be set at any time.
    """

    def __init__(
        self,
        axes: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes = 3,
        stride: Sizes | None = None,
        padding: Sizes | None = None,
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.window = window_of(per_axis("kernel_size", kernel_size, axes, 1), stride, padding)
        weight = torch.empty(out_channels, *self.window.kernel, in_channels)
        self.weight = nn.Parameter(nn.init.kaiming_normal_(weight))
        self.bias = nn.Parameter(torch.zeros(out_channels)) if bias else None
        self.capacity: int | None = None

    def forward(
        self,
        features: Tensor,
        sites: Sites,
        *,
        norm: nn.Module | None = None,
        residual: Tensor | None = None,
        relu: bool = False,
        backend: Backend = "fused",
    ) -> tuple[Tensor, Sites]:
        weight = self.weight
        bias = self.bias
        capacity = self.capacity
        _check(features, sites, weight, bias, capacity)
        return convolve(features, sites, weight, bias, self.window, capacity, norm, residual, relu, backend)


def convolve(
    features: Tensor,
    sites: Sites,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    capacity: int | None,
    norm: Any,
    residual: Tensor | None,
    relu: bool,
    backend: Backend,
) -> tuple[Tensor, Sites]:
    """Do what `sparse_conv` does after its checks."""
    device = features.device
    kernels = uses_kernels(backend, device)
    kind = device.type
    if torch.is_autocast_enabled(kind) and features.dtype != torch.float64:
        features = features.to(torch.get_autocast_dtype(kind))
    name = window, None if window.submanifold else capacity, kernels
    if (found := sites.tables.get(name)) is None:
        find = partial(_neighbours, sites, *name)
        found = beside_products(find, sites, not window.submanifold, features.dtype) if kernels else find()
        sites.tables[name] = found
    outputs = sites if found[0] is None else found[0]
    table = found[1]
    if residual is not None:
        if residual.shape != (outputs.indices.shape[0], weight.shape[0]) or residual.device != device:
            raise ValueError(f"residual must be ({len(outputs)}, {len(weight)}) on {device}, like the result")
        residual = residual.contiguous()

    if kernels:
        if features.dtype not in _KERNEL_DTYPES:
            raise ValueError(f"the kernels do not take {features.dtype}: use backend='tensorized'")
        if spare := -weight.shape[-1] % 8:  # Aligned rows load twice as fast, which pays for the copy.
            features = F.pad(features, (0, spare))
            weight = F.pad(weight, (0, spare))
        if (statistics := _foldable(norm, features, weight, bias, residual)) is not None:
            bias = None if bias is None else bias.contiguous()
            result = fused.sparse_convolve(features, weight, table, False, bias, residual, relu, *statistics)
            return result, outputs
        result = fused.Convolution.apply(features, weight, table, sites, outputs, window)
    else:
        result = tensorized.convolve(features, weight.to(features.dtype), table)

    if outputs.padded and norm is not None and norm.training:
        raise ValueError("a norm cannot train on padded sites, since the padding would enter its statistics")
    result = conv_epilogue(result if bias is None else result + bias.to(result.dtype), norm, residual, relu)
    if outputs.padded and not (bias is None and norm is None and residual is None):
        result = result.where(is_site(outputs)[:, None], 0.0)
    if outputs.overflow is not None and not window.submanifold:
        result = result.masked_fill(outputs.overflow, torch.nan)
    return result, outputs


def conv_epilogue(result: Tensor, norm: nn.Module | None, residual: Tensor | None, relu: bool) -> Tensor:
    """Compute `relu(norm(result) + residual)` in plain PyTorch, as `sparse_conv` does after its product."""
    dtype = result.dtype
    result = result if norm is None else norm(result)
    result = result if residual is None else result + residual
    return (result.relu() if relu else result).to(dtype)


def sites_from_keys(
    keys: Tensor, shape: Sequence[int], batch: int, capacity: int | None, backend: Backend
) -> Sites:
    """Build sites from keys that are already ascending and distinct, which spares a sort and its checks.

    Args:
        keys: As from `site_keys`. With a `capacity` there is one more, as from `marked_indices`.
        shape: The size of each of the `batch` maps.
    """
    kept = keys if capacity is None else keys[:capacity]
    form = tables if uses_kernels(backend, keys.device) else tensorized
    indices = form.indices_of(kept, list(shape))
    sites = Sites(indices, shape, batch, padded=capacity is not None)
    sites._sorted = kept, None
    if capacity is not None:
        sites.overflow = keys[capacity] < sites.volume
    return sites


def _neighbours(
    sites: Sites, window: Window, capacity: int | None, kernels: bool
) -> tuple[Sites | None, Tensor]:
    """Find the output sites and the neighbour table, to be kept with the input sites.

    The former are None if they are the inputs, which would else hold themselves and be freed late.
    """
    form = tables if kernels else tensorized
    sorted_keys(sites)  # This refuses wrong sites before any kernel reads them.
    if window.submanifold:
        return None, form.neighbours(sites, sites, window)
    shape = window.output_shape(sites.shape)
    keys = form.reached_keys(sites, window, shape, capacity)
    outputs = sites_from_keys(keys, shape, sites.batch, capacity, "fused" if kernels else "tensorized")
    return outputs, form.neighbours(sites, outputs, window)


def _foldable(norm: Any, features: Tensor, weight: Tensor, *others: Tensor | None) -> tuple[Any, ...] | None:
    """Return the norm's numbers for the kernel, or None if the steps after the convolution must run apart."""
    statistics: tuple[Any, ...] = ()
    if norm is not None:
        # A norm with modules inside, such as timm's with an activation, does more than we could fold.
        if norm.training or norm._modules or not isinstance(norm, _BatchNorm):
            return None
        statistics = norm.running_mean, norm.running_var, norm.weight, norm.bias, norm.eps
        if statistics[0] is None:
            return None
        if statistics[0].shape[0] != weight.shape[0] or statistics[0].device != features.device:
            raise ValueError(f"norm must have {len(weight)} channels, on {features.device}")
    if torch.is_grad_enabled():
        tensors = features, weight, *others, *statistics[2:4]
        if any(each is not None and each.requires_grad for each in tensors):
            return None
    return statistics


def _check(features: Tensor, sites: Sites, weight: Tensor, bias: Tensor | None, capacity: int | None) -> None:
    if weight.ndim != 2 + len(sites.shape) or not 0 < weight.numel() < 2**31:
        raise ValueError(
            f"weight must be (O, *kernel, C) with {len(sites.shape)} kernel sizes, not {weight.shape}"
        )
    if features.shape != (sites.indices.shape[0], weight.shape[-1]) or not features.is_floating_point():
        raise ValueError(
            f"features must be ({len(sites)}, {weight.shape[-1]}) floats, a row for each site and a column "
            f"for each input channel, not {tuple(features.shape)} {features.dtype}"
        )
    if bias is not None and (bias.shape != weight.shape[:1] or bias.device != weight.device):
        raise ValueError(f"bias must be ({len(weight)},) on {weight.device}")
    if not features.device == weight.device == sites.indices.device:
        raise ValueError("features, sites and weight must be on one device")
    if capacity is not None and not (isinstance(capacity, int) and 1 <= capacity <= MAX_SITES):
        raise ValueError(f"capacity must be an integer from 1 to {MAX_SITES:,}, not {capacity!r}")
