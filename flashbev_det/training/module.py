"""The Lightning module that trains a model."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor

from flashbev_det.data.datasets import SplitDataset
from flashbev_det.deploy.checkpoint import stamp
from flashbev_det.errors import parse_settings
from flashbev_det.models import Model
from flashbev_det.models.ops import Ops
from flashbev_det.models.statistics import SharedStatistics
from flashbev_det.training.evaluation import Evaluation
from flashbev_det.training.optimizer import OptimizerSettings, build_optimizer
from flashbev_det.training.regions import regions


class Training(Evaluation):
    """Adds the losses and the optimizer, and puts the run's `config` into every checkpoint."""

    writes_submission = False

    def __init__(self, model: Model, dataset: SplitDataset, output_dir: Path, config: dict[str, Any]) -> None:
        super().__init__(model, parse_settings(Ops, config["ops"], "ops"), dataset, output_dir)
        self.config = config
        self.optimizer_settings = parse_settings(OptimizerSettings, config["optimizer"], "optimizer")
        self.compiled_batch: int | None = None

    def on_train_start(self) -> None:
        self.shares_statistics = self.config["trainer"].get("sync_batchnorm") and self.trainer.world_size > 1
        if self.config["compile"] and self.device.type == "cuda" and not self.shares_statistics:
            self.compiled_batch = self.config["data"]["batch_size"]
            for region in regions(self.model):
                region.compile(dynamic=False)

    def training_step(self, batch: Any) -> dict[str, Tensor]:
        # An epoch's last, smaller batch is not worth compiling for. Nor is validation.
        stance: Any = "default" if len(batch.samples) == self.compiled_batch else "force_eager"
        with (
            SharedStatistics() if self.shares_statistics else nullcontext(),
            torch.compiler.set_stance(stance),
        ):
            losses = self.model.losses(batch, self.ops)
        total = torch.stack(losses).sum()
        terms = {f"loss/{name}": loss.detach() for name, loss in losses._asdict().items()}
        self.log("loss", total, prog_bar=True, batch_size=len(batch.samples))
        self.log_dict(terms, batch_size=len(batch.samples))
        return {**terms, "loss": total}

    def validation_step(self, batch: Any) -> None:
        with torch.compiler.set_stance("force_eager"):
            super().validation_step(batch)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        steps = int(self.trainer.estimated_stepping_batches)
        # Only steps end the run, because Lightning counts an epoch that was cut short as a whole one.
        self.trainer.fit_loop.max_epochs, self.trainer.fit_loop.epoch_loop.max_steps = -1, steps
        optimizer, schedule = build_optimizer(self.model, self.optimizer_settings, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(stamp(self.config, self.model))
