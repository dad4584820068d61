"""KITTI's result files, as `score` and `eval` write them on a KITTI import."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY_VOXELNEXT, read_json, writable_copy

from flashbev_det.cli import written
from flashbev_det.core.files import replacing_together
from flashbev_det.core.geometry.boxes import Cuboids, WorldBoxes
from flashbev_det.data.tables.root import open_data
from flashbev_det.data.tables.splits import select_split
from flashbev_det.evaluation.detection.kitti_files import FrameCalibration, result_text
from flashbev_det.evaluation.submission import Submission, write_submission
from flashbev_det.settings.data import SensorSource

# Fifty more cars, so that KITTI's AP can reach 1. Their boxes in the image are only high enough to count.
CARS = [f"Car 0 0 0 0 0 90 60 1.5 1.6 4 {x} 1.7 {z} {x / 3}" for x in range(-4, 6) for z in range(12, 27, 3)]


@pytest.fixture
def kitti(cli, shared):
    """Import a real frame twice, with more cars in val, and once more as a test frame."""
    training = writable_copy(shared / "kitti/training", Path("kitti/training"))
    shutil.copytree(training, "kitti/testing", ignore=shutil.ignore_patterns("label_2"))
    for file in list(training.glob("*/000001.*")):
        shutil.copy(file, file.with_stem("000002"))
    labels = training / "label_2/000001.txt"
    labels.write_text(labels.read_text() + "\n".join([*CARS, "Van 0 0 0 0 0 90 60 2 2 5 9 1.7 40 0"]))
    Path("kitti/ImageSets").mkdir()
    Path("kitti/ImageSets/val.txt").write_text("000001")
    Path("kitti/ImageSets/train.txt").write_text("000002")
    cli("import", "format=kitti", "source=kitti", "output_dir=data")
    return labels


def lines(path):
    rows = [line.split() for line in Path(path).read_text().splitlines() if not line.startswith("DontCare")]
    return [row[0] for row in rows], np.array([row[1:] for row in rows], float)


@pytest.mark.parametrize(
    ("overrides", "van"),
    [
        ({}, "Van"),
        ({"classes": ["car", "truck", "cyclist", "van"]}, "Van"),
        (
            {
                "classes": ["auto", "Truck", "rider"],
                "class_map": {"Car": "auto", "Van": "auto", "Cyclist": "rider"},
            },
            "Car",
        ),
    ],
)
def test_the_labels_come_back_as_they_were(cli, kitti, overrides, van):
    split = select_split(open_data(SensorSource(root="data", **overrides)), None)
    labels = Submission(np.arange(1), split.annotations.boxes, {})
    write_submission(Path("labels.json"), labels, split.keyframes.token, split.classes)
    typed = [f"data.{key}={value}".replace("'", "") for key, value in overrides.items()]
    cli("score", "results=labels.json", "data.root=data", *typed, "output_dir=out")

    names, got = lines("out/results_kitti/000001.txt")
    want_names, want = lines(kitti)
    assert names == [*want_names[:-1], van]
    np.testing.assert_allclose(got[:, 7:14], want[:, 7:], atol=1e-4)
    np.testing.assert_allclose(got[:3, 2], want[:3, 2], atol=0.01)  # KITTI's own alpha, and its 2D boxes.
    np.testing.assert_allclose(got[:3, 3:7], want[:3, 3:7], atol=1)
    scores = read_json(Path("out/metrics.json"))
    assert [scores["kitti"]["Car"][overlap]["easy"] for overlap in ("bev", "3d")] == [1, 1]
    assert scores["mean_ap_3d"] == 1


def test_a_box_is_clipped_to_the_image_or_left_out():
    projection = [[100, 0, 200, 0], [0, 100, 50, 0], [0, 0, 1, 0]]
    camera = FrameCalibration(
        projection, [[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]], (400, 100)
    )
    # Ahead; beside the camera and reaching behind it; behind; and out of view.
    flat = np.array([[x, y, 0, 4, 2, 2, 0, 0, 0] for x, y in ((12, 0), (0, -2), (-12, 0), (5, 30))], float)
    zeros = np.zeros(4, int)
    boxes = WorldBoxes(zeros, Cuboids.from_flat(flat), zeros, zeros, zeros + 0.5, zeros)
    got = [line.split()[4:8] for line in result_text(boxes, ["Car"], camera, np.eye(4)).splitlines()]
    assert np.array(got, float).tolist() == [[190, 40, 210, 60], [250, 0, 399, 99]]


def test_eval_writes_the_files_and_their_table(cli, kitti, capsys):
    small = ["data.sweeps=1", "data.num_workers=0", "trainer.accelerator=cpu", "model.head.score_threshold=0"]
    cli("train", *TINY_VOXELNEXT, *small, "data.root=data", "trainer.max_steps=0", "output_dir=run")
    evaluate = "eval", "checkpoint=run/checkpoints/last.ckpt", "trainer.accelerator=cpu", "output_dir=out"
    cli(*evaluate)
    assert "AP at 40 recalls" in capsys.readouterr().out
    cli("score", "task=kitti", "results=out/results_kitti", f"labels={kitti.parent}", "output_dir=again")
    got = read_json(Path("out/metrics.json"))
    assert got["kitti"] == read_json(Path("again/metrics.json"))["kitti"] and "ap_3d" in got
    text = Path("out/results_kitti/000001.txt").read_text()

    with replacing_together(Path("out"), written.EVAL) as earlier:  # A run on other frames.
        (earlier / "results_kitti").mkdir()
        (earlier / "results_kitti/000009.txt").write_text(text)
    cli(*evaluate, "data.split=test")
    assert text and {file.name: file.read_text() for file in Path("out/results_kitti").iterdir()} == {
        "000001.txt": text
    }

    shutil.rmtree("data/kitti")
    cli(*evaluate)
    assert "kitti" not in read_json(Path("out/metrics.json"))
