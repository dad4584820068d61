"""How long a caller waits for a GPU's result, and what the call does to get it."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.autograd import DeviceType

from flashbev_det.bench.measure import median_and_spread, peak_bytes, wall_times


@dataclass(frozen=True)
class Latency:
    time_us: float  # The median wall time, from an idle device to the finished result.
    spread_us: tuple[float, float]  # The 10th and 90th percentiles.
    launches: int  # Kernels, copies and fills on the device.
    syncs: int  # Times that PyTorch makes the host wait for the device.
    peak_mib: float  # Above what was allocated before.


def latency(call: Callable[[], object], repeats: int) -> Latency:
    def finished() -> None:
        call()
        torch.cuda.synchronize()

    for _ in range(3):
        finished()
    median, spread = median_and_spread(wall_times(finished, repeats))
    peak = peak_bytes(call, torch.device("cuda"))
    return Latency(median, spread, count_launches(call), count_syncs(call), peak / 2**20)


def count_launches(call: Callable[[], object]) -> int:
    torch.cuda.synchronize()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True
    ) as profile:
        call()
        torch.cuda.synchronize()
    return sum(event.device_type == DeviceType.CUDA for event in profile.events())


def count_syncs(call: Callable[[], object]) -> int:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)
