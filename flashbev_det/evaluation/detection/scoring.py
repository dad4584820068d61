"""The nuScenes detection scores and AP by overlap are computed here, on flat arrays.

On nuScenes the former equal the devkit's in every figure, ties included.
"""

import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import TypedDict, cast

import numpy as np
from numpy.typing import ArrayLike

from flashbev_det.core.geometry.boxes import GroundTruth, WorldBoxes
from flashbev_det.core.geometry.frames import headings
from flashbev_det.evaluation.detection.matching import IGNORED, Matches, match_classes
from flashbev_det.evaluation.detection.protocol import (
    PROTOCOL,
    Protocol,
    departures,
    iou_thresholds,
    protocol_for,
)
from flashbev_det.evaluation.detection.range_notes import unscored_labels
from flashbev_det.settings.scoring import ScoringRules

ERRORS = ("trans_err", "scale_err", "orient_err", "vel_err", "attr_err")
UNDEFINED = {"traffic_cone": ("orient_err", "vel_err", "attr_err"), "barrier": ("vel_err", "attr_err")}
RECALLS = np.linspace(0, 1, 101)
FIRST_RECALL = round(100 * PROTOCOL.min_recall) + 1

_OVERLAP_RECALLS = np.arange(1, 41) / 40


class ProtocolSummary(TypedDict):
    """These are the fields of a `Protocol`, as `metrics.json` has them."""

    class_range: dict[str, float]
    dist_fcn: str
    dist_ths: list[float]
    dist_th_tp: float
    min_recall: float
    min_precision: float
    max_boxes_per_sample: int
    mean_ap_weight: int


class _OptionalScores(TypedDict, total=False):
    # With AP by overlap: three by class, and two means.
    iou_thresholds: dict[str, float]
    ap_bev: dict[str, float]
    ap_3d: dict[str, float]
    mean_ap_bev: float
    mean_ap_3d: float
    # On imported data.
    imported: bool
    weighted_ap: float
    # From `score_detections`.
    boxes: int


class DetectionScores(_OptionalScores):
    """The keys up to `cfg` are those of the devkit's summary. docs/evaluation.md describes them all."""

    label_aps: dict[str, dict[float, float]]  # By class and matching distance.
    mean_dist_aps: dict[str, float]
    mean_ap: float
    label_tp_errors: dict[str, dict[str, float]]  # By class and error.
    tp_errors: dict[str, float]
    tp_scores: dict[str, float]
    nd_score: float
    eval_time: float
    cfg: ProtocolSummary
    nd_score_known: float  # NDS without the `unknown_errors`.
    unknown_errors: dict[str, list[str]]  # Each error that labels lack, with the classes that count it as 1.
    label_counts: dict[str, int]  # Each class's scored annotations.
    precision: dict[str, dict[float, list[float]]]  # At `RECALLS`, by class and matching distance.
    detection_notes: list[str]  # For `build_report`.


def score_detections(
    detections: WorldBoxes, truth: GroundTruth, samples: np.ndarray, rules: ScoringRules | None = None
) -> DetectionScores:
    """Match the detections in `samples` to their labels, and score them."""
    protocol = protocol_for(truth.classes.names, rules, truth)
    least_iou = iou_thresholds(truth.classes.names, rules, truth.imported)
    matches = match_classes(detections, truth, samples, protocol, least_iou)
    scores = summarise(matches, truth, samples, protocol, least_iou)
    scores["boxes"] = len(detections)
    return scores


