"""On a CPU, NMS looks only at boxes that are near each other, and keeps what a test of all pairs keeps."""

import math

import pytest
import torch

from flashbev_ops import rotated_iou, rotated_nms
from flashbev_ops.nms import keep_best, nearby, tensorized

KINDS = ["scattered", "mixed", "huge", "along_x", "along_y", "diagonal", "far", "broken"]


def scene(kind, count):
    """Boxes whose number of neighbours does not depend on `count`."""
    side = 6 * count**0.5
    boxes = torch.rand(count, 5) * torch.tensor([side, side, 5, 2, 7]) + torch.tensor([-9, -9, 0.3, 0.3, 0])
    if kind == "mixed":
        boxes[:, 2:4] *= 10 ** (0.5 - 6 * torch.rand(count, 1) ** 4)
    if kind == "huge":
        boxes[torch.randperm(count)[:3], 2:4] = torch.tensor([[side, side], [3 * side, 1], [1e15, 1e15]])
    if kind in ("along_x", "along_y", "diagonal"):
        direction = torch.tensor([kind != "along_y", kind != "along_x"])
        boxes[:, :2] = 3 * count * torch.rand(count, 1) * direction
    if kind == "far":  # Pairs at every scale that float32 has, around a scene of the usual kind.
        places = torch.randn(count // 4, 2).sign() * 10 ** (38 * torch.rand(count // 4, 2))
        boxes[0::4, :2] = boxes[1::4, :2] = places
    if kind == "broken":
        values = torch.tensor([math.nan, math.inf, -math.inf, 0, -4, 1e-44])
        rows = torch.randperm(count)[: count // 3]
        boxes[rows, torch.randint(5, rows.shape)] = values[torch.randint(len(values), rows.shape)]
        boxes[rows[0], 2], boxes[rows[1], 2:4] = 3e38, 3e38
    return boxes


def greedy(boxes, threshold):
    """For boxes that are sorted by score."""
    overlaps, kept = rotated_iou(boxes, boxes) > threshold, []
    removed = torch.zeros(len(boxes), dtype=torch.bool)
    for box in range(len(boxes)):
        if not removed[box]:
            kept.append(box)
            removed |= overlaps[box]
    return kept


def in_order(boxes, threshold):
    return rotated_nms(boxes, -torch.arange(len(boxes)).float(), threshold).tolist()


@pytest.fixture
def work(monkeypatch):
    """How many pairs have had their circles tested, and how many have been clipped."""
    counts, meet, iou = {"tested": 0, "clipped": 0}, nearby.Circles.meet, tensorized._iou

    def counting(name, function):
        def counted(*arguments):
            counts[name] += len(arguments[-1])
            return function(*arguments)

        return counted

    monkeypatch.setattr(nearby.Circles, "meet", counting("tested", meet))
    monkeypatch.setattr(tensorized, "_iou", counting("clipped", iou))
    return counts


@pytest.mark.parametrize("threshold", [0.0, 0.2])
@pytest.mark.parametrize("kind", KINDS)
def test_it_keeps_what_all_pairs_would(kind, threshold):
    boxes = scene(kind, 600)
    want = greedy(boxes, threshold)
    assert len(want) < len(boxes) and in_order(boxes, threshold) == want


@pytest.mark.parametrize("kind", KINDS)
def test_the_result_does_not_depend_on_how_the_work_is_split(kind, monkeypatch):
    monkeypatch.setattr(tensorized, "_BLOCK_CANDIDATES", 50)
    boxes = scene(kind, 200)
    assert in_order(boxes, 0.01) == greedy(boxes, 0.01)


def test_boxes_on_the_borders_of_cells_and_levels():
    places = torch.cartesian_prod(*[torch.arange(-8.0, 9, 2)] * 2)
    sizes = torch.tensor([[3.9999, 0.01], [4, 1e-4], [2.001, 2.001], [8, 0.01]])[torch.randint(4, (81,))]
    boxes = torch.cat([places, sizes, torch.randint(4, (81, 1)) * math.pi / 4], 1)[torch.randperm(81)]
    assert in_order(boxes, 0) == greedy(boxes, 0)


@pytest.mark.parametrize("kind", KINDS)
def test_the_work_grows_with_the_near_pairs(kind, work):
    boxes = scene(kind, 16_000)  # These make 128 million pairs.
    in_order(boxes, 0.2)
    assert 0 < work["clipped"] < 5 * len(boxes) and work["tested"] < 25 * len(boxes)


def test_removed_boxes_of_a_crowd_are_not_paired(work):
    boxes = torch.tensor([0, 0, 4, 2, 0]) + 0.1 * torch.rand(16_000, 5)
    assert in_order(boxes, 0.2) == [0] and work["tested"] < 25 * len(boxes)


def test_sets_at_the_same_place_are_not_paired(work):
    boxes = torch.ones(50, 1, 2, 9)
    valid, scores, labels = boxes[..., 0].bool(), boxes[..., 0], torch.arange(2).repeat(50, 1, 1)
    assert keep_best(boxes, valid, scores, labels, 0.2, 2, "tensorized")[2].tolist() == [[0, -1]] * 50
    assert work["clipped"] == 50


@pytest.mark.parametrize("block", [1 << 21, 5000])
def test_the_form_for_a_gpu_agrees(block, monkeypatch):
    monkeypatch.setattr(tensorized, "_BLOCK_PAIRS", block)
    arguments = torch.stack([scene(kind, 200) for kind in KINDS]), torch.rand(len(KINDS), 200) < 0.9, 0.1
    assert tensorized._survivors_of_all_pairs(*arguments) == tensorized._survivors_by_search(*arguments)
