"""The protocol decides which boxes are scored, and which detection matches which annotation.

On nuScenes this is the devkit's rule: boxes beyond their class's range are dropped, and the rest are
matched. On imported data all boxes are matched first, so that an error of a few centimetres across a
border costs nothing. Then a matched detection counts if its label does, and any other if it lies inside
the border.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from flashbev_det.core.errors import UserError
from flashbev_det.core.geometry.boxes import GroundTruth, WorldBoxes
from flashbev_det.evaluation.detection.overlap import box_ious
from flashbev_det.evaluation.detection.protocol import (
    Protocol,
    ego_distances,
    in_region,
    label_ranges,
    may_be_false,
)

Pairs = tuple[np.ndarray, np.ndarray, np.ndarray]

# A detection has one of these in place of a scored annotation.
FALSE = -1
IGNORED = -2

OVERLAPS = ("bev", "3d")

_ROUNDING = 1e-9  # An IoU that equals the threshold must not fall short of it by its last bits.


@dataclass(frozen=True)
class Matches:
    """These are the matches of one class's D detections with its A scored annotations."""

    name: str
    ranked: WorldBoxes  # The detections, best first. Of two with one score, the later comes first.
    ranked_rows: np.ndarray  # (D,): their rows among all detections
    wanted: WorldBoxes  # The annotations.
    rows: np.ndarray  # (A,): the annotations' rows in the ground truth
    by_distance: dict[float, np.ndarray]  # (D,): each detection's position in `wanted`, FALSE or IGNORED
    by_overlap: dict[str, np.ndarray]  # Likewise, but of two detections with one score the earlier is first.
    imported: bool
    is_left_out: bool  # Of the means, as a class is that an imported split lacks.


def match_classes(
    detections: WorldBoxes,
    truth: GroundTruth,
    samples: np.ndarray,
    protocol: Protocol,
    least_iou: Mapping[str, float] | None = None,
) -> Iterator[Matches]:
    """Yield each scored class's matches in `samples`: by distance, and by overlap if it has a `least_iou`."""
    names = truth.classes.names
    ranges = label_ranges(protocol.class_range, names)
    labels, found = [_take_part(boxes, truth, samples, ranges) for boxes in (truth.boxes, detections)]
    is_scored = scored(truth.boxes, truth, samples, ranges)
    for name in protocol.class_range:
        rows = np.flatnonzero(labels & (truth.boxes.label == names.index(name)))
        own = np.flatnonzero(found & (detections.label == names.index(name)))
        own = own[np.argsort(detections.score[own], kind="stable")[::-1]]
        ranked = detections[own]
        annotations = truth.boxes[rows]
        counts = is_scored[rows]
        is_inside = ego_distances(ranked, truth) < protocol.class_range[name]
        is_inside &= may_be_false(ranked, truth)

        pairs = near_pairs(ranked, annotations, max(protocol.dist_ths))
        by_distance = {
            distance: _judged(match(*pairs, distance, len(ranked)), is_inside, counts)
            for distance in protocol.dist_ths
        }
        _check_matched(name, ranked[by_distance[protocol.dist_th_tp] >= 0], truth.tokens)
        by_overlap = {}
        if least_iou:
            order = np.lexsort((own, -ranked.score))
            for overlap, matched in _match_overlaps(ranked, order, annotations, least_iou[name]):
                by_overlap[overlap] = _judged(matched, is_inside[order], counts)
        yield Matches(
            name=name,
            ranked=ranked,
            ranked_rows=own,
            wanted=annotations[counts],
            rows=rows[counts],
            by_distance=by_distance,
            by_overlap=by_overlap,
            imported=truth.imported,
            is_left_out=bool(truth.imported and is_scored.any() and not counts.any()),
        )


