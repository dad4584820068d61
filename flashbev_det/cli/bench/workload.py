"""A workload is an untrained model that is made to find many boxes, with a sample to run it on."""

import tempfile
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from flashbev_det.core.batch import Batch, Detections, Frame
from flashbev_det.data.building import build_dataset
from flashbev_det.data.dataset import collate
from flashbev_det.data.synthetic.world import generate_world
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.models.heads.center import CenterHead
from flashbev_det.models.layers import MaskedBatchNorm
from flashbev_det.parts import BEVModel
from flashbev_det.parts.build import build_model
from flashbev_det.settings.ops import Ops
from flashbev_det.settings.training import RunSettings
from flashbev_det.settings.verbs import Generate

_SURVIVORS = (250, 120, 60, 150, 80, 220)  # Of the threshold, in each group.


@torch.no_grad()
def busy_lidar_model(run: RunSettings, frame: Frame) -> BEVModel:
    """Build an untrained VoxelNeXt, whose norms fit `frame` and whose head finds many boxes."""
    model = build_model(run.model).to(cast(Tensor, frame.lidar).device)
    _fit_norms(model, frame)
    head = model.box_head
    make_busy(head, head.mix(*model.features(frame, Ops()), Ops())[None])
    head.box.output.mul_(0.02)  # Its initial weights would make some boxes kilometres long.
    return model


def generated_sample(run: RunSettings) -> Batch:
    """Return a batch of a generated scene's second keyframe, which has all its sweeps."""
    with tempfile.TemporaryDirectory() as root:
        generate_scene(Path(root), image_width=64)
        return first_sample(run, root, skipped=1)


def generate_scene(root: Path, image_width: int) -> None:
    """Write two keyframes for each split, with as many sweeps between them as in nuScenes."""
    generate_world(root, Generate(0, 1, 1, 2, image_width, workers=1, sweeps=9, radar_sweeps=6))


def first_sample(run: RunSettings, root: str, skipped: int = 0) -> Batch:
    """Return a batch of the validation split's first sample."""
    needs = build_model(run.model, pretrained=False).needs()
    dataset = build_dataset(open_dataset(root, None), run.data, needs, None)
    return collate([dataset[skipped]])


@torch.no_grad()
def make_camera_model_busy(model: BEVModel, frame: Frame) -> BEVModel:
    """Fit an untrained model's norms to `frame`, and make its head find many boxes there."""
    _fit_norms(model, frame)
    make_busy(model.box_head, model.box_head.active_cells(model.features(frame, Ops()), Ops())[0])
    return model


def make_busy(head: CenterHead, rows: Tensor) -> None:
    """Move an untrained head's biases until it finds car-sized boxes, as many as in a crowded frame."""
    logits = head.heat.infer(rows, None, "tensorized")[0, 0].split(head.group_sizes, dim=-1)
    biases = head.heat.bias.data[0].split(head.group_sizes)
    cutoff = torch.tensor(head.score_threshold).logit()
    for group, bias, survivors in zip(logits, biases, _SURVIVORS, strict=True):
        bias += cutoff - group.flatten().topk(survivors + 1).values[-2:].mean()
    head.box.bias.data[:, 3:7] = torch.tensor([1.5, 0.7, 0.5, 1.0])


def box_difference(a: Detections, b: Detections) -> float:
    """Measure how far one sample's boxes are from their best matches, in whichever order they come.

    Unlike `inference.comparison.compare`, it lets no box go without a match.
    """
    first, second = [torch.cat([d.boxes, d.scores[..., None], d.classes[..., None]], -1)[0] for d in (a, b)]
    distances = (first[:, None] - second).abs().amax(-1)
    return max(distances.amin(0).max().item(), distances.amin(1).max().item())


def _fit_norms(model: nn.Module, frame: Frame) -> None:
    """Leave `model` in evaluation mode, with the statistics of `frame`."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d | nn.BatchNorm1d | MaskedBatchNorm):
            module.momentum = 1.0
    model.train()(frame, Ops())
    model.eval()
