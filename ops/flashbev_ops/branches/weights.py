"""The weights of a head's branches are packed into one tensor for each kind of parameter."""

from typing import NamedTuple

from torch import Tensor

BRANCH_NORM_EPS = 1e-5  # Batch norm's epsilon.


class BranchWeights(NamedTuple):
    """Each of G groups' n branches is linear (C to H), batch norm, ReLU, and linear (H to its width)."""

    hidden: Tensor  # (G, n * H, C)
    scale: Tensor  # (G * n * H,), as are batch norm's shift, mean and variance
    shift: Tensor
    mean: Tensor
    variance: Tensor
    output: Tensor  # (G, O, H), where O is the sum of the n widths
    bias: Tensor  # (G, O)
