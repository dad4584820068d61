"""A model gets a LiDAR's points wherever that is mounted, and on the scale that it learned; or is refused."""

from pathlib import Path

import numpy as np
import pytest
from helpers import TINY_VOXELNEXT, read_json

from flashbev_det.checkpoints.files import read_checkpoint
from flashbev_det.data.sensors.intensity import intensity_gain

UNTRAINED = ["trainer.max_steps=0", "trainer.accelerator=cpu", "data.num_workers=0", "output_dir=run"]
TRAIN = ["train", *TINY_VOXELNEXT, *UNTRAINED, "data.root=out"]


def change_scans(source, change):
    for scan in source.glob("roof/*"):
        np.save(scan, change(np.load(scan)))


@pytest.mark.parametrize(
    ("height", "rotation", "lowered", "message"),
    [
        (7.5, [0, 0, 0, 1], 5.5, "no point of the lidar reaches the grid.* model.frame=ego"),
        (7.5, [0, 0, 0, 1], 0, "most labels lie above or below the grid"),
        (2, [0.9763, 0, 0.2164, 0], 0, "tilted by 25 degrees.* model.frame=ego"),
    ],
)
def test_a_grid_cannot_follow_a_high_or_tilted_lidar(
    cli, imported, source, height, rotation, lowered, message
):
    (source / "rig.yaml").write_text(
        f"lidar: {{name: roof, translation: [1, 0, {height}], rotation: {rotation}}}"
    )
    change_scans(source, lambda points: points - [0, 0, lowered, 0])
    imported(source)
    with pytest.raises(SystemExit, match=message):
        cli(*TRAIN)
    cli(*TRAIN, "model.frame=ego", "model.grid.z=[-1,7,8]")
    assert Path("run/checkpoints/last.ckpt").is_file()


def test_a_grid_beside_all_labels_is_refused(cli, imported, source):
    imported(source)
    with pytest.raises(SystemExit, match=r"no label reaches the grid.* y from 7 to 39"):
        cli(*TRAIN, "model.grid.y=[7,39,32]")


def test_scans_are_scaled_to_the_intensities_of_training(cli, imported, source, capsys):
    def scores():
        keys = f"source={source}", "model.head.score_threshold=0", "pictures=false", "output_dir=got"
        cli("predict", "checkpoint=run/checkpoints/last.ckpt", *keys)
        return [box["score"] for box in read_json(Path("got/detections.json"))["frames"][0]["boxes"][:5]]

    change_scans(source, lambda points: points / [1, 1, 1, 255])
    imported(source)
    cli(*TRAIN)
    want = scores()
    assert read_checkpoint("run/checkpoints/last.ckpt").data.intensity_scale == 1
    assert "intensities" not in capsys.readouterr().out.replace(str(source.parent), "")
    change_scans(source, lambda points: points * [1, 1, 1, 255])
    assert scores() == pytest.approx(want, abs=1e-5) and len(want) == 5
    assert "are scaled to the model's 1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("top", "learned", "gain", "is_reported"),
    [
        (0.9, 255, 255, True),
        (90, 255, 1, False),
        (60_000, 255, 1 / 257, True),
        (200, 0, 0, True),
        (0, 255, 1, True),
        (0.9, None, 1, True),
        (200, None, 1, False),
    ],
)
def test_the_gain_between_two_scales(caplog, top, learned, gain, is_reported):
    assert intensity_gain(np.linspace(0, top, 100), learned, "a scan") == pytest.approx(gain)
    assert bool(caplog.messages) == is_reported
