"""`flashbev score task=tracking`, against the devkit and motmetrics."""

import json
import os
import sys

import motmetrics
import numpy as np
import pytest
from helpers import assert_same_scores, edit_table, read_json, writable_copy
from nuscenes.eval.common.config import config_factory
from nuscenes.eval.tracking.constants import TRACKING_METRICS
from nuscenes.eval.tracking.evaluate import TrackingEval
from tracking_helpers import save, score, shortened, track, true_tracks, without_identities

from flashbev_det.core.classes import parse_classes
from flashbev_det.core.geometry.boxes import Cuboids, GroundTruth, WorldBoxes
from flashbev_det.evaluation.submission import Submission
from flashbev_det.evaluation.tracking.matching import Matcher, TrackPoints
from flashbev_det.evaluation.tracking.protocol import tracking_protocol
from flashbev_det.evaluation.tracking.scoring import Timeline, score_tracks

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:nuscenes")

FRAMES = int(os.environ.get("FLASHBEV_TRACKING_FRAMES", 7))
KEYS = (*TRACKING_METRICS, "label_metrics")


@pytest.fixture(scope="module")
def root(shared, tmp_path_factory):
    return shortened(shared / "nuscenes/mini_val_tables", tmp_path_factory.mktemp("short") / "root", FRAMES)


def assert_equals_the_devkit(got, root):
    protocol = config_factory("tracking_nips_2019")
    evaluation = TrackingEval(protocol, "tracks.json", "mini_val", "devkit", "v1.0-mini", str(root), False)
    want = json.loads(json.dumps(evaluation.evaluate()[0].serialize()))
    assert_same_scores(got, want, KEYS)
    assert got["cfg"] == {key: want["cfg"][key] for key in got["cfg"]}


def spoiled(results, rng, noise):
    """With gaps, swaps, false tracks, changes of class, and so few scores that many are tied."""
    levels = {}
    renamed = {}
    for boxes in results.values():
        for _ in range(2):
            a, b = (boxes[row]["tracking_id"] for row in rng.integers(len(boxes), size=2))
            renamed[a], renamed[b] = renamed.get(b, b), renamed.get(a, a)
        false = [
            box | {"tracking_id": f"false {box['tracking_id']}", "translation": np.add(box["translation"], 1)}
            for box in boxes
            if box["tracking_id"][0] in "012"
        ]
        boxes[:] = [box for box in boxes + false if rng.random() > 0.3]
        rng.shuffle(boxes)
        for box in boxes:
            identity = box["tracking_id"] = renamed.get(box["tracking_id"], box["tracking_id"])
            box["tracking_score"] = levels.setdefault(identity, float(rng.choice([0.3, 0.7])))
            box["translation"] = rng.normal(box["translation"], noise).tolist()
            if rng.random() < 0.03:
                box["tracking_name"] = "truck"
    return {token: results[token] for token in rng.permutation(list(results)).tolist()}


@pytest.mark.parametrize("noise", [0, 0.7])
def test_equals_the_devkit_on_spoiled_ground_truth(cli, root, noise):
    got = score(cli, root, spoiled(true_tracks(root), np.random.default_rng(0), noise))
    assert 0 < got["amota"] < 1 and all(got[key] > 0 for key in ("ids", "frag", "fp", "fn", "tid", "lgd"))
    assert_equals_the_devkit(got, root)


def test_equals_the_devkit_on_a_real_detectors_tracks(cli, root, shared):
    found = read_json(shared / "nuscenes/results/lidar_detector/results_nusc.json")["results"]
    got = score(cli, root, track(cli, root, {token: found[token] for token in true_tracks(root)})["results"])
    assert got["label_metrics"]["amota"]["car"] > 0.1 and "under 10% recall" in got["notes"][-1]
    assert_equals_the_devkit(got, root)


