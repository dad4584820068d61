"""Ranges and matching distances as settings, the score over known errors, and the devkit beside us."""

import json
import re
import shlex
import sys
from dataclasses import asdict, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_same_scores, box_task, data_settings, edit_table, needs, read_json, writable_copy
from nuscenes import NuScenes
from nuscenes.eval.common.config import config_factory
from nuscenes.eval.detection.evaluate import DetectionEval

from flashbev_det.core.batch import Detections, Prediction
from flashbev_det.core.classes import NUSCENES, parse_classes
from flashbev_det.data.dataset import FrameDataset, collate
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.data.tables.splits import select_split
from flashbev_det.evaluation.detection.official import differences
from flashbev_det.evaluation.detection.protocol import PROTOCOL, departures, protocol_for
from flashbev_det.evaluation.detection.range_notes import beyond_grid
from flashbev_det.evaluation.detection.report import build_report, format_report, headlines
from flashbev_det.evaluation.detection.scoring import score_detections
from flashbev_det.models.heads.targets import locate
from flashbev_det.settings.scoring import ScoringRules
from flashbev_det.training.module import Scores
from flashbev_ops import BEVGrid

PRESENT = ["car", "truck", "bus", "pedestrian", "motorcycle", "bicycle", "traffic_cone"]  # In mini_val.


@pytest.fixture
def real(shared):
    results = shared / "nuscenes/results/lidar_detector/results_nusc.json"
    return [f"results={results}", f"data.root={shared}/nuscenes/mini_val_tables", "output_dir=out"]


def mini_val(shared, classes):
    return select_split(open_dataset(shared / "nuscenes/mini_val_tables", None, classes=classes), None)


def test_our_protocol_is_the_devkits():
    official = config_factory("detection_cvpr_2019").serialize()
    assert json.dumps(asdict(PROTOCOL)) == json.dumps(official)
    spelled_out = ScoringRules(max_distance={"car": 50}, match_distances=[4, 2, 1, 0.5])
    assert departures(protocol_for(NUSCENES.names, spelled_out), NUSCENES.names) == []


def test_own_ranges_and_distances_equal_the_devkit_with_those(cli, real, shared, tmp_path, capsys):
    own = ["scoring.max_distance={car:20,pedestrian:55.5}", "scoring.match_distances=[1.5,0.25,6]"]
    cli("score", *real, *own, "scoring.official=true")
    protocol = config_factory("detection_cvpr_2019")
    protocol.class_range.update(car=20, pedestrian=55.5)
    protocol.dist_ths = [0.25, 1.5, 6.0]
    protocol.dist_th_tp = 1.5
    dataset = NuScenes("v1.0-mini", str(shared / "nuscenes/mini_val_tables"), verbose=False)
    evaluation = DetectionEval(dataset, protocol, real[0][8:], "mini_val", str(tmp_path), verbose=False)
    want = json.loads(json.dumps(evaluation.evaluate()[0].serialize()))
    for name in ("metrics.json", "metrics_official.json"):
        got = read_json(tmp_path / "out" / name)
        assert_same_scores(got, want)
        assert got["cfg"] == want["cfg"]
    printed = capsys.readouterr().out
    assert re.search(r"not the official.* 20 m for car, 55\.5 m for pedestrian;", printed)
    assert float(re.search(r"largest difference from the devkit, .* is ([\d.]+e.\d+)", printed)[1]) < 1e-9

    cli("score", *real)
    got = read_json(tmp_path / "out/metrics.json")
    assert "protocol" not in str(got["notes"]) and not (tmp_path / "out/metrics_official.json").exists()
    assert got["nd_score_known"] == got["nd_score"] and "NDS-known" not in capsys.readouterr().out


def test_a_difference_is_found_wherever_it_is():
    ours = {"a": 1.0, "b": {"c": np.nan, "d": 0.5}}
    assert max(differences(ours, {"a": 1.125, "b": {"c": np.nan, "d": 0.25}})) == (0.25, "b.d")
    assert max(differences(ours, {"b": {"c": 0.0}})) == (np.inf, "b.c")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("scoring.max_distance=0", "must be a positive number"),
        ("scoring.max_distance=nan", "must be a positive number"),
        ("scoring.max_distance=car:30", "in quotes"),  # What a shell makes of braces.
        ("scoring.max_distance={car:-1}", "must be a positive number"),
        ("scoring.max_distance={cra:30}", "names cra, but the classes are car, "),
        ("scoring.max_distance={car:0} data.classes=[car]", "leaves nothing to score"),
        ("scoring.max_distance=[30,40]", "needs a range for each of car, truck, "),
        ("scoring.match_distances=[]", "must list 1 to 10 distinct"),
        ("scoring.match_distances=[1,1]", "must list 1 to 10 distinct"),
        ("scoring.match_distances=[0]", "must be from 0.001 to 20"),
        ("scoring.match_distances=2", "scoring.match_distances"),
        ("scoring.match_distances=[[1,2]]", "scoring.match_distances"),
        ("scoring.official=true data.classes=[car]", "cannot score other classes than its ten"),
        ("scoring.official=true data.split=[scene-0103]", "cannot score a list of scenes"),
    ],
)
def test_a_bad_setting_is_explained(cli, real, overrides, message):
    with pytest.raises(SystemExit, match=message):
        cli("score", *real, *overrides.split())


