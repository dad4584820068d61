"""AP by overlap, and the rules for imported data: the labelled region, absent classes, and `best.ckpt`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY_VOXELNEXT, read_json
from overlap_oracle import shapely_iou
from scored_boxes import SECTOR, UTM, car, dataset, scores, submit, traffic

from flashbev_det.data.tables.root import open_data
from flashbev_det.data.tables.splits import select_split
from flashbev_det.evaluation.detection.overlap import box_ious
from flashbev_det.evaluation.detection.range_notes import beyond_grid
from flashbev_det.settings.data import SensorSource
from flashbev_det.training.module import BEVModule
from flashbev_ops import BEVGrid

HEADLINES = ("mean_ap", "nd_score", "nd_score_known", "mean_ap_bev", "mean_ap_3d", "weighted_ap")


def judged(labels, found, name, closeness, least):
    """Say of each box that counts, in the given order, whether it is a hit. Also count the labels."""

    def counts(box):
        return np.hypot(box[0], box[1]) < 50 and abs(box[1]) <= box[0]

    free = [label for label in labels if label[1] == name]
    hits = []
    total = sum(counts(label[2]) for label in free)
    for frame, _, box, _ in (each for each in found if each[1] == name):
        fits = [closeness(box, label[2]) if label[0] == frame else -np.inf for label in free]
        is_hit = max(fits) >= least
        if counts(free.pop(np.argmax(fits))[2] if is_hit else box):
            hits.append(is_hit)
    true = np.cumsum(hits)
    return true / total, true / np.arange(1, len(hits) + 1), total


@pytest.mark.parametrize("origin", [0 * UTM, UTM], ids=["near", "utm"])
def test_overlaps_equal_shapelys(origin):
    rng = np.random.default_rng(0)
    a, b = rng.uniform([-2, -2, -1, 0.1, 0.1, 0.1, -7], [2, 2, 1, 6, 3, 3, 7], (2, 400, 7)) + origin
    b[:50] = a[:50]
    b[50:100, 6] = a[50:100, 6] + np.pi / 2
    for got, in_3d in zip(box_ious(a, b), (False, True), strict=True):
        want = [shapely_iou(*pair, in_3d) for pair in zip(a, b, strict=True)]
        np.testing.assert_allclose(got, want, atol=1e-12, rtol=0)


@pytest.mark.reference
def test_pairs_that_other_libraries_get_wrong(shared):
    cases = read_json(shared / "reference/rotated_iou_cases.json")
    a, b = [np.insert([case[side] for case in cases], [2, 4], [0, 1], axis=1) for side in "ab"]
    for got in box_ious(a, b):
        np.testing.assert_allclose(got, [case["iou"] for case in cases], atol=1e-9, rtol=0)


@pytest.mark.parametrize(("seed", "origin"), [(0, 0 * UTM), (1, UTM)])
def test_aps_at_a_border_equal_the_rules_written_out(cli, seed, origin):
    labels, found = traffic(seed)
    submit(found, dataset(cli, labels, SECTOR, origin), origin)
    got = scores(cli, "scoring.iou={car:0.7}", "scoring.max_distance=50")
    ranked = sorted(found, key=lambda each: -each[3])
    for name, least in (("car", 0.7), ("tug", 0.5)):
        for key, in_3d in (("ap_bev", False), ("ap_3d", True)):
            recall, precision, total = judged(
                labels, ranked, name, lambda a, b, s=in_3d: shapely_iou(a, b, s), least
            )
            want = np.mean([precision[recall >= step / 40].max(initial=0) for step in range(1, 41)])
            assert 0.05 < want < 0.9 and got[key][name] == pytest.approx(want, abs=1e-12)
        assert 10 < got["label_counts"][name] == total < 50
        for distance, ap in got["label_aps"][name].items():  # The devkit tries the later of tied boxes first.
            later_first = sorted(found, key=lambda each: each[3])[::-1]
            curve = judged(labels, later_first, name, lambda a, b: -np.hypot(*(a - b)[:2]), -float(distance))
            precision = np.interp(np.linspace(0, 1, 101), *curve[:2], right=0)
            assert ap == pytest.approx(np.maximum(precision[11:] - 0.1, 0).mean() / 0.9, abs=1e-12)
    counts = [got["label_counts"][name] for name in ("car", "tug")]
    aps = [[got[key][name] for name in ("car", "tug")] for key in ("mean_dist_aps", "ap_bev", "ap_3d")]
    assert got["weighted_ap"] == pytest.approx(np.average(np.mean(aps, 0), weights=counts))


@pytest.mark.parametrize(
    "labels",
    [
        [car(10, 0), car(10, 0), car(90, 0, name="bus"), car(6, 5, 1, "barrier"), car(-9, 0), car(7, 0, 2)],
        [car(10, 0, name="traffic_cone")],
        [car(150, 0), car(300, 20, name="ship"), car(20, 0)],
        [car(26 + x, y - 12.0) for x in range(22) for y in range(25)],
    ],
    ids=["mixed", "cone", "far", "crowd"],
)
def test_the_labels_score_1(cli, labels, capsys):
    submit(labels, dataset(cli, labels, SECTOR), num_pts=0)
    got = scores(cli)
    assert [got[key] for key in HEADLINES] == pytest.approx([1] * len(HEADLINES))
    assert np.isnan(got["ap_3d"]["bus"]) and "left out of the means" in str(got["notes"])
    assert "NDS 1.0000   BEV mAP 1.0000   3D mAP 1.0000   weighted AP 1.0000" in capsys.readouterr().out
    assert sum(got["label_counts"].values()) == len(labels) - 2 * (len(labels) == 6)


def test_a_dont_care_region_excuses_a_box_and_keeps_its_labels(cli):
    submit([car(30, 0), car(20, 10, score=0.5)], dataset(cli, [car(10, 0), car(20, 10)]))
    assert scores(cli)["ap_3d"]["car"] == 0.25
    ahead = {
        "sample": "0",
        "image_from_ego": [[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0]],
        "box": [-0.1, -1, 0.1, 1],
    }
    Path("data/v1.0-trainval/labelled.json").write_text(
        json.dumps({"labelled": "all", "unlabelled": [ahead]})
    )
    assert scores(cli)["ap_3d"]["car"] == 0.5


def test_the_iou_is_a_setting(cli):
    shifted = car(10, 0)
    shifted[2][2] += 0.5  # Its 3D IoU is exactly 0.5.
    submit([shifted], dataset(cli, [car(10, 0)]))
    assert [scores(cli, *given)["ap_3d"]["car"] for given in ([], ["scoring.iou=0.51"])] == [1, 0]
    assert scores(cli, "scoring.iou=1")["ap_bev"]["car"] == 1
    assert "ap_3d" not in scores(cli, "scoring.iou=0")
    for value, message in (
        ("50", "up to 1"),
        ("true", "up to 1"),
        ("{van:0.5}", "names van, but the classes"),
    ):
        with pytest.raises(SystemExit, match=message):
            scores(cli, f"scoring.iou={value}")


def test_nuscenes_has_ap_by_overlap_on_request_and_keeps_its_scores(cli, shared):
    real = f"results={shared}/nuscenes/results/lidar_detector/results_nusc.json"
    plain, more = [
        scores(cli, real, f"data.root={shared}/nuscenes/mini_val_tables", *given) | {"eval_time": 0}
        for given in ([], ["scoring.iou=0.5"])
    ]
    assert set(more) - set(plain) == {"ap_bev", "ap_3d", "mean_ap_bev", "mean_ap_3d", "iou_thresholds"}
    assert json.dumps({key: more[key] for key in plain}) == json.dumps(plain)
    # This detector gives the floor's z for the centre's, which nuScenes' scores do not notice.
    assert more["ap_bev"]["car"] > 0.4 and more["ap_3d"]["car"] == 0


def test_analyze_agrees_with_score_and_blames_nothing_outside(cli):
    labels, found = traffic(2)
    frames = dataset(cli, labels, SECTOR)
    submit(found, frames)
    submit([*found, *(car(-20, 0, frame) for frame in range(frames))], frames, file="more.json")
    want = scores(cli)
    cli("analyze", "results=more.json", "against=results.json", "data.root=data", "output_dir=report")
    got = read_json(Path("report/analysis.json"))
    assert [got[key] for key in HEADLINES] == [want[key] for key in HEADLINES]
    for part in ("causes", "slices", "confusion", "position", "thresholds", "worst_samples"):
        assert got[part] == got["against"][part]
    assert got["differences"]["nd_score"] == {"difference": 0, "low": 0, "high": 0}
    [small] = [part for parts in got["slices"].values() for part in parts if "1 to 2.5" in part["name"]]
    assert small["mean_ap"] == pytest.approx(want["mean_dist_aps"]["tug"])
    gains = got["causes"]["missed"]["classes"]
    assert got["causes"]["missed"]["gain"] == pytest.approx((gains["car"] + gains["tug"]) / 2)
    assert "3D mAP" in Path("report/report.html").read_text("utf-8")


def test_tracks_go_with_their_labels_at_a_border(cli):
    labels = [car(x, y, frame) for frame in (0, 1) for x, y in ((20.2, 20), (29.8, 30))]
    found = [car(x, y, frame) for frame in (0, 1) for x, y in ((19.8, 20), (30.2, 30), (-9, 1))]
    submit(found, dataset(cli, labels, SECTOR, tracks=True))
    got = scores(cli, "task=tracking")
    assert [got[key] for key in ("amota", "tp", "fp", "fn")] == [1, 2, 0, 0]


def test_a_track_is_not_filled_in_outside_the_region(cli):
    labels = [car(20, 0, frame) for frame in range(3)]
    passing = [car(3, 10, 0), car(0, 10, 1), car(-3, 10, 2)]
    submit(labels + passing, dataset(cli, labels, {"bearing": [100, 80]}, tracks=True, scene_length=3))
    assert scores(cli, "task=tracking")["fp"] == 2


def test_only_scored_labels_are_beyond_the_grid(cli):
    dataset(cli, [car(10, 0), car(-10, 0), car(30, 0), car(70, 0)], SECTOR)
    split = select_split(open_data(SensorSource(root="data")), None)
    grid = BEVGrid((0, 24, 8), (-24, 24, 8), (-5, 5, 1))
    [note] = beyond_grid(split.ground_truth(), np.arange(1), {"car": 50, "bus": 50}, grid, np.eye(4)[None])
    assert note.startswith("1 of the 2 scored labels") and note.endswith("scoring.max_distance=30")


def test_the_best_checkpoint_goes_by_weighted_ap_even_after_one_that_went_by_nds(cli, monkeypatch, capsys):
    dataset(cli, [car(10, 0)])
    report = BEVModule._report
    chosen = {1: 0.2, 2: 0.1, 3: 0.15, 4: 0.12}

    def report_chosen_scores(self, measured):
        report(self, measured | {"weighted_ap": chosen[self.global_step], "nd_score": self.global_step / 10})

    def stored(name):
        return torch.load(f"run/checkpoints/{name}.ckpt", weights_only=True)

    monkeypatch.setattr(BEVModule, "_report", report_chosen_scores)
    small = ["data.root=data", "data.num_workers=0", "data.batch_size=1", "trainer.accelerator=cpu"]
    often = ["trainer.val_check_interval=1", "trainer.accumulate_grad_batches=1", "output_dir=run"]
    cli("train", *TINY_VOXELNEXT, *small, *often, "trainer.max_steps=2")
    best = stored("best")
    assert best["global_step"] == 1 and "best.ckpt is picked by weighted AP" in capsys.readouterr().out

    del best["best_by"]
    torch.save(best | {"best_score": 0.6}, "run/checkpoints/best.ckpt")
    cli("train", "resume=run/checkpoints/last.ckpt", *often, "trainer.max_steps=4")
    assert [stored(name)["best_score"] for name in ("best", "best-step-1")] == [0.15, 0.6]


def test_tracks_have_no_figure_in_seconds_if_the_frames_have_no_times(cli):
    labels = [car(10, 0, frame) for frame in range(2)]
    submit(labels[1:], dataset(cli, labels, tracks=True))
    assert scores(cli, "task=tracking")["tid"] == 0.5
    rows = [line.split(",")[:3] for line in Path("source/frames.csv").read_text().splitlines()]
    Path("source/frames.csv").write_text("\n".join(map(",".join, rows)))
    cli("import", "source=source", "output_dir=untimed")
    got = scores(cli, "task=tracking", "data.root=untimed")
    assert got["recall"] == 0.5 and np.isnan([got["tid"], got["label_metrics"]["lgd"]["car"]]).all()
