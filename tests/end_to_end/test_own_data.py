"""The manual's page on one's own recordings, command by command."""

import json
import shlex
import shutil

import numpy as np
import torch
from bags import world_entries, write_bag
from helpers import TINY, blocks, read_json
from nuscenes import NuScenes
from nuscenes.eval.detection.utils import category_to_detection_name
from recordings import YARD_CLASSES

from flashbev_det.data.synthetic.world import generate_world
from flashbev_det.data.tables.root import open_data
from flashbev_det.settings.data import SensorSource
from flashbev_det.settings.verbs import Generate

SMALL = {"train": [*TINY[1:], "trainer.max_steps=2", "model.head.score_threshold=0.001"]}

SMALL_PLAN = ["model.encoder.backbone=test_resnet", "model.encoder.pretrained=false", "data.batch_size=2"]
SMALL_PLAN += ["model.grid.x=[-56,56,56]", "model.grid.y=[-56,56,56]", "data.num_workers=0"]


def correct(scene, world, number):
    """Stand in for a person, who puts the true boxes in place of the model's and skips the first frame."""
    devkit = NuScenes("v1.0-trainval", str(world), verbose=False)
    samples = [each for each in devkit.sample if each["scene_token"] == devkit.scene[number]["token"]]
    files = sorted(scene.glob("label/*.json"))
    for file, sample in zip(files, samples, strict=True):
        labels = []
        for box in devkit.get_sample_data(sample["data"]["LIDAR_TOP"])[1]:
            if name := YARD_CLASSES.get(category_to_detection_name(box.name)):
                turn = [0, 0, box.orientation.yaw_pitch_roll[0]]
                vectors = {"position": box.center, "scale": box.wlh[[1, 0, 2]], "rotation": turn}
                psr = {key: dict(zip("xyz", values, strict=True)) for key, values in vectors.items()}
                track = devkit.get("sample_annotation", box.token)["instance_token"]
                labels.append({"psr": psr, "obj_type": name, "obj_id": track})
        file.write_text(json.dumps(labels))
    files[0].unlink()


def test_the_page_runs_from_a_bag_to_the_next_bags_labels(cli, checkpoint, tmp_path):
    world = tmp_path / "world"
    sizes = {"train_scenes": 1, "val_scenes": 1, "frames": 6, "image_width": 256, "radar_sweeps": 0}
    generate_world(world, Generate(seed=0, workers=1, **sizes))
    write_bag("monday.mcap", world_entries(world, 0))
    write_bag("tuesday.mcap", world_entries(world, 1, ("CAM_FRONT",)))
    shutil.copy(checkpoint, "pretrained.ckpt")
    for line in "".join(blocks("own-data.md", "sh")).replace("\\\n", "").splitlines():
        _, verb, *arguments = shlex.split(line)
        if "labels=round1/sustechpoints" in arguments:
            correct(tmp_path / "round1/sustechpoints/monday", world, 0)
        if "labels=round2" in arguments:
            correct(tmp_path / "round2/sustechpoints/tuesday", world, 1)
        is_planned = verb == "train" and "experiment=demo_fusion" not in arguments
        cli(verb, *arguments, *SMALL.get(verb, []), *SMALL_PLAN * is_planned)

    yard = open_data(SensorSource(root="yard"))
    assert len(yard.keyframes) == 5 and yard.cameras == ("cam_back", "cam_front")
    assert np.median(yard.annotations.lidar_points) > 5  # The corrected boxes lie on their points.
    assert np.isfinite(yard.annotations.boxes.cuboids.velocity).any()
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
    assert len(frames) == 6 and all(frame["boxes"][0]["name"] in YARD_CLASSES.values() for frame in frames)
    for file in ("look/scene.rrd", "report/report.html", "round2/scene.mp4", "round2/scene.rrd"):
        assert (tmp_path / file).stat().st_size > 1000
    assert len(list(tmp_path.glob("round2/sustechpoints/*/label/*.json"))) == 5
    assert read_json(tmp_path / "run2/metrics.json")["samples"] == 2  # One of each dataset.
