import json
import math
from fractions import Fraction

import numpy as np
import pytest
import torch

from flashbev_ops import rotated_iou, rotated_nms
from flashbev_ops.nms import MAX_BOXES, keep_best

pytestmark = pytest.mark.parametrize("backend", ["fused", "tensorized"])


def outline(box):
    x, y, length, width = map(Fraction, box[:4])
    cos, sin = Fraction(math.cos(box[4])), Fraction(math.sin(box[4]))
    halves = [(length * i / 2, width * j / 2) for i, j in ((1, 1), (-1, 1), (-1, -1), (1, -1))]
    return [(x + cos * u - sin * v, y + sin * u + cos * v) for u, v in halves]


def edges(polygon):
    return zip(polygon, polygon[1:] + polygon[:1], strict=True)


def area(polygon):
    return sum(p[0] * q[1] - q[0] * p[1] for p, q in edges(polygon)) / 2


def exact_iou(a, b):
    """Sutherland-Hodgman in rational numbers."""
    if math.dist(a[:2], b[:2]) > (math.hypot(*a[2:4]) + math.hypot(*b[2:4])) / 2:
        return 0.0
    common = outline(a)
    for start, stop in edges(outline(b)):
        clipped = []
        for p, q in edges(common):
            side_p, side_q = area([start, stop, p]), area([start, stop, q])
            if side_p >= 0:
                clipped.append(p)
            if side_p * side_q < 0:
                clipped.append(
                    tuple(i + (j - i) * side_p / (side_p - side_q) for i, j in zip(p, q, strict=True))
                )
        common = clipped
    return float(area(common) / (area(outline(a)) + area(outline(b)) - area(common)))


def random_boxes(count, spread):
    return torch.rand(count, 5) * torch.tensor([spread, spread, 5, 2, 14]) + torch.tensor(
        [0, 0, 0.3, 0.3, -7]
    )


def paired_iou(a, b, device, backend):
    blocks = zip(a.to(device).split(32), b.to(device).split(32), strict=True)
    return torch.cat([rotated_iou(first, second, backend).diagonal().cpu() for first, second in blocks])


def greedy(overlaps, order, threshold):
    kept = []
    for box in order:
        if not any(overlaps[earlier][box] > threshold for earlier in kept):
            kept.append(box)
    return kept


def test_every_pair_matches_exact_clipping(kernel_device, backend):
    a, b = random_boxes(11, 5), random_boxes(35, 5)
    want = torch.tensor([[exact_iou(first, second) for second in b.tolist()] for first in a.tolist()])
    assert 0.2 < (want > 0).float().mean() < 0.8
    got = rotated_iou(a.to(kernel_device), b.to(kernel_device), backend)
    torch.testing.assert_close(got.cpu(), want, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "kind", ["identical", "half_turned", "quarter_turned", "touching", "nested", "thin", "far"]
)
def test_degenerate_pairs(kernel_device, backend, kind):
    a = random_boxes(32, 10)
    if kind == "thin":
        a[:, 3] *= 1e-3
    if kind == "far":
        a[:, :2] += 1e5
    b = a.clone()
    if kind == "half_turned":
        b[:, 4] += math.pi
    if kind == "quarter_turned":
        b[:, 2], b[:, 3], b[:, 4] = a[:, 3], a[:, 2], a[:, 4] + math.pi / 2
    if kind == "touching":
        b[:, :2] += a[:, 2:3] * torch.stack([a[:, 4].cos(), a[:, 4].sin()], dim=1)
    if kind in ("nested", "thin", "far"):
        b[:, 2] *= 0.5
    want = torch.tensor(list(map(exact_iou, a.tolist(), b.tolist())))
    torch.testing.assert_close(paired_iou(a, b, kernel_device, backend), want, atol=1e-5, rtol=0)


@pytest.mark.reference
def test_pairs_that_broke_other_libraries(shared, kernel_device, backend):
    cases = json.loads((shared / "reference/rotated_iou_cases.json").read_text())
    a, b, want = (
        torch.tensor([case[key] for case in cases], dtype=torch.float32) for key in ("a", "b", "iou")
    )
    for first, second in ((a, b), (b, a)):
        torch.testing.assert_close(paired_iou(first, second, kernel_device, backend), want, atol=1e-4, rtol=0)


def test_a_box_that_is_none_overlaps_nothing(kernel_device, backend):
    boxes = torch.tensor([[0.0, 0, 4, 2, 0.3]], device=kernel_device).repeat(16, 1)
    for row, (column, value) in enumerate([(c, v) for c in range(5) for v in (math.nan, math.inf)], start=1):
        boxes[row, column] = value
    boxes[11, 2], boxes[12, 3], boxes[13, 2], boxes[14, 3], boxes[15, 2:4] = 0, 0, -4, -2, -3
    assert rotated_iou(boxes, boxes, backend).nonzero().tolist() == [[0, 0]]


