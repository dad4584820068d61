"""The IoU objective: its targets, its losses, its ranking, and the labelled region."""

import math

import numpy as np
import pytest
import torch
from shapely.affinity import rotate, translate
from shapely.geometry import box as rectangle

from flashbev_det.core.classes import parse_classes
from flashbev_det.models import DenseHead, IoUObjective, SparseHead
from flashbev_det.models.heads.objective import estimated_iou
from flashbev_det.models.heads.targets import around_centres, build_targets
from flashbev_det.settings.ops import TENSORIZED, Ops
from flashbev_ops import BEVGrid

GRID = BEVGrid((-4, 4, 16), (0, 6, 12), (0, 2, 1))
CLASSES = parse_classes(["car", ["walker", "cone"]])


def _head(kind, objective, **options):
    rows = {"rows": 100} if kind is SparseHead else {}
    thresholds = {"score_threshold": 0.01, "nms_threshold": 0.2}
    return kind(GRID, 16, 16, **rows, **thresholds | options, classes=CLASSES, objective=objective)


def _boxes(*places):
    return torch.tensor([[[x, y, 1, 3, 1.5, 1.4, yaw, math.nan, math.nan] for x, y, yaw in places]])


def test_the_estimated_iou_is_near_the_exact_one():
    rng = np.random.default_rng(0)
    true = np.column_stack(
        [np.zeros((300, 3)), rng.uniform((3, 1, 1), (5, 2, 2), (300, 3)), rng.uniform(-3, 3, 300)]
    )
    found = true + rng.normal(size=true.shape) * (0.3, 0.3, 0.2, 0.3, 0.1, 0.1, 0.2)
    found[::2, 6] += np.pi  # A box that is turned around overlaps as much.

    def exact(a, b):
        shapes = [
            translate(
                rotate(rectangle(-length / 2, -width / 2, length / 2, width / 2), yaw, use_radians=True), x, y
            )
            for x, y, _, length, width, _, yaw in (a, b)
        ]
        height = min(a[2] + a[5] / 2, b[2] + b[5] / 2) - max(a[2] - a[5] / 2, b[2] - b[5] / 2)
        common = shapes[0].intersection(shapes[1]).area * height
        return common / (a[3:6].prod() + b[3:6].prod() - common)

    def codes(boxes):
        yaw = boxes[:, 6:]
        turns = [np.cos(yaw), np.sin(yaw), 0 * yaw, 0 * yaw, np.cos(2 * yaw), np.sin(2 * yaw)]
        return torch.tensor(np.hstack([boxes[:, :2] / 0.5, boxes[:, 2:3], np.log(boxes[:, 3:6]), *turns]))

    want = np.array(list(map(exact, found, true)))
    errors = np.abs(estimated_iou(codes(found), codes(true), GRID).numpy() - want)
    assert np.ptp(want) > 0.5 and errors.mean() < 0.05 and errors.max() < 0.15


