"""A tracking submission's scores, over all classes."""

import time
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from flashbev_det.errors import require
from flashbev_det.geometry.boxes import GroundTruth, WorldBoxes
from flashbev_det.metrics.matching import scored
from flashbev_det.metrics.submission import Submission
from flashbev_det.metrics.tracking.figures import class_figures
from flashbev_det.metrics.tracking.protocol import COUNTS, FIGURES, TrackingProtocol
from flashbev_det.metrics.tracking.tracks import TrackPoints, numbered, with_mean_scores, without_gaps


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

    def points(boxes: WorldBoxes, identities: np.ndarray) -> TrackPoints:
        rows = np.flatnonzero(scored(boxes, truth, samples, reach))
        rows = rows[np.argsort(boxes.sample[rows], kind="stable")]
        frame = np.searchsorted(samples, boxes.sample[rows])
        track = numbered(scene[frame], identities[rows])
        return TrackPoints(frame, track, boxes.label[rows], boxes.cuboids.centre[rows, :2], boxes.score[rows])

    wanted = points(truth.boxes, timeline.instance)
    _check_once(wanted, truth.tokens[samples])
    wanted = without_gaps(wanted, timestamps)
    found = without_gaps(with_mean_scores(points(submission.boxes, submission.identities)), timestamps)
    by_class = {}
    for name in protocol.tracking_names:
        own_wanted, own_found = (each[each.label == names.index(name)] for each in (wanted, found))
        by_class[name] = class_figures(own_wanted, own_found, step, protocol.dist_th_tp)
    table = {figure: {name: float(own[figure]) for name, own in by_class.items()} for figure in FIGURES}
    return {
        "label_metrics": table,
        "eval_time": time.perf_counter() - start,
        "cfg": asdict(protocol),
        **{figure: _overall(figure, list(values.values())) for figure, values in table.items()},
        "boxes": len(submission.boxes),
    }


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
