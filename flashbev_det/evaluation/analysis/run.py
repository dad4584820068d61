"""Every part of the analysis starts from a submission with its matches, and takes AP from counts alone.

The precision is needed at only 101 recalls, and each lies between two hits. So AP follows from how many
false boxes precede those few hits, and hundreds of variants of a ranking cost little more than one.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from flashbev_det.core.geometry.boxes import GroundTruth, WorldBoxes
from flashbev_det.data.tables.splits import Split
from flashbev_det.evaluation.detection.matching import Matches, match_classes
from flashbev_det.evaluation.detection.protocol import Protocol
from flashbev_det.evaluation.detection.scoring import RECALLS, average_precision, pair_errors
from flashbev_det.evaluation.submission import Submission

_Count = float | np.ndarray


@dataclass(frozen=True)
class Run:
    """A run is one submission, matched to the labels of its split."""

    split: Split
    truth: GroundTruth
    protocol: Protocol
    samples: np.ndarray  # Those of the split that the file covers, in order.
    classes: list[Matches]  # The scorer's own, so that no figure can disagree with `score`.
    errors: dict[str, np.ndarray]  # Each class's `pair_errors`.
    unscored: WorldBoxes  # The other labels: without points, out of range, or of no scored class.

    def match(self, own: Matches) -> np.ndarray:
        """Return a class's matches at the distance that the errors are measured at, by default 2 m."""
        return own.by_distance[self.protocol.dist_th_tp]


def match_run(
    submission: Submission, split: Split, protocol: Protocol, least_iou: Mapping[str, float] | None = None
) -> Run:
    """Match a submission with the scorer's own matching."""
    truth = split.ground_truth()
    samples = np.sort(submission.samples)
    classes = list(match_classes(submission.boxes, truth, samples, protocol, least_iou))
    errors = {own.name: pair_errors(own, protocol.dist_th_tp) for own in classes}
    unscored = np.ones(len(truth.boxes), bool)
    unscored[np.concatenate([own.rows for own in classes])] = False
    return Run(split, truth, protocol, samples, classes, errors, truth.boxes[unscored])


def is_missed(match: np.ndarray, labels: int) -> np.ndarray:
    """Say which of the `labels` no detection matches."""
    return np.bincount(match[match >= 0], minlength=labels) == 0


def ap_of_ranks(hits: np.ndarray, false: np.ndarray, labels: int, false_weight: float = 1) -> float:
    """Return AP from the sorted ranks of the hits and the false boxes. Of equal ranks, the hit is first."""
    if not len(hits):
        return 0.0

    def false_before(number: np.ndarray) -> np.ndarray:
        return false_weight * np.searchsorted(false, hits[number.astype(int) - 1])

    return float(ap_of_counts(false_before, len(hits), false_weight * len(false), labels))


def ap_of_counts(
    false_before: Callable[[np.ndarray], np.ndarray], hits: _Count, false: _Count, labels: _Count
) -> np.ndarray:
    """Return AP (...) from the totals, which are numbers or (..., 1).

    Args:
        false_before: For hits by their number (..., 101), from 1, the false boxes that rank before each.
    """
    done, part = recall_steps(labels)
    before = false_before(np.clip(done + 1, 1, np.maximum(hits, 1)))
    # From the last box before the next hit to that hit, the devkit interpolates linearly.
    low = np.where(done + before > 0, done / np.maximum(done + before, 1e-12), 1)
    between = low + part * ((done + 1) / (done + 1 + before) - low)
    at_end = np.where((done == hits) & (part == 0), hits / np.maximum(hits + false, 1), 0)
    return average_precision(np.where(done < hits, between, at_end))


def recall_steps(labels: _Count) -> tuple[np.ndarray, np.ndarray]:
    """Return for each of the 101 recalls the whole hits that it takes, and the share of one more."""
    labels = np.maximum(labels, 1)
    done = np.rint(RECALLS * labels)
    done -= done / labels > RECALLS  # By the scorer's own division, since 0.07 * 100 is not 7 in floats.
    return done, (RECALLS - done / labels) * labels
