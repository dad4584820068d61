"""A head's branches are packed, so that one product or one kernel serves them all."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from flashbev_det.models.layers import layers_backend
from flashbev_det.selective import primitives
from flashbev_ops import Backend
from flashbev_ops.lowlevel import (
    BRANCH_NORM_EPS,
    BranchWeights,
    NormState,
    infer_branches,
    normalize,
    take_selected,
    train_branches,
)

MAX_CHANNELS = 256  # A cell's hidden values must fit the kernel's registers.
_MOMENTUM = 0.1


class Branches(nn.Module):
    """This holds `groups` sets of branches with `widths` outputs, each a layer, a norm, a ReLU and a layer.

    The layers are pointwise on cells (B, R, C), or with `windows`, 3 x 3 convolutions on a map (B, C, X, Y).
    The first has no bias, which the norm would remove.
    """

    running_mean: Tensor
    running_var: Tensor
    synchronised = False  # `layers.synchronise` sets it.

    def __init__(
        self, channels: int, groups: int, widths: Sequence[int], bias: float = 0.0, windows: bool = False
    ) -> None:
        super().__init__()
        if not 1 <= channels <= MAX_CHANNELS:
            raise ValueError(f"channels must be from 1 to {MAX_CHANNELS}, not {channels}")
        self.widths = tuple(widths)
        units = len(widths) * channels

        def layer(outputs: int) -> nn.Parameter:
            weight = torch.empty(
                (groups * outputs, channels, 3, 3) if windows else (groups, outputs, channels)
            )
            bound = (9 * channels if windows else channels) ** -0.5
            return nn.Parameter(weight.uniform_(-bound, bound))

        self.hidden = layer(units)
        self.scale = nn.Parameter(torch.ones(groups * units))
        self.shift = nn.Parameter(torch.zeros(groups * units))
        self.register_buffer("running_mean", torch.zeros(groups * units))
        self.register_buffer("running_var", torch.ones(groups * units))
        self.output = layer(sum(widths))
        self.bias = nn.Parameter(torch.full((groups, sum(widths)), bias))

    def forward(self, features: Tensor, real: Tensor | None = None) -> Tensor:
        """Compute all outputs (B, G, R, outputs), with a gradient. For a map, R is X * Y.

        If some cells are padding, `real` (B * R,) marks the others.
        """
        norm = partial(self._norm, real=real) if self.training else None
        return train_branches(features, self._weights(), self.widths, norm)

    def at(self, features: Tensor, cells: Tensor, real: Tensor | None = None) -> Tensor:
        """Give what `forward` gives in the `cells` (B, K), as (B, G, K, outputs).

        The norm's statistics are still those of all cells. Since a pointwise layer is linear, they follow
        from the mean and the covariance of its input, and the other cells' hidden values are never computed.
        """
        if features.ndim == 4 or self.synchronised or not self.training:
            return take_selected(self(features, real), cells[:, None].expand(-1, len(self.bias), -1))
        mean, variance = self._statistics(features.flatten(0, 1), real)
        factor = self.scale * (variance + BRANCH_NORM_EPS).rsqrt()

        def norm(hidden: Tensor) -> Tensor:
            return torch.addcmul(self.shift - mean * factor, hidden, factor).relu_().to(hidden.dtype)

        rows = take_selected(features[:, None], cells[:, None])[:, 0]
        return train_branches(rows, self._weights(), self.widths, norm)

    def infer(self, features: Tensor, selected: Tensor | None, backend: Backend) -> Tensor:
        """Compute the outputs without a gradient, in the `selected` cells or in all."""
        return infer_branches(features, self._weights(), self.widths, selected, backend)

    def traced(self, features: Tensor) -> Tensor:
        """Run `infer` on all cells, as one step of a traced dataflow."""
        return primitives.branches(features, list(self._weights()), list(self.widths), None)

    def _norm(self, hidden: Tensor, real: Tensor | None) -> Tensor:
        running = self.running_mean, self.running_var, _MOMENTUM
        state = NormState(BRANCH_NORM_EPS, self.scale, self.shift, *running)
        return normalize(hidden, state, None, "relu", real, self.synchronised, layers_backend())

    def _statistics(self, rows: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor]:
        """Compute the hidden values' mean and variance over `rows` (R, C), and update the running ones.

        As in `normalize`, the running ones stand in if there are fewer than two rows.
        """
        used = (rows.new_ones(len(rows), dtype=torch.bool) if real is None else real)[:, None]
        count = used.sum()
        rows = rows.to(torch.promote_types(self.hidden.dtype, torch.float32)).where(used, 0.0)
        centre = rows.sum(0) / count.clamp(min=1)
        centred = (rows - centre).where(used, 0.0)
        with torch.autocast("cuda" if rows.is_cuda else "cpu", enabled=False):
            covariance = (centred.T @ centred).double() / count.clamp(min=1)
        weight = self.hidden.flatten(0, 1).double()  # Rounding here could drown a small variance.
        mean = (weight @ centre.double()).to(rows.dtype)
        variance = (weight @ covariance * weight).sum(1).clamp(min=0).to(rows.dtype)
        is_known = count > 1
        with torch.no_grad():
            unbiased = variance * count / (count - 1).clamp(min=1)
            for running, new in ((self.running_mean, mean), (self.running_var, unbiased)):
                running += _MOMENTUM * (new - running).where(is_known, 0.0)
        return mean.where(is_known, self.running_mean), variance.where(is_known, self.running_var)

    def _weights(self) -> BranchWeights:
        return BranchWeights(
            self.hidden, self.scale, self.shift, self.running_mean, self.running_var, self.output, self.bias
        )
