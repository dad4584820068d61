"""The pillar branches, against a loop over their points."""

import math

import pytest
import torch

from flashbev_det.core.batch import Frame
from flashbev_det.core.geometry.radar import AGE, GROUND_VELOCITY
from flashbev_det.parts import LidarPillars, RadarPillars
from flashbev_det.settings.ops import Ops
from flashbev_ops import BEVGrid

GRID = BEVGrid((0, 8, 4), (-3, 3, 3), (-1, 3, 4))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_pillar_holds_the_maximum_and_the_count_of_its_points(device):
    branch = LidarPillars(GRID, 4, 6, 2, [10, 5]).to(device)
    points = (torch.rand(2, 90, 5) * torch.tensor([10, 8, 4, 30, 0.5]) - torch.tensor([1, 4, 1, 0, 0])).to(
        device
    )
    points[1, 60:] = math.nan
    want = torch.zeros(2, 6, 8, 6, device=device)
    for sample, cloud in enumerate(points):
        for point in cloud:
            x, y = point[0].item(), point[1].item() + 3
            if 0 <= x < 8 and 0 <= y < 6:
                alone = branch.pillars(Frame(lidar=point[None, None]))[0, :-1].detach()
                assert alone.any(0).sum() <= 1
                pillar = want[sample, :, int(x), int(y)]
                pillar[:-1], pillar[-1] = pillar[:-1].maximum(alone[:, int(x), int(y)]), pillar[-1] + 1
    want[:, -1] = want[:, -1].log1p()
    torch.testing.assert_close(branch.pillars(Frame(lidar=points)), want)
    assert want[:, :-1].any() and want[:, -1].max() > 1

    result = branch(Frame(lidar=points), Ops())
    result.square().sum().backward()
    assert result.shape == (2, 4, 4, 3) and all(each.grad.isfinite().all() for each in branch.parameters())


@pytest.mark.parametrize("pillars", [1, 2, 3])
def test_a_failed_sensor_gives_a_map_of_the_grid(pillars):
    branch = RadarPillars(GRID, 4, 6, pillars, [0, 1])
    assert branch(Frame(radar=torch.zeros(2, 0, 19)), Ops()).shape == (2, 4, 4, 3)


def test_an_earlier_radar_point_is_moved_on():
    point = torch.zeros(1, 1, 19)
    point[..., 0], point[..., GROUND_VELOCITY], point[..., AGE] = 1, torch.tensor([10.0, -5.0]), 0.4
    counts = RadarPillars(GRID, 4, 6, 1, [0, 1]).pillars(Frame(radar=point))[0, -1]
    assert counts.nonzero().tolist() == [[2, 0]]


def test_the_intensitys_scale_makes_no_difference():
    by_255, by_1 = LidarPillars(GRID, 4, 6, 1, [51, 25.5]), LidarPillars(GRID, 4, 6, 1, [0.2, 0.1])
    by_1.load_state_dict(by_255.state_dict())
    points = torch.rand(1, 50, 5) * torch.tensor([8, 3, 2, 1, 0])
    scaled = points * torch.tensor([1, 1, 1, 255, 1])
    torch.testing.assert_close(by_255.pillars(Frame(lidar=scaled)), by_1.pillars(Frame(lidar=points)))
    with pytest.raises(ValueError, match="intensity"):
        LidarPillars(GRID, 4, 6, 1, [1, 0])
