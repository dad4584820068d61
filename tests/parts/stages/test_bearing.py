"""The stage that tells the BEV network where each cell lies."""

import math
from itertools import product

import pytest
import torch
from helpers import TINY, model_and_batch

from flashbev_det.core.errors import UserError
from flashbev_det.parts import BearingStage
from flashbev_det.settings.ops import Ops
from flashbev_ops import BEVGrid

GRID = BEVGrid((-30, 20, 5), (-12, 24, 3), (0, 1, 1))  # Off centre, so that the origin is not its middle.


def random_stage():
    stage = BearingStage(GRID, 4).requires_grad_(False)
    stage.scale.normal_(), stage.shift.normal_()
    return stage


def test_each_cell_is_scaled_and_shifted_by_its_place_about_the_origin():
    stage, bev = random_stage(), torch.randn(2, 4, 5, 3)
    got = stage(bev)
    for (row, x), (column, y) in product(enumerate((-25, -15, -5, 5, 15)), enumerate((-6, 6, 18))):
        distance = math.sqrt(x * x + y * y)
        place = torch.tensor([x / distance, y / distance, distance / 30 - 1])
        want = bev[:, :, row, column] * (1 + place @ stage.scale) + place @ stage.shift
        torch.testing.assert_close(got[:, :, row, column], want)


def test_it_starts_as_the_identity_even_with_a_cell_at_the_origin():
    bev = torch.randn(1, 4, 3, 3)
    assert torch.equal(BearingStage(BEVGrid((-3, 3, 3), (-3, 3, 3), (0, 1, 1)), 4)(bev), bev)


def test_a_map_keeps_its_type_and_layout_under_autocast():
    bev = torch.randn(2, 4, 5, 3).to(torch.bfloat16, memory_format=torch.channels_last)
    with torch.autocast("cpu"):
        got = random_stage()(bev)
    assert (got.dtype, got.stride()) == (bev.dtype, bev.stride())


def test_sparse_features_are_refused():
    with pytest.raises(UserError, match="dense BEV features"):
        random_stage()((torch.zeros(3, 4), None))


def test_a_temporal_model_trains_it(world):
    model, batch = model_and_batch(world, *TINY, "model/time=aligned", "model/position=bearing")
    sum(model.train().losses(batch, Ops()).values()).backward()
    assert list(model.stages) == ["join", "time", "position", "decoder"]
    assert all(weight.grad.all() for weight in model.stages["position"].parameters())
