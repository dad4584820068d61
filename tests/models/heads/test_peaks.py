"""Dropping candidates by max pooling, and by distance."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import read_json

from flashbev_det.core.classes import parse_classes
from flashbev_det.core.errors import UserError
from flashbev_det.inference import Predictor
from flashbev_det.models import DenseHead
from flashbev_det.settings.ops import Ops
from flashbev_ops import BEVGrid

CLASSES = parse_classes(["car", ["walker", "cone"]])


def _head(**options):
    """NMS is off, and every candidate has a slot."""
    torch.manual_seed(1)
    head = DenseHead(BEVGrid((-4, 4, 8), (-6, 6, 12), (0, 1, 1)), 4, 4, 0.0, 1.0, CLASSES, **options)
    return head.eval(), 4 * torch.randn(2, 4, 8, 12)


def _scores(detections, sample, label):
    return sorted(detections.scores[sample][detections.classes[sample] == label].tolist())


@pytest.mark.parametrize("window", [3, 5])
def test_the_peaks_are_those_of_max_pooling(window):
    head, bev = _head(peak_window=window)
    with torch.no_grad():
        found, heat = head(bev, Ops())[0], head.heat(head.shared(bev))[:, 0].mT.unflatten(2, (8, 12))
    peaks = heat == F.max_pool2d(heat, window, 1, window // 2)
    for sample, label in np.ndindex(2, 3):
        want = sorted(heat[sample, label][peaks[sample, label]].sigmoid().tolist())
        assert _scores(found, sample, label) == pytest.approx(want) and 0 < len(want) < 30


def test_a_box_yields_only_to_a_better_one_of_its_class_within_that_classs_distance():
    metres = [0, 1.2, 2.5]
    head, bev = _head(min_distance={"walker": metres[1], "cone": metres[2]})
    with torch.no_grad():
        found, every = head(bev, Ops())[0], _head()[0](bev, Ops())[0]
    for sample, label in np.ndindex(2, 3):
        own = every.classes[sample] == label
        boxes = list(zip(every.boxes[sample, own, :2], every.scores[sample, own].tolist(), strict=True))
        want = [
            score
            for rank, (centre, score) in enumerate(boxes)
            if all((centre - better).norm() >= metres[label] for better, _ in boxes[:rank])
        ]
        assert _scores(found, sample, label) == sorted(want) and (len(want) < 96) == (label > 0)


def test_eval_can_change_both(cli, checkpoints, tmp_path):
    counts = []
    for extra in (
        [],
        ["model.head.peak_window=7"],
        ["model.head.min_distance={car:9,bus:9}"],
        ["model.head.min_distance=9"],
    ):
        cli(
            "eval",
            f"checkpoint={checkpoints['lidar']}",
            "model.head.score_threshold=0",
            *extra,
            "output_dir=.",
        )
        counts.append(read_json(tmp_path / "metrics.json")["boxes"])
    assert min(counts) > 0 and max(counts[1:]) < counts[0]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"peak_window": 2}, "odd number"),
        ({"min_distance": {"cat": 1}}, "and not cat"),
        ({"min_distance": {"car": -1}}, "min_distance.car must be"),
        ({"min_distance": "far"}, "min_distance"),
    ],
)
def test_bad_values_are_refused(checkpoint, options, message):
    with pytest.raises(UserError, match=message):
        Predictor(checkpoint, **options)
