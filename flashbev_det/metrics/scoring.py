"""The nuScenes detection scores on flat arrays. They equal the devkit's in every figure, ties included."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from flashbev_det.geometry.boxes import GroundTruth, WorldBoxes
from flashbev_det.geometry.frames import headings
from flashbev_det.metrics.matching import Matches, match_classes
from flashbev_det.metrics.protocol import PROTOCOL, Protocol, departures, protocol_for
from flashbev_det.settings.scoring import ScoringRules

ERRORS = ("trans_err", "scale_err", "orient_err", "vel_err", "attr_err")
UNDEFINED = {"traffic_cone": ("orient_err", "vel_err", "attr_err"), "barrier": ("vel_err", "attr_err")}
RECALLS = np.linspace(0, 1, 101)
FIRST_RECALL = round(100 * PROTOCOL.min_recall) + 1


def score_detections(
    detections: WorldBoxes, truth: GroundTruth, samples: np.ndarray, rules: ScoringRules | None = None
) -> dict[str, Any]:
    """The scores over `samples`: those of `summarise`, and the number of predicted `boxes`."""
    protocol = protocol_for(truth.classes.names, rules)
    scores = summarise(match_classes(detections, truth, samples, protocol), protocol, truth.classes.names)
    return {**scores, "boxes": len(detections)}


def summarise(matches: Iterable[Matches], protocol: Protocol, names: tuple[str, ...]) -> dict[str, Any]:
    """The devkit's summary, and beside it:

    - `label_counts`, each class's scored annotations;
    - `precision`, at 101 recalls for each class and matching distance;
    - `nd_score_known`, which is NDS without the `unknown_errors` that a class's labels cannot give;
    - `detection_notes`, for `build_report`.
    """
    start = time.perf_counter()
    counts, curves, aps, errors, lacking = {}, {}, {}, {}, {}
    for own in matches:
        name, count = own.name, len(own.wanted)
        precisions = {distance: _precision(match, count) for distance, match in own.by_distance.items()}
        counts[name], lacking[name] = count, _lacking(own)
        curves[name] = {distance: precision.tolist() for distance, precision in precisions.items()}
        aps[name] = {distance: float(average_precision(each)) for distance, each in precisions.items()}
        errors[name] = _mean_errors(name, own.ranked, own.wanted, own.by_distance[protocol.dist_th_tp])
        errors[name] |= dict.fromkeys(UNDEFINED.get(name, ()), np.nan)

    class_aps = {name: _mean(by_distance.values()) for name, by_distance in aps.items()}
    mean_ap = _mean(class_aps.values())
    mean_errors = {error: _mean(own[error] for own in errors.values()) for error in ERRORS}
    known, unknown = _known_errors(errors, lacking, counts)
    return {
        "label_aps": aps,
        "mean_dist_aps": class_aps,
        "mean_ap": mean_ap,
        "label_tp_errors": errors,
        "tp_errors": mean_errors,
        "tp_scores": {error: float(error_score(value)) for error, value in mean_errors.items()},
        "nd_score": float(detection_score(mean_ap, list(mean_errors.values()))),
        "eval_time": time.perf_counter() - start,
        "cfg": asdict(protocol) | {"dist_ths": list(protocol.dist_ths)},
        "nd_score_known": float(detection_score(mean_ap, known)),
        "unknown_errors": unknown,
        "label_counts": counts,
        "precision": curves,
        "detection_notes": departures(protocol, names),
    }


def average_precision(precision: np.ndarray) -> np.ndarray:
    """From the precision (..., 101) at `RECALLS`."""
    above = np.maximum(precision[..., FIRST_RECALL:] - PROTOCOL.min_precision, 0)
    return above.mean(-1) / (1 - PROTOCOL.min_precision)


def error_score(error: Any) -> np.ndarray:
    """From 0 to 1. An error that no class defines scores 0."""
    return np.fmax(0, 1 - np.asarray(error))


def detection_score(mean_ap: Any, errors: Any) -> np.ndarray:
    """NDS, from mAP (...) and the mean errors (E, ...)."""
    weight = PROTOCOL.mean_ap_weight
    return (weight * mean_ap + error_score(errors).sum(0)) / (weight + len(errors))


def _mean(values: Iterable[float]) -> float:
    """Of those that are not NaN."""
    defined = [value for value in values if not np.isnan(value)]
    return float(np.mean(defined)) if defined else np.nan


def _lacking(own: Matches) -> set[str]:
    """The errors that none of a class's annotations has the data for."""
    has_velocity = np.isfinite(own.wanted.cuboids.velocity[:, :2]).all(1)
    has = {"vel_err": has_velocity.any(), "attr_err": own.wanted.attribute.any()}
    return {error for error, is_there in has.items() if not is_there}


