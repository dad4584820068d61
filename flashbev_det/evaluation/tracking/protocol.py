"""The rules that tracks are scored by: nuScenes' `tracking_nips_2019`, or a user's changes to it."""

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
    """Seven of nuScenes' ten classes, or all of a user's own."""
    left_out = _UNTRACKED if set(classes.names) == set(NUSCENES.names) else ()
    return tuple(name for name in classes.names if name not in left_out)


def tracking_protocol(
    classes: Classes, rules: ScoringRules | None = None, truth: GroundTruth | None = None
) -> TrackingProtocol:
    require(not (rules and rules.iou), "scoring.iou has no effect on tracks, which match by distance")
    distances = rules.match_distances if rules else None
    require(
        distances is None or len(distances) == 1,
        f"scoring.match_distances must be one distance for tracking, as in [2], not {distances}",
    )
    shared = protocol_for(tracked_names(classes), rules, truth)
    ranges, reach = shared.class_range, shared.dist_th_tp
    return TrackingProtocol(sorted(ranges), ranges, reach, worst_figures(reach))


def worst_figures(reach: float) -> dict[str, float]:
    """Of a class that never gets to the lowest recall. As in the devkit, -1 means that it depends."""
    fixed = {"amotp": reach, "motp": reach, "faf": 500, "tid": 20, "lgd": 20}
    return dict.fromkeys(FIGURES, 0.0) | fixed | dict.fromkeys(("gt", "ml", "fp", "fn", "ids", "frag"), -1)


def departures(protocol: TrackingProtocol, classes: Classes) -> list[str]:
    """A note on how `protocol` differs from the official one for `classes`, if it does."""
    usual, changes = tracking_protocol(classes), []
    if protocol.class_range != usual.class_range:
        ranges = ", ".join(f"{reach:g} m for {name}" for name, reach in protocol.class_range.items())
        changes.append(f"boxes count within {ranges}")
    if protocol.dist_th_tp != usual.dist_th_tp:
        changes.append(f"boxes match within {protocol.dist_th_tp:g} m")
    return [f"The protocol is not the official one: {'; '.join(changes)}."] if changes else []
