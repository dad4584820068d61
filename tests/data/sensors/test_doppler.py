"""A radar's own motion, from sweeps that are simulated here."""

import numpy as np
import pytest

from flashbev_det.core.geometry.frames import affine, yaw_matrices
from flashbev_det.core.geometry.radar import GROUND_VELOCITY, RELATIVE_VELOCITY
from flashbev_det.data.sensors.radar_sweeps import Sweep, compensated


@pytest.mark.parametrize("span", [10.0, 200.0], ids=["wrapping", "wide"])
@pytest.mark.parametrize("seed", range(10))
def test_static_points_stand_still_and_others_keep_their_speed(seed, span):
    rng = np.random.default_rng(seed)
    bearing, elevation = rng.uniform(-1, 1, 600), rng.uniform(-0.15, 0.15, 600)
    rays = np.column_stack([np.cos(bearing), np.sin(bearing), np.tan(elevation)]) * np.cos(elevation)[:, None]
    ego_from_radar = affine(yaw_matrices(rng.uniform(-np.pi, np.pi)), [2, 1, 0.5])
    own = np.array([rng.uniform(-30, 30), rng.uniform(-0.2, 0.2), 0]) @ ego_from_radar[:3, :3]
    over_ground = np.where(rng.random(600) < 0.3, rng.choice([-1, 1], 600) * rng.uniform(1, 4, 600), 0)
    measured = (over_ground - rays @ own + rng.normal(0, 0.05, 600) + span / 2) % span - span / 2

    points = np.zeros((600, 19))
    points[:, :3] = rng.uniform(3, 80, (600, 1)) * rays
    points[:, RELATIVE_VELOCITY] = measured[:, None] * rays[:, :2]
    world_from_ego = affine(yaw_matrices(2.0), [100, 50, 0])
    found = compensated(Sweep(points, world_from_ego @ ego_from_radar), world_from_ego, span).points
    np.testing.assert_allclose(found[:, GROUND_VELOCITY], over_ground[:, None] * rays[:, :2], atol=0.25)
    np.testing.assert_array_equal(found[:, :8], points[:, :8])


def test_too_few_points_are_left_as_they_are():
    points = np.random.default_rng(0).normal(size=(3, 19))
    np.testing.assert_array_equal(compensated(Sweep(points, np.eye(4)), np.eye(4), 10).points, points)


def test_velocities_that_are_given_only_over_the_ground_are_kept():
    points = np.random.default_rng(0).normal(size=(50, 19))
    points[:, RELATIVE_VELOCITY] = 0
    np.testing.assert_array_equal(compensated(Sweep(points, np.eye(4)), np.eye(4), 10).points, points)
