"""KITTI's AP at 40 recalls is computed by the rules of its C++ scorer.

That scorer matches every frame anew for each class, overlap, difficulty and score threshold. Here overlaps
are computed once, and the few pairs that overlap enough are matched for all frames and thresholds together.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypedDict

import numpy as np
from tabulate import tabulate

from flashbev_det.core.geometry.rows import Rows
from flashbev_det.evaluation.detection.kitti_files import DONT_CARE, LEAST_IOU, KittiObjects
from flashbev_det.evaluation.detection.overlap import box_ious


class Difficulty(NamedTuple):
    height: float  # The pixels that a label must exceed, and that a result must have.
    occlusion: int  # The most that a label may have.
    truncation: float  # The most that a label may have.


NEIGHBOURS = {"Car": "van", "Pedestrian": "person_sitting"}  # A result on such a label is not false.
DIFFICULTIES = {
    "easy": Difficulty(40, 0, 0.15),
    "moderate": Difficulty(25, 1, 0.3),
    "hard": Difficulty(25, 2, 0.5),
}
OVERLAPS = {"image": "image", "bev": "BEV", "3d": "3D"}  # With their names for people.

_RECALLS = 40
_BLOCK = 1 << 18  # The pairs of boxes to hold at once.


KittiTable = dict[str, dict[str, dict[str, float]]]  # AP by class, overlap and difficulty.


class KittiScores(TypedDict):
    """These are the keys that KITTI's rules add to `metrics.json`."""

    kitti: KittiTable
    kitti_label_counts: dict[str, dict[str, int]]  # The labels that count, by class and difficulty.
    boxes: int
    notes: list[str]


@dataclass(frozen=True)
class _OverlappingPairs(Rows):
    frame: np.ndarray  # (P,)
    label: np.ndarray  # (P,)
    result: np.ndarray  # (P,)
    iou: np.ndarray  # (P,)


def score_kitti(results: KittiObjects, labels: KittiObjects) -> KittiScores:
    """Score results against the labels of the same frames."""
    results = results[results.name != DONT_CARE]
    results = replace(results, score=np.nan_to_num(results.score, nan=1))  # Labels have no scores.
    regions = labels[labels.name == DONT_CARE]
    table = {}
    counts = {}
    for name in LEAST_IOU:
        own = labels[np.isin(labels.name, [name.lower(), NEIGHBOURS.get(name, "")])]
        wanted = {level: _is_wanted(own, name, limits) for level, limits in DIFFICULTIES.items()}
        counts[name] = {level: int(rows.sum()) for level, rows in wanted.items()}
        table[name] = _class_table(name, results, own, wanted, regions)
    return {
        "kitti": table,
        "kitti_label_counts": counts,
        "boxes": len(results),
        "notes": list(_notes(results, counts)),
    }


def format_kitti(table: KittiTable) -> str:
    """Lay out the table in percent, as KITTI publishes it."""
    rows = [
        [name, f"{OVERLAPS[overlap]} IoU {LEAST_IOU[name]}", *(100 * ap for ap in aps.values())]
        for name, own in table.items()
        for overlap, aps in own.items()
    ]
    return tabulate(rows, ["KITTI", "AP at 40 recalls, %", *DIFFICULTIES], floatfmt=".2f")


def heights(objects: KittiObjects) -> np.ndarray:
    """Return each object's height (M,) in the image."""
    return np.abs(objects.rectangle[:, 3] - objects.rectangle[:, 1])


def _is_wanted(labels: KittiObjects, name: str, limits: Difficulty) -> np.ndarray:
    is_clear = (labels.occlusion <= limits.occlusion) & (labels.truncation <= limits.truncation)
    return (labels.name == name.lower()) & is_clear & (heights(labels) > limits.height)


def _class_table(
    name: str,
    results: KittiObjects,
    labels: KittiObjects,
    wanted: dict[str, np.ndarray],
    regions: KittiObjects,
) -> dict[str, dict[str, float]]:
    # In KITTI's scorer, a result that is too low can take a label whatever its class.
    results = results[(results.name == name.lower()) | (heights(results) < DIFFICULTIES["easy"].height)]
    is_own = results.name == name.lower()
    covered = _is_covered(results, regions, LEAST_IOU[name])
    table: dict[str, dict[str, float]] = {}
    for overlap, pairs in _overlapping(labels, results, LEAST_IOU[name]).items():
        table[overlap] = {}
        for level, limits in DIFFICULTIES.items():
            is_low = heights(results) < limits.height
            counts = is_own & ~is_low
            thresholds = _thresholds(pairs[(is_own | is_low)[pairs.result]], results, counts, wanted[level])
            # A DontCare region has no 3D box, so it excuses a result only in the image.
            may_be_false = counts & ~covered if overlap == "image" else counts
            precision = _precision(
                pairs[counts[pairs.result]], results, may_be_false, wanted[level], thresholds
            )
            table[overlap][level] = float(np.maximum.accumulate(precision[::-1])[:-1].sum() / _RECALLS)
    return table


