"""A run's length is given in steps, epochs or samples, and becomes the steps of its learning rates."""

from dataclasses import dataclass
from math import ceil, inf

from pytorch_lightning import Trainer

from flashbev_det.core.errors import require


@dataclass(frozen=True)
class Schedule:
    """A schedule spans a whole run, of which a resumed one has had a part."""

    steps: int
    samples_per_step: int  # Over all processes and accumulated batches.
    # The schedule is so many steps ahead of the run's own count, or behind it. That happens only if epochs or
    # samples end a run that was resumed with another size of step.
    lead: int = 0

    def samples_after(self, step: int) -> int:
        return (step + self.lead) * self.samples_per_step


def plan_schedule(trainer: Trainer, batch_size: int, max_samples: int | None, seen: int | None) -> Schedule:
    """Find the schedule of a fit that is starting, and let the trainer end with it.

    Args:
        batch_size: That of each process.
        max_samples: The run's length, if the trainer has none of its own.
        seen: The samples that a resumed run has had.
    """
    samples_per_step = batch_size * trainer.world_size * trainer.accumulate_grad_batches
    if max_samples and trainer.max_steps == -1 and trainer.max_epochs in (None, -1):
        lead = 0 if seen is None else seen // samples_per_step - trainer.global_step
        steps = ceil(max_samples / samples_per_step)
    else:
        steps, lead = _trainers_steps(trainer)
    # Only steps end the run, because Lightning counts an epoch that was cut short as a whole one.
    trainer.fit_loop.max_epochs = -1
    trainer.fit_loop.epoch_loop.max_steps = max(steps - lead, 0)
    return Schedule(steps, samples_per_step, lead)


def _trainers_steps(trainer: Trainer) -> tuple[int, int]:
    """Give the steps and the lead of a run that the trainer's own steps or epochs end."""
    estimated = trainer.estimated_stepping_batches
    require(0 <= estimated < inf, "the schedule needs a length: give the Trainer max_steps or max_epochs")
    accumulated = trainer.accumulate_grad_batches
    if trainer.max_epochs is None or trainer.max_epochs == -1:
        return int(estimated), 0
    per_epoch = ceil(trainer.num_training_batches / accumulated)
    done = trainer.current_epoch * per_epoch + ceil((trainer.fit_loop.batch_idx + 1) / accumulated)
    length = trainer.max_epochs * per_epoch
    lead = done - trainer.global_step
    limit = inf if trainer.max_steps == -1 else trainer.max_steps
    return (length, lead) if length - lead < limit else (trainer.max_steps, 0)
