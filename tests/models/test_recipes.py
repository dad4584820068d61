"""What the recipes for nuScenes choose, and what their post-processing leaves of real labels."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import data_settings, needs, train_settings
from hydra.utils import instantiate

from flashbev_det.data.dataset import FrameDataset, collate
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.data.tables.splits import select_split
from flashbev_det.evaluation.detection.scoring import score_detections
from flashbev_det.evaluation.submission import to_world
from flashbev_det.models.heads.targets import build_targets
from flashbev_det.parts import BoxTask
from flashbev_det.settings.model import resolved
from flashbev_det.settings.ops import Ops

RECIPES = ["flashbev_r50", "flashbev_r50_temporal", "flashbev_r101", "flashbev_radar", "flashbev_fusion"]


@pytest.mark.parametrize("experiment", RECIPES)
def test_our_recipes_stack_the_heights_of_objects_and_have_depth(experiment):
    model = train_settings(f"experiment={experiment}").model
    assert model["view"]["height"] == "stack" and model["grid"]["z"] == [-1, 3.5, 6]
    assert model["branches"]["camera"]["depth"] and model["head"]["objective"]


def test_the_published_models_keep_their_own_choices():
    paper, voxelnext = [
        train_settings(f"experiment={name}").model for name in ("flashbev_paper", "voxelnext")
    ]
    assert paper["view"]["height"] == "sum" and "depth" not in paper
    assert "objective" not in voxelnext["head"] and "min_distance" not in voxelnext["head"]


def _perfect_detections(head, boxes, classes):
    """The heat maps are their targets, and every cell on an object's Gaussian gives that object's box."""
    targets = build_targets(boxes, classes, head.grid, len(head.class_names))
    heat, width = targets.heat[0], head.grid.shape[1]
    rows = (heat.amax(1) > 0.05).nonzero()[:, 0]
    cells = torch.stack([rows // width, rows % width], -1)
    candidates = head.select((0.9 * heat[rows]).logit()[None], None, Ops())
    centres = torch.stack([targets.indices[0] // width, targets.indices[0] % width], -1)
    own_cells = cells[candidates.rows]
    distances = (own_cells[..., None, :] - centres).square().sum(-1)
    owners = distances.where(candidates.labels[..., None] == targets.classes[0], 10**6).argmin(-1)
    codes = targets.codes[0, owners].nan_to_num() + F.pad(centres[owners] - own_cells, (0, 8))
    if head.objective:
        double_yaw = 2 * torch.atan2(codes[..., 7:8], codes[..., 6:7])
        codes = torch.cat([codes, double_yaw.cos(), double_yaw.sin(), torch.full_like(double_yaw, 3)], -1)
    head.candidates = lambda *_: (candidates, codes)
    return head.detect(None, cells[None], Ops())


def _perfect_aps(shared, experiment, *overrides):
    model = resolved(train_settings(f"experiment={experiment}", *overrides).model)
    head = instantiate(model["head"], _convert_="all")
    split = select_split(open_dataset(shared / "nuscenes/mini_val_tables", None), None)
    wanted = needs(head.grid, model["frame"], sensors=(), boxes=BoxTask(head, 1))
    dataset, found = FrameDataset(split, data_settings(), wanted), []
    for sample in range(len(dataset)):
        targets = collate([dataset[sample]]).targets["boxes"]
        found.append(_perfect_detections(head, targets["boxes"], targets["classes"]))
    boxes, scores, labels = [torch.cat(each).numpy() for each in zip(*found, strict=True)]
    used = labels >= 0
    detections = to_world(
        used.nonzero()[0], boxes[used], scores[used], labels[used], dataset.global_from_grid
    )
    report = score_detections(detections, split.ground_truth(), np.arange(len(dataset)))
    return {name: ap for name, ap in report["mean_dist_aps"].items() if report["label_counts"][name]}


def test_the_recipes_post_processing_keeps_real_labels(shared):
    heads = {
        str(resolved(train_settings(f"experiment={name}").model)["head"]): name
        for name in [*RECIPES, "voxelnext"]
    }
    for experiment in heads.values():
        aps = _perfect_aps(shared, experiment)
        assert len(aps) >= 7 and min(aps.values()) >= 0.98, experiment


def test_a_window_of_three_cells_would_lose_real_pedestrians(shared):
    assert _perfect_aps(shared, "flashbev_r50", "model.head.peak_window=3")["pedestrian"] < 0.9
