"""Whole frames are timed at batch 1: eager and tuned, at a first start, and with each set of sensors."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from flashbev_det.cli.bench.cases import rig
from flashbev_det.cli.bench.latency import Latency, each_switch, latencies
from flashbev_det.cli.bench.tables import LATENCY_HEADERS, latency_rows, table, time_cell
from flashbev_det.cli.bench.workload import (
    busy_lidar_model,
    first_sample,
    generate_scene,
    make_camera_model_busy,
)
from flashbev_det.core.batch import Cameras, Frame, Prediction, map_tensors
from flashbev_det.inference.tuned.graphs import FrameGraph, TunedRunner
from flashbev_det.parts import BEVModel
from flashbev_det.parts.build import build_model
from flashbev_det.parts.runner import Runner, describe_ops
from flashbev_det.settings.ops import Ops
from flashbev_det.settings.training import RunSettings

SENSOR_MODELS = ("plain_r50", "plain_r50 model/time=aligned", "voxelnext", "plain_r50 model/lidar=voxelnext")

# How far a result may be from the reference, as a share of its spread. Unrelated ones would be 1 or more.
_FLOAT32_BOUND = 0.02
_TUNED_BOUND = 0.25


@dataclass(frozen=True)
class FrameResult:
    ops: str  # What "fused" means on this machine.
    weights_mib: float
    differences: dict[str, float]  # From the tensorized vehicle logits, as a share of their spread.
    runs: dict[str, Latency]


def run_frame(run: RunSettings, device: torch.device, repeats: int) -> FrameResult:
    """Time a camera model. Unless its name says otherwise, a run is eager, in float32 with TF32."""
    model, frame = frame_inputs(run, device)
    with torch.inference_mode():
        op_sets = each_switch()
        calls = {name: partial(model, frame, ops) for name, ops in op_sets.items()}
        for name in op_sets:
            calls[f"{name}, bfloat16"] = torch.autocast(device.type, torch.bfloat16)(calls[name])
        for mode, compiled in (("tuned=graph", False), ("tuned=true", True)):
            for name, ops in op_sets.items():
                calls[f"{name}, {mode}"] = partial(FrameGraph(model, ops, compiled), frame)

        want = calls["tensorized"]().masks["vehicle"]
        bounds = {"fused": _FLOAT32_BOUND} | {name: _TUNED_BOUND for name in calls if "tuned" in name}
        differences = {}
        for name, bound in bounds.items():
            error = (calls[name]().masks["vehicle"] - want).square().mean().sqrt()
            differences[name] = (error / want.std()).item()
            if not differences[name] < bound:
                raise RuntimeError(f"the {name} frame is off by {differences[name]:.2g}, so it is not timed")
        runs = latencies(calls, repeats)
    weights = sum(tensor.nbytes for tensor in model.state_dict().values())
    return FrameResult(describe_ops(Ops(), device), weights / 2**20, differences, runs)


def format_frame(frame: FrameResult) -> list[str]:
    differences = ", ".join(f"{share:.1e} ({name})" for name, share in frame.differences.items())
    return [
        f"Whole frame. Fused is {frame.ops}.\n"
        f"The vehicle logits differ from the tensorized ones by {differences} of their spread.\n"
        f"Peaks include {frame.weights_mib:.0f} MiB of weights.",
        table(latency_rows(frame.runs, frame.weights_mib), LATENCY_HEADERS),
    ]


def frame_inputs(run: RunSettings, device: torch.device) -> tuple[BEVModel, Frame]:
    """Return an untrained camera model, and a frame of random images in which it finds many boxes."""
    assert run.data.image_size is not None
    model = build_model(run.model, pretrained=False).to(device)
    height, width = run.data.image_size
    coarse = 255 * torch.rand(6, 3, height // 16, width // 16, device=device)
    images = F.interpolate(coarse, (height, width)).byte()[None]
    frame = Frame(Cameras(images, torch.tensor(rig(6, height, width), device=device).float()[None]))
    return make_camera_model_busy(model, frame), frame


def run_starts(run: RunSettings) -> dict[str, float]:
    """Time the tuned mode's first frame in new processes, with empty caches and then with filled ones.

    Importing, and building the model, are not counted.
    """
    seconds = {}
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ):
        for chosen in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ.pop(chosen, None)
        for mode, compiled in (("true", True), ("graph", False)):
            os.environ.update(FLASHBEV_CACHE=f"{folder}/{mode}", TRITON_HOME=f"{folder}/{mode}-home")
            for start in ("first", "second"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    seconds[f"tuned={mode}, {start}"] = process.submit(_first_frame, run, compiled).result()
    return seconds


def format_starts(seconds: dict[str, float]) -> list[str]:
    rows = [[name, f"{each:.1f}"] for name, each in seconds.items()]
    return ["The first frame of plain_r101 in a new process.", table(rows, ("Start", "Seconds"))]


def run_sensors(runs: Mapping[str, RunSettings], repeats: int) -> dict[str, Latency]:
    """Time each model's tuned frame on one generated sample."""
    with tempfile.TemporaryDirectory() as root:
        generate_scene(Path(root), image_width=704)
        return latencies({name: _tuned_frame(name, run, root) for name, run in runs.items()}, repeats)


def format_sensors(runs: dict[str, Latency]) -> list[str]:
    rows = [[name, time_cell(run)] for name, run in runs.items()]
    return ["The tuned frame of each model.", table(rows, ("experiment=", "Latency µs"))]


def _first_frame(run: RunSettings, compiled: bool) -> float:
    torch.manual_seed(0)
    model, frame = frame_inputs(run, torch.device("cuda"))
    start = time.perf_counter()
    FrameGraph(model, Ops(), compiled)(frame)
    torch.cuda.synchronize()
    return time.perf_counter() - start


@torch.no_grad()
def _tuned_frame(name: str, run: RunSettings, root: str) -> Callable[[], Prediction]:
    frame = map_tensors(Tensor.cuda, first_sample(run, root, skipped=1).frame)._replace(past=())
    if frame.cameras is None:
        model = busy_lidar_model(run, frame)
    else:
        model = make_camera_model_busy(build_model(run.model, pretrained=False).cuda(), frame)
    frame = frame._replace(memory=model(frame, Ops()).memory)
    call = partial(TunedRunner(Runner(model, Ops())), frame)
    got = _telling_result(call())
    want = _telling_result(model(frame, Ops()))
    if not (error := (got - want).norm() / want.norm()) < _TUNED_BOUND:
        raise RuntimeError(f"the tuned frame of {name} is off by {error:.2g}, so it is not timed")
    return call


def _telling_result(prediction: Prediction) -> Tensor:
    """Return the vehicle logits about their mean, or for a model without masks the sorted scores."""
    if "vehicle" in prediction.masks:
        return prediction.masks["vehicle"] - prediction.masks["vehicle"].mean()
    assert prediction.detections is not None
    return prediction.detections.scores.sort().values
