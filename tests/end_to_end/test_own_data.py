"""The manual's page on one's own recordings, command by command."""

import csv
import json
import shlex
import shutil

import numpy as np
import torch
from helpers import TINY, blocks, read_json
from recordings import YARD_CLASSES, write_recordings

SMALL = {"train": [*TINY[1:], "trainer.max_steps=2", "model.head.score_threshold=0.001"]}

SMALL_PLAN = ["model.encoder.backbone=test_resnet", "model.encoder.pretrained=false", "data.batch_size=2"]
SMALL_PLAN += ["model.grid.x=[-56,56,56]", "model.grid.y=[-56,56,56]", "data.num_workers=0"]


def correct(scenes, truth):
    """Stand in for a person: put the true boxes, from the file `truth`, in place of the model's."""
    with truth.open() as file:
        rows = list(csv.DictReader(file))
    for scene in scenes.iterdir():
        origin = read_json(scene / "flashbev.json")
        cloud_from_ego = np.linalg.inv(np.reshape(origin["ego_from_cloud"], (4, 4)))
        turn = np.arctan2(cloud_from_ego[1, 0], cloud_from_ego[0, 0])
        for stem, frame in origin["frames"].items():
            labels = []
            for row in (row for row in rows if row["frame"] == frame["name"]):
                vectors = {
                    "position": cloud_from_ego[:3] @ [*(float(row[axis]) for axis in "xyz"), 1],
                    "scale": [float(row[side]) for side in ("length", "width", "height")],
                    "rotation": [0, 0, float(row["yaw"]) + turn],
                }
                psr = {name: dict(zip("xyz", values, strict=True)) for name, values in vectors.items()}
                labels.append({"psr": psr, "obj_type": row["class"], "obj_id": row["track"]})
            assert (scene / f"label/{stem}.json").is_file()
            (scene / f"label/{stem}.json").write_text(json.dumps(labels))


def test_the_page_runs_from_a_log_to_the_next_logs_labels(cli, world, checkpoint, tmp_path):
    truth = write_recordings(world, tmp_path / "monday") / "boxes.csv"
    (write_recordings(world, tmp_path / "tuesday") / "boxes.csv").unlink()
    shutil.copy(checkpoint, "pretrained.ckpt")
    for line in "".join(blocks("own-data.md", "sh")).replace("\\\n", "").splitlines():
        _, verb, *arguments = shlex.split(line)
        if "format=sustechpoints" in arguments:
            correct(tmp_path / "round1/sustechpoints", truth)
        is_planned = verb == "train" and "experiment=demo" not in arguments
        cli(verb, *arguments, *SMALL.get(verb, []), *SMALL_PLAN * is_planned)

    before, after = [
        torch.load(file, weights_only=True)["state_dict"][
            "model.branches.camera.encoder.backbone.conv1.0.weight"
        ]
        for file in ("pretrained.ckpt", "tuned/checkpoints/best.ckpt")
    ]
    assert 0 < (after - before).abs().max() < 0.01  # It began from the stored weights, and went on.
    scores, analysis = (
        read_json(tmp_path / "scores/metrics.json"),
        read_json(tmp_path / "report/analysis.json"),
    )
    assert scores["cfg"]["class_range"] == dict.fromkeys(YARD_CLASSES.values(), 50)
    assert scores["label_counts"] == analysis["label_counts"] and scores["label_counts"]["tug"]
    assert "attr_err" in scores["unknown_errors"] and not any("grid" in note for note in scores["notes"])
    frames = read_json(tmp_path / "round2/detections.json")["frames"]
    assert len(frames) == 15 and all(frame["boxes"][0]["name"] in YARD_CLASSES.values() for frame in frames)
    for file in ("look/scene.rrd", "report/report.html", "round2/scene.mp4", "round2/scene.rrd"):
        assert (tmp_path / file).stat().st_size > 1000
    assert len(list(tmp_path.glob("round2/sustechpoints/*/label/*.json"))) == 15
