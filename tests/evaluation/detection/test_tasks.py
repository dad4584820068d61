import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_same_scores, box_task, data_settings, devkit_scores, needs

from flashbev_det.core.batch import Batch, Frame, Prediction
from flashbev_det.core.classes import ATTRIBUTES, NUSCENES
from flashbev_det.data.dataset import FrameDataset, collate
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.data.tables.splits import select_split
from flashbev_det.evaluation.detection.report import headlines, numbers
from flashbev_det.evaluation.submission import to_world
from flashbev_det.models.heads.targets import build_targets
from flashbev_det.parts import MaskTask
from flashbev_det.settings.ops import Ops
from flashbev_det.training.module import Scores
from flashbev_ops import BEVGrid


def test_each_iou_is_a_ratio_of_sums_and_counts_a_sample_once():
    task = MaskTask(BEVGrid((0, 1, 1), (0, 1, 4), (0, 1, 1)), 1, ["vehicle", "bus"], 1)
    dataset = SimpleNamespace(needs=needs(task.grid, "camera"))
    scores = Scores(SimpleNamespace(tasks={"masks": task}), dataset)
    first = [1.0, 1, -1, -1], [[1, 0, 1, 1], [0, 0, 0, 0]], [[1, 1, 1, 0], [1, 1, 1, 1]]
    second = [1.0, 0, 0, 0], [[1, 0, 0, 0], [0, 1, 1, 1]], [[1, 1, 1, 1], [1, 1, 0, 1]]
    for sample, maps in ((0, first), (1, second), (0, first)):
        logits, masks, valid = [torch.tensor(values)[None, ..., None, :] for values in maps]
        batch = Batch(Frame(), torch.tensor([sample]), {"masks": {"masks": masks > 0, "valid": valid > 0}})
        scores.update(batch, Prediction(masks={"vehicle": logits, "bus": 0.5 - logits}))
    want = {"vehicle_iou": 2 / 4, "vehicle_iou_all": 2 / 5, "bus_iou": 2 / 4, "bus_iou_all": 3 / 5}
    got = scores.compute()
    assert numbers(got) == want and got["samples"] == 2
    assert list(headlines(got)) == ["vehicle_iou", "bus_iou"]
    assert got["bus_iou_rule"]["grid"] == {"frame": "camera", "x": [0, 1, 1], "y": [0, 1, 4]}
    assert got["vehicle_iou_rule"]["labels"].startswith("SimpleBEV's")


def test_the_iou_of_each_band_of_range():
    task = MaskTask(BEVGrid((-10, 40, 50), (-20, 20, 20), (0, 1, 1)), 1, ["vehicle"], 1)
    scores = Scores(SimpleNamespace(tasks={"masks": task}), SimpleNamespace(needs=needs(task.grid)))
    found, masks, valid = torch.rand(3, 2, 1, 50, 20) > 0.4
    targets = {"masks": {"masks": masks, "valid": valid}}
    scores.update(
        Batch(Frame(), torch.arange(2), targets), Prediction(masks={"vehicle": found[:, 0].float()})
    )
    metres = torch.from_numpy(np.hypot(np.arange(-9.5, 40)[:, None], np.arange(-19, 20, 2)))
    bands = {"under 10 m": (0, 10), "10 to 20 m": (10, 20), "20 to 30 m": (20, 30), "over 30 m": (30, 99)}
    want = {}
    for name, (near, far) in bands.items():
        counted = valid & (metres >= near) & (metres < far)
        want[name] = int((found & masks & counted).sum()) / int(((found | masks) & counted).sum())
    assert scores.compute()["vehicle_iou_by_range"] == want


def test_ground_truth_comes_back_through_targets_decoding_and_submission(shared, tmp_path):
    root = shared / "nuscenes/mini_val_tables"
    grid = BEVGrid((-50, 50, 200), (-50, 50, 200), (-5, 5, 8))
    split = select_split(open_dataset(root, None), None, images=False)
    task = box_task(grid)
    dataset = FrameDataset(split, data_settings(), needs(grid, sensors=(), boxes=task))
    head = task.head
    metric = Scores(SimpleNamespace(tasks={"boxes": task}), dataset)
    for sample in range(len(dataset)):
        batch = collate([dataset[sample]])
        targets = build_targets(**batch.targets["boxes"], grid=grid, count=10)
        # A perfect head has a row for each box, which scores where the heat map peaks.
        own_class = targets.classes[..., None] == torch.arange(len(NUSCENES.names))
        logits = torch.where(own_class & (targets.heat[0, targets.indices] == 1), 5.0, -5.0)
        candidates = head.select(logits, None, Ops())
        cells = torch.stack([targets.indices // 200, targets.indices % 200], dim=-1)
        boxes, valid = head.decode(targets.codes[0, candidates.rows].nan_to_num(), candidates, cells, Ops())
        detections = head.suppress(boxes, valid, candidates, Ops())
        metric.update(batch, Prediction(detections))

    ours = metric.compute(tmp_path)
    official = devkit_scores(root, "v1.0-mini", "mini_val", tmp_path / "results_nusc.json", tmp_path)
    assert_same_scores(json.loads(json.dumps(ours)), official)
    scored = [name for name, count in ours["label_counts"].items() if count]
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


def test_no_tensor_of_a_loaders_worker_is_kept():
    """Each would hold a file descriptor until the end of the split."""
    task = SimpleNamespace(measure=lambda _, targets: targets)
    scores = Scores(SimpleNamespace(tasks={"own": task}), None)
    before = len(list(Path("/dev/fd").iterdir()))
    for sample in range(20):
        targets = {"own": {"count": torch.ones(1).share_memory_()}}
        scores.update(Batch(Frame(), torch.tensor([sample]).share_memory_(), targets), Prediction())
    del targets
    assert len(list(Path("/dev/fd").iterdir())) <= before
