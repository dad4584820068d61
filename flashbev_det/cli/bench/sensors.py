"""What each sensor, depth and a memory add to the tuned frame, on one generated sample at batch 1."""

import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from flashbev_det.cli.bench.latency import Latency, latencies
from flashbev_det.cli.bench.lidar import busy_model, first_sample, generate_scene
from flashbev_det.cli.bench.workload import fit_norms, make_busy
from flashbev_det.core.batch import Frame, Prediction, map_tensors
from flashbev_det.inference.tuned.graphs import TunedRunner
from flashbev_det.models.ops import Ops
from flashbev_det.parts import BEVModel
from flashbev_det.parts.build import build_model
from flashbev_det.parts.runner import Runner
from flashbev_det.settings.training import RunSettings

MODELS = (
    "plain_r50",
    "plain_r50 model/depth=bins",
    "plain_r50 model/time=aligned",
    "plain_r50 model/radar=cells",
    "voxelnext",
    "plain_r50 model/lidar=voxelnext",
)
_BOUND = 0.25  # Of the relative difference from the eager model. Unrelated results would differ by 1.


def run_sensors(runs: Mapping[str, RunSettings], repeats: int) -> dict[str, Latency]:
    """The models are untrained, with heads that find a crowd."""
    with tempfile.TemporaryDirectory() as root:
        generate_scene(Path(root), image_width=704)
        return latencies({name: _tuned_frame(name, run, root) for name, run in runs.items()}, repeats)


@torch.no_grad()
def _tuned_frame(name: str, run: RunSettings, root: str) -> Callable[[], Prediction]:
    frame = map_tensors(Tensor.cuda, first_sample(run, root, skipped=1).frame)._replace(past=())
    model = busy_model(run, frame) if frame.cameras is None else _busy_camera_model(run, frame)
    frame = frame._replace(memory=model(frame, Ops()).memory)
    call = partial(TunedRunner(Runner(model, Ops())), frame)
    got, want = _telling_result(call()), _telling_result(model(frame, Ops()))
    if not (error := (got - want).norm() / want.norm()) < _BOUND:
        raise RuntimeError(f"the tuned frame of {name} is off by {error:.2g}, so it is not timed")
    return call


def _busy_camera_model(run: RunSettings, frame: Frame) -> BEVModel:
    model = build_model(run.model, pretrained=False).cuda()
    fit_norms(model, frame)
    make_busy(model.box_head, model.box_head.active_cells(model.features(frame, Ops()), Ops())[0])
    return model


def _telling_result(prediction: Prediction) -> Tensor:
    """The vehicle logits about their mean, or for a model without masks the sorted scores."""
    if "vehicle" in prediction.masks:
        return prediction.masks["vehicle"] - prediction.masks["vehicle"].mean()
    assert prediction.detections is not None
    return prediction.detections.scores.sort().values
