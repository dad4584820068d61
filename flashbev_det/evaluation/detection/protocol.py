"""Detections are scored by nuScenes' protocol `detection_cvpr_2019`, or by a user's changes to it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from flashbev_det.core.errors import require
from flashbev_det.core.geometry.boxes import GroundTruth, WorldBoxes
from flashbev_det.settings.scoring import ScoringRules

_OTHER_RANGE = 50  # Metres, for a class that nuScenes lacks.
_USUAL_IOU = 0.5


@dataclass(frozen=True)
class Protocol:
    """The fields have the names that they have under `cfg` in the devkit's summary."""

    class_range: dict[str, float]  # The scored classes, each with the distance that its boxes must be under.
    dist_fcn: str = "center_distance"
    dist_ths: tuple[float, ...] = (0.5, 1.0, 2.0, 4.0)  # AP is the mean over these matching distances.
    dist_th_tp: float = 2.0  # The one whose matches the errors are measured on.
    min_recall: float = 0.1
    min_precision: float = 0.1
    max_boxes_per_sample: int = 500
    mean_ap_weight: int = 5  # In NDS, where each error has the weight 1.


PROTOCOL = Protocol(
    dict.fromkeys(("car", "truck", "bus", "trailer", "construction_vehicle"), 50)
    | dict.fromkeys(("pedestrian", "motorcycle", "bicycle"), 40)
    | dict.fromkeys(("traffic_cone", "barrier"), 30)
)


@dataclass(frozen=True)
class MarkedBoxes(WorldBoxes):
    """A caller who has no dataset to tell the labelled region marks each of these boxes instead."""

    in_region: np.ndarray  # (M,) bool


def protocol_for(
    names: Sequence[str], rules: ScoringRules | None = None, truth: GroundTruth | None = None
) -> Protocol:
    """Return the protocol for the classes `names`. A class whose range is set to 0 is left out.

    With a split's `truth`, the default ranges are those that fit its labels.
    """
    rules = rules or ScoringRules()
    ranges = {name: metres for name, metres in PROTOCOL.class_range.items() if name in names}
    ranges |= {name: _OTHER_RANGE for name in names if name not in ranges}
    if truth is not None and truth.imported:
        ranges = _fitted_ranges(ranges, truth)
    given = _by_class("max_distance", "a range", rules.max_distance, names)
    if isinstance(given, dict):
        ranges = {name: metres for name, metres in (ranges | given).items() if metres}
        require(ranges, "scoring.max_distance is 0 for every class, which leaves nothing to score")
    elif given is not None:
        ranges = dict.fromkeys(ranges, given)
    distances = tuple(sorted(map(float, rules.match_distances or PROTOCOL.dist_ths)))
    for_errors = min(reversed(distances), key=lambda distance: abs(distance - PROTOCOL.dist_th_tp))
    return replace(PROTOCOL, class_range=ranges, dist_ths=distances, dist_th_tp=for_errors)


def iou_thresholds(names: Sequence[str], rules: ScoringRules | None, imported: bool) -> dict[str, float]:
    """Return the IoU that a match of each class must reach, or nothing if there is no AP by overlap."""
    given = _by_class("iou", "an IoU", rules.iou if rules else None, names)
    if isinstance(given, dict):
        return dict.fromkeys(names, _USUAL_IOU) | given
    if given is None:
        given = _USUAL_IOU if imported else 0
    return dict.fromkeys(names, given) if given else {}


def label_ranges(ranges: Mapping[str, float], names: Sequence[str]) -> np.ndarray:
    """Return the range of each label. It is 0 for a class that is not scored, and for the label -1."""
    return np.array([*(ranges.get(name, 0) for name in names), 0])


def ego_distances(boxes: WorldBoxes, truth: GroundTruth) -> np.ndarray:
    """Return how far each centre (M,) is from the vehicle, seen from above."""
    return np.linalg.norm(boxes.cuboids.centre[:, :2] - truth.global_from_ego[boxes.sample, :2, 3], axis=1)


def may_be_false(detections: WorldBoxes, truth: GroundTruth) -> np.ndarray:
    """Say which detections lie where objects are labelled, so that they are false without a match."""
    if isinstance(detections, MarkedBoxes):
        return detections.in_region
    return truth.is_labelled(detections.sample, detections.cuboids.centre)


def in_region(labels: WorldBoxes, truth: GroundTruth) -> np.ndarray:
    """Say which labels lie in the labelled region. One before a DontCare region does, as it has a label."""
    if truth.coverage is not None:
        truth = replace(truth, coverage=replace(truth.coverage, frusta=truth.coverage.frusta[:, :0]))
    return may_be_false(labels, truth)


def range_for(distances: np.ndarray) -> int:
    """Return a round range, in metres, that holds all `distances`."""
    return 10 * (math.floor(distances.max() / 10) + 1)


def _fitted_ranges(ranges: dict[str, float], truth: GroundTruth) -> dict[str, float]:
    """Grow ranges that leave out most labels, and so are of another scale than the data, to hold all."""
    metres = label_ranges(ranges, truth.classes.names)[truth.boxes.label]
    counts = (metres > 0) & in_region(truth.boxes, truth)
    distances = ego_distances(truth.boxes, truth)[counts]
    if 2 * (distances >= metres[counts]).sum() <= len(distances):
        return ranges
    return {name: max(usual, range_for(distances)) for name, usual in ranges.items()}


def _by_class(
    key: str, what: str, given: float | list[float] | dict[str, float] | None, names: Sequence[str]
) -> float | dict[str, float] | None:
    """Check a setting that may name classes, and turn a list in the classes' order into a dictionary."""
    listed = ", ".join(names)
    if isinstance(given, list):
        require(len(given) == len(names), f"as a list, scoring.{key} needs {what} for each of {listed}")
        return dict(zip(names, given, strict=True))
    if isinstance(given, dict):
        unknown = ", ".join(name for name in given if name not in names)
        require(not unknown, f"scoring.{key} names {unknown}, but the classes are {listed}")
    return given


def departures(protocol: Protocol, names: Sequence[str]) -> list[str]:
    """Return a note on how `protocol` differs from the official one for these classes, if it does."""
    usual = protocol_for(names).class_range
    ranges = protocol.class_range
    changes = []
    moved = [f"{metres:g} m for {name}" for name, metres in ranges.items() if metres != usual[name]]
    if moved and len(set(ranges.values())) == 1:
        moved = [f"{max(ranges.values()):g} m"]
    if moved:
        changes.append(f"boxes count within {', '.join(moved)}")
    if left_out := [name for name in usual if name not in ranges]:
        changes.append(f"the means leave out {', '.join(left_out)}")
    if protocol.dist_ths != PROTOCOL.dist_ths:
        listed = ", ".join(f"{distance:g}" for distance in protocol.dist_ths)
        changes.append(f"boxes match within {listed} m, and for the errors within {protocol.dist_th_tp:g} m")
    return [f"The protocol is not the official one: {'; '.join(changes)}."] if changes else []