def summarise(
    matches: Iterable[Matches],
    truth: GroundTruth,
    samples: np.ndarray,
    protocol: Protocol,
    least_iou: Mapping[str, float],
) -> DetectionScores:
    """Compute the scores from each class's matches."""
    start = time.perf_counter()
    counts = {}
    curves = {}
    aps = {}
    errors = {}
    lacking = {}
    overlap_aps: dict[str, dict[str, float]] = {}
    for own in matches:
        name = own.name
        count = len(own.wanted)
        precisions = {distance: _precision(match, count) for distance, match in own.by_distance.items()}
        counts[name] = count
        lacking[name] = lacking_errors(own.wanted)
        curves[name] = {distance: precision.tolist() for distance, precision in precisions.items()}
        aps[name] = {
            distance: np.nan if own.is_left_out else float(average_precision(precision))
            for distance, precision in precisions.items()
        }
        for overlap, match in own.by_overlap.items():
            ap = np.nan if own.is_left_out else _overlap_ap(match, count)
            overlap_aps.setdefault(overlap, {})[name] = ap
        match = own.by_distance[protocol.dist_th_tp]
        counted = match != IGNORED
        pairs = pair_errors(own, protocol.dist_th_tp)
        errors[name] = mean_errors(own, match[counted] >= 0, own.ranked.score[counted], pairs, count)

    class_aps = {name: defined_mean(by_distance.values()) for name, by_distance in aps.items()}
    mean_ap = defined_mean(class_aps.values())
    overall = {error: defined_mean(own[error] for own in errors.values()) for error in ERRORS}
    known, unknown = _known_errors(errors, lacking, counts)
    scores: DetectionScores = {
        "label_aps": aps,
        "mean_dist_aps": class_aps,
        "mean_ap": mean_ap,
        "label_tp_errors": errors,
        "tp_errors": overall,
        "tp_scores": {error: float(error_score(value)) for error, value in overall.items()},
        "nd_score": float(detection_score(mean_ap, known if truth.imported else list(overall.values()))),
        "eval_time": time.perf_counter() - start,
        "cfg": cast(ProtocolSummary, asdict(protocol) | {"dist_ths": list(protocol.dist_ths)}),
        "nd_score_known": float(detection_score(mean_ap, known)),
        "unknown_errors": unknown,
        "label_counts": counts,
        "precision": curves,
        "detection_notes": departures(protocol, truth.classes.names),
    }
    if least_iou:
        scores["ap_bev"] = overlap_aps["bev"]
        scores["mean_ap_bev"] = defined_mean(overlap_aps["bev"].values())
        scores["ap_3d"] = overlap_aps["3d"]
        scores["mean_ap_3d"] = defined_mean(overlap_aps["3d"].values())
        scores["iou_thresholds"] = {name: least_iou[name] for name in counts}
    if truth.imported:
        scores["imported"] = True
        scores["weighted_ap"] = _weighted([class_aps, *overlap_aps.values()], counts)
        scores["detection_notes"] += unscored_labels(truth, samples, protocol.class_range)
    return scores


def class_errors(scores: DetectionScores, name: str) -> dict[str, float]:
    """Return a class's errors to show, with NaN for one that the labels lack, which nuScenes counts as 1."""
    errors = dict(scores["label_tp_errors"][name])
    for error, lacking in scores["unknown_errors"].items():
        if name in lacking or not scores["label_counts"][name]:
            errors[error] = np.nan
    return errors


def overall_errors(scores: DetectionScores) -> dict[str, float]:
    """Return the mean errors to show. One that some labels lack is over the classes that have it."""
    by_class = [class_errors(scores, name) for name in scores["label_counts"]]
    known = {error: defined_mean(own[error] for own in by_class) for error in scores["unknown_errors"]}
    return scores["tp_errors"] | known


def undefined_errors(own: Matches) -> set[str]:
    """Name the errors that a class does not have. On imported data, so are those that its labels lack."""
    if own.is_left_out:
        return set(ERRORS)
    return set(UNDEFINED.get(own.name, ())) | (lacking_errors(own.wanted) if own.imported else set())


def _overlap_ap(match: np.ndarray, annotations: int) -> float:
    """Return the mean, over 40 recalls, of the best precision at that recall or a higher one."""
    ranks = 1 + np.flatnonzero(match[match != IGNORED] >= 0)
    hits = np.arange(1, len(ranks) + 1)
    best = np.maximum.accumulate((hits / ranks)[::-1])[::-1]
    return float(np.append(best, 0)[np.searchsorted(hits / annotations, _OVERLAP_RECALLS)].mean())


def _weighted(kinds: list[dict[str, float]], counts: Mapping[str, int]) -> float:
    """Average each class's APs, and then the classes by their numbers of labels."""
    total = sum(count * np.mean([aps[name] for aps in kinds]) for name, count in counts.items() if count)
    return float(total / max(sum(counts.values()), 1))


def average_precision(precision: np.ndarray) -> np.ndarray:
    """Return AP (...) from the precision (..., 101) at `RECALLS`."""
    above = np.maximum(precision[..., FIRST_RECALL:] - PROTOCOL.min_precision, 0)
    return above.mean(-1) / (1 - PROTOCOL.min_precision)


def error_score(error: ArrayLike) -> np.ndarray:
    """Turn an error into a score from 0 to 1. An error that no class defines scores 0."""
    return np.fmax(0, 1 - np.asarray(error))


