"""Tracks are scored by nuScenes' protocol `tracking_nips_2019`, or by a user's changes to it."""

from dataclasses import dataclass

import numpy as np

from flashbev_det.core.classes import NUSCENES, Classes
from flashbev_det.core.errors import require
from flashbev_det.core.geometry.boxes import GroundTruth
from flashbev_det.evaluation.detection.protocol import PROTOCOL, protocol_for
from flashbev_det.settings.scoring import ScoringRules

FIGURES = (
    *("amota", "amotp", "recall", "motar", "gt", "mota", "motp", "mt", "ml"),
    *("faf", "tp", "fp", "fn", "ids", "frag", "tid", "lgd"),
)
COUNTS = ("mt", "ml", "tp", "fp", "fn", "ids", "frag")  # Summed over classes. The others are averaged.
RECALLS = np.linspace(PROTOCOL.min_recall, 1, 40).round(12)

_UNTRACKED = ("barrier", "construction_vehicle", "traffic_cone")


@dataclass(frozen=True)
class TrackingProtocol:
    """The fields have the names that they have under `cfg` in the devkit's summary."""

    tracking_names: list[str]
    class_range: dict[str, float]  # The distance from the vehicle that a class's boxes must be under.
    dist_th_tp: float  # The distance that a match must be under.
    metric_worst: dict[str, float]
    dist_fcn: str = PROTOCOL.dist_fcn
    min_recall: float = PROTOCOL.min_recall
    max_boxes_per_sample: int = PROTOCOL.max_boxes_per_sample
    num_thresholds: int = len(RECALLS)


def tracked_names(classes: Classes) -> tuple[str, ...]:
    """Name the classes that are tracked: seven of nuScenes' ten, or all of a user's own."""
    left_out = _UNTRACKED if set(classes.names) == set(NUSCENES.names) else ()
    return tuple(name for name in classes.names if name not in left_out)


def tracking_protocol(
    classes: Classes, rules: ScoringRules | None = None, truth: GroundTruth | None = None
) -> TrackingProtocol:
    """Return the protocol for `classes`. With a split's `truth`, the default ranges fit its labels."""
    require(not (rules and rules.iou), "scoring.iou has no effect on tracks, which match by distance")
    distances = rules.match_distances if rules else None
    require(
        distances is None or len(distances) == 1,
        f"scoring.match_distances must be one distance for tracking, as in [2], not {distances}",
    )
    shared = protocol_for(tracked_names(classes), rules, truth)
    ranges = shared.class_range
    match_distance = shared.dist_th_tp
    return TrackingProtocol(sorted(ranges), ranges, match_distance, worst_figures(match_distance))


def worst_figures(match_distance: float) -> dict[str, float]:
    """Return the figures of a class under the lowest recall. As in the devkit, -1 means that it depends."""
    fixed = {"amotp": match_distance, "motp": match_distance, "faf": 500, "tid": 20, "lgd": 20}
    return dict.fromkeys(FIGURES, 0.0) | fixed | dict.fromkeys(("gt", "ml", "fp", "fn", "ids", "frag"), -1)


def departures(protocol: TrackingProtocol, classes: Classes) -> list[str]:
    """Return a note on how `protocol` differs from the official one for `classes`, if it does."""
    usual = tracking_protocol(classes)
    changes = []
    if protocol.class_range != usual.class_range:
        ranges = ", ".join(f"{metres:g} m for {name}" for name, metres in protocol.class_range.items())
        changes.append(f"boxes count within {ranges}")
    if protocol.dist_th_tp != usual.dist_th_tp:
        changes.append(f"boxes match within {protocol.dist_th_tp:g} m")
    return [f"The protocol is not the official one: {'; '.join(changes)}."] if changes else []
