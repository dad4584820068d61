"""A latency is how long a caller waits for a result. The launches and waits behind it are counted here."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent

from flashbev_det.cli.bench.measure import median_and_spread, peak_bytes, wall_times
from flashbev_det.settings.ops import TENSORIZED, Ops

_TURN = 5  # Timed calls in a row.
_GPU = torch.device("cuda")


@dataclass(frozen=True)
class Latency:
    time_us: float  # The median wall time, from an idle device to the finished result.
    spread_us: tuple[float, float]  # The 10th and 90th percentiles.
    peak_mib: float  # Above what was allocated before.


def latencies(
    calls: Mapping[str, Callable[[], object]], repeats: int, device: torch.device = _GPU
) -> dict[str, Latency]:
    """Time the calls in turns, because eager code is as fast as the host, whose speed drifts."""

    def finish(call: Callable[[], object]) -> None:
        call()
        if device.type == "cuda":
            torch.cuda.synchronize()

    times: dict[str, list[float]] = {name: [] for name in calls}
    for done in range(0, repeats, _TURN):
        for name, call in calls.items():
            finish(call)
            times[name] += wall_times(partial(finish, call), min(_TURN, repeats - done))
    return {
        name: Latency(*median_and_spread(times[name]), peak_bytes(call, device) / 2**20)
        for name, call in calls.items()
    }


def each_switch(*ops: str) -> dict[str, Ops]:
    """Return the tensorized ops, then those with one of them changed, then the fused ops."""
    alone = {f"{op} alone": replace(TENSORIZED, **{op: getattr(Ops(), op)}) for op in ops}
    return {"tensorized": TENSORIZED, **alone, "fused": Ops()}


def count_launches(call: Callable[[], object]) -> int:
    return len(device_events(call))


def device_time(call: Callable[[], object]) -> float:
    """Sum the microseconds in which the device works, without those in which it waits for the host."""
    return min(sum(event.device_time_total for event in device_events(call)) for _ in range(2))


def device_events(call: Callable[[], object]) -> list[FunctionEvent]:
    """List the kernels, copies and fills. The profiler slows every later launch, so time nothing after it."""
    torch.cuda.synchronize()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True
    ) as profile:
        call()
        torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type == DeviceType.CUDA]
    return [event for event in events if not event.is_user_annotation]


def count_syncs(call: Callable[[], object]) -> int:
    """Count how often PyTorch makes the host wait for the device."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)
