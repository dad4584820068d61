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
    train_branches,
)

MAX_CHANNELS = 256  # A cell's hidden values must fit the kernel's registers.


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

    def infer(self, features: Tensor, selected: Tensor | None, backend: Backend) -> Tensor:
        """Compute the outputs without a gradient, in the `selected` cells or in all."""
        return infer_branches(features, self._weights(), self.widths, selected, backend)

    def traced(self, features: Tensor) -> Tensor:
        """Run `infer` on all cells, as one step of a traced dataflow."""
        return primitives.branches(features, list(self._weights()), list(self.widths), None)

    def _norm(self, hidden: Tensor, real: Tensor | None) -> Tensor:
        state = NormState(BRANCH_NORM_EPS, self.scale, self.shift, self.running_mean, self.running_var, 0.1)
        return normalize(hidden, state, None, "relu", real, self.synchronised, layers_backend())

    def _weights(self) -> BranchWeights:
        return BranchWeights(
            self.hidden, self.scale, self.shift, self.running_mean, self.running_var, self.output, self.bias
        )