@pytest.mark.parametrize("seed", range(8))
def test_matches_are_motmetrics_in_a_crowd_with_tied_distances(seed):
    rng = np.random.default_rng(seed)
    frames = 8
    thresholds = np.array([0, 0.3, 0.6, 0.9])

    def crowd():
        frame, own = np.nonzero(rng.random((2 * frames, 7)) < 0.7)
        centre = rng.integers(5, size=(len(own), 2)).astype(float)
        scores = rng.random(14)
        own += 7 * (frame >= frames)  # The second scene has its own tracks.
        return TrackPoints(frame, own, 0 * own, centre, scores[own])

    wanted = crowd()
    found = crowd()
    got = Matcher(wanted, found, np.arange(2 * frames) % frames, 2, as_devkit=True).match(thresholds)
    for level, threshold in enumerate(thresholds):
        accumulator = motmetrics.MOTAccumulator(auto_id=True)
        for frame in range(2 * frames):
            a = wanted[wanted.frame == frame]
            b = found[(found.frame == frame) & (found.score >= threshold)]
            distances = np.linalg.norm(a.centre[:, None] - b.centre, axis=2)
            accumulator.update(a.track, b.track, np.where(distances < 2, distances, np.nan))
        events = accumulator.events[accumulator.events.Type.isin(["MATCH", "SWITCH"])]
        want = {(e.Index[0], e.OId, e.HId, e.Type == "SWITCH", e.D) for e in events.itertuples()}
        hit = got.found[level] >= 0
        columns = wanted.frame, wanted.track, found.track[got.found[level]], got.is_switch[level]
        assert set(zip(*(each[hit] for each in (*columns, got.distance[level])), strict=True)) == want
    assert got.is_switch.any()


def test_coordinates_in_utm_are_not_rounded(cli, root, tmp_path):
    def to_utm(rows):
        for row in rows:
            row["translation"] = np.add(row["translation"], [691_234.5, 5_334_567.8, 0]).tolist()

    copy = writable_copy(root, tmp_path / "root")
    for table in ("ego_pose", "sample_annotation"):
        edit_table(copy / "v1.0-mini", table, to_utm)
    results = true_tracks(copy)
    for box in (box for boxes in results.values() for box in boxes):
        box["translation"][0] += 0.01
    assert score(cli, copy, results)["motp"] == pytest.approx(0.01, abs=1e-8)


def test_times_and_gaps_follow_the_timestamps_of_other_data():
    """A car at 50 m/s is found only in the third and sixth of eight frames, which are unevenly apart."""
    seconds = np.array([0, 0.1, 0.3, 0.4, 0.5, 0.7, 0.8, 1.0])
    frames = np.arange(len(seconds))
    flat = np.tile([0.0, 0, 0, 4, 2, 2, 0, 0, 0], (len(frames), 1))
    flat[:, 0] = 50 * seconds - 25
    zeros = 0 * frames
    cars = WorldBoxes(
        cuboids=Cuboids.from_flat(flat),
        sample=frames,
        label=zeros,
        attribute=zeros,
        score=zeros + 1.0,
        points=zeros + 1,
    )
    classes = parse_classes(["car"])
    truth = GroundTruth(frames.astype(str), np.tile(np.eye(4), (len(frames), 1, 1)), cars, zeros > 0, classes)
    timeline = Timeline(zeros, (1e6 * seconds).round().astype(int), zeros)

    def scores(rows):
        submission = Submission(frames, cars[rows], {}, identities=zeros[rows])
        return score_tracks(submission, truth, timeline, tracking_protocol(classes))

    got = scores(np.array([2, 5]))
    assert [got[key] for key in ("tp", "fp", "motp", "tid", "lgd")] == pytest.approx([4, 0, 0, 0.3, 0.4])
    assert scores(frames[:0])["lgd"] == pytest.approx(1.2)


