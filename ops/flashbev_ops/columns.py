"""Runs of consecutive columns, such as class groups, become one compile-time integer for a kernel.

A lookup table on the device would need a copy from the host, which a CUDA graph cannot capture.
"""

from functools import lru_cache
from itertools import accumulate

import triton
import triton.language as tl

MAX_COLUMNS = 62


@lru_cache(64)
def pack_runs(*sizes: int) -> int:
    """Encode the runs' lengths as a bit mask, with a bit set at each run's last column."""
    if min(sizes) < 1 or sum(sizes) > MAX_COLUMNS:
        raise ValueError(f"each run needs a column, and all together at most {MAX_COLUMNS}, not {sizes}")
    return sum(1 << (end - 1) for end in accumulate(sizes))


@triton.jit
def run_bounds(RUNS: tl.constexpr, COLUMNS: tl.constexpr, run: tl.tensor) -> tl.tuple:
    """Return the first column of run number `run`, and the column after its last."""
    start, stop, runs_before = run * 0, run * 0, 0
    for column in tl.static_range(COLUMNS):
        start += (runs_before < run).to(tl.int32)
        stop += (runs_before <= run).to(tl.int32)
        runs_before += (RUNS >> column) & 1
    return start, stop
