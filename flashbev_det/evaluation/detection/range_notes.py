"""These notes count the labels beyond a model's grid or the scored range, and give a range that fits."""

import math
import re
import shlex
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from flashbev_det.core.geometry.boxes import GroundTruth
from flashbev_det.core.geometry.frames import transform
from flashbev_det.evaluation.detection.matching import scored
from flashbev_det.evaluation.detection.protocol import ego_distances, in_region, label_ranges, range_for

if TYPE_CHECKING:  # The ops import torch, which scoring a file does not need.
    from flashbev_ops import BEVGrid


def beyond_grid(
    truth: GroundTruth,
    samples: np.ndarray,
    ranges: Mapping[str, float],
    grid: "BEVGrid",
    grid_from_global: np.ndarray,
) -> list[str]:
    """Return a note if any scored label's centre is off the grid. By its advice perfect boxes score 1.

    The advice comes from the labels and not from the grid's sides, since a grid may be tilted with a
    camera, or lie wholly ahead of the vehicle.

    Args:
        ranges: The scored classes, with their ranges.
        grid_from_global: (S, 4, 4), for each of the split's samples.
    """
    names = truth.classes.names
    anywhere = np.array([np.inf if name in ranges else 0 for name in names])
    labels = truth.boxes[scored(truth.boxes, truth, samples, anywhere)]
    x, y, _ = transform(grid_from_global[labels.sample], labels.cuboids.centre).T
    is_off = (x < grid.x[0]) | (x >= grid.x[1]) | (y < grid.y[0]) | (y >= grid.y[1])
    distance = ego_distances(labels, truth)
    counts = distance < label_ranges(ranges, names)[labels.label]
    if not (is_off & counts).any():
        return []

    # By the devkit's rule a class without a label in range has AP 0, so there each must keep a label.
    own = {name: labels.label == label for label, name in enumerate(names)}
    common = math.floor(distance[is_off].min())
    keeps_a_label = [(distance[rows] < common).any() for rows in own.values()]
    if any(keeps_a_label) if truth.imported else all(keeps_a_label):
        advice = f"set scoring.max_distance={common}"
    else:
        fitted = {
            name: _fitted(distance[own[name]], is_off[own[name]], ranges.get(name, 0)) for name in names
        }
        advice = f"set scoring.max_distance={shlex.quote(_as_typed(fitted))}"
        if not any(fitted.values()):
            advice = "widen model.grid, since no scoring.max_distance leaves any"
    return [
        f"{(is_off & counts).sum():,} of the {counts.sum():,} scored labels lie beyond the model's grid, "
        f"and lower its scores. To score only labels on the grid, {advice}"
    ]


def unscored_labels(truth: GroundTruth, samples: np.ndarray, ranges: Mapping[str, float]) -> list[str]:
    """Count, in a note, the labels of the scored classes that lie outside the region or the range."""
    limit = label_ranges(ranges, truth.classes.names)
    labels = truth.boxes[(limit[truth.boxes.label] > 0) & np.isin(truth.boxes.sample, samples)]
    is_labelled = in_region(labels, truth)
    distance = ego_distances(labels, truth)
    far = distance[is_labelled & (distance >= limit[labels.label])]
    parts = []
    if not is_labelled.all():
        parts.append(f"{(~is_labelled).sum():,} outside the labelled region")
    if len(far):
        parts.append(f"{len(far):,} out of range, which scoring.max_distance={range_for(far)} would add")
    return [f"Of the {len(labels):,} labels, these are not scored: {', and '.join(parts)}."] if parts else []


def _as_typed(ranges: Mapping[str, float]) -> str:
    """Spell the ranges by name, or as a list in the classes' order if Hydra cannot take a name as a key."""
    if all(
        re.fullmatch(r"(?!(true|false|null)$)[a-z_][\w.-]*", name, re.ASCII | re.IGNORECASE)
        for name in ranges
    ):
        return "{" + ",".join(f"{name}:{metres:g}" for name, metres in ranges.items()) + "}"
    return "[" + ",".join(f"{metres:g}" for metres in ranges.values()) + "]"


def _fitted(distance: np.ndarray, is_off: np.ndarray, limit: float) -> float:
    """Return a range up to `limit` that holds some of a class's labels and none off the grid, or else 0."""
    nearest_off = distance[is_off].min(initial=limit)
    rounded = [math.floor(nearest_off * steps) / steps for steps in (1, 10)]
    return next((metres for metres in rounded if (distance < metres).any()), 0)
