"""Sparse convolution in plain PyTorch: each output's window is gathered, and one product follows."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from flashbev_ops.sparse.sites import Sites, distinct, inside, is_site, site_keys, sorted_keys
from flashbev_ops.sparse.window import Window


def indices_of(keys: Tensor, shape: list[int]) -> Tensor:
    """Undo `site_keys`, giving (R, 1 + D) int32."""
    columns = []
    for size in reversed(shape):
        columns.append(keys % size)
        keys = keys // size
    return torch.stack([keys, *reversed(columns)], dim=1).int()


def reached_keys(sites: Sites, window: Window, shape: tuple[int, ...], capacity: int | None) -> Tensor:
    """Find the keys of the output cells whose window holds a site, sized as by `marked_indices`."""
    stride = sites.indices.new_tensor(window.stride)
    scaled = sites.indices[:, None, 1:] - _taps(window, sites)
    cells = scaled // stride
    valid = (scaled % stride == 0).all(-1) & inside(cells, shape)
    if sites.padded:
        valid &= is_site(sites)[:, None]
    keys = site_keys(sites.indices[:, :1], cells, shape)
    volume = sites.batch * math.prod(shape)
    if capacity is None:
        return keys[valid].unique()
    # No shape depends on the sites here, so this can be exported.
    return distinct(F.pad(keys.where(valid, volume).flatten(), (0, 1), value=volume), capacity)


def neighbours(inputs: Sites, outputs: Sites, window: Window) -> Tensor:
    """Find the input row under each tap of each output (R', taps), or R where there is none."""
    keys, rows = sorted_keys(inputs)
    cells = outputs.indices[:, None, 1:] * outputs.indices.new_tensor(window.stride) + _taps(window, inputs)
    wanted = site_keys(outputs.indices[:, :1], cells, inputs.shape)
    if not len(keys):
        return torch.zeros_like(wanted)
    position = torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)
    found = inside(cells, inputs.shape) & (keys[position] == wanted)
    if outputs.padded:
        found &= is_site(outputs)[:, None]
    return (position if rows is None else rows[position]).where(found, len(keys))


def convolve(features: Tensor, weight: Tensor, table: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return convolve_by_table(features, weight, table)
    # The gathered windows are 27 times the features, so the backward pass gathers them again.
    return checkpoint(
        convolve_by_table, features, weight, table, use_reentrant=False, preserve_rng_state=False
    )


def convolve_by_table(features: Tensor, weight: Tensor, table: Tensor) -> Tensor:
    """Convolve the rows (R, C), given the row under each tap of each output (R', taps), or R for none.

    An absent neighbour is an extra row of zeros, whose gradient is skipped.
    """
    gathered = F.embedding(table, F.pad(features, (0, 0, 0, 1)), padding_idx=len(features))
    return F.linear(gathered.flatten(1), weight.flatten(1))


def _taps(window: Window, sites: Sites) -> Tensor:
    """Return the offsets (taps, D) from `output * stride`, in the order of a kernel's weights."""
    steps = [
        torch.arange(-padding, size - padding, device=sites.indices.device, dtype=torch.int32)
        for size, padding in zip(window.kernel, window.padding, strict=True)
    ]
    return torch.cartesian_prod(*steps)
