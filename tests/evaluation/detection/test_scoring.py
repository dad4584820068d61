import json

import numpy as np
import pytest
from helpers import assert_same_scores, devkit_scores, edit_table, read_json, writable_copy
from nuscenes import NuScenes
from nuscenes.eval.detection.constants import ATTRIBUTE_NAMES, DETECTION_NAMES
from nuscenes.eval.detection.utils import category_to_detection_name

from flashbev_det.core.errors import UserError
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.data.tables.splits import select_split
from flashbev_det.evaluation.detection.scoring import score_detections
from flashbev_det.evaluation.submission import read_submission, submission_meta

BOX = {
    "sample_token": "a",
    "translation": [1, 2, 3],
    "size": [1, 1, 1],
    "rotation": [1, 0, 0, 0],
    "velocity": [0, 0],
    "detection_name": "car",
    "detection_score": 0.5,
    "attribute_name": "",
}


def our_scores(root, results):
    split = select_split(open_dataset(root, None), None, images=False)
    submission, _ = read_submission(results, split.keyframes.token)
    return json.loads(
        json.dumps(score_detections(submission.boxes, split.ground_truth(), submission.samples))
    )


def test_equals_the_official_score_of_a_real_detector(shared):
    detector = shared / "nuscenes/results/lidar_detector"
    got = our_scores(shared / "nuscenes/mini_val_tables", detector / "results_nusc.json")
    want = read_json(detector / "metrics_summary.json")
    assert_same_scores(got, want)
    assert got["cfg"] == want["cfg"]


def enrich(folder, rng):
    """mini_val lacks some classes: deal out new ones, put racks around some boxes, and cut some tracks."""
    categories = {record["name"]: record["token"] for record in read_json(folder / "category.json")}
    detected = [token for name, token in categories.items() if category_to_detection_name(name)]
    rack = {"token": "rack", "category_token": categories["static_object.bicycle_rack"]}

    def change_instances(records):
        for record in records:
            record["category_token"] = str(rng.choice(detected))
        records.append(records[0] | rack)

    def change_annotations(records):
        for number, record in enumerate(list(records)):
            if rng.random() < 0.15:
                record.update(prev="", next="")
            if rng.random() < 0.1:
                fields = {"token": f"rack{number}", "instance_token": "rack", "prev": "", "next": ""}
                records.append(record | fields | {"size": [1.5, 4, 2]})

    edit_table(folder, "instance", change_instances)
    edit_table(folder, "sample_annotation", change_annotations)


def perturbed_truth(root, rng):
    devkit = NuScenes("v1.0-mini", str(root), verbose=False)
    results = {devkit.sample[row]["token"]: [] for row in rng.permutation(len(devkit.sample))}
    for record in devkit.sample_annotation:
        name = category_to_detection_name(record["category_name"])
        for _ in range(rng.integers(3) if name else 0):
            velocity = np.nan_to_num(devkit.box_velocity(record["token"])[:2]) + rng.normal(0, 0.3, 2)
            box = {
                "sample_token": record["sample_token"],
                "translation": (record["translation"] + rng.normal(0, rng.choice([0.1, 1.5]), 3)).tolist(),
                "size": (record["size"] * rng.uniform(0.8, 1.2, 3)).tolist(),
                "rotation": (record["rotation"] + rng.normal(0, rng.choice([0.03, 1]), 4)).tolist(),
                "velocity": velocity.tolist() if rng.random() < 0.95 else [np.nan, np.nan],
                "detection_name": name if rng.random() < 0.9 else str(rng.choice(DETECTION_NAMES)),
                "detection_score": round(rng.random(), 1),
                "attribute_name": str(rng.choice(["", *ATTRIBUTE_NAMES])),
            }
            results[record["sample_token"]].append(box)
    return {"meta": submission_meta(["cameras"]), "results": results}


