import json

import numpy as np
import pytest
import torch
from helpers import assert_same_scores, data_settings, devkit_scores

from flashbev_det.classes import ATTRIBUTES, NUSCENES
from flashbev_det.data.datasets import CameraDataset
from flashbev_det.data.root import open_dataset
from flashbev_det.data.splits import select_split
from flashbev_det.metrics.modules import DetectionScore, VehicleIoU
from flashbev_det.metrics.submission import to_world, write_submission
from flashbev_det.models import SparseHead
from flashbev_det.models.ops import Ops
from flashbev_det.models.targets import build_targets
from flashbev_ops import BEVGrid


def test_iou_is_a_ratio_of_sums_and_counts_a_sample_once():
    metric = VehicleIoU()
    first = (
        torch.tensor([[[1.0, 1, -1, -1]]]),
        torch.tensor([[[1, 0, 1, 1]]]) > 0,
        torch.tensor([[[1, 1, 1, 0]]]) > 0,
    )
    second = torch.tensor([[[1.0, 0, 0, 0]]]), torch.tensor([[[1, 0, 0, 0]]]) > 0, torch.ones(1, 1, 4) > 0
    for sample, maps in ((0, first), (1, second), (0, first)):
        metric.update(torch.tensor([sample]), *maps)
    assert metric.compute() == {"samples": 2, "vehicle_iou": 2 / 4, "vehicle_iou_all": 2 / 5}


def test_ground_truth_comes_back_through_targets_decoding_and_submission(shared, tmp_path):
    root, grid = shared / "nuscenes/mini_val_tables", BEVGrid((-50, 50, 200), (-50, 50, 200), (-5, 5, 8))
    split = select_split(open_dataset(root, None), None, images=False)
    dataset, metric = (
        CameraDataset(split, data_settings(), grid, augment=False),
        DetectionScore(split.ground_truth(), split.keyframes.global_from_ego, "camera"),
    )
    head = SparseHead(grid, 1, 1, rows=2, score_threshold=0.1, nms_threshold=0.2)
    for sample, global_from_ego in enumerate(split.keyframes.global_from_ego):
        labels = dataset.labels(sample, np.linalg.inv(global_from_ego))
        targets = build_targets(labels.boxes[None], labels.classes[None], grid, 10)
        # A perfect head has a row for each box, which scores where the heat map peaks.
        own_class = targets.classes[..., None] == torch.arange(len(NUSCENES.names))
        logits = torch.where(own_class & (targets.heat[0, targets.places] == 1), 5.0, -5.0)
        candidates = head.select(logits, None, Ops())
        cells = torch.stack([targets.places // 200, targets.places % 200], dim=-1)
        boxes, valid = head.decode(targets.codes[0, candidates.rows].nan_to_num(), candidates, cells, Ops())
        detections = head.suppress(boxes, valid, candidates, Ops())
        metric.update(torch.tensor([sample]), detections)

    write_submission(results := tmp_path / "results.json", metric.submission(), split.keyframes.token)
    official = devkit_scores(root, "v1.0-mini", "mini_val", results, tmp_path)
    assert_same_scores(json.loads(json.dumps(metric.compute())), official)
    scored = [name for name, count in metric.compute()["label_counts"].items() if count]
    assert len(scored) == 7
    for name in scored:
        assert official["mean_dist_aps"][name] > 0.9
        for error, bound in {
            "trans_err": 1e-3,
            "scale_err": 1e-3,
            "orient_err": 2e-3,
            "vel_err": 1e-2,
        }.items():
            assert not official["label_tp_errors"][name][error] >= bound, (name, error)  # NaN: not defined.


@pytest.mark.parametrize(
    ("name", "speed", "attribute"),
    [
        ("car", 0.19, "vehicle.parked"),
        ("car", 0.21, "vehicle.moving"),
        ("bus", 0, "vehicle.stopped"),
        ("bicycle", 3, "cycle.with_rider"),
        ("pedestrian", 0, "pedestrian.standing"),
        ("barrier", 1, ""),
    ],
)
def test_speed_sets_the_attribute(name, speed, attribute):
    box = np.array([[0, 0, 0, 1, 1, 1, 0, 0, speed]])
    world = to_world(
        np.zeros(1, int), box, np.ones(1), np.array([NUSCENES.names.index(name)]), np.eye(4)[None]
    )
    assert ATTRIBUTES[world.attribute[0]] == attribute
