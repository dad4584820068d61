"""A run starts from new or earlier weights, and a resumed one is the same as one that was never stopped."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from math import ceil
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from flashbev_det.checkpoints.files import read_checkpoint
from flashbev_det.checkpoints.partial import joined, load_what_fits
from flashbev_det.core.classes import parse_classes
from flashbev_det.data.loader import seed_generators
from flashbev_det.parts import BEVModel
from flashbev_det.parts.build import build_model
from flashbev_det.settings.model import parts_of
from flashbev_det.settings.schema import Config
from flashbev_det.settings.verbs import Train


def starting_model(settings: Train) -> tuple[BEVModel, list[str]]:
    """The model, and the names of the tensors that `init_partial` found nothing for."""
    config, classes = settings.model, settings.data.classes
    if not settings.starts:
        return build_model(config, classes), []
    start, *others = starts = [read_checkpoint(file) for file in settings.starts]
    if settings.data.sweeps and settings.data.intensity_scale is None:  # The weights have learned one scale.
        settings.data.intensity_scale = next(
            filter(None, (each.data.intensity_scale for each in starts)), None
        )
    if settings.init_partial or others:
        # The download is spared where a checkpoint would replace it anyway.
        is_new = not _backbones(config) <= _backbones([each.config["model"] for each in starts])
        model = build_model(config, classes, pretrained=is_new)
        return model, load_what_fits(joined(starts, model), model, parse_classes(classes))
    model = build_model(config, classes, pretrained=False)
    advice = ". To load only what fits, add init_partial=true"
    if model.box_head is None or parse_classes(classes) == parse_classes(start.data.classes):
        start.load_into(model, advice)
        return model, []
    # Only the head's branches depend on the classes, which are matched by name. All else must fit.
    start.load_into(build_model(config, start.data.classes, pretrained=False), advice)
    return model, load_what_fits(start, model, parse_classes(classes))


def _backbones(model: Config | list[Config]) -> set[str]:
    return {str(node.get("backbone")) for _, node in parts_of(model) if "pretrained" in node}


@dataclass(frozen=True)
class Progress:
    """Where an optimizer step ended."""

    epoch: int = 0
    samples: int = 0  # Of this epoch, over all processes, so that it holds for another batch size too.
    batches: int = 0  # Of the whole run. Validations and the model's random numbers go by it.


class ExactResume(Callback):
    """Stores where the last whole step ended, and resumes there. It must precede any callback that saves.

    A checkpoint has no gradients, so a step that was under way is done again. So is a validation that was
    due at that position, because it may not have ended.
    """

    def __init__(self, seed: int) -> None:
        self.seed, self.step, self.position = seed, 0, Progress()
        self.buffers: dict[str, Tensor] = {}  # As they were before the step that is under way.

    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        if trainer.world_size > 2 and pl_module.device.type == "cpu":  # A sum of two has no order.
            trainer.strategy.model.register_comm_hook(None, _mean_in_rank_order)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _log_at(trainer, max(self.step - 1, 0))  # A validation is logged at the step that it follows.

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        _log_at(trainer, self.step)
        self._seed(trainer, "training")
        # Only the first process's are ever stored: DDP copies them to the others as each step begins.
        if trainer.accumulate_grad_batches > 1 and not self.buffers:
            self.buffers = {name: buffer.clone() for name, buffer in pl_module.named_buffers()}

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seed(trainer, "validation")

    def on_train_batch_end(
        self, trainer: Any, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.global_step > self.step:
            data = trainer.datamodule
            samples = len(data.epochs) if trainer.is_last_batch else (batch_idx + 1) * data.samples_per_batch
            self.position = Progress(trainer.current_epoch, samples, trainer.fit_loop.total_batch_idx + 1)
            self.step, self.buffers = trainer.global_step, {}

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        buffers = {name: value for name, value in self.buffers.items() if name in checkpoint["state_dict"]}
        checkpoint["last_step"] = {"position": asdict(self.position), "buffers": buffers}

    def on_load_checkpoint(
        self, trainer: Any, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        data, accumulated = trainer.datamodule, trainer.accumulate_grad_batches
        length, self.step = _epoch_length(trainer), checkpoint["global_step"]
        if stored := checkpoint.get("last_step"):
            self.position = Progress(**stored["position"])
            pl_module.load_state_dict(stored["buffers"], strict=False)
        elif self.step:  # An earlier release stored no position, so we go by the step.
            epoch, earlier = divmod(self.step - 1, ceil(length / accumulated))
            done = min((earlier + 1) * accumulated, length)
            self.position = Progress(epoch, done * data.samples_per_batch, epoch * length + done)

        done = self.position.samples // data.samples_per_batch
        if done >= length or self.position.samples >= len(data.epochs):
            done, skipped = length, len(data.epochs)
        else:  # With another size of step, a few samples are repeated and none is left out.
            done -= done % accumulated
            skipped = done * data.settings.batch_size
        data.start = self.position.epoch, skipped
        # Lightning's stored counters depend on the hook that saved them, and count a cut epoch as whole.
        checkpoint.pop("loops", None)
        _restart_loops(trainer, self.step, self.position, done)

    def _seed(self, trainer: Trainer, stream: str) -> None:
        """For dropout and the like, in the model."""
        seed = seed_generators(stream, self.seed, trainer.fit_loop.total_batch_idx, trainer.global_rank)
        if trainer.strategy.root_device.type == "cuda":
            torch.cuda.manual_seed(seed)


@contextmanager
def deterministic_on_cpu(trainer: Trainer) -> Iterator[None]:
    """Otherwise the threads add up the gradient of an indexed tensor in whichever order they come."""
    if trainer.strategy.root_device.type != "cpu" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _mean_in_rank_order(_: None, bucket: torch.distributed.GradBucket) -> torch.futures.Future[Tensor]:
    """All-reduce's order depends on DDP's buckets, which are laid out anew after each start's first step."""
    parts = [torch.empty_like(bucket.buffer()) for _ in range(torch.distributed.get_world_size())]
    gathering = torch.distributed.all_gather(parts, bucket.buffer(), async_op=True)
    return gathering.get_future().then(lambda _: sum(parts[1:], parts[0]) / len(parts))


def _epoch_length(trainer: Any) -> int:
    """In batches. Lightning knows it only once the workers are loading, which is too late to skip any."""
    data, limit = trainer.datamodule, trainer.limit_train_batches
    whole = ceil(len(data.epochs) / data.samples_per_batch)
    return max(min(whole, limit) if isinstance(limit, int) else int(whole * limit), 1)


def _restart_loops(trainer: Trainer, step: int, position: Progress, done: int) -> None:
    """Sets Lightning's counters to after `done` batches of the epoch, with any due validation unfinished."""
    run, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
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
    """Lightning counts the steps once more for its loggers, and miscounts them when it restarts."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step
