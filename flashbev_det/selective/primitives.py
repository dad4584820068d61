"""The steps of our own heads' dataflow, as operators that exist only in a traced graph.

The proof knows what each means. Before the graph runs, each is bound to a function, such as a fused kernel.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

BRANCHES, SELECT, TAKE_LISTED = (f"flashbev_plan::{name}" for name in ("branches", "select", "take_listed"))

torch.library.define(BRANCHES, "(Tensor features, Tensor[] weights, int[] widths, Tensor? listed) -> Tensor")
torch.library.define(SELECT, "(Tensor logits, Tensor? counts, int[] size) -> (Tensor, Tensor, Tensor)")
torch.library.define(TAKE_LISTED, "(Tensor values, Tensor listed) -> Tensor")

branches = torch.ops.flashbev_plan.branches.default
select = torch.ops.flashbev_plan.select.default
take_listed = torch.ops.flashbev_plan.take_listed.default


@torch.library.register_fake(BRANCHES)
def _branches(features: Tensor, weights: Sequence[Tensor], widths: Sequence[int], listed: None) -> Tensor:
    """G groups of branches on rows (B, R, C) or the cells of a map (B, C, X, Y), to (B, G, R, outputs).

    The last of `weights` is the bias (G, outputs). With `listed`, the result is `take_listed` of that.
    """
    rows = features.shape[1] if features.ndim == 3 else features.shape[2] * features.shape[3]
    return features.new_empty(features.shape[0], weights[-1].shape[0], rows, sum(widths))


@torch.library.register_fake(SELECT)
def _select(logits: Tensor, counts: Tensor | None, size: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Ranks logits (B, R, classes), and gives the rows, labels and scores (B, *size) of the best."""
    sizes = logits.shape[0], *size
    return logits.new_empty(sizes).int(), logits.new_empty(sizes).int(), logits.new_empty(sizes)


@torch.library.register_fake(TAKE_LISTED)
def _take_listed(values: Tensor, listed: Tensor) -> Tensor:
    """Rows (B, G, K) of (B, G, R, C)."""
    return values.new_empty(*listed.shape, values.shape[-1])