def detection_score(mean_ap: float | np.ndarray, errors: list[float] | np.ndarray) -> np.ndarray:
    """Return NDS from mAP (...) and the mean errors (E, ...)."""
    weight = PROTOCOL.mean_ap_weight
    return (weight * mean_ap + error_score(errors).sum(0)) / (weight + len(errors))


def defined_mean(values: Iterable[float]) -> float:
    """Average the values that are not NaN."""
    defined = [value for value in values if not np.isnan(value)]
    return float(np.mean(defined)) if defined else np.nan


def lacking_errors(labels: WorldBoxes) -> set[str]:
    """Name the errors that none of the labels has the data for."""
    has_velocity = np.isfinite(labels.cuboids.velocity[:, :2]).all(1)
    has = {"vel_err": has_velocity.any(), "attr_err": labels.attribute.any()}
    return {error for error, is_there in has.items() if not is_there}


def _known_errors(
    errors: Mapping[str, Mapping[str, float]], lacking: Mapping[str, set[str]], counts: Mapping[str, int]
) -> tuple[list[float], dict[str, list[str]]]:
    """Return each error's mean over the classes that have it, and the classes that lack each.

    A class without any annotation keeps its error of 1, as it keeps its AP of 0.
    """
    known = []
    unknown = {}
    for error in ERRORS:
        defining = [name for name, own in errors.items() if not np.isnan(own[error])]
        without = [name for name in defining if counts[name] and error in lacking[name]]
        exists = any(error not in lacking[name] for name in defining)
        if exists:
            known.append(defined_mean(errors[name][error] for name in defining if name not in without))
        if without or (any(counts.values()) and not exists):
            unknown[error] = without
    return known, unknown


def _precision(match: np.ndarray, annotations: int) -> np.ndarray:
    """Interpolate the precision at `RECALLS`, as the devkit does."""
    if not (match >= 0).any():
        return np.zeros(len(RECALLS))
    hits = np.cumsum(match[match != IGNORED] >= 0)
    return np.interp(RECALLS, hits / annotations, hits / np.arange(1, len(hits) + 1), right=0)


def mean_errors(
    own: Matches, hit: np.ndarray, score: np.ndarray, errors: np.ndarray, annotations: int
) -> dict[str, float]:
    """Average each error's running mean over the recalls from 11% to the highest reached.

    Args:
        hit: (D,): which of a class's ranked detections match. `score` is (D,) too.
        errors: (5, K): the `pair_errors` of those K.
    """
    means = dict.fromkeys(ERRORS, 1.0)
    if hit.any():
        confidence = np.interp(RECALLS, np.cumsum(hit) / annotations, score, right=0)
        confidence = np.trim_zeros(confidence, "b")[FIRST_RECALL:]
        rising = score[hit][::-1]
        for error, values in zip(ERRORS, errors, strict=True):
            if len(confidence):
                means[error] = float(np.interp(confidence, rising, _running_mean(values)[::-1]).mean())
    return means | dict.fromkeys(undefined_errors(own), np.nan)


def pair_errors(own: Matches, distance: float) -> np.ndarray:
    """Return the `ERRORS` (5, K) of the pairs that match within `distance`, with NaN for an unknown one."""
    match = own.by_distance[distance]
    found = own.ranked[match >= 0]
    labels = own.wanted[match[match >= 0]]
    a = labels.cuboids
    b = found.cuboids
    common = np.minimum(a.size, b.size).prod(1)
    period = np.pi if own.name == "barrier" else 2 * np.pi
    errors = [
        np.linalg.norm(a.centre[:, :2] - b.centre[:, :2], axis=1),
        1 - common / (a.size.prod(1) + b.size.prod(1) - common),
        np.abs((headings(a.axes) - headings(b.axes) + period / 2) % period - period / 2),
        np.linalg.norm(a.velocity[:, :2] - b.velocity[:, :2], axis=1),
        np.where(labels.attribute == 0, np.nan, labels.attribute != found.attribute),
    ]
    return np.array(errors)


def _running_mean(values: np.ndarray) -> np.ndarray:
    """Average the known values so far. That gives 0 before the first, and 1 throughout if none is known."""
    known = np.cumsum(~np.isnan(values))
    return np.nancumsum(values) / np.maximum(known, 1) if known[-1] else np.ones(len(values))
