"""The built-in heads' steps are traced as placeholder operators, which exist only in a graph.

The proof knows what each one means. `rewrite` replaces each with a real function, such as a fused kernel.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

BRANCHES = "flashbev_plan::branches"
SELECT = "flashbev_plan::select"
TAKE_SELECTED = "flashbev_plan::take_selected"

torch.library.define(
    BRANCHES, "(Tensor features, Tensor[] weights, int[] widths, Tensor? selected) -> Tensor"
)
torch.library.define(SELECT, "(Tensor logits, Tensor? counts, int[] size) -> (Tensor, Tensor, Tensor)")
torch.library.define(TAKE_SELECTED, "(Tensor values, Tensor selected) -> Tensor")

branches = torch.ops.flashbev_plan.branches.default
select = torch.ops.flashbev_plan.select.default
take_selected = torch.ops.flashbev_plan.take_selected.default


@torch.library.register_fake(BRANCHES)
def _branches(features: Tensor, weights: Sequence[Tensor], widths: Sequence[int], selected: None) -> Tensor:
    """Apply G groups of branches to rows (B, R, C), or to a map (B, C, X, Y), giving (B, G, R, outputs).

    The last of `weights` is the bias (G, outputs). With `selected`, only those rows of the result are
    returned.
    """
    rows = features.shape[1] if features.ndim == 3 else features.shape[2] * features.shape[3]
    return features.new_empty(features.shape[0], weights[-1].shape[0], rows, sum(widths))


@torch.library.register_fake(SELECT)
def _select(logits: Tensor, counts: Tensor | None, size: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Rank logits (B, R, classes), and return the best row indices, labels and scores, each (B, *size)."""
    sizes = logits.shape[0], *size
    return logits.new_empty(sizes).int(), logits.new_empty(sizes).int(), logits.new_empty(sizes)


@torch.library.register_fake(TAKE_SELECTED)
def _take_selected(values: Tensor, selected: Tensor) -> Tensor:
    """Gather the rows `selected` (B, G, K) from `values` (B, G, R, C), giving (B, G, K, C)."""
    return values.new_empty(*selected.shape, values.shape[-1])
