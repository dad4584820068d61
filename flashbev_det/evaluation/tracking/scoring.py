"""A tracking submission is scored for each class, and then over all classes."""

import time
from dataclasses import asdict, dataclass, replace

import numpy as np

from flashbev_det.core.errors import require
from flashbev_det.core.geometry.boxes import GroundTruth, WorldBoxes
from flashbev_det.evaluation.detection.matching import IGNORED, match_classes, scored
from flashbev_det.evaluation.detection.protocol import Protocol, label_ranges
from flashbev_det.evaluation.detection.report import Report
from flashbev_det.evaluation.submission import Submission
from flashbev_det.evaluation.tracking.matching import (
    Matcher,
    TrackMatches,
    TrackPoints,
    numbered,
    with_mean_scores,
    without_gaps,
)
from flashbev_det.evaluation.tracking.protocol import COUNTS, FIGURES, RECALLS, TrackingProtocol

_KEYFRAME_SECONDS = 0.5  # Of nuScenes. The devkit counts each frame as that, whatever its timestamp.
_MAP_METRES = 10_000  # No coordinate of nuScenes comes near this.


@dataclass(frozen=True)
class Timeline:
    """Tracks need these beside a `GroundTruth`, whose samples are in order of scene and time."""

    scene: np.ndarray  # (S,) names
    timestamp: np.ndarray  # (S,) microseconds
    instance: np.ndarray  # (M,): each annotation's object


def score_tracks(
    submission: Submission, truth: GroundTruth, timeline: Timeline, protocol: TrackingProtocol
) -> Report:
    """Return the devkit's summary over the submission's samples, and the number of predicted `boxes`."""
    assert submission.identities is not None
    start = time.perf_counter()
    samples = np.sort(submission.samples)
    names = truth.classes.names
    _, first, scene = np.unique(timeline.scene[samples], return_index=True, return_inverse=True)
    step = np.arange(len(samples)) - first[scene]
    timestamps = timeline.timestamp[samples]
    ranges = label_ranges(protocol.class_range, names)
    as_devkit = _suits_the_devkit(truth, timeline)
    if as_devkit:
        seconds = np.full(len(samples), _KEYFRAME_SECONDS)
    else:
        seconds = _durations(scene, timestamps)
        longest = float(np.bincount(scene, seconds).max())
        protocol = replace(protocol, metric_worst=protocol.metric_worst | {"tid": longest, "lgd": longest})

    def points(boxes: WorldBoxes, identities: np.ndarray, counts: np.ndarray) -> TrackPoints:
        rows = np.flatnonzero(counts)
        rows = rows[np.argsort(boxes.sample[rows], kind="stable")]
        frame = np.searchsorted(samples, boxes.sample[rows])
        track = numbered(scene[frame], identities[rows])
        return TrackPoints(frame, track, boxes.label[rows], boxes.cuboids.centre[rows, :2], boxes.score[rows])

    def filled(own: TrackPoints) -> TrackPoints:
        """Fill the tracks' gaps. On imported data, that leaves out what lies outside the scored area."""
        whole = without_gaps(own, timestamps, as_devkit=as_devkit)
        if not truth.imported:
            return whole
        is_own = np.isin(whole.track * len(samples) + whole.frame, own.track * len(samples) + own.frame)
        sample = samples[whole.frame]
        ego = truth.global_from_ego[sample, :3, 3]
        is_near = np.linalg.norm(whole.centre - ego[:, :2], axis=1) < ranges[whole.label]
        return whole[
            is_own | (is_near & truth.is_labelled(sample, np.column_stack([whole.centre, ego[:, 2]])))
        ]

    wanted = points(truth.boxes, timeline.instance, scored(truth.boxes, truth, samples, ranges))
    _check_once(wanted, truth.tokens[samples])
    wanted = filled(wanted)
    if truth.imported:
        counts = _not_ignored(submission.boxes, truth, samples, protocol)
    else:
        counts = scored(submission.boxes, truth, samples, ranges)
    found = filled(with_mean_scores(points(submission.boxes, submission.identities, counts)))
    by_class = {}
    for name in protocol.tracking_names:
        own_wanted, own_found = (each[each.label == names.index(name)] for each in (wanted, found))
        by_class[name] = class_figures(own_wanted, own_found, step, seconds, protocol, as_devkit=as_devkit)
    table = {figure: {name: float(own[figure]) for name, own in by_class.items()} for figure in FIGURES}
    return {
        "label_metrics": table,
        "eval_time": time.perf_counter() - start,
        "cfg": asdict(protocol),
        **{figure: _overall(figure, list(values.values())) for figure, values in table.items()},
        "boxes": len(submission.boxes),
    }


def class_figures(
    wanted: TrackPoints,
    found: TrackPoints,
    step: np.ndarray,
    seconds: np.ndarray,
    protocol: TrackingProtocol,
    *,
    as_devkit: bool,
) -> dict[str, float]:
    """Return a class's figures. AMOTA and AMOTP are means over `RECALLS`; the rest is at the best MOTA.

    Args:
        step: (F,) each frame's position in its scene.
        seconds: (F,) how long each frame lasts.
        as_devkit: As for `Matcher`.
    """
    if not len(wanted):
        return dict.fromkeys(FIGURES, np.nan)
    match_distance = protocol.dist_th_tp
    matcher = Matcher(wanted, found, step, match_distance, as_devkit=as_devkit)
    thresholds, repeats = np.unique(_thresholds(matcher, found, len(wanted)), return_counts=True)
    if not len(thresholds):
        known = {"gt": len(wanted), "fn": len(wanted), "ml": len(np.unique(wanted.track))}
        return protocol.metric_worst | known | dict.fromkeys(("fp", "ids", "frag"), np.nan)

    matches = matcher.match(thresholds)
    curves = _curves(matches, wanted)
    best = curves["mota"].argmax()
    unreached = len(RECALLS) - repeats.sum()
    return {
        "amota": repeats @ curves["motar"] / len(RECALLS),
        "amotp": (repeats @ curves["motp"] + unreached * match_distance) / len(RECALLS),
        "gt": len(wanted),
        **{name: curve[best] for name, curve in curves.items()},
        **_object_figures(wanted.track, matches.found[best] >= 0, seconds[wanted.frame]),
    }