def scored(boxes: WorldBoxes, truth: GroundTruth, samples: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    """Say which boxes count as labels: those that take part, inside their range and the labelled region."""
    is_near = ego_distances(boxes, truth) < ranges[boxes.label]
    return _take_part(boxes, truth, samples, ranges) & is_near & in_region(boxes, truth)


def _judged(matched: np.ndarray, is_inside: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Turn matches (D,) among all annotations into matches among those that count."""
    positions = np.append(np.where(counts, counts.cumsum() - 1, IGNORED), FALSE)
    return np.where((matched >= 0) | is_inside, positions[matched], IGNORED)


def _take_part(boxes: WorldBoxes, truth: GroundTruth, samples: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    """Say which boxes are matched. The devkit drops those out of range, without points, or in a rack."""
    keep = (boxes.label >= 0) & (ranges[boxes.label] > 0) & np.isin(boxes.sample, samples)
    if truth.imported:
        return keep
    centre = boxes.cuboids.centre
    keep &= (ego_distances(boxes, truth) < ranges[boxes.label]) & (boxes.points != 0)

    racks = truth.boxes[truth.is_rack]
    cycles = np.flatnonzero(keep & np.isin(truth.classes.names, ["bicycle", "motorcycle"])[boxes.label])
    cycles = cycles[np.argsort(boxes.sample[cycles])]
    starts = np.searchsorted(boxes.sample[cycles], np.arange(len(truth.tokens) + 1))
    for rack, sample in enumerate(racks.sample.tolist()):
        rows = cycles[starts[sample] : starts[sample + 1]]
        keep[rows] &= ~racks.cuboids[rack : rack + 1].contain(centre[rows])[0]
    return keep


def search_points(boxes: WorldBoxes, radius: float) -> np.ndarray:
    """Return x, y and a coordinate that keeps samples `radius` apart (M, 3), so one search serves all."""
    return np.column_stack([boxes.cuboids.centre[:, :2], boxes.sample * 4 * radius])


def near_pairs(ranked: WorldBoxes, wanted: WorldBoxes, radius: float) -> Pairs:
    """Return the detections, annotations and distances of the pairs within `radius`, in matching order."""
    detection, annotation, distance = _pairs_within(ranked, wanted, radius)
    order = np.lexsort((annotation, distance, detection))
    return detection[order], annotation[order], distance[order]


def _pairs_within(ranked: WorldBoxes, wanted: WorldBoxes, radius: float) -> Pairs:
    found, labels = (KDTree(search_points(boxes, radius), balanced_tree=False) for boxes in (ranked, wanted))
    pairs = found.sparse_distance_matrix(labels, 1.01 * radius, output_type="ndarray")
    detection = pairs["i"]
    annotation = pairs["j"]
    distance = np.linalg.norm(found.data[detection, :2] - labels.data[annotation, :2], axis=1)
    return detection, annotation, distance


def match(
    detection: np.ndarray, annotation: np.ndarray, distance: np.ndarray, threshold: float, detections: int
) -> np.ndarray:
    """Give each detection in turn the nearest free annotation under `threshold`, or -1."""
    near = distance < threshold
    matched = [-1] * detections
    taken = set()
    for found, label in zip(detection[near].tolist(), annotation[near].tolist(), strict=True):
        if matched[found] < 0 and label not in taken:
            matched[found] = label
            taken.add(label)
    return np.array(matched, dtype=int)


def _match_overlaps(
    boxes: WorldBoxes, order: np.ndarray, labels: WorldBoxes, least: float
) -> Iterator[tuple[str, np.ndarray]]:
    """Give each box in `order` the free label that it overlaps most, by an IoU of `least` or more."""
    box_radius, label_radius = [np.hypot(*each.cuboids.size.T[:2]) / 2 for each in (boxes, labels)]
    largest = label_radius.max(initial=1)
    # A box with a side over 1 / least times a label's diagonal has too little of itself on that label.
    radius = largest + min(box_radius.max(initial=0), np.sqrt(2) * largest / least)
    box, label, distance = _pairs_within(boxes, labels, radius)
    touch = distance < box_radius[box] + label_radius[label]
    box = box[touch]
    label = label[touch]
    rank = np.argsort(order)[box]
    ious = box_ious(boxes.cuboids[box].flat(), labels.cuboids[label].flat())
    for overlap, iou in zip(OVERLAPS, ious, strict=True):
        tried = np.flatnonzero(iou > least * (1 - _ROUNDING))
        tried = tried[np.lexsort((label[tried], -iou[tried], rank[tried]))]
        yield overlap, match(rank[tried], label[tried], -iou[tried], 0, len(boxes))


def _check_matched(name: str, found: WorldBoxes, tokens: np.ndarray) -> None:
    """Refuse a matched box with a bad size or rotation. As in the devkit, others just count as false."""
    faults = {
        "a size that is not positive": (found.cuboids.size <= 0).any(1),
        "a rotation of zero length": np.isnan(found.cuboids.axes[:, 0, 0]),
    }
    for fault, has in faults.items():
        if has.any():
            token = tokens[found.sample[has.argmax()]]
            raise UserError(f"a {name} of sample {token} matches an annotation, but has {fault}")