def test_the_devkit_follows_the_scoring_settings(cli, root, capsys, tmp_path):
    results = true_tracks(root)
    for box in (box for boxes in results.values() for box in boxes):
        box["translation"][0] += 0.5 if box["tracking_name"] == "car" else 1.5
    settings = "scoring.max_distance=25", "scoring.match_distances=[1]", "scoring.official=true"
    got = score(cli, root, results, *settings)
    usual = read_json(tmp_path / "scored/metrics_official.json")
    assert_same_scores(got, usual, KEYS)
    assert "over 136 figures" in capsys.readouterr().out
    assert any("25 m for car" in note and "match within 1 m" in note for note in got["notes"])
    usual = score(cli, root, results)
    assert got["gt"] < usual["gt"] and got["recall"] < 0.5 < usual["recall"]


@pytest.mark.parametrize("lists", [False, True])
def test_empty_results_score_zero(cli, root, lists):
    got = score(cli, root, {token: [] for token in true_tracks(root) if lists})
    assert (got["amota"], got["amotp"], got["mota"], got["tp"]) == (0, 2, 0, 0) and got["fn"] > 100
    assert "There are no predicted boxes." in got["notes"]


def test_only_the_covered_samples_count(cli, root):
    got = score(cli, root, dict(list(true_tracks(root).items())[1::2]))
    assert got["amota"] == got["recall"] == 1 and "are covered" in got["notes"][-1]


def test_numbers_are_identities_too_and_each_scene_has_its_own(cli, root):
    results = true_tracks(root)
    numbers = {}
    want = score(cli, root, results)
    for frame, boxes in enumerate(results.values()):
        if frame == FRAMES:
            numbers.clear()
        for box in boxes:
            box["tracking_id"] = (int, float, str)[frame % 3](
                numbers.setdefault(box["tracking_id"], len(numbers))
            )
            del box["velocity"]
    assert_same_scores(score(cli, root, results), want, KEYS)
    assert want["amota"] == 1


def test_the_scorer_needs_no_motmetrics(cli, root, monkeypatch):
    monkeypatch.setitem(sys.modules, "motmetrics", None)
    assert score(cli, root, true_tracks(root))["amota"] == 1
    with pytest.raises(SystemExit, match=r"needs motmetrics 1\.4"):
        score(cli, root, true_tracks(root), "scoring.official=true")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tracking_id": 7}, r"tracks\.json: sample \w+ has the tracking_id '7' more than once"),
        ({"tracking_name": "barrier"}, "has the tracking_name 'barrier', which is none of"),
        ({"tracking_score": float("nan")}, "has a tracking_score that is not finite"),
        ({"tracking_id": None}, r"got `null` - at .*tracking_id"),
    ],
)
def test_a_bad_box_is_explained(cli, root, change, message):
    with pytest.raises(SystemExit, match=message):
        score(cli, root, {token: [box | change for box in own] for token, own in true_tracks(root).items()})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["scoring.match_distances=[1,2]"], "must be one distance for tracking"),
        (["scoring.max_distance={barrier:10}"], "scoring.max_distance names barrier"),
        (["scoring.official=true", "data.classes=[car]"], "cannot score other tracking classes"),
    ],
)
def test_a_setting_without_meaning_is_refused(cli, root, overrides, message):
    with pytest.raises(SystemExit, match=message):
        score(cli, root, {}, *overrides)


def test_a_file_of_the_wrong_task_is_refused(cli, root):
    tracks = true_tracks(root)
    with pytest.raises(SystemExit, match=r"tracks\.json is a detection submission.*flashbev track"):
        score(cli, root, without_identities(tracks))
    for verb in ("score", "track"):
        with pytest.raises(SystemExit, match=r"results\.json is a tracking submission.*task=tracking"):
            cli(verb, f"results={save(tracks)}", f"data.root={root}")


def test_labels_with_one_instance_twice_in_a_sample_are_refused(cli, root, tmp_path):
    copy = writable_copy(root, tmp_path / "root")
    edit_table(
        copy / "v1.0-mini",
        "sample_annotation",
        lambda rows: rows.extend([row | {"token": f"{row['token']}2"} for row in rows]),
    )
    with pytest.raises(SystemExit, match=r"sample_annotation\.json has two boxes of one instance in sample"):
        score(cli, copy, {})
