"""Sparse convolutions. `rows` holds one feature vector for each site. A norm follows, so there is no bias."""

import torch
from torch import Tensor, nn

from flashbev_det.models.sparse import engine, tensorized
from flashbev_det.models.sparse.sites import Sites
from flashbev_ops.backend import Backend


class SparseConv(nn.Module):
    """A convolution of size 3 and padding 1 along 2 or 3 `axes`, in which absent sites count as zeros.

    Without a `stride` it is submanifold, and keeps the sites. With one, every output cell whose window
    holds a site becomes a site.
    """

    def __init__(self, axes: int, in_channels: int, out_channels: int, stride: int | None = None) -> None:
        super().__init__()
        self.weight, self.stride = _kernel(axes, in_channels, out_channels), stride

    def forward(self, rows: Tensor, sites: Sites, backend: Backend) -> tuple[Tensor, Sites]:
        """(R, C) to (R', C')."""
        form = engine if len(rows) and engine.uses_spconv(backend, rows.device) else tensorized
        return form.convolve(rows, sites, self.weight, self.stride)


class SubmanifoldConv(nn.Module):
    """The same in two axes, for samples of equally many rows. Its tensorized form fits a CUDA graph."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.weight = _kernel(2, in_channels, out_channels)

    def forward(self, rows: Tensor, cells: Tensor, shape: tuple[int, int], backend: Backend) -> Tensor:
        """(B, R, C) at the distinct cells (B, R, 2) of a map of `shape`, to (B, R, C')."""
        if not engine.uses_spconv(backend, rows.device):
            return tensorized.convolve_cells(rows, cells, shape, self.weight)
        batch, count, _ = rows.shape
        sample = torch.arange(batch, device=rows.device)[:, None, None].expand(-1, count, 1)
        sites = Sites(torch.cat([sample, cells], dim=-1).flatten(0, 1).int(), shape, batch)
        return engine.convolve(rows.flatten(0, 1), sites, self.weight, None)[0].view(batch, count, -1)


def _kernel(axes: int, in_channels: int, out_channels: int) -> nn.Parameter:
    weight = torch.empty(out_channels, *[3] * axes, in_channels)  # spconv's layout.
    return nn.Parameter(nn.init.kaiming_normal_(weight))
