"""Runs of consecutive columns, such as class groups, as one integer that a kernel is compiled with.

A table of them on the device would need a copy from the host, which a CUDA graph cannot hold.
"""

from collections.abc import Sequence
from itertools import accumulate

import triton
import triton.language as tl

MAX_COLUMNS = 62


def pack_runs(sizes: Sequence[int]) -> int:
    """A bit at each run's last column."""
    if min(sizes) < 1 or sum(sizes) > MAX_COLUMNS:
        raise ValueError(
            f"each run needs a column, and all together at most {MAX_COLUMNS}, not {tuple(sizes)}"
        )
    return sum(1 << (end - 1) for end in accumulate(sizes))


@triton.jit
def run_bounds(RUNS: tl.constexpr, COLUMNS: tl.constexpr, run: tl.tensor) -> tl.tuple:
    """The first column of `run`, and the one after its last."""
    start, stop, runs_before = run * 0, run * 0, 0
    for column in tl.static_range(COLUMNS):
        start += (runs_before < run).to(tl.int32)
        stop += (runs_before <= run).to(tl.int32)
        runs_before += (RUNS >> column) & 1
    return start, stop
