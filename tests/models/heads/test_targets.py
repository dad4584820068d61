import math

import pytest
import torch
from helpers import TINY, train_settings

from flashbev_det.models.heads.targets import build_targets
from flashbev_det.models.losses import box_loss, focal_loss, mask_loss
from flashbev_det.parts.build import build_model
from flashbev_ops import BEVGrid

GRID = BEVGrid((-10, 10, 40), (-5, 5, 20), (0, 1, 1))


def test_a_box_belongs_to_the_cell_that_contains_its_centre():
    boxes = torch.tensor(
        [[[0.4, -4.9, 1, 4, 2, 1, math.pi / 2, 3, math.nan], [10.0, 0, 1, 4, 2, 1, 0, 0, 0]]]
    )
    targets = build_targets(boxes, torch.tensor([[3, 0]]), GRID, 10)
    assert targets.classes.tolist() == [[3, -1]]
    assert targets.codes[0, 0, :9].tolist() == pytest.approx(
        [0.8, 0.2, 1, math.log(4), math.log(2), 0, 0, 1, 3], abs=1e-5
    )
    heat = targets.heat.view(40, 20, 10)
    assert (heat == 1).nonzero().tolist() == [[20, 0, 3]]
    assert heat[21, 1, 3] == pytest.approx(math.exp(-2 / (2 * (5 / 6) ** 2)))
    assert heat.count_nonzero() == 5 * 3  # A radius of 2, cut by the border and not wrapped round it.


def test_a_long_box_has_a_wider_peak():
    targets = build_targets(torch.tensor([[[0.0, 0, 1, 12, 3, 3, 0, 0, 0]]]), torch.tensor([[3]]), GRID, 10)
    assert targets.heat.count_nonzero() == 9 * 9


def test_focal_loss_follows_its_formula_and_survives_extreme_logits():
    want = (0.25 * math.log(2) + 0.5**4 * 0.25 * math.log(2) + 200 + 200) / 2
    logits = torch.tensor([0, 0, -200, 200], dtype=torch.float16)
    assert focal_loss(logits, torch.tensor([1, 0.5, 1, 0])).item() == pytest.approx(want)


def test_an_unknown_velocity_costs_nothing():
    codes, targets = torch.ones(1, 3, 10, requires_grad=True), torch.zeros(1, 3, 10)
    targets[0, 0, 8:], targets[0, 2] = math.nan, -math.inf
    loss = box_loss(codes, targets, torch.tensor([[True, True, False]]))
    loss.backward()
    assert loss.item() == pytest.approx((8 + 8 + 2 * 0.2) / 2)
    assert (codes.grad[0] != 0).sum(1).tolist() == [8, 10, 0]


@pytest.mark.parametrize("head", ["voxelnext_small", "centerpoint"])
def test_the_velocitys_loss_has_a_weight_and_a_quadratic_range(head):
    keys = [f"model/head={head}", "+model.head.velocity_weight=3", "+model.head.velocity_beta=4"]
    head = build_model(train_settings(*TINY, *keys).model, pretrained=False).box_head
    codes, targets = torch.zeros(1, 1, 10), torch.zeros(1, 1, 10)
    targets[..., 7:] = torch.tensor([0.5, 2, -10])
    loss = box_loss(codes, targets, torch.tensor([[True]]), head.code_weights, head.velocity_beta)
    assert loss.item() == pytest.approx(0.5 + 3 * (2**2 / 8 + (10 - 2)))


def test_mask_loss_is_weighted_cross_entropy_over_valid_cells():
    logits, vehicle, valid = torch.randn(50), torch.rand(50) < 0.3, torch.rand(50) < 0.8
    reference = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor(2.13))
    torch.testing.assert_close(
        mask_loss(logits, vehicle, valid), reference(logits[valid], vehicle[valid].float())
    )
