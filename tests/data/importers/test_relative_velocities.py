"""A model that takes radial velocities over the ground is never given relative ones in silence."""

import bags
import numpy as np
import pytest
from helpers import needs

from flashbev_det.core.geometry.radar import GROUND_VELOCITY
from flashbev_det.data.building import build_dataset
from flashbev_det.settings.data import DataSettings
from flashbev_ops import BEVGrid

GRID = BEVGrid((-60, 60, 8), (-60, 60, 8), (-2, 2, 1))


@pytest.fixture
def model_input(imported, tmp_path, caplog, capsys):
    """Gives the speeds that a model gets of a radar without poses, the settings, and what was said."""

    def run(own_speed, *keys):
        bearings = np.linspace(-1, 1, 40)
        ground = np.where(np.arange(40) == 20, 25.0, 0)  # One point moves away, faster than any approaches.
        columns = (
            30 * np.cos(bearings),
            30 * np.sin(bearings),
            0 * bearings,
            ground - own_speed * np.cos(bearings),
        )
        points = np.rec.fromarrays(np.float32(columns), names="x,y,z,doppler")
        log = [bags.cloud("/radar", bags.START + n * 10**8, "base_link", points) for n in range(3)]
        index = imported(bags.write_bag(tmp_path / "a.mcap", log), *keys)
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
