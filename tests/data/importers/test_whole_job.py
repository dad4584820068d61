"""The manual's page on one's own recordings, command by command."""

import shlex
import shutil

import torch
from helpers import TINY, blocks, read_json
from recordings import YARD_CLASSES, write_recordings

SMALL = {"train": [*TINY[1:], "trainer.max_steps=2", "model.head.score_threshold=0.001"], "show": TINY[1:2]}

SMALL_PLAN = ["model.encoder.backbone=test_resnet", "model.encoder.pretrained=false", "data.batch_size=2"]
SMALL_PLAN += ["model.grid.x=[-56,56,56]", "model.grid.y=[-56,56,56]", "data.num_workers=0"]


def test_the_page_runs_from_recordings_to_a_video(cli, world, checkpoint, tmp_path):
    write_recordings(world, tmp_path / "recordings")
    (write_recordings(world, tmp_path / "new_recordings", lidar=None) / "boxes.csv").unlink()
    shutil.copy(checkpoint, "pretrained.ckpt")
    for line in "".join(blocks("own-data.md", "sh")).replace("\\\n", "").splitlines():
        _, verb, *arguments = shlex.split(line)
        is_planned = verb in SMALL and "experiment=demo" not in arguments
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
    frames = read_json(tmp_path / "predictions/detections.json")["frames"]
    assert len(frames) == 15 and all(frame["boxes"][0]["name"] in YARD_CLASSES.values() for frame in frames)
    for file in ("yard/import.png", "augmented/003.png", "report/report.html", "predictions/scene.mp4"):
        assert (tmp_path / file).stat().st_size > 1000
