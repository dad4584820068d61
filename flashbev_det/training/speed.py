"""A run reports its speed, its wait for data, and how long it will take."""

import time
from collections import deque
from datetime import timedelta

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from flashbev_det.core.batch import Batch

_SETTLED = 40  # By this batch the step is captured, and the workers' head start is used up.
_TIMED = 60


class _Idle:
    """This sums the gaps between a GPU's steps by its own clock, and never waits for it.

    The host's wait for a batch says little, since the GPU may still be busy with the step before.
    """

    def __init__(self) -> None:
        self.gaps: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()

    def begin(self) -> None:
        self.began = _recorded_event()

    def end(self) -> None:
        self.gaps.append((self.began, _recorded_event()))

    def take(self) -> float:
        """Give the seconds of the gaps that the GPU has passed since the last call."""
        seconds = 0.0
        while self.gaps and self.gaps[0][1].query():
            began, ended = self.gaps.popleft()
            seconds += began.elapsed_time(ended) / 1e3
        return seconds


def _recorded_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


class Speed(Callback):
    """This callback logs `speed/samples_per_second`, and `speed/data_wait` as a share of the time.

    Once a run has settled, it says how long the rest will take. It must follow `StopOnDivergence`, which
    keeps the host from running more than a step ahead of the device.
    """

    def __init__(self) -> None:
        self.laps: list[float] = []  # The seconds of this start's first batches.
        self.waited = 0.0
        self.idle: _Idle | None = None
        self._reset()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.idle = _Idle() if trainer.strategy.root_device.type == "cuda" else None
        self.on_validation_end(trainer, pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.mark = time.perf_counter()
        if self.idle:
            self.idle.begin()

    def on_train_batch_start(self, *_: object, **__: object) -> None:
        self.waited = self._lap()
        if self.idle:
            self.idle.end()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: Batch, batch_idx: int
    ) -> None:
        seconds = self.waited + self._lap()
        self.seconds += seconds
        if self.idle:
            self.idle.begin()
            self.waiting += self.idle.take()
        else:
            self.waiting += self.waited
        if len(self.laps) < _SETTLED + _TIMED:
            self.laps.append(seconds)
            if len(self.laps) == _SETTLED + _TIMED and trainer.is_global_zero:
                self._forecast(trainer, pl_module, len(batch.samples) * trainer.world_size)
        self.samples += len(batch.samples) * trainer.world_size
        interval = trainer.log_every_n_steps * trainer.accumulate_grad_batches  # type: ignore[attr-defined]
        if interval and (trainer.fit_loop.total_batch_idx + 1) % interval == 0:
            rate, wait = self.take()
            for logger in trainer.loggers:
                logger.log_metrics(
                    {"speed/samples_per_second": rate, "speed/data_wait": wait}, trainer.global_step
                )
            trainer.progress_bar_metrics.update({"samples/s": rate, "data_wait": wait})

    def take(self) -> tuple[float, float]:
        """Give both figures for the time since the last call."""
        figures = self.samples / self.seconds, min(self.waiting / self.seconds, 1)
        self._reset()
        return figures

    def _forecast(self, trainer: Trainer, module: LightningModule, samples: int) -> None:
        seconds = float(np.mean(self.laps[_SETTLED:]))
        steps = trainer.max_steps - trainer.global_step
        rest = timedelta(seconds=round(steps * trainer.accumulate_grad_batches * seconds))
        module.print(
            f"At {samples / seconds:.3g} samples/s, the other {steps:,} steps take {rest}, plus validations."
        )

    def _reset(self) -> None:
        self.samples = 0
        self.seconds = 0.0
        self.waiting = 0.0  # Those of them in which the device had no batch.

    def _lap(self) -> float:
        previous = self.mark
        self.mark = time.perf_counter()
        return self.mark - previous