def _known_errors(
    errors: Mapping[str, Mapping[str, float]], lacking: Mapping[str, set[str]], counts: Mapping[str, int]
) -> tuple[list[float], dict[str, list[str]]]:
    """The mean of each error that exists, over the classes that have it; and the classes that lack one.

    A class without any annotation keeps its error of 1, as it keeps its AP of 0.
    """
    known, unknown = [], {}
    for error in ERRORS:
        defining = [name for name, own in errors.items() if not np.isnan(own[error])]
        without = [name for name in defining if counts[name] and error in lacking[name]]
        exists = any(error not in lacking[name] for name in defining)
        if exists:
            known.append(_mean(errors[name][error] for name in defining if name not in without))
        if without or (any(counts.values()) and not exists):
            unknown[error] = without
    return known, unknown


def _precision(match: np.ndarray, annotations: int) -> np.ndarray:
    if not (match >= 0).any():
        return np.zeros(len(RECALLS))
    hits = np.cumsum(match >= 0)
    return np.interp(RECALLS, hits / annotations, hits / np.arange(1, len(hits) + 1), right=0)


def _mean_errors(name: str, ranked: WorldBoxes, wanted: WorldBoxes, match: np.ndarray) -> dict[str, float]:
    """Each error's running mean, averaged over the recalls from 11% to the highest reached."""
    hit = match >= 0
    if not hit.any():
        return dict.fromkeys(ERRORS, 1.0)
    confidence = np.interp(RECALLS, np.cumsum(hit) / len(wanted), ranked.score, right=0)
    confidence = np.trim_zeros(confidence, "b")[FIRST_RECALL:]
    if not len(confidence):
        return dict.fromkeys(ERRORS, 1.0)
    found = ranked[hit]
    return {
        error: float(np.interp(confidence, found.score[::-1], _running_mean(values)[::-1]).mean())
        for error, values in zip(ERRORS, pair_errors(name, found, wanted[match[hit]]), strict=True)
    }


def pair_errors(name: str, found: WorldBoxes, labels: WorldBoxes) -> list[np.ndarray]:
    """The `ERRORS` of each matched pair, NaN where they are unknown."""
    a, b = labels.cuboids, found.cuboids
    common = np.minimum(a.size, b.size).prod(1)
    period = np.pi if name == "barrier" else 2 * np.pi
    return [
        np.linalg.norm(a.centre[:, :2] - b.centre[:, :2], axis=1),
        1 - common / (a.size.prod(1) + b.size.prod(1) - common),
        np.abs((headings(a.axes) - headings(b.axes) + period / 2) % period - period / 2),
        np.linalg.norm(a.velocity[:, :2] - b.velocity[:, :2], axis=1),
        np.where(labels.attribute == 0, np.nan, labels.attribute != found.attribute),
    ]


def _running_mean(values: np.ndarray) -> np.ndarray:
    """Skips NaN: 0 before the first known value, and 1 throughout if there is none."""
    known = np.cumsum(~np.isnan(values))
    return np.nancumsum(values) / np.maximum(known, 1) if known[-1] else np.ones(len(values))
