"""Top-k selection finds the best-scoring (cell, class) pairs in each group of classes."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from flashbev_ops.backend import HAS_TRITON, Backend, uses_kernels
from flashbev_ops.selection import tensorized

if HAS_TRITON:
    from flashbev_ops.selection import fused


class Candidates(NamedTuple):
    """Each field is (B, G, k), best first. Ties go to the lower cell index, then to the lower class."""

    rows: Tensor  # int32 indices into the R cells; -1 in unused slots
    labels: Tensor  # int32; -1 in unused slots
    scores: Tensor  # float32; 0 in unused slots


def select_candidates(
    logits: Tensor, counts: Tensor | None, groups: Sequence[int], k: int, threshold: float, backend: Backend
) -> Candidates:
    """Select each group's best `k` (cell, class) pairs among those whose score exceeds `threshold`.

    The threshold applies to the float32 sigmoid that is returned. One on the logit would round differently.

    Args:
        logits: (B, R, classes) float32, for R cells. A NaN is never selected.
        counts: (B,): how many of each sample's cells come before its padding. None if there is no padding.
        groups: How many consecutive classes each of the G groups has.
        k: The number of candidate slots in each group.
        threshold: A score, which must not be negative.
    """
    form = fused if uses_kernels(backend, logits.device) else tensorized
    return Candidates(*form.select_candidates(logits, counts, list(groups), k, threshold))
