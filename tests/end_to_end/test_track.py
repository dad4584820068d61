"""`flashbev track`."""

import numpy as np
import pytest
from helpers import read_json, writable_copy
from tracking_helpers import META, score, track, true_tracks, without_identities

FIELDS = {"sample_token", "translation", "size", "rotation", "velocity"}


@pytest.fixture
def root(shared):
    return shared / "nuscenes/mini_val_tables"


def every(results):
    return [box for boxes in results.values() for box in boxes]


def validation(world, **arguments):
    tables = world / "v1.0-trainval"
    scenes = [row["token"] for row in read_json(tables / "scene.json") if row["name"] == "scene-0003"]
    tokens = [row["token"] for row in read_json(tables / "sample.json") if row["scene_token"] in scenes]
    return {token: boxes for token, boxes in true_tracks(world, **arguments).items() if token in tokens}


@pytest.mark.parametrize(
    ("with_points", "velocity"), [(True, "true"), (False, "true"), (True, [0, 0]), (False, "absent")], ids=str
)
def test_ground_truth_gets_its_identities_back(cli, root, with_points, velocity):
    results = without_identities(true_tracks(root, with_points=with_points))
    for box in every(results):
        if velocity == "absent":
            del box["velocity"], box["attribute_name"]
        elif velocity != "true":
            box["velocity"] = velocity
    assert score(cli, root, track(cli, root, results)["results"])["amota"] > 0.95


def test_the_boxes_stay_as_they_are_and_no_identity_is_in_two_scenes(cli, root, shared):
    found = read_json(shared / "nuscenes/results/lidar_detector/results_nusc.json")["results"]
    got = track(cli, root, found)
    assert got["meta"] == META and set(got["results"]) == set(found)
    scene_of = {row["token"]: row["scene_token"] for row in read_json(root / "v1.0-mini/sample.json")}
    owners = {}
    for token, boxes in found.items():
        for box, same in zip(boxes, got["results"][token], strict=True):
            assert set(same) == FIELDS | {"tracking_id", "tracking_name", "tracking_score"}
            assert all(same[key] == box[key] for key in FIELDS - {"rotation"})
            assert abs(np.dot(same["rotation"], box["rotation"])) == pytest.approx(1)
            assert all(same[f"tracking_{key}"] == box[f"detection_{key}"] for key in ("name", "score"))
            owner = scene_of[token], same["tracking_name"]
            assert (
                isinstance(same["tracking_id"], str)
                and owners.setdefault(same["tracking_id"], owner) == owner
            )
    assert len(owners) < len(every(found)) / 5


def test_every_way_to_lack_a_velocity_gives_the_tracks_own(cli, world):
    results = without_identities(validation(world, with_points=False))
    true, files = np.array([box["velocity"] for box in every(results)]), []
    for velocity in (None, [0, 0], [np.nan, np.nan]):
        for box in every(results):
            box["velocity"] = velocity
        files.append(track(cli, world, results))
    assert files[0] == files[1] == files[2]
    last = list(files[0]["results"].values())[-1]
    errors = np.linalg.norm([box["velocity"] for box in last] - true[-len(last) :], axis=1)
    moving = np.linalg.norm(true[-len(last) :], axis=1) > 2
    assert moving.any() and np.median(errors[moving]) < 0.5


def test_a_test_split_needs_no_labels(cli, world, tmp_path):
    results, root = without_identities(validation(world)), writable_copy(world, tmp_path / "root")
    want = track(cli, world, results)
    tables = (root / "v1.0-trainval").rename(root / "v1.0-test")
    for name in ("sample_annotation", "instance"):
        (tables / f"{name}.json").write_text("[]")
    (tables / "scene.json").write_text(
        (tables / "scene.json").read_text().replace("scene-0003", "scene-0077")
    )
    assert track(cli, root, results) == want and every(want["results"])


def test_own_classes_are_all_tracked_and_scored(cli, world):
    classes = "data.classes=[vehicle,movable_object]"
    truth = validation(world, name_of=lambda name: None if "human" in name else name.split(".")[0])
    got = score(cli, world, track(cli, world, without_identities(truth), classes)["results"], classes)
    assert got["label_metrics"]["amota"] == {"movable_object": 1, "vehicle": 1}


def test_what_the_task_does_not_score_is_left_out(cli, world, capsys):
    results = without_identities(validation(world))
    boxes = every(results)
    boxes[0]["detection_name"], boxes[1]["num_pts"] = "barrier", 0
    assert len(every(track(cli, world, results)["results"])) == len(boxes) - 2
    printed = capsys.readouterr().out
    assert "are left out: barrier." in printed and "Only 3 of the 6 samples" in printed


def test_max_gap_ends_tracks(cli, world, capsys):
    boxes = every(track(cli, world, without_identities(validation(world)), "max_gap=0.4")["results"])
    assert len({box["tracking_id"] for box in boxes}) == len(boxes)
    assert "samples are more than 0.4 s apart" in capsys.readouterr().out


def test_empty_results_give_an_empty_submission(cli, world, capsys):
    assert list(track(cli, world, {})["results"].values()) == [[]] * 6
    assert "There are no predicted boxes." in capsys.readouterr().out


def test_a_rotation_of_zeros_is_refused(cli, world):
    results = without_identities(validation(world))
    every(results)[-1]["rotation"] = [0] * 4
    with pytest.raises(SystemExit, match=f"sample {list(results)[-1]} has a rotation of zero length"):
        track(cli, world, results)


def test_refining_lifts_a_noisy_detector_on_real_tracks(cli, root, tmp_path):
    """The boxes are nuScenes' labels, of which some are lost and all are displaced, among stray ones."""
    rng = np.random.default_rng(0)
    results = without_identities(true_tracks(root))
    for token, boxes in results.items():
        strays = [box | {"translation": rng.normal(box["translation"], (9, 9, 0))} for box in boxes[::4]]
        results[token] = [
            box
            | {"translation": rng.normal(box["translation"], (0.3, 0.3, 0)).tolist()}
            | {"velocity": [0, 0], "detection_score": rng.uniform(0.3, 0.9)}
            for box in boxes + strays
            if rng.random() > 0.15
        ]
    track(cli, root, results, "refine=true")

    def mean_ap(file):
        cli("score", f"results={file}", f"data.root={root}", "output_dir=scored")
        return read_json(tmp_path / "scored/metrics.json")["mean_ap"]

    before, after = map(mean_ap, ("results.json", "tracked/results_refined.json"))
    assert after > before + 0.1