@pytest.mark.parametrize("seed", range(2))
def test_equals_the_devkit_on_perturbed_ground_truth(shared, tmp_path, seed):
    rng = np.random.default_rng(seed)
    root = writable_copy(shared / "nuscenes/mini_val_tables", tmp_path / "root")
    enrich(root / "v1.0-mini", rng)
    (results := tmp_path / "results.json").write_text(json.dumps(perturbed_truth(root, rng)))
    got = our_scores(root, results)
    assert all(0 < ap < 1 for ap in got["mean_dist_aps"].values())
    assert_same_scores(got, devkit_scores(root, "v1.0-mini", "mini_val", results, tmp_path))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"size": [1, -2, 0]}, "a size that is not positive"),
        ({"rotation": [0] * 4}, "a rotation of zero length"),
    ],
)
def test_a_boxs_shape_matters_only_if_it_matches(cli, shared, tmp_path, fault, message):
    root = shared / "nuscenes/keyframes"
    file = tmp_path / "results.json"
    content = perturbed_truth(root, np.random.default_rng(0))
    [token] = select_split(open_dataset(root, None), None).keyframes.token.tolist()
    boxes = content["results"][token]
    content["results"] = {token: boxes}
    near = next(box for box in boxes if box["detection_name"] == "car")
    beside = np.add(open_dataset(root, None).keyframes.global_from_ego[1, :3, 3], 0.1).tolist()
    boxes.append(near | {"translation": beside, "detection_score": 1.0} | fault)
    file.write_text(json.dumps(content))
    got = our_scores(root, file)
    assert 0 < got["mean_dist_aps"]["car"] < 1
    assert_same_scores(got, devkit_scores(root, "v1.0-mini", "mini_val", file, tmp_path))

    content["results"][token] = [box | fault for box in boxes]
    file.write_text(json.dumps(content))
    with pytest.raises(SystemExit, match=f"results.json: a car of sample {token} matches .* {message}"):
        cli("score", f"results={file}", f"data.root={root}")


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([BOX | {"translation": [1, 2]}], r"sample a .* length 3 - at .*\[0\].translation"),
        ([BOX, BOX | {"translation": [1, 2, float("nan")]}], "sample a has a translation that is not finite"),
        ([BOX | {"detection_score": -float("inf")}], "has a detection_score that is not finite"),
        ([BOX | {"detection_name": "Car"}], "has the detection_name 'Car'"),
        ([BOX | {"detection_score": "high"}], "got `str` - at .*detection_score"),
        ([BOX | {"detection_score": [0.5]}], "got `array` - at .*detection_score"),
        ([BOX | {"size": [[1, 1, 1]]}], "got `array` - at .*size"),
        ([BOX | {"sample_token": "b"}], "another sample's sample_token"),
        ([BOX] * 501, "501 boxes; the limit is 500"),
        ([[1, 2]], "Expected `object`"),
        (BOX, "must have a list of boxes"),
    ],
)
def test_a_bad_box_is_explained(tmp_path, boxes, message):
    (path := tmp_path / "results.json").write_text(json.dumps({"results": {"b": [], "a": boxes}}))
    with pytest.raises(UserError, match=message):
        read_submission(path, np.array(["a", "b"]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("decoy", ["none", "in a box", "in a string", "before", "after"])
@pytest.mark.parametrize("block", [7, 150, 900])
def test_a_file_is_read_in_pieces_wherever_its_text_is_cut(monkeypatch, tmp_path, block, decoy, encoding):
    """A decoy looks like the end of a sample's boxes."""
    monkeypatch.setattr("flashbev_det.evaluation.submission._BLOCK", block)
    lists = {str(number): [{}] for number in range(200)}
    extra = {"in a box": {"parts": lists}, "in a string": {"note": "}]," * 400}}.get(decoy, {})
    box = BOX | extra | {"velocity": [float("nan"), 1]}
    results = {str(n): [box | {"sample_token": str(n), "detection_score": n / 9}] * (n % 3) for n in range(9)}
    meta = {"use_lidar": True} | (lists if decoy in ("before", "after") else {})
    content = {"results": results, "meta": meta} if decoy == "after" else {"meta": meta, "results": results}
    (path := tmp_path / "results.json").write_text(json.dumps(content), encoding)
    found, others = read_submission(path, np.arange(8).astype(str))
    assert others == ["8"] and found.meta == {"use_lidar": True} and found.samples.tolist() == [*range(8)]
    assert found.boxes.sample.tolist() == [1, 2, 2, 4, 5, 5, 7] == (9 * found.boxes.score).round().tolist()
