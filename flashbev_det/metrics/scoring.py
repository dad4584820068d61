"""The nuScenes detection protocol on flat arrays. It equals the devkit in every figure, ties included."""

import copy
import time
import warnings
from typing import Any

import numpy as np
from nuscenes.eval.common.config import config_factory
from nuscenes.eval.detection.data_classes import DetectionMetrics
from scipy.spatial import KDTree

from flashbev_det.errors import UserError
from flashbev_det.geometry.boxes import GroundTruth, WorldBoxes
from flashbev_det.geometry.frames import headings

PROTOCOL = config_factory("detection_cvpr_2019")
ERRORS = ("trans_err", "scale_err", "orient_err", "vel_err", "attr_err")

_UNDEFINED = {"traffic_cone": ("orient_err", "vel_err", "attr_err"), "barrier": ("vel_err", "attr_err")}
_OTHER_RANGE = 50  # Metres, for a class that nuScenes lacks.
_RECALLS = np.linspace(0, 1, 101)
_FIRST_RECALL = round(100 * PROTOCOL.min_recall) + 1


def score_detections(detections: WorldBoxes, truth: GroundTruth, samples: np.ndarray) -> dict[str, Any]:
    """The devkit's summary over `samples`. It also has the number of predicted `boxes`, each class's scored
    annotations (`label_counts`), and each class's `precision` at 101 recalls for each matching distance.

    Of two detections with one score, the later is matched first.
    """
    start = time.perf_counter()
    names, protocol = truth.classes.names, copy.copy(PROTOCOL)
    ranges = PROTOCOL.class_range | {name: _OTHER_RANGE for name in names if name not in PROTOCOL.class_range}
    protocol.class_range = {name: reach for name, reach in ranges.items() if name in names}
    protocol.class_names = list(protocol.class_range)
    reach = np.array([ranges[name] for name in names])
    labels, found = [_scored(boxes, truth, samples, reach) for boxes in (truth.boxes, detections)]
    metrics, counts = DetectionMetrics(protocol), {}
    curves: dict[str, dict[float, list[float]]] = {}
    for name in protocol.class_names:
        wanted = truth.boxes[labels & (truth.boxes.label == names.index(name))]
        own = np.flatnonzero(found & (detections.label == names.index(name)))
        ranked = detections[own[np.argsort(detections.score[own], kind="stable")[::-1]]]
        counts[name] = len(wanted)
        pairs = _near_pairs(ranked, wanted, max(PROTOCOL.dist_ths))
        for threshold in PROTOCOL.dist_ths:
            match = _match(*pairs, threshold, len(ranked))
            precision = curves.setdefault(name, {})[threshold] = _precision(match, len(wanted))
            metrics.add_label_ap(name, threshold, _average_precision(precision))
            if threshold == PROTOCOL.dist_th_tp:
                _check_matched(name, ranked[match >= 0], truth.tokens)
                for error, value in _mean_errors(name, ranked, wanted, match).items():
                    metrics.add_label_tp(name, error, np.nan if error in _UNDEFINED.get(name, ()) else value)
    metrics.add_runtime(time.perf_counter() - start)
    with warnings.catch_warnings():  # An error may be undefined for every one of a user's classes.
        warnings.simplefilter("ignore", RuntimeWarning)
        return {**metrics.serialize(), "boxes": len(detections), "label_counts": counts, "precision": curves}


