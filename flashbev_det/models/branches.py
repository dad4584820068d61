"""A head's pointwise branches, packed so that one product or one kernel serves them all."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from flashbev_ops.backend import Backend
from flashbev_ops.branches import BranchWeights, pointwise_branches, tensorized

MAX_CHANNELS = 256  # A row's hidden values must fit the kernel's registers.


class Branches(nn.Module):
    """`groups` sets of branches with `widths` outputs. Each is linear, batch norm, ReLU and linear."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, groups: int, widths: Sequence[int], bias: float = 0.0) -> None:
        super().__init__()
        if not 1 <= channels <= MAX_CHANNELS:
            raise ValueError(f"channels must be from 1 to {MAX_CHANNELS}, not {channels}")
        self.widths, units, bound = tuple(widths), len(widths) * channels, channels**-0.5
        self.hidden = nn.Parameter(torch.empty(groups, units, channels).uniform_(-bound, bound))
        self.scale = nn.Parameter(torch.ones(groups * units))
        self.shift = nn.Parameter(torch.zeros(groups * units))
        self.register_buffer("running_mean", torch.zeros(groups * units))
        self.register_buffer("running_var", torch.ones(groups * units))
        self.output = nn.Parameter(torch.empty(groups, sum(widths), channels).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.full((groups, sum(widths)), bias))

    def forward(self, rows: Tensor) -> Tensor:
        """(B, R, C) to (B, G, R, outputs), with a gradient."""
        return tensorized.pointwise_branches(rows, self._weights(), self.widths, None, self.training)

    def infer(self, rows: Tensor, listed: Tensor | None, backend: Backend) -> Tensor:
        """See `pointwise_branches`."""
        return pointwise_branches(rows, self._weights(), self.widths, listed, backend)

    def _weights(self) -> BranchWeights:
        return BranchWeights(
            self.hidden, self.scale, self.shift, self.running_mean, self.running_var, self.output, self.bias
        )
