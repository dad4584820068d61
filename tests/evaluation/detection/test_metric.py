"""`DetectionMetric` is held to the devkit's published scores and to `flashbev score`."""

import json
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import read_json
from nuscenes import NuScenes
from nuscenes.eval.common.utils import quaternion_yaw
from nuscenes.eval.detection.constants import ATTRIBUTE_NAMES, DETECTION_NAMES
from nuscenes.eval.detection.utils import category_to_detection_name
from pyquaternion import Quaternion
from scored_boxes import SECTOR, UTM, dataset, scores, submit, traffic
from torch.utils.data import DistributedSampler
from torchmetrics import MetricCollection

from flashbev_det.core.errors import UserError
from flashbev_det.evaluation.detection.metric import DetectionMetric

NAMES = ["car", "tug"]
CAR = [10.0, 0, 1, 4, 2, 1.5, 0.3]


def as_samples(boxes, frames, origin=0 * UTM):
    samples = []
    for frame in range(frames):
        own = [box for box in boxes if box[0] == frame]
        sample = {
            "boxes": torch.tensor(np.array([box + origin for _, _, box, _ in own])),
            "labels": torch.tensor([NAMES.index(name) for _, name, _, _ in own]),
            "scores": torch.tensor([score for *_, score in own], dtype=torch.float64),
            "ignore": torch.tensor([abs(box[1]) > box[0] for _, _, box, _ in own]),
        }
        samples.append(sample | {"id": frame, "origin": origin[:2]})
    return samples


def crowd(frames=5):
    labels, found = traffic(0, frames)
    return as_samples(found, frames), as_samples(labels, frames)


def computed(preds, target, classes=NAMES, **options):
    metric = DetectionMetric(classes, **options)
    metric.update(preds, target)
    return plain(metric.compute())


def plain(figures):
    return {key: value.item() for key, value in figures.items()}


def assert_equals_report(got, report):
    means = ("mean_ap", "nd_score", "nd_score_known", "mean_ap_bev", "mean_ap_3d", "weighted_ap")
    want = {key: report[key] for key in means if key in report} | report["tp_errors"]
    for name, errors in report["label_tp_errors"].items():
        want |= {f"{name}/{key}": value for key, value in errors.items()}
        want |= {f"{name}/{key}": report[key][name] for key in ("ap_bev", "ap_3d") if key in report}
        want[f"{name}/ap"] = report["mean_dist_aps"][name]
    assert want["mean_ap"] > 0.05
    assert got == pytest.approx(want, abs=1e-6, nan_ok=True)


def flat(record, velocity):
    width, length, height = record["size"]
    yaw = quaternion_yaw(Quaternion(record["rotation"]))
    return [*record["translation"], length, width, height, yaw, *velocity[:2]]


def nuscenes_target(devkit, token):
    sample = devkit.get("sample", token)
    records = [devkit.get("sample_annotation", annotation) for annotation in sample["anns"]]
    names = [category_to_detection_name(record["category_name"]) for record in records]
    attributes = [[devkit.get("attribute", a)["name"] for a in each["attribute_tokens"]] for each in records]
    scan = devkit.get("sample_data", sample["data"]["LIDAR_TOP"])
    return {
        "id": token,
        "origin": devkit.get("ego_pose", scan["ego_pose_token"])["translation"],
        "boxes": [flat(record, devkit.box_velocity(record["token"])) for record in records],
        "labels": [DETECTION_NAMES.index(name) if name else -1 for name in names],
        "attributes": [ATTRIBUTE_NAMES.index(own[0]) if own else -1 for own in attributes],
        "num_points": [record["num_lidar_pts"] + record["num_radar_pts"] for record in records],
        "bicycle_racks": [flat(each, []) for each in records if each["category_name"].endswith("_rack")],
    }


