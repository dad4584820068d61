from types import SimpleNamespace

import numpy as np
import pytest
import shapely
import torch
from helpers import TINY, data_settings, needs
from sklearn.metrics import jaccard_score
from torchvision.ops import sigmoid_focal_loss

from flashbev_det.core.batch import Prediction
from flashbev_det.core.geometry.frames import transform
from flashbev_det.data.building import build_dataset
from flashbev_det.data.dataset import Needs
from flashbev_det.data.tables.expansion import read_map
from flashbev_det.data.tables.root import open_data, open_dataset
from flashbev_det.models.segmentation import layer_losses
from flashbev_det.parts import MapTask
from flashbev_ops import BEVGrid

GRID = BEVGrid((-30, 40, 140), (-30, 30, 120), (-1, 1, 1))
NAMES = ["drivable_area", "walkway", "divider"]


def test_scores_equal_scikit_learns():
    task = MapTask(BEVGrid((-9, 9, 9), (-7, 7, 7), (0, 1, 1)), 4, NAMES, 1)
    truth = torch.rand(5, 3, 9, 7) < torch.tensor([0.5, 0.1, 0])[:, None, None]
    logits = truth + torch.randn(5, 3, 9, 7) - 0.3
    prediction = Prediction(masks=dict(zip(NAMES, logits.unbind(1), strict=True)))
    scores = task.score(
        {name: each.numpy() for name, each in task.measure(prediction, {"masks": truth}).items()}
    )
    ious = np.array(
        [
            [
                jaccard_score(truth[:, n].flatten(), logits[:, n].flatten().sigmoid() >= t / 100)
                for t in range(35, 66, 5)
            ]
            for n in (0, 1)
        ]
    )
    assert set(ious.argmax(1)) != {3}
    for suffix, want in (("", ious.max(1)), ("_50", ious[:, 3])):
        np.testing.assert_allclose(list(scores[f"map_iou{suffix}"].values()), [*want, np.nan])
        assert scores[f"map_miou{suffix}"] == pytest.approx(want.mean())


def test_the_iou_by_range_is_that_of_each_ring():
    task = MapTask(BEVGrid((-50, 50, 20), (-50, 50, 10), (0, 1, 1)), 4, ["walkway"], 1)
    truth = torch.rand(3, 1, 20, 10) < 0.5
    logits = truth[:, 0] + torch.randn(3, 20, 10) - 0.5
    measured = task.measure(Prediction(masks={"walkway": logits}), {"masks": truth})
    dataset = SimpleNamespace(needs=SimpleNamespace(frame="ego"))
    report = task.report_split(
        {name: each.numpy() for name, each in measured.items()}, None, dataset, None, None
    )
    rings = np.digitize(np.hypot(np.arange(-47.5, 50, 5)[:, None], np.arange(-45, 50, 10)), task.edges)
    want = [
        jaccard_score(truth[:, 0, rings == ring].flatten(), logits[:, rings == ring].flatten() >= 0)
        for ring in range(len(task.bands))
    ]
    assert len(want) > 1 and list(report["walkway_iou_by_range"].values()) == pytest.approx(want)


def test_the_loss_is_the_focal_loss_and_dices():
    logits, truth = torch.randn(2, 2, 9, 7), torch.rand(2, 2, 9, 7) < torch.tensor([0.3, 0])[:, None, None]
    focal = sigmoid_focal_loss(logits, truth.float(), alpha=-1).mean((0, 2, 3))
    torch.testing.assert_close(layer_losses(logits, truth, 0), focal)
    chances = logits[:, 0].sigmoid()
    dice = 1 - 2 * chances[truth[:, 0]].sum() / (chances.sum() + truth.sum())
    torch.testing.assert_close(layer_losses(logits, truth, 0.5), focal + torch.tensor([dice / 2, 0]))


@pytest.mark.parametrize("frame", ["ego", "lidar", "camera"])
def test_labels_follow_every_augmentation(town, frame):
    task = MapTask(GRID, 4, NAMES, 1)
    changes = {"bev_rotation": 180, "bev_zoom": 0.2, "bev_shift": 3, "bev_tilt": 2, "bev_flip": True}
    settings = data_settings(*TINY, *(f"data.augmentation.{key}={value}" for key, value in changes.items()))
    targets = {
        "map": task.targets,
        "pose": lambda sample: {"pose": torch.tensor(sample.grid_from_global).view(torch.int64)},
    }
    dataset = build_dataset(
        open_dataset(town, None), settings, Needs(("cameras",), frame, GRID, targets), "train", augment=True
    )
    roads = shapely.union_all(read_map(town / "maps/expansion/singapore-onenorth.json")["drivable_area"])
    x, y = np.indices(GRID.shape[:2]) / 2 - 30
    hands = set()
    for _ in range(5):
        item = dataset[0].targets
        pose = item["pose"]["pose"].view(torch.float64).numpy()
        places = transform(np.linalg.inv(pose), np.stack([x, y, 0 * x], -1))
        want = shapely.contains_xy(roads, places[..., 0], places[..., 1])
        assert jaccard_score(want.ravel(), item["map"]["masks"][0].flatten()) > 0.88
        hands.add(np.sign(np.linalg.det(pose)))
    assert hands == {1, -1}


def test_each_of_several_datasets_brings_its_own_maps(town, world):
    task, settings = MapTask(GRID, 4, NAMES, 1), data_settings(*TINY, f"data.root=[{town},{world}]")
    both = build_dataset(open_data(settings), settings, needs(GRID, map=task), "val")
    task.check_labels(both)
    for root, sample in ((town, 0), (world, 2)):
        alone = build_dataset(open_dataset(root, None), settings, needs(GRID, map=task), "val")
        assert torch.equal(both[sample].targets["map"]["masks"], alone[0].targets["map"]["masks"])


def test_an_unknown_layer_is_refused():
    with pytest.raises(ValueError, match=r"some of drivable_area, .* and not kerb"):
        MapTask(GRID, 4, ["walkway", "kerb"], 1)
