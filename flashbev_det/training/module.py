"""The Lightning module that trains a model."""

from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor

from flashbev_det.data.datasets import SplitDataset
from flashbev_det.deploy.checkpoint import stamp
from flashbev_det.models import Model
from flashbev_det.models.ops import Ops
from flashbev_det.training.evaluation import Evaluation
from flashbev_det.training.optimizer import OptimizerSettings, build_optimizer


class Training(Evaluation):
    """Adds the losses and the optimizer, and puts the run's `config` into every checkpoint."""

    writes_submission = False

    def __init__(
        self,
        model: Model,
        ops: Ops,
        dataset: SplitDataset,
        output_dir: Path,
        optimizer: OptimizerSettings,
        config: dict[str, Any],
    ) -> None:
        super().__init__(model, ops, dataset, output_dir)
        self.optimizer_settings, self.config = optimizer, config

    def training_step(self, batch: Any) -> dict[str, Tensor]:
        losses = self.model.losses(batch, self.ops)
        total = torch.stack(losses).sum()
        terms = {f"loss/{name}": loss.detach() for name, loss in losses._asdict().items()}
        self.log("loss", total, prog_bar=True, batch_size=len(batch.samples))
        self.log_dict(terms, batch_size=len(batch.samples))
        return {**terms, "loss": total}

    def configure_optimizers(self) -> OptimizerLRScheduler:
        steps = int(self.trainer.estimated_stepping_batches)
        # Only steps end the run, because Lightning counts an epoch that was cut short as a whole one.
        self.trainer.fit_loop.max_epochs, self.trainer.fit_loop.epoch_loop.max_steps = -1, steps
        optimizer, schedule = build_optimizer(self.model, self.optimizer_settings, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(stamp(self.config, self.model))
