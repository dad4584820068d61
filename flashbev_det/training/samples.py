"""A picture in TensorBoard at each validation."""

from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.loggers import TensorBoardLogger

from flashbev_det.geometry.batch import map_tensors
from flashbev_det.inference.result import Result
from flashbev_det.inference.scenes import predicted_scene
from flashbev_det.viz.picture import draw_scene

_THRESHOLD = 0.2


class LogSample(Callback):
    """Always of the split's first sample, so that the pictures show the run's progress."""

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, *_: Any
    ) -> None:
        boards = [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]
        if batch_idx or not trainer.is_global_zero or not boards:
            return
        model, dataset, sample = pl_module.model, pl_module.dataset, int(batch.samples[0])
        frame = map_tensors(lambda tensor: tensor[:1], batch.frame)
        with torch.compiler.set_stance("force_eager"), trainer.precision_plugin.forward_context():
            prediction, heat = pl_module(frame), model.heat_map(frame, pl_module.ops)
        result = Result.of(prediction, dataset.split.classes, model.grid, dataset.ego_from_grid(sample))
        threshold = None if prediction.detections is None else _THRESHOLD
        picture = draw_scene(predicted_scene(dataset, sample, result, heat, threshold))
        for board in boards:
            board.experiment.add_image(
                "val/sample", np.asarray(picture), trainer.global_step, dataformats="HWC"
            )
