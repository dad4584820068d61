"""These sparse convolutions have size 3 and no bias. Their `backend` is the value of `ops.sparse_conv`."""

import torch
from torch import Tensor, nn

import flashbev_ops
from flashbev_det.models.layers import fuses, normalized
from flashbev_det.models.sparse import spconv
from flashbev_ops import Backend, Sites
from flashbev_ops.lowlevel import conv_epilogue, convolve_by_table, is_site, sites_from_keys, uses_kernels


def own_backend(backend: str) -> Backend:
    """Choose the backend of the steps that spconv does not do for us, such as voxelisation."""
    return "tensorized" if backend == "tensorized" else "fused"


class SwitchableConv(flashbev_ops.SparseConv):
    """This is the ops' `SparseConv`, which can also be switched to the backend "spconv"."""

    def __init__(self, axes: int, in_channels: int, out_channels: int, stride: int | None = None) -> None:
        super().__init__(axes, in_channels, out_channels, 3, stride)

    def forward(
        self,
        features: Tensor,
        sites: Sites,
        *,
        norm: nn.Module | None = None,
        residual: Tensor | None = None,
        relu: bool = False,
        backend: str = "fused",
    ) -> tuple[Tensor, Sites]:
        form = own_backend(backend)
        trains_apart = norm is not None and (fuses(norm) or (norm.training and sites.padded))
        if backend == "spconv" and len(features):  # spconv fails on a map without sites.
            features, sites = spconv.convolve(features, sites, self.weight, self.window)
        elif trains_apart:
            features, sites = super().forward(features, sites, backend=form)
        else:
            return super().forward(features, sites, norm=norm, residual=residual, relu=relu, backend=form)
        if not trains_apart:
            return conv_epilogue(features, norm, residual, relu), sites
        if sites.padded and "real" not in sites.tables:  # The layers of a stage share it.
            sites.tables["real"] = is_site(sites)
        return normalized(norm, features, residual, "relu" if relu else None, sites.tables.get("real")), sites


class SubmanifoldConv(SwitchableConv):
    """This 2D layer takes samples of equally many sites. With static shapes, it compiles and exports."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(2, in_channels, out_channels)

    def on_cells(
        self, features: Tensor, cells: Tensor, shape: tuple[int, int], norm: nn.Module, backend: str
    ) -> Tensor:
        """Convolve (B, R, C) at the ascending linear indices `cells` (B, R), then apply `norm` and a ReLU."""
        batch, count = cells.shape
        sample = torch.arange(batch, device=cells.device)[:, None]
        features = features.flatten(0, 1)
        if uses_kernels(own_backend(backend), cells.device) or backend == "spconv":
            keys = (sample * shape[0] * shape[1] + cells).flatten()
            sites = sites_from_keys(keys, shape, batch, None, own_backend(backend))
            result, _ = self(features, sites, norm=norm, relu=True, backend=backend)
        else:
            table = _neighbours_on_small_map(sample, cells, shape)
            result = norm(convolve_by_table(features, self.weight, table)).relu()
        return result.unflatten(0, (batch, count))


def _neighbours_on_small_map(sample: Tensor, cells: Tensor, shape: tuple[int, int]) -> Tensor:
    """Find the row under each tap by a dense table, because ONNX has no operator for a binary search."""
    # The maps get a border, and an inactive cell leads to the extra row of zeros.
    height = shape[0] + 2
    width = shape[1] + 2
    total = cells.numel()
    position = ((sample * height + cells // shape[1] + 1) * width + cells % shape[1] + 1).flatten()
    row_at = position.new_full((len(cells) * height * width,), total)
    row_at[position] = torch.arange(total, device=cells.device)
    step = torch.arange(-1, 2, device=cells.device)
    return row_at[position[:, None, None] + step[:, None] * width + step].flatten(1)
