"""Threads let a data worker use a second core. Unlike more workers, they take no more shared memory."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from joblib import cpu_count
from torch.utils.data import get_worker_info

Result = TypeVar("Result")

_THREADS = 2  # More would crowd a node whose cores are shared by the workers of several GPUs.


def results_of(calls: Sequence[Callable[[], Result]]) -> list[Result]:
    """Make the calls, which may overlap. Their results come in order, and so does the first error."""
    worker = get_worker_info()
    pool = _pool(worker.num_workers) if worker else None
    return list((pool.map if pool else map)(lambda call: call(), calls))


@cache
def _pool(workers: int) -> ThreadPoolExecutor | None:
    """Only workers have a pool, so none is ever forked. joblib's count heeds a container's quota."""
    return ThreadPoolExecutor(_THREADS) if cpu_count() >= _THREADS * workers else None