def test_a_real_detector_gets_its_published_scores_and_those_of_the_verb(shared, cli):
    root = shared / "nuscenes/mini_val_tables"
    detector = shared / "nuscenes/results/lidar_detector"
    devkit = NuScenes("v1.0-mini", str(root), verbose=False)
    metric = DetectionMetric(DETECTION_NAMES, iou=0.25, class_metrics=True)
    for token, boxes in read_json(detector / "results_nusc.json")["results"].items():
        found = {
            "boxes": [flat(box, box["velocity"]) for box in boxes],
            "scores": [box["detection_score"] for box in boxes],
            "labels": [DETECTION_NAMES.index(box["detection_name"]) for box in boxes],
            "attributes": [["", *ATTRIBUTE_NAMES].index(box["attribute_name"]) - 1 for box in boxes],
        }
        metric.update([found], [nuscenes_target(devkit, token)])
    got = plain(metric.compute())

    published = read_json(detector / "metrics_summary.json")
    assert got["mean_ap"] == pytest.approx(published["mean_ap"], abs=1e-7)
    assert got["nd_score"] == pytest.approx(published["nd_score"], abs=1e-7)
    results = f"results={detector / 'results_nusc.json'}"
    cli("score", results, f"data.root={root}", "scoring.iou=0.25", "output_dir=out")
    assert_equals_report(got, read_json(Path("out/metrics.json")))


def test_it_equals_the_verb_on_an_imported_dataset_in_map_coordinates(cli):
    labels, found = traffic(1)
    frames = dataset(cli, labels, SECTOR, UTM)
    submit(found, frames, UTM)
    preds = as_samples(found, frames, UTM)
    target = as_samples(labels, frames, UTM)
    changed = {"max_distance": {"tug": 47}, "match_distances": [0.3, 1], "iou": {"car": 0.7}}
    typed = ["scoring.max_distance={tug:47}", "scoring.match_distances=[0.3,1]", "scoring.iou={car:0.7}"]
    for options, overrides in (({}, []), (changed, typed)):
        got = computed(preds, target, [*NAMES, "bus"], class_metrics=True, **options)
        assert_equals_report(got, scores(cli, *overrides))


def test_nuscenes_rules_drop_boxes_without_points_and_cycles_in_racks():
    boxes = torch.tensor([CAR] * 3) + torch.tensor([0, 10, 20])[:, None] * torch.eye(7)[1]
    found = {"boxes": boxes[:1], "labels": [0], "scores": [0.5]}
    wanted = {"boxes": boxes, "labels": [0, 0, 0], "num_points": [5, 0, 5], "bicycle_racks": boxes[2:]}
    assert computed([found], [wanted], ["bicycle"], nuscenes_rules=True)["mean_ap"] == 1
    assert computed([found], [wanted], ["bicycle"])["mean_ap"] == pytest.approx(23 / 90)  # Recall is 1 / 3.


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.int32])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_labels_score_one_in_any_dtype_beside_padding_and_empty_samples(dtype, device):
    boxes = torch.tensor([CAR, [0] * 7]).to(device, dtype).requires_grad_(dtype.is_floating_point)
    sample = {"boxes": boxes, "labels": torch.tensor([1, -1], device=device), "scores": boxes[:, 2]}
    empty = {"boxes": torch.empty(0), "labels": torch.empty(0), "scores": torch.empty(0)}
    got = computed([empty, sample], [empty, sample])
    assert got["mean_ap"] == got["nd_score"] == got["mean_ap_3d"] == 1
    assert np.isnan(got["vel_err"])
    assert computed([empty], [sample])["mean_ap"] == computed([sample], [empty])["mean_ap"] == 0
    assert computed([], [])["mean_ap"] == 0


def test_it_behaves_as_a_metric_of_torchmetrics():
    preds, target = crowd()
    metrics = MetricCollection(
        {"all": DetectionMetric(NAMES), "near": DetectionMetric(NAMES, max_distance=45)}
    )
    metrics.update(preds[:2], target[:2])
    metrics.to(torch.bfloat16)
    metrics.update(preds[2:], target[2:])
    got = metrics.compute()
    assert got["all_mean_ap"] == computed(preds, target)["mean_ap"] != got["near_mean_ap"]
    assert got["near_mean_ap"] == computed(preds, target, max_distance=45)["mean_ap"]

    metric = metrics["all"].clone()
    metric.reset()
    assert metric(preds[:1], target[:1])["mean_ap"] == computed(preds[:1], target[:1])["mean_ap"]
    assert metric(preds[1:2], target[1:2])["mean_ap"] == computed(preds[1:2], target[1:2])["mean_ap"]
    assert metric.compute()["mean_ap"] == computed(preds[:2], target[:2])["mean_ap"]


