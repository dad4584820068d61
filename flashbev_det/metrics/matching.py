"""Which boxes are scored, and which detection matches which annotation, as in the devkit."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from flashbev_det.errors import UserError
from flashbev_det.geometry.boxes import GroundTruth, WorldBoxes
from flashbev_det.metrics.protocol import Protocol

Pairs = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Matches:
    """One class's D scored detections and A scored annotations."""

    name: str
    ranked: WorldBoxes  # The detections, best first. Of two with one score, the later comes first.
    wanted: WorldBoxes  # The annotations.
    rows: np.ndarray  # (A,): the annotations' rows in the ground truth
    by_distance: dict[float, np.ndarray]  # (D,): each detection's position in `wanted`, or -1


def match_classes(
    detections: WorldBoxes, truth: GroundTruth, samples: np.ndarray, protocol: Protocol
) -> Iterator[Matches]:
    """Each scored class's matches in `samples`."""
    names = truth.classes.names
    reach = np.array([protocol.class_range.get(name, 0) for name in names])
    labels, found = [scored(boxes, truth, samples, reach) for boxes in (truth.boxes, detections)]
    for name in protocol.class_range:
        rows = np.flatnonzero(labels & (truth.boxes.label == names.index(name)))
        own = np.flatnonzero(found & (detections.label == names.index(name)))
        ranked = detections[own[np.argsort(detections.score[own], kind="stable")[::-1]]]
        wanted = truth.boxes[rows]
        pairs = near_pairs(ranked, wanted, max(protocol.dist_ths))
        by_distance = {distance: match(*pairs, distance, len(ranked)) for distance in protocol.dist_ths}
        _check_matched(name, ranked[by_distance[protocol.dist_th_tp] >= 0], truth.tokens)
        yield Matches(name, ranked, wanted, rows, by_distance)


def ego_distances(boxes: WorldBoxes, truth: GroundTruth) -> np.ndarray:
    """(M,): how far each centre is from the vehicle, seen from above."""
    return np.linalg.norm(boxes.cuboids.centre[:, :2] - truth.global_from_ego[boxes.sample, :2, 3], axis=1)


def scored(boxes: WorldBoxes, truth: GroundTruth, samples: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """Which are of a class, within its `reach`, not known to be without points, and not cycles in a rack."""
    centre = boxes.cuboids.centre
    keep = (boxes.label >= 0) & (ego_distances(boxes, truth) < reach[boxes.label]) & (boxes.points != 0)
    keep &= np.isin(boxes.sample, samples)

    racks = truth.boxes[truth.is_rack]
    cycles = np.flatnonzero(keep & np.isin(truth.classes.names, ["bicycle", "motorcycle"])[boxes.label])
    cycles = cycles[np.argsort(boxes.sample[cycles])]
    starts = np.searchsorted(boxes.sample[cycles], np.arange(len(truth.tokens) + 1))
    for rack, sample in enumerate(racks.sample.tolist()):
        rows = cycles[starts[sample] : starts[sample + 1]]
        keep[rows] &= ~racks.cuboids[rack : rack + 1].contain(centre[rows])[0]
    return keep


def near_pairs(ranked: WorldBoxes, wanted: WorldBoxes, reach: float) -> Pairs:
    """Detections, annotations and distances of the pairs within `reach`, in the order that they are tried."""
    # A third coordinate keeps the samples apart, so that one search serves all.
    found, labels = (
        KDTree(np.column_stack([boxes.cuboids.centre[:, :2], boxes.sample * 4 * reach]), balanced_tree=False)
        for boxes in (ranked, wanted)
    )
    pairs = found.sparse_distance_matrix(labels, 1.01 * reach, output_type="ndarray")
    detection, annotation = pairs["i"], pairs["j"]
    distance = np.linalg.norm(found.data[detection, :2] - labels.data[annotation, :2], axis=1)
    order = np.lexsort((annotation, distance, detection))
    return detection[order], annotation[order], distance[order]


def match(
    detection: np.ndarray, annotation: np.ndarray, distance: np.ndarray, threshold: float, detections: int
) -> np.ndarray:
    """In turn, each detection takes the nearest free annotation under `threshold`, or -1."""
    near = distance < threshold
    matched, taken = [-1] * detections, set()
    for found, label in zip(detection[near].tolist(), annotation[near].tolist(), strict=True):
        if matched[found] < 0 and label not in taken:
            matched[found] = label
            taken.add(label)
    return np.array(matched, dtype=int)


def _check_matched(name: str, found: WorldBoxes, tokens: np.ndarray) -> None:
    """As in the devkit, a box that matches nothing counts as false, whatever its size and rotation."""
    faults = {
        "a size that is not positive": (found.cuboids.size <= 0).any(1),
        "a rotation of zero length": np.isnan(found.cuboids.axes[:, 0, 0]),
    }
    for fault, has in faults.items():
        if has.any():
            token = tokens[found.sample[has.argmax()]]
            raise UserError(f"a {name} of sample {token} matches an annotation, but has {fault}")