def _thresholds(matcher: Matcher, found: TrackPoints, annotations: int) -> np.ndarray:
    """Return the score at each of `RECALLS` that all predictions together reach. A switch is no hit."""
    matches = matcher.match(np.array([-np.inf]))
    scores = np.sort(found.score[matches.found[(matches.found >= 0) & ~matches.is_switch]])[::-1]
    if not len(scores):
        return scores
    recalls = np.arange(1, len(scores) + 1) / annotations
    return np.interp(RECALLS[recalls[-1] >= RECALLS], recalls, scores)


def _curves(matches: TrackMatches, wanted: TrackPoints) -> dict[str, np.ndarray]:
    """Return figures (T,) by threshold. Each has a hit, since it is at most the best hit's score."""
    matched = (matches.found >= 0).sum(1)
    switches = matches.is_switch.sum(1)
    hits = matched - switches
    misses = len(wanted) - matched
    false = matches.predictions.sum(1) - matched
    in_use = matches.predictions > 0  # A frame without any box of the class is not counted.
    in_use[:, wanted.frame] = True
    return {
        "recall": matched / len(wanted),
        "motar": np.maximum(1 - false / hits, 0),
        "mota": np.maximum(1 - (misses + switches + false) / len(wanted), 0),
        "motp": matches.distance.sum(1) / matched,
        "faf": 100 * false / in_use.sum(1),
        "tp": hits,
        "fp": false,
        "fn": misses,
        "ids": switches,
    }


def _object_figures(track: np.ndarray, is_matched: np.ndarray, seconds: np.ndarray) -> dict[str, float]:
    """Measure how well whole objects are covered, from rows (G,) by frame in which no object has a gap."""
    order = np.argsort(track, kind="stable")
    is_matched = is_matched[order]
    position = np.arange(len(track))
    _, starts, lengths = np.unique(track[order], return_index=True, return_counts=True)
    share = np.add.reduceat(is_matched, starts, dtype=int) / lengths
    tracked = share > 0
    before_start = starts.repeat(lengths) - 1

    clock = np.append(0, seconds[order].cumsum())  # At each row's start.
    last_match = np.maximum.accumulate(np.where(is_matched, position, before_start))
    missed_for = clock[position + 1] - clock[last_match + 1]
    first_match = np.minimum.reduceat(np.where(is_matched, position, len(track)), starts)
    is_resumed = is_matched[1:] & ~is_matched[:-1] & (position > first_match.repeat(lengths))[1:]
    return {
        "mt": (share >= 0.8).sum(),
        "ml": (share < 0.2).sum(),
        "frag": is_resumed.sum(),
        "tid": (clock[first_match] - clock[starts])[tracked].mean(),
        "lgd": np.maximum.reduceat(missed_for, starts)[tracked].mean(),
    }


def _suits_the_devkit(truth: GroundTruth, timeline: Timeline) -> bool:
    """Say whether the data is as the devkit takes it to be: nuScenes' tables, near their origin, at 2 Hz."""
    if truth.imported or np.abs(truth.global_from_ego[:, :2, 3]).max() > _MAP_METRES:
        return False
    intervals = np.diff(timeline.timestamp)[timeline.scene[1:] == timeline.scene[:-1]] / 1e6
    # A keyframe of nuScenes may come up to two turns of the LiDAR early or late.
    return not len(intervals) or bool(abs(np.median(intervals) - _KEYFRAME_SECONDS) < 0.11)


def _durations(scene: np.ndarray, timestamps: np.ndarray) -> np.ndarray:
    """Return the seconds (F,) until each next frame. A scene's last frame lasts as long as the one before."""
    seconds = np.append(np.where(np.diff(scene) == 0, np.diff(timestamps) / 1e6, np.nan), np.nan)
    return np.nan_to_num(np.where(np.isnan(seconds), np.roll(seconds, 1), seconds))


def _not_ignored(
    boxes: WorldBoxes, truth: GroundTruth, samples: np.ndarray, protocol: TrackingProtocol
) -> np.ndarray:
    """Say which boxes count as detections would: at a border, a box goes with the label that it matches."""
    match_distance = protocol.dist_th_tp
    as_detections = Protocol(protocol.class_range, dist_ths=(match_distance,), dist_th_tp=match_distance)
    counts = np.zeros(len(boxes), bool)
    for own in match_classes(boxes, truth, samples, as_detections):
        counts[own.ranked_rows] = own.by_distance[match_distance] != IGNORED
    return counts


def _check_once(wanted: TrackPoints, tokens: np.ndarray) -> None:
    """Refuse labels that have one object twice in a sample."""
    order = np.argsort(wanted.track, kind="stable")
    frame = wanted.frame[order]
    twice = frame[1:][(np.diff(wanted.track[order]) == 0) & (np.diff(frame) == 0)]
    require(
        not len(twice),
        f"sample_annotation.json has two boxes of one instance in sample {' '.join(tokens[twice[:1]])}, "
        "so its tracks cannot be scored",
    )


def _overall(figure: str, values: list[float]) -> float:
    """Sum or average a figure over the classes that have it."""
    known = [value for value in values if not np.isnan(value)]
    if figure in COUNTS:
        return float(sum(known))
    return float(np.mean(known)) if known else np.nan
