"""Time and memory of one call."""

import math
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import torch

from flashbev_det.deploy.frame import capture

_FLUSH_BYTES = 2**28  # Several times any L2 cache.

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Else the profiler announces each start and stop.


@dataclass(frozen=True)
class Measurement:
    time_us: float  # The median: on a GPU, of the device's time with a flushed cache.
    spread_us: tuple[float, float]  # The 10th and 90th percentiles.
    host_us: float | None  # What it costs the host to issue a GPU's work.
    peak_mib: float  # Above what was allocated before, the result included.


def measure(call: Callable[[], object], device: torch.device, repeats: int) -> Measurement:
    call()  # Compiles.
    peak = peak_bytes(call, device)
    host_us = None
    if device.type == "cuda":
        host_us = statistics.median(wall_times(call, repeats, torch.cuda.synchronize))
        times = _device_times(call, device, repeats, host_us)
    else:
        times = wall_times(call, repeats)
    return Measurement(*median_and_spread(times), host_us, peak / 2**20)


def replay(call: Callable[[], object]) -> Callable[[], object]:
    graph, outputs = capture(call)
    # The graph holds only addresses, so this keeps its inputs and outputs alive.
    return lambda alive=(call, outputs): graph.replay()  # type: ignore[misc]


def median_and_spread(times: list[float]) -> tuple[float, tuple[float, float]]:
    deciles = statistics.quantiles(times, n=10, method="inclusive")
    return deciles[4], (deciles[0], deciles[-1])


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    if device.type == "cuda":
        # Requested bytes, since the allocator may hand out a larger block that it has cached.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        call()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def wall_times(
    call: Callable[[], object], repeats: int, before: Callable[[], None] = lambda: None
) -> list[float]:
    times = []
    for _ in range(repeats):
        before()
        start = time.perf_counter()
        call()
        times.append(1e6 * (time.perf_counter() - start))
    return times


def _device_times(
    call: Callable[[], object], device: torch.device, repeats: int, host_us: float
) -> list[float]:
    """Flushing goes on until the host has issued the whole call, so the device never waits for it."""
    scratch = torch.empty(_FLUSH_BYTES // 4, device=device)
    flush_us = min(_between_events(scratch.zero_, 3, scratch.zero_))
    rounds = 2 + math.ceil(2 * host_us / flush_us)
    return _between_events(call, repeats, lambda: [scratch.zero_() for _ in range(rounds)])


def _between_events(call: Callable[[], object], repeats: int, before: Callable[[], object]) -> list[float]:
    events = [
        (torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(repeats)
    ]
    for start, stop in events:
        before()
        start.record()
        call()
        stop.record()
    torch.cuda.synchronize()
    return [1e3 * start.elapsed_time(stop) for start, stop in events]
