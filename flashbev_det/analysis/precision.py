"""The protocol's AP from counts alone.

The precision is needed at only 101 recalls, and each lies between two hits. So AP follows from how many
false boxes precede those few hits, and hundreds of variants of a ranking cost little more than one.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from flashbev_det.metrics.scoring import RECALLS, average_precision


def ap_of_ranks(hits: np.ndarray, false: np.ndarray, labels: int, false_weight: float = 1) -> float:
    """AP, from the sorted ranks of the hits and of the false boxes. Of equal ranks, the hit is first."""
    if not len(hits):
        return 0.0

    def false_before(number: np.ndarray) -> np.ndarray:
        return false_weight * np.searchsorted(false, hits[number.astype(int) - 1])

    return float(ap_of_counts(false_before, len(hits), false_weight * len(false), labels))


def ap_of_counts(
    false_before: Callable[[np.ndarray], np.ndarray], hits: Any, false: Any, labels: Any
) -> np.ndarray:
    """AP (...) from the totals, which are numbers or (..., 1).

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


def recall_steps(labels: Any) -> tuple[np.ndarray, np.ndarray]:
    """For each of the 101 recalls, the whole hits that it takes, and the share of one more."""
    labels = np.maximum(labels, 1)
    done = np.rint(RECALLS * labels)
    done -= done / labels > RECALLS  # By the scorer's own division, since 0.07 * 100 is not 7 in floats.
    return done, (RECALLS - done / labels) * labels
