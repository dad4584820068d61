"""The best-scoring (row, class) pairs of each class group."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from flashbev_ops.backend import HAS_TRITON, Backend, uses_kernels
from flashbev_ops.selection import tensorized

if HAS_TRITON:
    from flashbev_ops.selection import fused


class Candidates(NamedTuple):
    """Each (B, G, k), best first. Ties go to the lower row, then to the lower class."""

    rows: Tensor  # int32; -1 in unused places
    labels: Tensor  # int32; -1 in unused places
    scores: Tensor  # float32; 0 in unused places


def select_candidates(
    logits: Tensor, counts: Tensor | None, groups: Sequence[int], k: int, threshold: float, backend: Backend
) -> Candidates:
    """Each group's best `k` pairs among those whose score exceeds `threshold`.

    The test is on the float32 sigmoid that is returned. A cutoff on the logit would round differently.

    Args:
        logits: (B, R, classes) float32. NaN is never selected.
        counts: (B,): how many of each sample's rows are real. None if all are.
        groups: How many consecutive classes each of the G groups has.
        k: Places in a group.
        threshold: Not negative.
        backend: "fused" or "tensorized".
    """
    form = fused if uses_kernels(backend, logits.device) else tensorized
    return Candidates(*form.select_candidates(logits, counts, list(groups), k, threshold))