def _thresholds(
    pairs: _OverlappingPairs, results: KittiObjects, counts: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    """Choose up to 41 falling scores at evenly spaced recalls, where a label takes its best-scored result."""
    pairs = pairs[np.lexsort((pairs.result, -results.score[pairs.result], pairs.label))]
    hits = pairs[_matches(pairs, np.ones((len(results), 1), bool))[:, 0]]
    scores = np.sort(results.score[hits.result[wanted[hits.label] & counts[hits.result]]])[::-1]
    labels = int(wanted.sum())
    chosen = []
    recall = 0.0
    for found in range(1, len(scores) + 1):
        if found == len(scores) or (found + 1) / labels - recall >= recall - found / labels:
            chosen.append(found - 1)
            recall += 1 / _RECALLS
    return scores[chosen]


def _precision(
    pairs: _OverlappingPairs,
    results: KittiObjects,
    may_be_false: np.ndarray,
    wanted: np.ndarray,
    thresholds: np.ndarray,
) -> np.ndarray:
    """Return the precision at each threshold, where a label takes the result that overlaps it most."""
    pairs = pairs[np.lexsort((pairs.result, -pairs.iou, pairs.label))]
    is_kept = results.score[:, None] >= thresholds
    matches = _matches(pairs, is_kept)
    hits = matches[wanted[pairs.label]].sum(0)
    false = is_kept[may_be_false].sum(0) - matches[may_be_false[pairs.result]].sum(0)
    return hits / np.maximum(hits + false, 1)


def _matches(pairs: _OverlappingPairs, is_kept: np.ndarray) -> np.ndarray:
    """Say which pairs match (P, T), if each label in turn takes its first free result.

    Args:
        pairs: By frame, then by label, then by the label's preference.
        is_kept: (D, T): the results that take part, at each of T thresholds.
    """
    result_is_free = is_kept.copy()
    label_is_free = np.ones((pairs.label.max(initial=0) + 1, is_kept.shape[1]), bool)
    matches = np.zeros((len(pairs), is_kept.shape[1]), bool)
    # Frames share no box, so one step tries the next pair of every frame.
    _, rows, lengths = np.unique(pairs.frame, return_index=True, return_counts=True)
    ends = rows + lengths
    while len(rows):
        label = pairs.label[rows]
        result = pairs.result[rows]
        matches[rows] = taken = label_is_free[label] & result_is_free[result]
        label_is_free[label] &= ~taken
        result_is_free[result] &= ~taken
        goes_on = rows + 1 < ends
        rows = rows[goes_on] + 1
        ends = ends[goes_on]
    return matches


def _overlapping(labels: KittiObjects, results: KittiObjects, least: float) -> dict[str, _OverlappingPairs]:
    """Find the pairs whose IoU exceeds `least`, for each of `OVERLAPS`."""
    none = np.zeros(0, int)
    found = dict.fromkeys(OVERLAPS, _OverlappingPairs(none, none, none, none))
    for label, result in _pairs_by_frame(labels, results):
        a = labels.rectangle[label]
        b = results.rectangle[result]
        common = _common_area(a, b)
        image = np.divide(common, _area(a) + _area(b) - common, out=np.zeros(len(a)), where=common > 0)
        ious = image, *box_ious(labels.box[label], results.box[result])
        for overlap, iou in zip(OVERLAPS, ious, strict=True):
            found[overlap] += _OverlappingPairs(labels.frame[label], label, result, iou)[iou > least]
    return found


def _is_covered(results: KittiObjects, regions: KittiObjects, least: float) -> np.ndarray:
    """Say which results have more than the share `least` of their rectangle in one region."""
    covered = np.zeros(len(results), bool)
    for region, result in _pairs_by_frame(regions, results):
        own = results.rectangle[result]
        common = _common_area(regions.rectangle[region], own)
        covered[result[(common > 0) & (common > least * _area(own))]] = True
    return covered


def _pairs_by_frame(first: KittiObjects, second: KittiObjects) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the rows of every two objects that share a frame, a block at a time."""
    starts = np.searchsorted(second.frame, first.frame)
    counts = np.searchsorted(second.frame, first.frame, "right") - starts
    step = max(_BLOCK // counts.max(initial=1), 1)
    for start in range(0, len(first), step):
        own = counts[start : start + step]
        rows = start + np.arange(len(own)).repeat(own)
        yield rows, starts[rows] + np.arange(len(rows)) - (own.cumsum() - own).repeat(own)


def _area(rectangles: np.ndarray) -> np.ndarray:
    return (rectangles[:, 2] - rectangles[:, 0]) * (rectangles[:, 3] - rectangles[:, 1])


def _common_area(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    sides = (np.minimum(a[:, 2:], b[:, 2:]) - np.maximum(a[:, :2], b[:, :2])).clip(0)
    return sides[:, 0] * sides[:, 1]


def _notes(results: KittiObjects, counts: dict[str, dict[str, int]]) -> Iterator[str]:
    """Explain each figure that says nothing of a detector's quality."""
    found = set(results.name.tolist())
    if unfound := [name for name in LEAST_IOU if name.lower() not in found]:
        others = sorted(found - {name.lower() for name in LEAST_IOU})
        advice = f" The results' other classes are {', '.join(others[:10])}." if others else ""
        yield f"KITTI's AP is 0 for classes without results: {', '.join(unfound)}.{advice}"
    if len(results) and not (results.box[:, 3:6] > 0).all(1).any():
        yield "The results have no 3D boxes, so only the AP in the image means anything."
    if few := [name for name, own in counts.items() if min(own.values()) <= _RECALLS]:
        yield (
            f"KITTI's AP stays under 100% even for perfect boxes where a difficulty has {_RECALLS} labels "
            f"or fewer, as here for {', '.join(few)}."
        )
