"""Position errors along and across the line of sight, which tell a fault in depth from one in bearing."""

from dataclasses import dataclass

import numpy as np

from flashbev_det.analysis.run import Run
from flashbev_det.analysis.slices import by_distance
from flashbev_det.analysis.thresholds import Thresholds

_DOTS = 1200  # Of the plot.


@dataclass(frozen=True)
class Offsets:
    """In metres, from label to box. Along is positive away from the vehicle, and across to its left."""

    pairs: int
    along: float  # The mean of the absolute values, and so is the next.
    across: float
    along_bias: float  # The mean of the signed values, and so is the next.
    across_bias: float


@dataclass(frozen=True)
class Position:
    overall: Offsets
    classes: dict[str, Offsets]
    distance: dict[str, Offsets]


def position(run: Run, thresholds: Thresholds) -> tuple[Position, np.ndarray]:
    """Of the boxes above their best thresholds, with evenly chosen (along, across) pairs (N, 2) to plot.

    It takes the largest matching distance, since a smaller one would hide the largest errors.
    """
    dimension, by_class, bands = by_distance(run), {}, []
    for own in run.classes:
        match = own.by_distance[max(run.protocol.dist_ths)]
        # A class may have no threshold only because all its boxes are too far off, so then all count.
        threshold = thresholds.classes[own.name].best.threshold
        used = (match >= 0) & (own.ranked.score >= (-np.inf if threshold is None else threshold))
        centre = own.wanted.cuboids.centre[match[used], :2]
        x, y = (centre - run.truth.global_from_ego[own.ranked.sample[used], :2, 3]).T
        dx, dy = (own.ranked.cuboids.centre[used, :2] - centre).T
        cos, sin = np.cos(np.arctan2(y, x)), np.sin(np.arctan2(y, x))
        by_class[own.name] = np.column_stack([dx * cos + dy * sin, dy * cos - dx * sin])
        bands.append(dimension.of_labels(own)[match[used]])
    every, band = np.concatenate(list(by_class.values())), np.concatenate(bands)
    classes = {name: _offsets(own) for name, own in by_class.items() if len(own)}
    distance = {dimension.parts[part]: _offsets(every[band == part]) for part in np.unique(band)}
    return Position(_offsets(every), classes, distance), every[:: 1 + len(every) // _DOTS]


def _offsets(offsets: np.ndarray) -> Offsets:
    if not len(offsets):
        return Offsets(0, np.nan, np.nan, np.nan, np.nan)
    return Offsets(len(offsets), *np.abs(offsets).mean(0).tolist(), *offsets.mean(0).tolist())
