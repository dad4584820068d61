"""A measurement is the time and the memory that one call takes on its device."""

import gc
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import torch

from flashbev_det.parts.capture import capture

_IN_A_ROW = 20  # Calls between two waits for the device.
_FLUSH_US = 100  # About what `do_bench` spends on flushing the cache before each call.

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Else the profiler announces each start and stop.


@dataclass(frozen=True)
class Measurement:
    time_us: float  # The median: on a GPU, of the device's time with a flushed cache.
    spread_us: tuple[float, float]  # The 10th and 90th percentiles.
    host_us: float | None  # What it costs the host to issue a GPU's work.
    eager_us: float | None  # On a GPU, the wall time of one of many calls that follow each other.
    peak_mib: float  # Above what was allocated before, the result included.


def measure(
    call: Callable[[], object], device: torch.device, repeats: int, captured: bool = False
) -> Measurement:
    """Time a call. If `captured`, the device's time is a CUDA graph's, which holds no wait for the host."""
    call()  # Compiles.
    peak_mib = peak_bytes(call, device) / 2**20
    if device.type != "cuda":
        return Measurement(*median_and_spread(wall_times(call, repeats)), None, None, peak_mib)
    from triton.testing import do_bench

    def in_a_row() -> None:
        for _ in range(_IN_A_ROW):
            call()
        torch.cuda.synchronize()

    def from_idle() -> float:
        torch.cuda.synchronize()
        return wall_times(call, 1)[0]

    host_us = statistics.median(from_idle() for _ in range(repeats))
    torch.cuda.synchronize()
    eager_us = statistics.median(wall_times(in_a_row, 2 + repeats // 10)) / _IN_A_ROW
    budget_ms = max(repeats, 5) * (eager_us + _FLUSH_US) / 1e3
    times = do_bench(replay(call) if captured else call, budget_ms / 10, budget_ms, return_mode="all")
    return Measurement(*median_and_spread([1e3 * each for each in times]), host_us, eager_us, peak_mib)


def replay(call: Callable[[], object]) -> Callable[[], object]:
    graph, outputs = capture(call)
    # The graph holds only addresses, so this keeps its inputs and outputs alive.
    return lambda alive=(call, outputs): graph.replay()  # type: ignore[misc]


def median_and_spread(times: list[float]) -> tuple[float, tuple[float, float]]:
    deciles = statistics.quantiles(times, n=10, method="inclusive")
    return deciles[4], (deciles[0], deciles[-1])


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    if device.type == "cuda":
        gc.collect()  # Garbage that was freed during the call would hide its peak.
        # Requested bytes, since the allocator may hand out a larger block that it has cached.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        call()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(accumulate(changes, initial=0))


def wall_times(call: Callable[[], object], repeats: int) -> list[float]:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(1e6 * (time.perf_counter() - start))
    return times
