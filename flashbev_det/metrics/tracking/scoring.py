"""A tracking submission's scores, over all classes."""

import time
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from flashbev_det.errors import require
from flashbev_det.geometry.boxes import GroundTruth, WorldBoxes
from flashbev_det.metrics.matching import IGNORED, match_classes, scored
from flashbev_det.metrics.protocol import Protocol
from flashbev_det.metrics.submission import Submission
from flashbev_det.metrics.tracking.figures import class_figures
from flashbev_det.metrics.tracking.protocol import COUNTS, FIGURES, TrackingProtocol
from flashbev_det.metrics.tracking.tracks import TrackPoints, numbered, with_mean_scores, without_gaps

_KEYFRAME_SECONDS = 0.5  # Of nuScenes. The devkit counts each frame as that, whatever its timestamp.
_MAP_METRES = 10_000  # No coordinate of nuScenes comes near this.


@dataclass(frozen=True)
class Timeline:
    """What tracks need beside a `GroundTruth`, whose samples are in order of scene and time."""

    scene: np.ndarray  # (S,) names
    timestamp: np.ndarray  # (S,) microseconds
    instance: np.ndarray  # (M,): each annotation's object


def score_tracks(
    submission: Submission, truth: GroundTruth, timeline: Timeline, protocol: TrackingProtocol
) -> dict[str, Any]:
    """The devkit's summary over the submission's samples, and the number of predicted `boxes`."""
    assert submission.identities is not None
    start, samples, names = time.perf_counter(), np.sort(submission.samples), truth.classes.names
    _, first, scene = np.unique(timeline.scene[samples], return_index=True, return_inverse=True)
    step, timestamps = np.arange(len(samples)) - first[scene], timeline.timestamp[samples]
    reach = np.array([protocol.class_range.get(name, 0) for name in names])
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
        """On imported data, a track that leaves the scored area is not filled in out there."""
        whole = without_gaps(own, timestamps, as_devkit=as_devkit)
        if not truth.imported:
            return whole
        is_own = np.isin(whole.track * len(samples) + whole.frame, own.track * len(samples) + own.frame)
        sample = samples[whole.frame]
        ego = truth.global_from_ego[sample, :3, 3]
        is_near = np.linalg.norm(whole.centre - ego[:, :2], axis=1) < reach[whole.label]
        return whole[
            is_own | (is_near & truth.is_labelled(sample, np.column_stack([whole.centre, ego[:, 2]])))
        ]

    wanted = points(truth.boxes, timeline.instance, scored(truth.boxes, truth, samples, reach))
    _check_once(wanted, truth.tokens[samples])
    wanted = filled(wanted)
    if truth.imported:
        counts = _not_ignored(submission.boxes, truth, samples, protocol)
    else:
        counts = scored(submission.boxes, truth, samples, reach)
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
    reach = protocol.dist_th_tp
    as_detections = Protocol(protocol.class_range, dist_ths=(reach,), dist_th_tp=reach)
    counts = np.zeros(len(boxes), bool)
    for own in match_classes(boxes, truth, samples, as_detections):
        counts[own.ranked_rows] = own.by_distance[reach] != IGNORED
    return counts


def _check_once(wanted: TrackPoints, tokens: np.ndarray) -> None:
    order = np.argsort(wanted.track, kind="stable")
    frame = wanted.frame[order]
    twice = frame[1:][(np.diff(wanted.track[order]) == 0) & (np.diff(frame) == 0)]
    require(
        not len(twice),
        f"sample_annotation.json has two boxes of one instance in sample {' '.join(tokens[twice[:1]])}, "
        "so its tracks cannot be scored",
    )


def _overall(figure: str, values: list[float]) -> float:
    """Over the classes that have the figure."""
    known = [value for value in values if not np.isnan(value)]
    if figure in COUNTS:
        return float(sum(known))
    return float(np.mean(known)) if known else np.nan