def test_each_cell_around_a_centre_is_taught_its_nearest_box():
    centres = torch.rand(1, 30, 2) * torch.tensor([9, 7]) - torch.tensor([4.5, 0.5])  # Some are off the grid.
    boxes, classes = _boxes(*[(x, y, 0.3) for x, y in centres[0].tolist()]), torch.arange(30)[None] % 2
    plain = build_targets(boxes, classes, GRID, 2)
    targets = around_centres(plain, classes, GRID)
    on_grid = plain.classes[0] >= 0
    torch.testing.assert_close(targets.shares.view(30, 9).sum(1), on_grid.float())

    taught = (targets.classes[0] >= 0).nonzero()[:, 0]
    assert 30 < len(taught) < 9 * on_grid.sum()
    for entry in taught.tolist():
        owner, index = entry // 9, int(targets.indices[0, entry])
        corner = torch.tensor([-4 + index // 12 * 0.5, index % 12 * 0.5])
        torch.testing.assert_close(corner + 0.5 * targets.codes[0, entry, :2], centres[0, owner])
        distances = (centres[0] - corner - 0.25).norm(dim=1).where(on_grid & (classes[0] == owner % 2), 99)
        assert index == plain.indices[0, owner] or distances.argmin() == owner


def test_a_symmetric_object_teaches_its_axis():
    """One object is labelled with both directions. CenterPoint's loss then learns neither."""
    bev, yaw = torch.randn(1, 16, 16, 12).expand(2, -1, -1, -1), 0.9
    boxes = torch.cat([_boxes((0.2, 3.1, yaw)), _boxes((0.2, 3.1, yaw - math.pi))])
    head = _head(SparseHead, IoUObjective())
    optimizer = torch.optim.Adam(head.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 150)
    for _ in range(150):
        optimizer.zero_grad()
        sum(head.losses(bev, boxes, torch.zeros(2, 1).long(), TENSORIZED)).backward()
        optimizer.step()
        schedule.step()
    found, _ = head.eval()(bev[:1], TENSORIZED)
    assert abs(math.sin(found.boxes[0, 0, 6] - yaw)) < 0.05 and found.scores[0, 0] > 0.5
    torch.testing.assert_close(found.boxes[0, 0, :6], boxes[0, 0, :6], atol=0.15, rtol=0)


@pytest.mark.parametrize("kind", [SparseHead, DenseHead])
def test_boxes_are_ranked_by_heat_and_iou_in_both_op_sets(kind, device):
    head = _head(kind, IoUObjective(iou_power=3), score_threshold=0.04, nms_threshold=1).to(device).eval()
    head.heat.bias.data += 2
    bev = 3 * torch.randn(2, 16, 16, 12, device=device)
    with torch.no_grad():
        fused, tensorized = [head(bev, ops)[0] for ops in (Ops(), TENSORIZED)]
        features = head.active_cells(bev, TENSORIZED)[0] if kind is SparseHead else head.shared(bev)
        heat, iou = head.heat(features)[:, 0, :, 0].sigmoid(), head.box(features)[:, 0, :, 12].sigmoid()
    torch.testing.assert_close(fused, tensorized, atol=1e-4, rtol=1e-4)
    want = (heat * iou**3).sqrt()[0][heat[0] > 0.04].sort(descending=True).values
    cars = fused.scores[0][fused.classes[0] == 0]
    assert len(cars) > 20 and head.plan.deferred
    torch.testing.assert_close(cars, want[want > max(0.04, fused.scores[0].min() - 1e-6)])


@pytest.mark.parametrize("kind", [SparseHead, DenseHead])
@pytest.mark.parametrize("objective", [None, IoUObjective()])
def test_nothing_outside_the_labelled_region_is_background(kind, objective):
    head, bev = _head(kind, objective).eval(), torch.randn(1, 16, 16, 12, requires_grad=True)
    labelled = (torch.arange(16) < 6)[None, :, None].expand(1, 16, 12)

    def gradient(boxes, region):
        terms = head.losses(bev, boxes, torch.zeros(1, 1).long(), TENSORIZED, region)
        return torch.autograd.grad(sum(terms), bev)[0].abs().sum((0, 1, 3))

    inside, outside = _boxes((-3, 3, 0)), _boxes((3, 3, 0))
    assert gradient(inside, None)[10:].all()
    assert gradient(inside, labelled)[:6].all() and not gradient(inside, labelled)[10:].any()
    assert gradient(outside, labelled)[13:].all()  # A label out there is still learned.


def test_cells_without_labels_take_none_of_the_rows_in_training():
    head = _head(SparseHead, IoUObjective()).eval()
    head.rows = 40
    labelled = (torch.arange(16) < 5)[None, :, None].expand(1, 16, 12)
    calm = torch.randn(1, 16, 16, 12)
    wild = calm + 50 * torch.randn_like(calm) * (torch.arange(16) > 8)[:, None]
    labels = _boxes((-3, 3, 0)), torch.zeros(1, 1).long()
    got, want = [head.losses(bev, *labels, TENSORIZED, labelled) for bev in (wild, calm)]
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("count", [0, 1])
def test_a_batch_without_boxes_has_a_finite_gradient(count):
    head = _head(SparseHead, IoUObjective())
    padding = torch.zeros(2, count, 9), torch.full((2, count), -1)
    terms = head.losses(torch.randn(2, 16, 16, 12), *padding, TENSORIZED)
    sum(terms).backward()
    assert terms[2] == 0 and terms[1] > 0
    assert all(weight.grad.isfinite().all() for weight in head.parameters())


@pytest.mark.parametrize("objective", [None, IoUObjective(iou_power=0)])
def test_a_crowd_of_one_class_may_take_all_of_a_samples_boxes(objective):
    grid, classes = BEVGrid((0, 90, 30), (0, 90, 30), (0, 2, 1)), parse_classes([f"c{n}" for n in range(20)])
    head = SparseHead(grid, 4, 4, 900, 0.1, 0.2, classes, objective=objective).eval()
    head.heat.bias.data[0, 7] = 3
    found, _ = head(torch.randn(1, 4, 30, 30), Ops())
    assert found.classes.tolist() == [[7] * 500]


@pytest.mark.parametrize("kind", [SparseHead, DenseHead])
@pytest.mark.parametrize("objective", [None, IoUObjective()])
def test_scores_outside_the_sectors_crowd_nothing_out(kind, objective, monkeypatch):
    """Outside its sector the map is wild, as where no loss has ever reached."""
    monkeypatch.setattr("flashbev_det.models.heads.center.CANDIDATES", 30)
    grid, rows = BEVGrid((-40, 40, 20), (-40, 40, 20), (0, 2, 1)), {"rows": 40} if kind is SparseHead else {}
    thresholds = {"score_threshold": 0.001, "nms_threshold": 1.0}
    head = kind(grid, 16, 16, **rows, **thresholds, classes=CLASSES, objective=objective).eval()
    head.search_only([[135, 225, 30]])
    x, y = torch.cartesian_prod(*[torch.arange(-38.0, 40, 4)] * 2).unbind(1)
    well_inside = (x < -y.abs()) & (x.hypot(y) < 30)
    near = (x < 3 - y.abs()) & (x.hypot(y) <= 32)
    assert head.searched[well_inside].all() and not head.searched[~near].any()

    calm = torch.randn(1, 16, 20, 20)
    wild = calm + 50 * torch.randn_like(calm) * ((x > 20) | (y.abs() > 36)).view(20, 20)
    with torch.no_grad():
        found, want = head(wild, Ops())[0], head(calm, Ops())[0]
    torch.testing.assert_close(found, want)
    assert (found.classes >= 0).sum() >= 50 and (found.boxes[..., 0] < 8).all()
