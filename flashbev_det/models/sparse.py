"""Submanifold convolution over the active cells of a bird's-eye view."""

import importlib.util
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flashbev_ops.backend import Backend


def uses_spconv(backend: Backend, device: torch.device) -> bool:
    """spconv gives wrong results on a CPU with two threads, and has wheels for x86-64 Linux only."""
    return backend == "fused" and device.type == "cuda" and importlib.util.find_spec("spconv") is not None


class SubmanifoldConv(nn.Module):
    """A 3 x 3 convolution without bias that reads and writes active cells only."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(out_channels, 3, 3, in_channels))  # spconv's layout.
        nn.init.kaiming_normal_(self.weight)

    def forward(self, rows: Tensor, cells: Tensor, shape: tuple[int, int], backend: Backend) -> Tensor:
        """(B, R, C) at the distinct cells (B, R, 2) of a map of `shape`, to (B, R, C')."""
        form = _with_spconv if uses_spconv(backend, rows.device) else _with_gathers
        return form(rows, cells, shape, self.weight)


def _with_gathers(rows: Tensor, cells: Tensor, shape: tuple[int, int], weight: Tensor) -> Tensor:
    batch, count, channels = rows.shape
    # Cells are numbered on maps with a border, where an inactive one leads to an extra row of zeros.
    height, width = shape[0] + 2, shape[1] + 2
    sample = torch.arange(batch, device=rows.device)[:, None]
    place = ((sample * height + cells[..., 0] + 1) * width + cells[..., 1] + 1).flatten()
    row_at = place.new_full((batch * height * width,), batch * count)
    row_at[place] = torch.arange(batch * count, device=rows.device)
    step = torch.arange(-1, 2, device=rows.device)
    neighbours = row_at[place[:, None, None] + step[:, None] * width + step]
    windows = F.pad(rows.flatten(0, 1), (0, 0, 0, 1)).index_select(0, neighbours.flatten())
    return F.linear(windows.view(batch, count, 9 * channels), weight.flatten(1))


def _with_spconv(rows: Tensor, cells: Tensor, shape: tuple[int, int], weight: Tensor) -> Tensor:
    from spconv.pytorch import SparseConvTensor

    batch, count, channels = rows.shape
    sample = torch.arange(batch, device=rows.device)[:, None, None].expand(-1, count, 1)
    indices = torch.cat([sample, cells], dim=-1).flatten(0, 1).int()
    layer = _spconv_layer(channels, len(weight)).train(torch.is_grad_enabled())
    # Under autocast spconv takes float16 even for bfloat16, whose unscaled gradients would vanish.
    with torch.autocast("cuda", enabled=False), torch.cuda.device_of(rows):
        sparse = SparseConvTensor(rows.flatten(0, 1).float(), indices, list(shape), batch)
        result = torch.func.functional_call(layer, {"weight": weight.float().contiguous()}, (sparse,))
    return result.features.view(batch, count, -1)


@cache
def _spconv_layer(in_channels: int, out_channels: int) -> nn.Module:
    """An engine to lend our weights to, so that checkpoints are the same with and without spconv."""
    from spconv.pytorch import SubMConv2d

    with torch.random.fork_rng(devices=[]):  # Its unused weights must not move the run's random stream.
        return SubMConv2d(in_channels, out_channels, 3, padding=1, bias=False)
