"""Precision and recall against the score threshold. A threshold keeps the boxes that score at least that."""

from dataclasses import dataclass
from decimal import ROUND_FLOOR, Context

import numpy as np

from flashbev_det.analysis.run import Run
from flashbev_det.metrics.matching import IGNORED

_STEPS = 101


@dataclass(frozen=True)
class Operating:
    """The threshold with the highest F1. It is None if no box matches."""

    threshold: float | None
    precision: float
    recall: float
    f1: float


@dataclass(frozen=True)
class Curve:
    best: Operating
    precision: np.ndarray  # At each of `Thresholds.scores`; NaN where no box is left.
    recall: np.ndarray


@dataclass(frozen=True)
class Thresholds:
    scores: np.ndarray
    overall: Curve  # Of all classes' boxes together, under one threshold.
    classes: dict[str, Curve]

    def used(self, name: str) -> float:
        """A class's best threshold. One whose boxes are all false takes the overall one, if there is any."""
        choices = (self.classes[name].best.threshold, self.overall.best.threshold)
        return next((each for each in choices if each is not None), -np.inf)


def thresholds(run: Run) -> Thresholds:
    rising = [own.ranked.score[run.match(own) != IGNORED][::-1] for own in run.classes]
    hits = [own.ranked.score[run.match(own) >= 0][::-1] for own in run.classes]
    labels = [len(own.wanted) for own in run.classes]
    every, every_hit = np.sort(np.concatenate(rising)), np.sort(np.concatenate(hits))
    is_spread = len(every) and every[0] < every[-1]
    ends = (every[0], every[-1]) if is_spread else (every.min(initial=0), every.max(initial=1))
    steps = np.linspace(ends[0], ends[1], _STEPS)
    classes = {own.name: _curve(rising[n], hits[n], labels[n], steps) for n, own in enumerate(run.classes)}
    return Thresholds(steps, _curve(every, every_hit, sum(labels), steps), classes)


def _curve(scores: np.ndarray, hits: np.ndarray, labels: int, steps: np.ndarray) -> Curve:
    """From the rising scores of all boxes, and of those that match."""

    def at(threshold: np.ndarray) -> list[np.ndarray]:
        kept, right = [len(each) - np.searchsorted(each, threshold) for each in (scores, hits)]
        with np.errstate(invalid="ignore"):
            return [right / kept, right / labels, 2 * right / (kept + labels)]

    best = Operating(None, np.nan, 0 if labels else np.nan, 0)
    if len(hits):  # F1 rises only at a hit.
        figures = at(hits)
        top = figures[2].argmax()
        threshold = _short_threshold(float(hits[top]), float(scores[scores < hits[top]].max(initial=-np.inf)))
        best = Operating(threshold, *(float(each[top]) for each in figures))
    return Curve(best, *at(steps)[:2])


def _short_threshold(kept: float, dropped: float) -> float:
    """Return a number of few digits between the lowest score to keep and the highest to drop.

    It is printed in full. It equals neither, so it also serves `score_threshold=`, which a score must exceed.
    """
    for digits in range(3, 17):
        context = Context(digits, ROUND_FLOOR)
        floor = context.create_decimal(kept)
        for short in (float(floor), float(context.next_minus(floor))):
            if dropped < short < kept:
                return short
    return kept
