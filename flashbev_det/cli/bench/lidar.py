"""A whole frame of `voxelnext`, from ten sweeps to boxes, at batch 1."""

import tempfile
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from flashbev_det.cli.bench.latency import Latency, each_switch, latencies, stage_latencies
from flashbev_det.cli.bench.workload import box_difference, fit_norms, make_busy
from flashbev_det.core.batch import Batch, Frame, map_tensors
from flashbev_det.data.dataset import collate
from flashbev_det.data.loader import build_dataset
from flashbev_det.data.synthetic.world import generate_world
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.models.heads.voxel import by_sample
from flashbev_det.models.ops import TENSORIZED, Ops, describe_ops
from flashbev_det.parts import BEVModel
from flashbev_det.parts.build import build_model
from flashbev_det.settings.training import RunSettings
from flashbev_det.settings.verbs import Generate
from flashbev_ops import Sites


@dataclass(frozen=True)
class LidarResult:
    ops: str  # What "fused" means on this machine.
    counts: dict[str, int]
    difference: float  # The largest between the fused and the tensorized boxes.
    runs: dict[str, Latency]
    stages: dict[str, dict[str, Latency]]  # Of each op set.


@torch.no_grad()
def run_lidar(run: RunSettings, device: torch.device, repeats: int) -> LidarResult:
    """The model is untrained, with a head that finds a crowd."""
    frame = map_tensors(lambda points: points.to(device), generated_sample(run).frame)
    model, points = busy_model(run, frame), cast(Tensor, frame.lidar)
    branch, head = model.branches["lidar"], model.box_head
    voxels, (rows, sites) = branch.voxels(points), model.features(frame, Ops())
    features, cells, counts = by_sample(head.mix(rows, sites, Ops()), sites)

    fused, tensorized = [model(frame, ops).detections for ops in (Ops(), TENSORIZED)]
    if not (difference := box_difference(fused, tensorized)) < 1e-2:
        raise RuntimeError(f"the fused boxes are off by {difference:.2g}, so they are not timed")

    switches = each_switch("sparse_conv", "branches", "decode", "nms", "row_selective")
    calls: dict[str, Callable[[], object]] = {
        name: partial(model, frame, ops) for name, ops in switches.items()
    }
    for name in ("tensorized", "fused"):
        calls[f"{name}, float16"] = torch.autocast(device.type, torch.float16)(calls[name])
    steps: dict[str, Callable[[Ops], object]] = {
        "voxels": lambda ops: branch.voxels(points, ops.sparse_conv),
        "backbone": lambda ops: branch.backbone(*as_new(*voxels), ops.sparse_conv),
        "head's convolution": lambda ops: by_sample(head.mix(*as_new(rows, sites), ops), sites),
        "tail": lambda ops: head.detect(features, cells, ops, counts),
    }
    boxes = int((fused.classes >= 0).sum())
    return LidarResult(
        ops=describe_ops(Ops(), device),
        counts={"points": points.shape[1], "voxels": len(voxels[0]), "rows": len(rows), "boxes": boxes},
        difference=difference,
        runs=latencies(calls, repeats),
        stages={name: stage_latencies(step, repeats) for name, step in steps.items()},
    )


def as_new(features: Tensor, sites: Sites) -> tuple[Tensor, Sites]:
    """The same sites without their neighbour tables, which every timed call must build as for a new cloud."""
    sites = copy(sites)
    sites._tables = {}
    return features, sites


@torch.no_grad()
def busy_model(run: RunSettings, frame: Frame) -> BEVModel:
    """An untrained model on the frame's device, whose norms fit that frame and whose head finds a crowd."""
    model = build_model(run.model).to(cast(Tensor, frame.lidar).device)
    fit_norms(model, frame)
    head = model.box_head
    make_busy(head, head.mix(*model.features(frame, Ops()), Ops())[None])
    head.box.output.mul_(0.02)  # Its initial weights would make some boxes kilometres long.
    return model


def generated_sample(run: RunSettings) -> Batch:
    """A batch of a generated scene's second keyframe, which has all its sweeps."""
    with tempfile.TemporaryDirectory() as root:
        generate_scene(Path(root), image_width=64)
        return first_sample(run, root, skipped=1)


def generate_scene(root: Path, image_width: int) -> None:
    """Two keyframes for each split, with as many sweeps between them as in nuScenes."""
    generate_world(root, Generate(0, 1, 1, 2, image_width, workers=1, sweeps=9, radar_sweeps=6))


def first_sample(run: RunSettings, root: str, skipped: int = 0) -> Batch:
    """A batch of the validation split's first sample."""
    needs = build_model(run.model, pretrained=False).needs()
    dataset = build_dataset(open_dataset(root, None), run.data, needs, None)
    return collate([dataset[skipped]])
