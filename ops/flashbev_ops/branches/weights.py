"""The weights of packed pointwise branches."""

from typing import NamedTuple

from torch import Tensor

EPS = 1e-5  # The batch norm's.


class BranchWeights(NamedTuple):
    """G groups of n branches. A branch is linear (C to H), batch norm, ReLU, and linear (H to its width)."""

    hidden: Tensor  # (G, n * H, C)
    scale: Tensor  # (G * n * H,), like the norm's other three
    shift: Tensor
    mean: Tensor
    variance: Tensor
    output: Tensor  # (G, O, H), where O is the sum of the n widths
    bias: Tensor  # (G, O)
