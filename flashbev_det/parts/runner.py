"""The runner is how `eval`, `Predictor`, `ablate` and the validation during training run a model."""

from collections.abc import Callable

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from flashbev_det.core.batch import Frame, Prediction
from flashbev_det.core.classes import Classes
from flashbev_det.core.result import Result
from flashbev_det.models.sparse.spconv import check_spconv
from flashbev_det.models.tensor_cores import on_tensor_cores
from flashbev_det.parts.model import BEVModel
from flashbev_det.settings.ops import SWITCHES, Ops
from flashbev_ops.lowlevel import uses_kernels

Predict = Callable[[Frame], Prediction]  # A `Runner`, or a wrapper of one, such as the tuned mode.


class Runner:
    """A runner runs a model eagerly, on the device that it and the frames share.

    The caller chooses the gradient mode, autocast and TF32. Where neither of the last two may round, the
    large dense convolutions run on tensor cores at float32's accuracy.
    """

    def __init__(self, model: BEVModel, ops: Ops) -> None:
        self.model = model
        self.ops = ops

    def __call__(self, frame: Frame) -> Prediction:
        device = next(leaf for leaf in tree_leaves(frame) if leaf is not None).device
        with on_tensor_cores(self.model, self.ops, device):
            return self.model(frame, self.ops)


def result_of(model: BEVModel, prediction: Prediction, classes: Classes, ego_from_grid: np.ndarray) -> Result:
    """Convert the first sample of a model's prediction, with the outputs as its tasks decode them."""
    for task in model.tasks.values():
        prediction = prediction._replace(outputs=task.decode(prediction.outputs))
    return Result.of(prediction, classes, model.grid, ego_from_grid)


def describe_ops(ops: Ops, device: torch.device) -> str:
    """Name the implementation of each op that really runs on `device`."""
    forms = {}
    for op in SWITCHES:
        if getattr(ops, op) == "spconv":
            check_spconv(device.type)
            forms[op] = "spconv"
        else:
            forms[op] = "Triton" if uses_kernels(ops.backend(op), device) else "PyTorch"
    if ops.view_transform == "fused" and forms["view_transform"] == "PyTorch":
        forms["view_transform"] = "gather of visible samples"
    forms["row_selective"] = str(ops.row_selective).lower()
    return ", ".join(f"{op}: {form}" for op, form in forms.items())