@pytest.mark.parametrize(("count", "threshold"), [(1, 0.2), (33, 0.0), (100, 0.2)])
def test_nms_is_greedy_and_ties_go_to_the_lower_index(kernel_device, backend, count, threshold):
    boxes, scores = random_boxes(count, 12), torch.randint(8, (count,)).float()
    order = np.argsort(-scores.numpy(), kind="stable").tolist()
    want = greedy([[exact_iou(a, b) for b in boxes.tolist()] for a in boxes.tolist()], order, threshold)
    assert rotated_nms(boxes.to(kernel_device), scores.to(kernel_device), threshold, backend).tolist() == want


def test_a_removed_box_removes_nothing(kernel_device, backend):
    chain = torch.tensor([[float(i), 0, 1.8, 1, 0] for i in range(70)], device=kernel_device)
    assert rotated_nms(chain, -chain[:, 0], 0.2, backend).tolist() == list(range(0, 70, 2))


def test_no_boxes_and_nan_scores(kernel_device, backend):
    boxes = random_boxes(3, 1000).to(kernel_device)
    assert rotated_iou(boxes[:0], boxes, backend).shape == (0, 3)
    assert rotated_nms(boxes[:0], boxes[:0, 0], 0.5, backend).tolist() == []
    assert rotated_nms(boxes, boxes.new_tensor([0.1, math.nan, 0.2]), 0.5, backend).tolist() == [2, 0]


def test_sets_are_suppressed_apart_and_cut_to_the_limit(kernel_device, backend):
    footprints, valid = (
        random_boxes(120, 12).view(3, 40, 5),
        torch.rand(3, 40) < torch.tensor([[0.9], [0.1], [0]]),
    )
    boxes, scores, labels = torch.randn(3, 40, 9), torch.rand(3, 40), torch.arange(40).int().repeat(3, 1)
    boxes[..., [0, 1, 3, 4, 6]] = footprints
    got = keep_best(*(t[None].to(kernel_device) for t in (boxes, valid, scores, labels)), 0.2, 10, backend)
    got = [field[0].unflatten(0, (3, 10)) for field in got]
    for own, ranked in enumerate(footprints.tolist()):
        order = valid[own].nonzero()[:, 0].tolist()
        want = greedy([[exact_iou(a, b) for b in ranked] for a in ranked], order, 0.2)[:10]
        for kept, given, padding in zip(got, (boxes, scores, labels), (0, 0, -1), strict=True):
            assert torch.equal(kept[own, : len(want)].cpu(), given[own, want])
            assert (kept[own, len(want) :] == padding).all()


@pytest.mark.gpu
def test_many_boxes(backend):
    boxes = random_boxes(20_000, 200).cuda()
    overlaps = (rotated_iou(boxes, boxes, backend) > 0.2).triu(1)
    kept = torch.zeros(len(boxes), dtype=torch.bool, device="cuda")
    kept[rotated_nms(boxes, -torch.arange(len(boxes), device="cuda").float(), 0.2, backend)] = True
    assert torch.equal(kept, ~overlaps[kept].any(0))  # Only the greedy answer has this property.


def test_float64_boxes_in_map_coordinates_keep_their_precision(kernel_device, backend):
    rows = [[4e5, 5e6 + y, 0.6, 0.4, 0] for y in (0.01, 0.11, torch.nan)]
    boxes = torch.tensor(rows, dtype=torch.float64, device=kernel_device)
    assert rotated_iou(boxes[:1], boxes, backend)[0].tolist() == pytest.approx([1, 0.6, 0], abs=1e-6)
    assert rotated_nms(boxes, boxes.new_ones(3), 0.7, backend).tolist() == [0, 1, 2]
    assert rotated_iou(boxes[:0], boxes[:0], backend).shape == (0, 0)


def test_bad_input_is_named(backend):
    boxes = random_boxes(3, 1)
    with pytest.raises(ValueError, match=r"b must be \(M, 5\)"):
        rotated_iou(boxes, boxes[:, :4], backend)
    with pytest.raises(ValueError, match="scores must be"):
        rotated_nms(boxes, torch.zeros(2), 0.5, backend)
    with pytest.raises(TypeError, match="scores must be a tensor"):
        rotated_nms(boxes, [0.0] * 3, 0.5, backend)
    for threshold in (2, None):
        with pytest.raises(ValueError, match="threshold must be"):
            rotated_nms(boxes, torch.zeros(3), threshold, backend)
    with pytest.raises(ValueError, match="the limit is"):
        rotated_nms(torch.zeros(MAX_BOXES + 1, 5), torch.zeros(MAX_BOXES + 1), 0.5, backend)
