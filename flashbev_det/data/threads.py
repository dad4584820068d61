"""Data workers are forked. Threads let each use a second core, without the shared memory of more workers."""

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import cv2
from joblib import cpu_count
from threadpoolctl import threadpool_limits
from torch.utils.data import get_worker_info

Result = TypeVar("Result")

_THREADS = 2  # More would crowd a node whose cores are shared by the workers of several GPUs.


def start_method(workers: int) -> str | None:
    """Give a `DataLoader` its `multiprocessing_context`, whatever the default of this Python or program is.

    Forked workers share the dataset's index, where others would each get a copy. They are also children of
    the process that must end them. Only on Linux is forking safe.
    """
    return "fork" if workers and sys.platform == "linux" else None


def limit_threads(worker: int) -> None:
    """Keep a new worker's libraries on one thread, as a `DataLoader` does only for torch.

    The workers already fill the cores, and OpenCV and NumPy would give each a spinning thread for every core.
    """
    cv2.setNumThreads(0)
    threadpool_limits(1)


def results_of(calls: Sequence[Callable[[], Result]]) -> list[Result]:
    """Make the calls, which may overlap. Their results come in order, and so does the first error."""
    worker = get_worker_info()
    pool = _pool(worker.num_workers) if worker else None
    return list((pool.map if pool else map)(lambda call: call(), calls))


@cache
def _pool(workers: int) -> ThreadPoolExecutor | None:
    """Only workers have a pool, so none is ever forked. joblib's count heeds a container's quota."""
    return ThreadPoolExecutor(_THREADS) if cpu_count() >= _THREADS * workers else None