def test_what_stops_the_devkit_is_named_and_our_scores_are_kept(cli, real, shared, tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match=r"devkit cannot score .*results_nusc\.json .* Samples in split"):
        cli("score", real[0], f"data.root={shared}/nuscenes/keyframes", real[2], "scoring.official=true")
    assert read_json(tmp_path / "out/metrics.json")["mean_ap"] > 0
    monkeypatch.setitem(sys.modules, "nuscenes", None)
    with pytest.raises(SystemExit, match="not installed: pip install nuscenes-devkit"):
        cli("score", *real, "scoring.official=true")


@pytest.mark.parametrize(
    ("x", "y", "names"),
    [((-24, 24), (-16, 16), NUSCENES.names), ((-24, 24), (-16, 16), ["car"]), ((-8, 40), (-30, 12), PRESENT)],
)
def test_the_advice_on_labels_beyond_the_grid_gives_perfect_boxes_map_1(cli, shared, tmp_path, x, y, names):
    grid = BEVGrid((*x, 8), (*y, 8), (-5, 5, 1))
    split = mini_val(shared, parse_classes(list(names)))
    task = box_task(grid)
    dataset = FrameDataset(split, data_settings(), needs(grid, sensors=(), boxes=task))
    batch = collate([dataset[sample] for sample in range(len(dataset))])
    boxes = batch.targets["boxes"]["boxes"].nan_to_num()
    classes = locate(boxes, batch.targets["boxes"]["classes"], grid)[1]

    def scores(rules):
        metric = Scores(SimpleNamespace(tasks={"boxes": task}), dataset, rules)
        metric.update(batch, Prediction(Detections(boxes, torch.ones(classes.shape), classes)))
        return build_report(metric.compute(tmp_path), split.name, False, len(dataset), [])

    before = scores(None)
    [advice] = re.findall(r"beyond the model's grid.* set (\S+)$", "\n".join(before["notes"]), re.MULTILINE)
    assert before["mean_ap"] < 0.6 and (advice == "scoring.max_distance=16") == (names == ["car"])
    data = f"data.root={split.root}", f"data.classes=[{','.join(names)}]"
    cli("score", "results=results_nusc.json", *data, *shlex.split(advice), "output_dir=out")
    after = read_json(tmp_path / "out/metrics.json")
    assert after["mean_ap"] == pytest.approx(1) and "not the official one" in str(after["notes"])
    fitted = dict.fromkeys(names, 0) | after["cfg"]["class_range"]
    assert "beyond" not in str(scores(ScoringRules(max_distance=fitted))["notes"])


def test_the_advice_can_be_typed_for_any_class_name(cli, shared, tmp_path):
    root = writable_copy(shared / "nuscenes/keyframes", tmp_path / "root")
    names = ["Fußgänger", "bus"]
    renamed = {"human.pedestrian.adult": names[0]}
    edit_table(
        root / "v1.0-mini",
        "category",
        lambda rows: [r.update(name=renamed.get(r["name"], r["name"])) for r in rows],
    )
    split = select_split(open_dataset(root, None, classes=parse_classes(names)), None)
    grid = BEVGrid((-20, 20, 8), (-20, 20, 8), (-5, 5, 1))
    poses = np.linalg.inv(split.keyframes.global_from_ego)
    [note] = beyond_grid(split.ground_truth(), np.arange(1), dict.fromkeys(names, 50), grid, poses)
    [advice] = shlex.split(note.rpartition(" ")[2])
    (tmp_path / "none.json").write_text('{"results": {}}')
    cli(
        "score",
        "results=none.json",
        f"data.root={root}",
        "data.classes=[Fußgänger,bus]",
        advice,
        "output_dir=out",
    )
    [(name, reach)] = read_json(tmp_path / "out/metrics.json")["cfg"]["class_range"].items()
    assert name == names[0] and 20 <= reach < 29


@pytest.mark.parametrize(
    ("names", "stripped", "nds"),
    [(PRESENT, PRESENT, 0.8), (["car", "bus"], ["bus"], 0.9), (["traffic_cone"], [], 0.7), (["car"], [], 1)],
)
def test_perfect_boxes_score_1_over_the_errors_that_exist(shared, names, stripped, nds):
    truth = mini_val(shared, parse_classes(names)).ground_truth()
    labels = truth.boxes
    samples = np.arange(len(truth.tokens))
    bare = np.isin(names, stripped)[labels.label]
    cuboids = replace(labels.cuboids, velocity=np.where(bare[:, None], np.nan, labels.cuboids.velocity))
    truth = replace(truth, boxes=replace(labels, cuboids=cuboids, attribute=labels.attribute * ~bare))
    scores = score_detections(labels, truth, samples) | {"samples": len(samples)}
    assert (scores["nd_score"], scores["nd_score_known"]) == pytest.approx((nds, 1))
    assert list(headlines(scores)) == ["mean_ap", "nd_score", "nd_score_known"][: 2 + (nds < 1)]
    printed = format_report(build_report(scores, "val", False, len(samples), []))
    assert ("NDS-known 1.0000" in printed) == ("The labels have no" in printed) == (nds < 1)

    # An error that exists still counts. Boxes of half the height have a scale error of 0.5.
    low = replace(labels, cuboids=replace(labels.cuboids, size=labels.cuboids.size * [1, 1, 0.5]))
    known = score_detections(low, truth, samples)["nd_score_known"]
    assert known == pytest.approx(1 - 0.5 / {0.8: 8, 0.7: 7}.get(nds, 10))
