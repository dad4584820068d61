"""A submission with its matches, which every part of the analysis starts from."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from flashbev_det.data.splits import Split
from flashbev_det.geometry.boxes import GroundTruth, WorldBoxes
from flashbev_det.metrics.matching import Matches, match_classes
from flashbev_det.metrics.protocol import Protocol
from flashbev_det.metrics.scoring import pair_errors
from flashbev_det.metrics.submission import Submission


@dataclass(frozen=True)
class Run:
    split: Split
    truth: GroundTruth
    protocol: Protocol
    samples: np.ndarray  # Those of the split that the file covers, in order.
    classes: list[Matches]  # The scorer's own, so that no figure can disagree with `score`.
    errors: dict[str, np.ndarray]  # Each class's `pair_errors`.
    unscored: WorldBoxes  # The other labels: without points, out of range, or of no scored class.

    def match(self, own: Matches) -> np.ndarray:
        """A class's matches at the distance that the errors are measured at, which is 2 m as a rule."""
        return own.by_distance[self.protocol.dist_th_tp]


def match_run(
    submission: Submission, split: Split, protocol: Protocol, least_iou: Mapping[str, float] | None = None
) -> Run:
    truth, samples = split.ground_truth(), np.sort(submission.samples)
    classes = list(match_classes(submission.boxes, truth, samples, protocol, least_iou))
    errors = {own.name: pair_errors(own, protocol.dist_th_tp) for own in classes}
    unscored = np.ones(len(truth.boxes), bool)
    unscored[np.concatenate([own.rows for own in classes])] = False
    return Run(split, truth, protocol, samples, classes, errors, truth.boxes[unscored])


def is_missed(match: np.ndarray, labels: int) -> np.ndarray:
    """(labels,): which of them no detection matches."""
    return np.bincount(match[match >= 0], minlength=labels) == 0
