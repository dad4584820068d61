"""A model that takes radial velocities over the ground is never given relative ones in silence."""

import bags
import numpy as np
import pytest
from helpers import needs

from flashbev_det.core.geometry.radar import GROUND_VELOCITY
from flashbev_det.data.building import build_dataset
from flashbev_det.inference import Predictor
from flashbev_det.settings.data import DataSettings
from flashbev_ops import BEVGrid

GRID = BEVGrid((-60, 60, 8), (-60, 60, 8), (-2, 2, 1))


def write_log(path, own_speed):
    """Write a bag of a radar without poses. One point moves away, faster than any approaches."""
    bearings = np.linspace(-1, 1, 40)
    radial = np.where(np.arange(40) == 20, 25.0, 0) - own_speed * np.cos(bearings)
    columns = 30 * np.cos(bearings), 30 * np.sin(bearings), 0 * bearings, radial
    points = np.rec.fromarrays(np.float32(columns), names="x,y,z,doppler")
    log = [bags.cloud("/radar", bags.START + n * 10**8, "base_link", points) for n in range(3)]
    return bags.write_bag(path, log)


@pytest.fixture
def model_input(imported, tmp_path, caplog, capsys):
    """Gives the speeds that a model gets of a radar without poses, the settings, and what was said."""

    def run(own_speed, *keys):
        index = imported(write_log(tmp_path / "a.mcap", own_speed), *keys)
        capsys.readouterr()
        settings = DataSettings(batch_size=1, num_workers=0, augment=False, radar_sweeps=1)
        radar = build_dataset(index, settings, needs(GRID, sensors=("radar",)), None)[0].frame.radar
        return (
            np.sort(radar[:, GROUND_VELOCITY].norm(dim=1)),
            settings,
            caplog.text + "".join(capsys.readouterr()),
        )

    return run


def test_a_moving_radars_own_motion_is_estimated(model_input):
    speeds, settings, said = model_input(15)
    np.testing.assert_allclose(speeds, [0] * 39 + [25], atol=0.05)
    assert settings.radar_span and "relative to its radars" in said


@pytest.mark.parametrize("is_stated", [False, True])
def test_a_radar_at_rest_stays_as_it_was_measured(model_input, is_stated):
    speeds, settings, said = model_input(0, *["bag.poses=stationary"] * is_stated)
    np.testing.assert_allclose(speeds, [0] * 39 + [25], atol=1e-5)
    assert settings.radar_span is None and ("count as over the ground" in said) != is_stated


@pytest.mark.parametrize("trained_at", [0, 5])
def test_a_source_that_is_faster_than_the_training_data_gives_the_same_ground_velocities(
    cli, imported, tmp_path, monkeypatch, trained_at
):
    rows = [f"{bags.START // 1000 + n * 10**5},car,30,0,0,4,2,2,0" for n in range(3)]
    (tmp_path / "boxes.csv").write_text("\n".join(["frame,class,x,y,z,length,width,height,yaw", *rows]))
    imported(write_log(tmp_path / "slow.mcap", trained_at), "labels=boxes.csv")
    small = ["model.grid.x=[0,40,16]", "model.grid.y=[-30,30,16]", "trainer.accelerator=cpu"]
    cli("train", "data.root=out", *small, "trainer.max_steps=0", "output_dir=run")

    given = []
    run = Predictor.run
    monkeypatch.setattr(
        Predictor, "run", lambda self, frame, pose: given.append(frame) or run(self, frame, pose)
    )
    imported(write_log(tmp_path / "fast.mcap", 28), to="fast")
    for source in (["source=fast.mcap"], ["data.root=fast", "data.scene=fast"]):
        cli("predict", "checkpoint=run/checkpoints/last.ckpt", *source, "pictures=false", "output_dir=found")
    speeds = [np.sort(frame.radar[:, GROUND_VELOCITY].norm(dim=1)) for frame in given]
    np.testing.assert_allclose(speeds, [[0] * 39 + [25]] * 6, atol=0.1)
