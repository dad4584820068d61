"""How fast a run goes, and how long it waits for data."""

import time
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer


class Speed(Callback):
    """Logs `speed/samples_per_second` and `speed/data_wait`, a share of the time, over each logging interval.

    It must follow `StopOnDivergence`, which waits for the device. Then the device is idle between batches.
    """

    def __init__(self) -> None:
        self.samples, self.waiting, self.working = 0, 0.0, 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.mark = time.perf_counter()

    on_validation_end = on_train_start

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self.waiting += self._lap()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.working += self._lap()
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
        """Both figures since the last call."""
        seconds = self.waiting + self.working
        figures = self.samples / seconds, self.waiting / seconds
        self.samples, self.waiting, self.working = 0, 0.0, 0.0
        return figures

    def _lap(self) -> float:
        previous, self.mark = self.mark, time.perf_counter()
        return self.mark - previous
