"""The weights of a head's branches are packed into one tensor for each kind of parameter."""

from collections.abc import Sequence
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


def joined_outputs(output: Tensor, widths: Sequence[int]) -> Tensor:
    """Join each group's last layers (G, O, H, ...) into one, (G, O, n * H, ...), with zeros between them.

    Their few outputs fill a tensor core's tile no better apart, and this way take one launch.
    """
    joined = output.new_zeros(*output.shape[:2], len(widths), *output.shape[2:])
    start = 0
    for branch, width in enumerate(widths):
        joined[:, start : start + width, branch] = output[:, start : start + width]
        start += width
    return joined.flatten(2, 3)
