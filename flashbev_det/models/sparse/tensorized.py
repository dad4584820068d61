"""Sparse convolution in plain PyTorch: each output's window is gathered, and one product follows."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from flashbev_det.models.sparse.sites import Sites, site_keys


def convolve(rows: Tensor, sites: Sites, weight: Tensor, stride: int | None) -> tuple[Tensor, Sites]:
    """See `SparseConv`."""
    if stride is not None:
        outputs = _reached(sites, stride)
        windows = _windows(sites, outputs, stride)
    else:
        if "tensorized" not in sites.neighbours:
            sites.neighbours["tensorized"] = _windows(sites, sites, 1)
        outputs, windows = sites, sites.neighbours["tensorized"]
    if not torch.is_grad_enabled():
        return _product(rows, windows, weight), outputs
    # The gathered windows are 27 times the rows, so the backward pass gathers them again.
    return checkpoint(_product, rows, windows, weight, use_reentrant=False, preserve_rng_state=False), outputs


def convolve_cells(rows: Tensor, cells: Tensor, shape: tuple[int, int], weight: Tensor) -> Tensor:
    """See `SubmanifoldConv`. A map this small can be a table, so nothing is sorted or counted."""
    batch, count, _ = rows.shape
    # Cells are numbered on maps with a border, where an inactive one leads to an extra row of zeros.
    height, width = shape[0] + 2, shape[1] + 2
    sample = torch.arange(batch, device=rows.device)[:, None]
    position = ((sample * height + cells[..., 0] + 1) * width + cells[..., 1] + 1).flatten()
    row_at = position.new_full((batch * height * width,), batch * count)
    row_at[position] = torch.arange(batch * count, device=rows.device)
    step = torch.arange(-1, 2, device=rows.device)
    windows = row_at[position[:, None, None] + step[:, None] * width + step]
    return _product(rows.flatten(0, 1), windows.flatten(1), weight).unflatten(0, (batch, count))


def _product(rows: Tensor, windows: Tensor, weight: Tensor) -> Tensor:
    """`windows` (R', taps) lists rows (R, C), with R for an absent one, whose gradient is skipped."""
    gathered = F.embedding(windows, F.pad(rows, (0, 0, 0, 1)), padding_idx=len(rows))
    return F.linear(gathered.flatten(1), weight.flatten(1))


def _reached(sites: Sites, stride: int) -> Sites:
    """The output cells whose window holds a site, in order."""
    shape = tuple(math.ceil(size / stride) for size in sites.shape)
    scaled = sites.indices[:, None, 1:] - _taps(sites)
    cells = scaled // stride
    valid = (scaled % stride == 0).all(-1) & _inside(cells, shape)
    return Sites.from_keys(site_keys(sites.indices[:, :1], cells, shape)[valid].unique(), shape, sites.batch)


def _windows(sites: Sites, outputs: Sites, stride: int) -> Tensor:
    keys, order = sites.keys().sort()
    cells = outputs.indices[:, None, 1:] * stride + _taps(sites)
    wanted = site_keys(outputs.indices[:, :1], cells, sites.shape)
    position = torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)
    return order[position].where(_inside(cells, sites.shape) & (keys[position] == wanted), len(keys))


def _taps(sites: Sites) -> Tensor:
    """(3 ** D, D) offsets, in the order of a kernel's weights."""
    step = torch.arange(-1, 2, device=sites.indices.device, dtype=torch.int32)
    return torch.cartesian_prod(*[step] * len(sites.shape))


def _inside(cells: Tensor, shape: tuple[int, ...]) -> Tensor:
    return ((cells >= 0) & (cells < cells.new_tensor(shape))).all(-1)
