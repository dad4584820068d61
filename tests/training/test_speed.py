"""The wait for data is the time in which the device has nothing to do."""

from types import SimpleNamespace

import pytest
import torch

from flashbev_det.training import speed


@pytest.mark.parametrize(
    ("device", "loading", "launching", "period", "wait"),
    [("cpu", 30, 10, 40, 0.75), ("cuda", 30, 10, 50, 0), ("cuda", 70, 10, 80, 0.375)],
    ids=["cpu", "a busy gpu", "a starved gpu"],
)
def test_only_an_idle_device_counts_as_waiting(monkeypatch, device, loading, launching, period, wait):
    """The clocks are simulated, in ms. A step takes the GPU 50, and the host stays at most one ahead."""
    clock = SimpleNamespace(host=0, gpu=0)

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.time = clock.gpu = max(clock.host, clock.gpu)

        def query(self):
            return self.time <= clock.host

        def elapsed_time(self, later):
            assert self.query() and later.query()
            return later.time - self.time

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(speed, "time", SimpleNamespace(perf_counter=lambda: clock.host / 1e3))
    trainer = SimpleNamespace(
        strategy=SimpleNamespace(root_device=torch.device(device)),
        world_size=1,
        log_every_n_steps=0,
        accumulate_grad_batches=1,
    )
    callback = speed.Speed()
    callback.on_train_start(trainer, None)
    for _ in range(2):  # The first round lets the two clocks settle.
        for _ in range(10):
            clock.host += loading
            callback.on_train_batch_start()
            clock.host = max(clock.host + launching, clock.gpu)
            clock.gpu += 50 * (device == "cuda")
            callback.on_train_batch_end(trainer, None, None, SimpleNamespace(samples=range(8)), 0)
        figures = callback.take()
    assert figures == pytest.approx((8e3 / period, wait))
