"""This op adds up groups of rows, such as the voxels of each column of a map.

Its kernel gathers them, so unlike `index_add` it needs no atomics and no float32 copy, and every run agrees.
"""

from torch import Tensor

from flashbev_ops.backend import HAS_TRITON, Backend, uses_kernels
from flashbev_ops.sums import tensorized

if HAS_TRITON:
    from flashbev_ops.sums import fused


def sum_rows(rows: Tensor, members: Tensor, backend: Backend = "fused") -> Tensor:
    """Sum rows (R, C) into (G, C), in at least float32 arithmetic.

    `members` (G, M) int32 lists each group's rows, with R in an empty place. A row is in one group at most.
    """
    return (fused if uses_kernels(backend, rows.device) else tensorized).sum_rows(rows, members)
