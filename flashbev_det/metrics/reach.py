"""Labels that are scored although they lie beyond a model's grid, and the range that leaves them out."""

import math
import shlex
from collections.abc import Mapping

import numpy as np

from flashbev_det.geometry.boxes import GroundTruth
from flashbev_det.geometry.frames import transform
from flashbev_det.metrics.matching import ego_distances, scored
from flashbev_ops import BEVGrid


def beyond_grid(
    truth: GroundTruth,
    samples: np.ndarray,
    ranges: Mapping[str, float],
    grid: BEVGrid,
    grid_from_global: np.ndarray,
) -> list[str]:
    """A note, if any scored label's centre is off the grid. With its advice, perfect boxes have mAP 1.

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
    counts = distance < np.array([ranges.get(name, 0) for name in names])[labels.label]
    if not (is_off & counts).any():
        return []

    # A class without a label in range has AP 0. So one range for all will do only if each keeps a label.
    own = {name: labels.label == label for label, name in enumerate(names)}
    common = math.floor(distance[is_off].min())
    if all((distance[rows] < common).any() for rows in own.values()):
        advice = f"set scoring.max_distance={common}"
    else:
        fitted = {
            name: _fitted(distance[own[name]], is_off[own[name]], ranges.get(name, 0)) for name in names
        }
        listed = ",".join(f"{name}:{reach:g}" for name, reach in fitted.items())
        advice = f"set scoring.max_distance={shlex.quote(f'{{{listed}}}')}"
        if not any(fitted.values()):
            advice = "widen model.grid, since no scoring.max_distance leaves any"
    return [
        f"{(is_off & counts).sum():,} of the {counts.sum():,} scored labels lie beyond the model's grid, "
        f"and lower its scores. To score only labels on the grid, {advice}"
    ]


def _fitted(distance: np.ndarray, is_off: np.ndarray, reach: float) -> float:
    """A range up to `reach` that holds some of a class's labels and none off the grid, or else 0."""
    nearest_off = distance[is_off].min(initial=reach)
    rounded = [math.floor(nearest_off * steps) / steps for steps in (1, 10)]
    return next((metres for metres in rounded if (distance < metres).any()), 0)