def _scored(boxes: WorldBoxes, truth: GroundTruth, samples: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """Which are of a class, within its `reach`, not known to be without points, and not cycles in a rack."""
    centre = boxes.cuboids.centre
    offset = centre[:, :2] - truth.global_from_ego[boxes.sample, :2, 3]
    keep = (boxes.label >= 0) & (np.linalg.norm(offset, axis=1) < reach[boxes.label]) & (boxes.points != 0)
    keep &= np.isin(boxes.sample, samples)

    racks = truth.boxes[truth.is_rack]
    cycles = np.flatnonzero(keep & np.isin(truth.classes.names, ["bicycle", "motorcycle"])[boxes.label])
    cycles = cycles[np.argsort(boxes.sample[cycles])]
    starts = np.searchsorted(boxes.sample[cycles], np.arange(len(truth.tokens) + 1))
    for rack, sample in enumerate(racks.sample.tolist()):
        rows = cycles[starts[sample] : starts[sample + 1]]
        keep[rows] &= ~racks.cuboids[rack : rack + 1].contain(centre[rows])[0]
    return keep


def _near_pairs(
    ranked: WorldBoxes, wanted: WorldBoxes, reach: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Detections, annotations and distances of the pairs within `reach`, in the order that they are tried."""
    # A third coordinate keeps the samples apart, so that one search serves all.
    found, labels = (
        KDTree(np.column_stack([boxes.cuboids.centre[:, :2], boxes.sample * 4 * reach]), balanced_tree=False)
        for boxes in (ranked, wanted)
    )
    pairs = found.sparse_distance_matrix(labels, 1.01 * reach, output_type="ndarray")
    detection, annotation = pairs["i"], pairs["j"]
    distance = np.linalg.norm(found.data[detection, :2] - labels.data[annotation, :2], axis=1)
    order = np.lexsort((annotation, distance, detection))
    return detection[order], annotation[order], distance[order]


def _match(
    detection: np.ndarray, annotation: np.ndarray, distance: np.ndarray, threshold: float, detections: int
) -> np.ndarray:
    """In turn, each detection takes the nearest free annotation under `threshold`, or -1."""
    near = distance < threshold
    match, taken = [-1] * detections, set()
    for found, label in zip(detection[near].tolist(), annotation[near].tolist(), strict=True):
        if match[found] < 0 and label not in taken:
            match[found] = label
            taken.add(label)
    return np.array(match, dtype=int)


def _check_matched(name: str, found: WorldBoxes, tokens: np.ndarray) -> None:
    """As in the devkit, a box that matches nothing counts as false, whatever its size and rotation."""
    faults = {
        "a size that is not positive": (found.cuboids.size <= 0).any(1),
        "a rotation of zero length": np.isnan(found.cuboids.axes[:, 0, 0]),
    }
    for fault, has in faults.items():
        if has.any():
            token = tokens[found.sample[has.argmax()]]
            raise UserError(f"a {name} of sample {token} matches an annotation, but has {fault}")


def _precision(match: np.ndarray, annotations: int) -> list[float]:
    if not (match >= 0).any():
        return [0.0] * len(_RECALLS)
    hits = np.cumsum(match >= 0)
    return np.interp(_RECALLS, hits / annotations, hits / np.arange(1, len(hits) + 1), right=0).tolist()


def _average_precision(precision: list[float]) -> float:
    above = np.maximum(np.array(precision)[_FIRST_RECALL:] - PROTOCOL.min_precision, 0)
    return float(above.mean()) / (1 - PROTOCOL.min_precision)


def _mean_errors(name: str, ranked: WorldBoxes, wanted: WorldBoxes, match: np.ndarray) -> dict[str, float]:
    """Each error's running mean, averaged over the recalls from 11% to the highest reached."""
    hit = match >= 0
    if not hit.any():
        return dict.fromkeys(ERRORS, 1.0)
    confidence = np.interp(_RECALLS, np.cumsum(hit) / len(wanted), ranked.score, right=0)
    confidence = np.trim_zeros(confidence, "b")[_FIRST_RECALL:]
    if not len(confidence):
        return dict.fromkeys(ERRORS, 1.0)
    found = ranked[hit]
    return {
        error: float(np.interp(confidence, found.score[::-1], _running_mean(values)[::-1]).mean())
        for error, values in zip(ERRORS, _pair_errors(name, found, wanted[match[hit]]), strict=True)
    }


def _pair_errors(name: str, found: WorldBoxes, labels: WorldBoxes) -> list[np.ndarray]:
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
