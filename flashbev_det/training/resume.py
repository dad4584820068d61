"""A resumed run is the same as one that was never stopped."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from math import ceil
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from flashbev_det.core.batch import Carried, Memory
from flashbev_det.data.epochs import seed_generators
from flashbev_det.data.loader import NuScenesData
from flashbev_det.parts import BEVModel


@dataclass(frozen=True)
class Progress:
    """The progress says where an optimizer step ended."""

    epoch: int = 0
    samples: int = 0  # Of this epoch, over all processes, so that it holds for another batch size too.
    batches: int = 0  # Of the whole run. Validations and the model's random numbers go by it.


class ExactResume(Callback):
    """This callback stores where the last step ended, and resumes there. It precedes any that saves.

    A checkpoint has no gradients, so a step that was under way is done again. So is a validation that was
    due at that position, because it may not have ended.
    """

    def __init__(self, seed: int, data: NuScenesData, model: BEVModel) -> None:
        self.seed = seed
        self.model = model
        self.data = data
        self.step = 0
        self.position = Progress()
        self.buffers: dict[str, Tensor] = {}  # As they were before the step that is under way.
        self.carried: Carried | None = None  # Likewise.

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.data.start = 0, 0  # An earlier fit on this data may have been resumed.
        self.model.carried = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        wrapper = trainer.strategy.model
        is_unordered = trainer.world_size > 2 and pl_module.device.type == "cpu"  # A sum of two has no order.
        if is_unordered and isinstance(wrapper, DistributedDataParallel):
            wrapper.register_comm_hook(None, _mean_in_rank_order)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _log_at(trainer, max(self.step - 1, 0))  # A validation is logged at the step that it follows.

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *_: object, **__: object
    ) -> None:
        _log_at(trainer, self.step)
        self._seed(trainer, "training")
        # Only the first process's are ever stored: DDP copies them to the others as each step begins.
        if trainer.accumulate_grad_batches > 1 and not self.buffers:
            self.buffers = {name: buffer.clone() for name, buffer in pl_module.named_buffers()}

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seed(trainer, "validation")

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        if trainer.global_step > self.step:
            data = self.data
            samples = len(data.epochs) if trainer.is_last_batch else (batch_idx + 1) * data.samples_per_batch
            self.position = Progress(trainer.current_epoch, samples, trainer.fit_loop.total_batch_idx + 1)
            self.step = trainer.global_step
            self.buffers = {}
            self.carried = self.model.carried

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        buffers = {name: value for name, value in self.buffers.items() if name in checkpoint["state_dict"]}
        checkpoint["last_step"] = {"position": asdict(self.position), "buffers": buffers}
        if self.carried:
            checkpoint["last_step"]["carried"] = _of_all_processes(self.carried, trainer)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn != "fit":
            return
        data = self.data
        accumulated = trainer.accumulate_grad_batches
        length = _epoch_length(data, trainer.limit_train_batches)
        self.step = checkpoint["global_step"]
        if stored := checkpoint.get("last_step"):
            self.position = Progress(**stored["position"])
            pl_module.load_state_dict(stored["buffers"], strict=False)
            if len(stored.get("carried", ())) == trainer.world_size:
                samples, *memory = stored["carried"][trainer.global_rank]
                self.carried = self.model.carried = Carried(samples, Memory(*memory))
        elif self.step:  # An earlier release stored no position, so we go by the step.
            epoch, earlier = divmod(self.step - 1, ceil(length / accumulated))
            done = min((earlier + 1) * accumulated, length)
            self.position = Progress(epoch, done * data.samples_per_batch, epoch * length + done)

        done = self.position.samples // data.samples_per_batch
        if done >= length or self.position.samples >= len(data.epochs):
            done = length
            skipped = len(data.epochs)
        else:  # With another size of step, a few samples are repeated and none is left out.
            done -= done % accumulated
            skipped = done * data.settings.batch_size
        data.start = self.position.epoch, skipped
        # Lightning's stored counters depend on the hook that saved them, and count a cut epoch as whole.
        checkpoint.pop("loops", None)
        _restart_loops(trainer, self.step, self.position, done)
        warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended")  # Ours can resume.

    def _seed(self, trainer: Trainer, stream: str) -> None:
        """Seed the model's own random numbers, such as those of dropout."""
        seed = seed_generators(stream, self.seed, trainer.fit_loop.total_batch_idx, trainer.global_rank)
        if trainer.strategy.root_device.type == "cuda":
            torch.cuda.manual_seed(seed)


@contextmanager
def deterministic_on_cpu(trainer: Trainer) -> Iterator[None]:
    """Fix the order in which the CPU's threads add up the gradient of an indexed tensor."""
    if trainer.strategy.root_device.type != "cpu" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _of_all_processes(carried: Carried, trainer: Trainer) -> list[list[Tensor]]:
    """Gather every process's carried memory in the first one, as plain lists of tensors."""
    own = [each.cpu() for each in (carried.samples, *carried.memory)]
    gathered = [own] * trainer.world_size
    if trainer.world_size > 1:
        torch.distributed.gather_object(own, gathered if trainer.is_global_zero else None)
    return gathered


def _mean_in_rank_order(_: None, bucket: torch.distributed.GradBucket) -> torch.futures.Future[Tensor]:
    """Average in a fixed order. That of all-reduce depends on DDP's buckets, which each start lays anew."""
    parts = [torch.empty_like(bucket.buffer()) for _ in range(torch.distributed.get_world_size())]
    gathering = torch.distributed.all_gather(parts, bucket.buffer(), async_op=True)
    return gathering.get_future().then(lambda _: sum(parts[1:], parts[0]) / len(parts))


def _epoch_length(data: NuScenesData, limit: float) -> int:
    """Count an epoch's batches. Lightning does once the workers are loading, too late to skip any."""
    whole = ceil(len(data.epochs) / data.samples_per_batch)
    return max(min(whole, limit) if isinstance(limit, int) else int(whole * limit), 1)


def _restart_loops(trainer: Trainer, step: int, position: Progress, done: int) -> None:
    """Set Lightning's counters to after `done` batches of the epoch, with any due validation unfinished."""
    run = trainer.fit_loop
    epoch = run.epoch_loop
    run.epoch_progress.increment_by(position.epoch)
    run.epoch_progress.increment_ready()
    epoch.batch_progress.total.increment_by(position.batches)
    epoch.batch_progress.current.increment_by(done)
    epoch.automatic_optimization.optim_progress.optimizer.step.total.increment_by(step)
    if done:
        epoch.val_loop.batch_progress.increment_ready()
        epoch.val_loop.batch_progress.increment_started()
    _log_at(trainer, step)
    run.load_state_dict(run.state_dict())  # This marks every loop as restarting.


def _log_at(trainer: Trainer, step: int) -> None:
    """Set the loggers' step, which Lightning counts apart, and miscounts when it restarts."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step