def test_a_sample_counts_once_by_its_id_and_an_id_of_two_samples_is_refused():
    preds, target = crowd()
    once = computed(preds, target)["mean_ap"]
    assert computed([*preds, preds[0]], [*target, target[0] | {"id": torch.tensor([0])}])["mean_ap"] == once
    unnamed = [{key: value for key, value in sample.items() if key != "id"} for sample in target]
    assert computed([*preds, preds[0]], [*unnamed, unnamed[0]])["mean_ap"] != once
    with pytest.raises(UserError, match="the id 0"):
        computed(preds[:2], [target[0], target[1] | {"id": 0}])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"boxes": torch.ones(1, 4)}, r"preds\[1\]\['boxes'\].*\(1, 4\)"),
        ({"boxes": torch.ones(1, 1, 7)}, r"'boxes'.*\(1, 1, 7\)"),
        ({"boxes": [[0, 0, 0, 1, -1, 1, 0]]}, "size"),
        ({"boxes": [[np.nan, *CAR[1:]]]}, "'boxes'.*finite"),
        ({"boxes": [[*CAR, np.inf, 0]]}, "velocity"),
        ({"scores": [np.nan]}, "'scores'.*finite"),
        ({"scores": torch.ones(1, 2)}, r"'scores'.*\(1, 2\)"),
        ({"labels": [2]}, "'labels'. has 2"),
        ({"labels": [0.5]}, "'labels'. has 0.5"),
        ({"labels": ["car"]}, "'labels'.*numbers"),
        ({"labels": None}, "no 'labels'"),
        ({"scores": None}, "no 'scores'"),
        ({"boxes": [CAR] * 501, "labels": [0] * 501, "scores": [1] * 501}, "501 boxes"),
    ],
)
def test_a_wrong_sample_is_named_and_its_batch_is_not_added(change, cause):
    good = {"boxes": [CAR], "labels": [0], "scores": [1]}
    wrong = {key: value for key, value in (good | change).items() if value is not None}
    metric = DetectionMetric(NAMES, nuscenes_rules=True)
    with pytest.raises(UserError, match=cause):
        metric.update([good, wrong], [good, good])
    assert not any(metric.metric_state.values())


def test_wrong_arguments_are_named():
    preds, target = crowd(2)
    calls = {
        "classes": lambda: DetectionMetric(10),
        "distinct": lambda: DetectionMetric(["car", "car"]),
        "max_distance names bus": lambda: DetectionMetric(NAMES, max_distance={"bus": 30}),
        "match_distances": lambda: DetectionMetric(NAMES, match_distances=[0]),
        "iou": lambda: DetectionMetric(NAMES, iou=50),
        "preds must be a list": lambda: computed(preds[0], target),
        "2 samples": lambda: computed(preds, target[:1]),
        "origin": lambda: computed(preds, [target[0], target[1] | {"origin": torch.eye(4)}]),
        "'id'": lambda: computed(preds, [target[0], target[1] | {"id": torch.arange(2)}]),
    }
    for cause, call in calls.items():
        with pytest.raises(UserError, match=cause):
            call()


def score_shares(rank, folder):
    torch.set_num_threads(1)  # The parent's threads do not survive a fork.
    store = f"file://{folder}/store"
    torch.distributed.init_process_group("gloo", store, timedelta(seconds=60), world_size=2, rank=rank)
    preds, target = crowd()
    shares = {
        "repeated": list(DistributedSampler(target, shuffle=False)),
        "unequal": [[0], [1, 2, 3, 4]][rank],
        "empty": [[], [0, 1, 2, 3, 4]][rank],
    }
    metric = DetectionMetric(NAMES)
    results = {}
    for name, share in shares.items():
        metric.reset()
        for sample in share:
            metric.update([preds[sample]], [target[sample]])
            metric([], [])  # A batch's own scores wait for no other process.
        metric.compute()
        results[name] = plain(metric.compute())
    del target[0]["id"]
    with pytest.raises(UserError, match="no 'id'"):
        metric.update(preds, target)
    (folder / f"{rank}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore:The ``compute`` method")
def test_two_processes_give_the_scores_of_one_however_the_samples_are_shared(tmp_path):
    torch.multiprocessing.start_processes(score_shares, (tmp_path,), nprocs=2, start_method="fork")
    want = pytest.approx(computed(*crowd()), abs=0, rel=0, nan_ok=True)
    for rank in range(2):
        assert read_json(tmp_path / f"{rank}.json") == {"repeated": want, "unequal": want, "empty": want}
