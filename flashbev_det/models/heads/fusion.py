"""Weighted box fusion merges the boxes that several passes of a detector give for one frame."""

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from flashbev_det.core.batch import Detections

# Two boxes may be of one object if their centres are within this share of its length along it, and of its
# width across it. Two solid objects are a whole length or width apart.
_NEAR_SHARE = 0.75
_NEAR_METRES = 0.6  # Small objects are placed less precisely than they are wide.


def fuse_boxes(passes: Detections, searched: Tensor, floor: float) -> Detections:
    """Group each sample's boxes by object, and average each group, with the scores as weights.

    In order of score, a box that is still free takes the best free box of its class that is near it from
    each other pass. The group's score is the mean over the passes that searched there.

    Args:
        passes: (B, V, K, ...): the boxes of V passes.
        searched: (B, V, K, V) bool: whether each pass looked for boxes where each box lies.
        floor: The score that a pass gives to what it has missed. That is at most its threshold.

    Returns:
        (B, V * K, ...), in no order.
    """
    samples = zip(*(each.cpu().numpy() for each in (*passes, searched)), strict=True)
    fields = zip(*(_fuse_sample(floor, *sample) for sample in samples), strict=True)
    return Detections(*(torch.from_numpy(np.stack(field)).to(searched.device) for field in fields))


def _fuse_sample(
    floor: float, boxes: np.ndarray, scores: np.ndarray, classes: np.ndarray, searched: np.ndarray
) -> list[np.ndarray]:
    count, slots = scores.shape
    used = np.flatnonzero((classes >= 0) & np.isfinite(boxes[..., :7]).all(-1))
    order = used[np.argsort(-scores.take(used), kind="stable")]
    boxes, searched = [each.reshape(count * slots, each.shape[-1])[order] for each in (boxes, searched)]
    scores = scores.take(order)
    classes = classes.take(order)

    leaders, members = _groups(boxes, classes, order // max(slots, 1), count)
    is_member = members >= 0
    weights = np.where(is_member, scores[members], 0).astype(float)
    misses = (searched[leaders] & ~is_member).sum(1)
    mean_scores = (weights.sum(1) + floor * misses) / (is_member.sum(1) + misses)
    weights = np.where(is_member, weights.clip(min=1e-12), 0)
    grouped = np.where(is_member[..., None], boxes[members], 0)
    fused = (weights[..., None] * grouped).sum(1) / weights.sum(1, keepdims=True)
    fused[:, 6] = _mean_heading(grouped[..., 6], weights)

    spare = 0, count * slots - len(leaders)
    return [
        np.pad(fused.astype(np.float32), [spare, (0, 0)]),
        np.pad(mean_scores.astype(np.float32), spare),
        np.pad(classes[leaders], spare, constant_values=-1),
    ]


def _groups(
    boxes: np.ndarray, classes: np.ndarray, passes: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Group boxes that come best first. Give each group's best box (G,), and each pass's (G, V), or -1."""
    radii = np.maximum(_NEAR_SHARE * boxes[:, 3:5], _NEAR_METRES)
    nearby = KDTree(boxes[:, :2]).query_ball_point(boxes[:, :2], radii.max(1), return_sorted=True)
    first = np.repeat(np.arange(len(boxes)), [len(each) for each in nearby])
    second = np.concatenate([[], *nearby]).astype(int)
    dx, dy = (boxes[second, :2] - boxes[first, :2]).T
    cos, sin = np.cos(boxes[first, 6]), np.sin(boxes[first, 6])
    is_near = np.hypot((cos * dx + sin * dy) / radii[first, 0], (cos * dy - sin * dx) / radii[first, 1]) <= 1
    may_join = is_near & (first < second) & (classes[first] == classes[second])

    pass_of = passes.tolist()
    groups = {box: {own: box} for box, own in enumerate(pass_of)}  # By the best box, and then by pass.
    for leader, box in zip(first[may_join].tolist(), second[may_join].tolist(), strict=True):
        if leader in groups and box in groups and pass_of[box] not in groups[leader]:
            groups[leader] |= groups.pop(box)
    members = [[group.get(number, -1) for number in range(count)] for group in groups.values()]
    return np.array(list(groups), int), np.array(members, int).reshape(-1, count)


def _mean_heading(yaws: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Average each row of headings (G, V), of which some may point backwards or across.

    The axis is the mean of those within 45 degrees of the one with the most support. They then vote on the
    direction.
    """
    apart = yaws[:, None, :] - yaws[:, :, None]
    support = np.where(weights > 0, (weights[:, None] * np.cos(2 * apart)).sum(2), -np.inf)
    reference = np.take_along_axis(yaws, support.argmax(1)[:, None], 1)
    off_axis = (yaws - reference + np.pi / 2) % np.pi - np.pi / 2
    weights = np.where(np.abs(off_axis) < np.pi / 4, weights, 0)
    axis = reference[:, 0] + (weights * off_axis).sum(1) / weights.sum(1)
    direction = np.where((weights * np.cos(yaws - axis[:, None])).sum(1) < 0, -1, 1)
    return np.arctan2(direction * np.sin(axis), direction * np.cos(axis))
