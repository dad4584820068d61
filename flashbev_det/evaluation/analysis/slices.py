"""AP and errors are broken down by parts of the labels, and position errors by the line of sight.

Boxes are matched once, over all labels. A matched box belongs where its label does. A false box belongs
where its own distance, size or scene puts it. It has no true speed or visibility, so there the false
boxes are shared out as the class's labels are, which keeps a small part's AP comparable with a large
one's.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from flashbev_det.core.classes import MOVING_SPEED
from flashbev_det.core.geometry.boxes import WorldBoxes
from flashbev_det.data.tables.schema import Named, read_table
from flashbev_det.evaluation.analysis.run import Run, ap_of_ranks
from flashbev_det.evaluation.analysis.thresholds import ThresholdCurves
from flashbev_det.evaluation.detection.matching import FALSE, Matches
from flashbev_det.evaluation.detection.protocol import ego_distances
from flashbev_det.evaluation.detection.scoring import ERRORS, defined_mean, lacking_errors, mean_errors

_SIZES = (1, 2.5, 6)
_SPEEDS = (MOVING_SPEED, 2, 8)
_VISIBILITIES = (40, 60, 80)
_CONDITIONS = {
    "light": (r"\bnight", ("day", "night")),
    "weather": (r"(?<!\bno )\brain(y|ing)?\b", ("dry", "rain")),
}
_DOTS = 1200  # Of the plot of position errors.


class _DescribedScene(Named):
    description: str | None = None


@dataclass(frozen=True)
class Dimension:
    """A dimension is a way to divide the labels. Each function gives positions in `parts`."""

    parts: Sequence[str]
    of_labels: Callable[[Matches], np.ndarray]
    of_boxes: Callable[[WorldBoxes], np.ndarray] | None = None  # None if false boxes are shared out.


@dataclass(frozen=True)
class ClassSlice:
    labels: int
    ap: float
    errors: dict[str, float]


@dataclass(frozen=True)
class Slice:
    name: str
    labels: int
    mean_ap: float  # Over the classes that have labels here, like the errors.
    mean_ap_overall: float  # What those classes have on all their labels.
    errors: dict[str, float]
    classes: dict[str, ClassSlice]


def slices(run: Run, class_aps: dict[str, float]) -> dict[str, list[Slice]]:
    """Return the parts that have labels, for each dimension that the dataset has the facts for."""
    found = {}
    for name, dimension in _dimensions(run).items():
        by_class = {own.name: _class_slices(run, own, dimension) for own in run.classes}
        parts = [
            _slice(part, {each: own[part] for each, own in by_class.items() if part in own}, class_aps)
            for part in dimension.parts
        ]
        if any(part.labels and part.name != "unknown" for part in parts):
            found[name] = [part for part in parts if part.labels]
    return found


def distance_bands(farthest: float) -> tuple[list[str], list[float]]:
    """Name at most six bands of a round width that reach `farthest`, and give the metres between them."""
    step = next((step for step in (2, 5) if farthest <= 5 * step), 10 * math.ceil(farthest / 60))
    edges = np.arange(step, max(farthest, 2 * step), step).tolist()
    return _bands(edges, " m"), edges


def by_distance(run: Run) -> Dimension:
    """Divide the labels into bands, out to the farthest scored one."""
    farthest = max(ego_distances(own.wanted, run.truth).max(initial=1) for own in run.classes)
    names, edges = distance_bands(farthest)
    return _measured(names, lambda boxes: np.digitize(ego_distances(boxes, run.truth), edges))


def _dimensions(run: Run) -> dict[str, Dimension]:
    def visibility(own: Matches) -> np.ndarray:
        percent = run.split.annotations.visibility[own.rows]
        return np.where(percent < 0, len(_VISIBILITIES) + 1, np.digitize(percent, _VISIBILITIES, right=True))

    def speed(own: Matches) -> np.ndarray:
        speeds = np.linalg.norm(own.wanted.cuboids.velocity[:, :2], axis=1)
        return np.where(np.isnan(speeds), len(_SPEEDS) + 1, np.digitize(speeds, _SPEEDS))

    def size(boxes: WorldBoxes) -> np.ndarray:
        return np.digitize(np.maximum(*boxes.cuboids.size.T[:2]), _SIZES)

    return {
        "distance": by_distance(run),
        "visibility": Dimension([*_bands(_VISIBILITIES, "%"), "unknown"], visibility),
        "size": _measured(_bands(_SIZES, " m"), size),
        "speed": Dimension([*_bands(_SPEEDS, " m/s"), "unknown"], speed),
        **_conditions(run),
    }


def _conditions(run: Run) -> dict[str, Dimension]:
    """Return the dimensions of light and weather that the description of some covered scene mentions."""
    scenes = read_table(run.split.root / run.split.version, "scene", _DescribedScene, needed=False)

    def of_samples(parts: Sequence[str], part: np.ndarray) -> Dimension:
        return _measured(parts, lambda boxes: part[boxes.sample])

    found = {}
    for name, (words, parts) in _CONDITIONS.items():
        named = [scene.name for scene in scenes if re.search(words, scene.description or "", re.IGNORECASE)]
        holds = np.isin(run.split.keyframes.scene, np.array(named, dtype=str))
        if holds[run.samples].any():
            found[name] = of_samples(parts, holds.astype(int))
    return found


def _measured(parts: Sequence[str], of_boxes: Callable[[WorldBoxes], np.ndarray]) -> Dimension:
    return Dimension(parts, lambda own: of_boxes(own.wanted), of_boxes)


def _bands(edges: Sequence[float], unit: str) -> list[str]:
    between = [f"{low:g} to {high:g}{unit}" for low, high in pairwise(edges)]
    return [f"under {edges[0]:g}{unit}", *between, f"over {edges[-1]:g}{unit}"]


def _class_slices(run: Run, own: Matches, dimension: Dimension) -> dict[str, ClassSlice]:
    of_label = dimension.of_labels(own)
    found = {}
    of_box = dimension.of_boxes(own.ranked) if dimension.of_boxes else None
    hits = {distance: np.flatnonzero(match >= 0) for distance, match in own.by_distance.items()}
    false = {distance: np.flatnonzero(match == FALSE) for distance, match in own.by_distance.items()}
    parts, counts = np.unique(of_label, return_counts=True)
    for part, labels in zip(parts.tolist(), counts.tolist(), strict=True):
        inside = None if of_box is None else np.flatnonzero(of_box == part)
        aps = []
        errors = {}
        share = labels / len(of_label) if inside is None else 1
        for distance, match in own.by_distance.items():
            matched = match[hits[distance]]
            is_ours = of_label[matched] == part
            own_hits = hits[distance][is_ours]
            own_false = false[distance] if inside is None else inside[match[inside] == FALSE]
            aps.append(ap_of_ranks(own_hits, own_false, labels, share))
            if distance == run.protocol.dist_th_tp:
                ranks = _telling_ranks(own_hits, own_false)
                is_hit = match[ranks] >= 0
                pairs = run.errors[own.name][:, is_ours]
                errors = mean_errors(own, is_hit, own.ranked.score[ranks], pairs, labels)
                errors |= dict.fromkeys(lacking_errors(own.wanted[of_label == part]), np.nan)
        found[dimension.parts[part]] = ClassSlice(labels, float(np.mean(aps)), errors)
    return found


def _telling_ranks(hits: np.ndarray, false: np.ndarray) -> np.ndarray:
    """Keep the hits, and of each run of false boxes the last. The errors do not depend on the others."""
    last = np.append(np.searchsorted(false, hits), len(false)) - 1
    return np.union1d(hits, false[last[last >= 0]])


def _slice(name: str, classes: dict[str, ClassSlice], class_aps: dict[str, float]) -> Slice:
    parts = classes.values()
    errors = {error: defined_mean(part.errors[error] for part in parts) for error in ERRORS}
    here = defined_mean(part.ap for part in parts)
    overall = defined_mean(map(class_aps.__getitem__, classes))
    return Slice(name, sum(part.labels for part in parts), here, overall, errors, classes)


@dataclass(frozen=True)
class Offsets:
    """Offsets lead from label to box, in metres. Along is away from the vehicle, and across to its left."""

    pairs: int
    # The means of the absolute values.
    along: float
    across: float
    # The means of the signed values.
    along_bias: float
    across_bias: float


@dataclass(frozen=True)
class Position:
    overall: Offsets
    classes: dict[str, Offsets]
    distance: dict[str, Offsets]


def position(run: Run, thresholds: ThresholdCurves) -> tuple[Position, np.ndarray]:
    """Measure the offsets of the boxes above their best thresholds, and choose some (N, 2) to plot.

    It takes the largest matching distance, since a smaller one would hide the largest errors.
    """
    dimension = by_distance(run)
    by_class = {}
    bands = []
    for own in run.classes:
        match = own.by_distance[max(run.protocol.dist_ths)]
        # A class may have no threshold only because all its boxes are too far off, so then all count.
        threshold = thresholds.classes[own.name].best.threshold
        used = (match >= 0) & (own.ranked.score >= (-np.inf if threshold is None else threshold))
        centre = own.wanted.cuboids.centre[match[used], :2]
        x, y = (centre - run.truth.global_from_ego[own.ranked.sample[used], :2, 3]).T
        dx, dy = (own.ranked.cuboids.centre[used, :2] - centre).T
        cos = np.cos(np.arctan2(y, x))
        sin = np.sin(np.arctan2(y, x))
        by_class[own.name] = np.column_stack([dx * cos + dy * sin, dy * cos - dx * sin])
        bands.append(dimension.of_labels(own)[match[used]])
    every = np.concatenate(list(by_class.values()))
    band = np.concatenate(bands)
    classes = {name: _offsets(own) for name, own in by_class.items() if len(own)}
    distance = {dimension.parts[part]: _offsets(every[band == part]) for part in np.unique(band)}
    return Position(_offsets(every), classes, distance), every[:: 1 + len(every) // _DOTS]


def _offsets(offsets: np.ndarray) -> Offsets:
    if not len(offsets):
        return Offsets(0, np.nan, np.nan, np.nan, np.nan)
    return Offsets(len(offsets), *np.abs(offsets).mean(0).tolist(), *offsets.mean(0).tolist())
