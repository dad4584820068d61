"""Precision and recall depend on the score threshold, and so do the mistakes that a user would see.

A threshold keeps the boxes that score at least that.
"""

from dataclasses import dataclass
from decimal import ROUND_FLOOR, Context
from functools import reduce
from operator import add

import numpy as np

from flashbev_det.core.geometry.boxes import WorldBoxes
from flashbev_det.evaluation.analysis.run import Run, is_missed
from flashbev_det.evaluation.detection.matching import FALSE, IGNORED, match, near_pairs
from flashbev_det.evaluation.detection.protocol import PROTOCOL

_STEPS = 101
_APART = 4  # Keyframes between two of the worst samples. Nearer ones show the same mistakes.


@dataclass(frozen=True)
class Operating:
    """The operating point is at the threshold with the highest F1, which is None if no box matches."""

    threshold: float | None
    precision: float
    recall: float
    f1: float


@dataclass(frozen=True)
class Curve:
    best: Operating
    precision: np.ndarray  # At each of `ThresholdCurves.scores`; NaN where no box is left.
    recall: np.ndarray


@dataclass(frozen=True)
class ThresholdCurves:
    scores: np.ndarray
    overall: Curve  # Of all classes' boxes together, under one threshold.
    classes: dict[str, Curve]

    def used(self, name: str) -> float:
        """Return the threshold at which a class's mistakes are shown, which as a rule is its best one.

        Among thousands of weak boxes, one matches a rare class's label by chance. That gives the best F1,
        but its false boxes would bury every other mistake. So a class that is hardly ever right keeps no
        more boxes than the overall threshold does.
        """
        best = self.classes[name].best
        choices = [best.threshold]
        if best.threshold is None or best.precision < PROTOCOL.min_precision:
            choices.append(self.overall.best.threshold)
        return max((each for each in choices if each is not None), default=-np.inf)


def thresholds(run: Run) -> ThresholdCurves:
    """Compute precision and recall against the threshold, for each class and for all together."""
    rising = [own.ranked.score[run.match(own) != IGNORED][::-1] for own in run.classes]
    hits = [own.ranked.score[run.match(own) >= 0][::-1] for own in run.classes]
    labels = [len(own.wanted) for own in run.classes]
    every = np.sort(np.concatenate(rising))
    every_hit = np.sort(np.concatenate(hits))
    is_spread = len(every) and every[0] < every[-1]
    ends = (every[0], every[-1]) if is_spread else (every.min(initial=0), every.max(initial=1))
    steps = np.linspace(ends[0], ends[1], _STEPS)
    classes = {own.name: _curve(rising[n], hits[n], labels[n], steps) for n, own in enumerate(run.classes)}
    return ThresholdCurves(steps, _curve(every, every_hit, sum(labels), steps), classes)


def _curve(scores: np.ndarray, hits: np.ndarray, labels: int, steps: np.ndarray) -> Curve:
    """Compute one curve from the rising scores of all boxes, and of those that match."""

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


@dataclass(frozen=True)
class Outcomes:
    right: WorldBoxes  # Boxes that match a label, and then those labels.
    found: WorldBoxes
    false: WorldBoxes  # Best first.
    missed: WorldBoxes
    unscored: WorldBoxes  # The labels that the protocol does not score, but that a false box is near.

    def of_sample(self, sample: int) -> "Outcomes":
        return Outcomes(*[boxes[boxes.sample == sample] for boxes in vars(self).values()])


@dataclass(frozen=True)
class Confusion:
    classes: list[str]
    counts: np.ndarray  # Labels in rows, boxes in columns. The last of each stands for none that is scored.


@dataclass(frozen=True)
class WorstSample:
    sample: int
    token: str
    scene: str
    outcomes: Outcomes


def outcomes(run: Run, thresholds: ThresholdCurves) -> Outcomes:
    """Sort the boxes above their thresholds, and the labels. Dropping weak boxes changes no other match."""
    by_class = []
    for own in run.classes:
        kept = np.count_nonzero(own.ranked.score >= thresholds.used(own.name))
        boxes = own.ranked[:kept]
        matched = run.match(own)[:kept]
        found = own.wanted[matched[matched >= 0]]
        missed = own.wanted[is_missed(matched, len(own.wanted))]
        by_class.append((boxes[matched >= 0], found, boxes[matched == FALSE], missed))
    right, found, false, missed = [reduce(add, tables) for tables in zip(*by_class, strict=True)]
    unscored = run.unscored[np.unique(near_pairs(false, run.unscored, max(run.protocol.dist_ths))[1])]
    return Outcomes(right, found, false[np.argsort(-false.score, kind="stable")], missed, unscored)


def confusion(run: Run, seen: Outcomes) -> Confusion:
    """Count what became of each label, after matching the false boxes to the missed labels of any class."""
    names = run.truth.classes.names
    distance = run.protocol.dist_th_tp
    false = seen.false
    missed = seen.missed
    matched = match(*near_pairs(false, missed, distance), distance, len(false))
    counts = np.zeros((len(names) + 1, len(names) + 1), int)
    np.add.at(counts, (seen.found.label, seen.right.label), 1)
    np.add.at(counts, (np.append(missed.label, -1)[matched], false.label), 1)
    np.add.at(counts, (missed.label[is_missed(matched, len(missed))], -1), 1)
    order = [*(names.index(own.name) for own in run.classes), -1]
    return Confusion([own.name for own in run.classes], counts[np.ix_(order, order)])


def worst_samples(run: Run, seen: Outcomes, count: int) -> list[WorstSample]:
    """Pick the samples with the most missed labels and false boxes, without a worse one's neighbours."""
    frames = run.split.keyframes
    worst = list[WorstSample]()
    mistakes = np.bincount(np.append(seen.false.sample, seen.missed.sample), minlength=len(frames))
    while len(worst) < count and mistakes.any():
        sample = int(mistakes.argmax())
        token = str(frames.token[sample])
        scene = str(frames.scene[sample])
        worst.append(WorstSample(sample, token, scene, seen.of_sample(sample)))
        mistakes[(frames.scene == scene) & (np.abs(np.arange(len(frames)) - sample) <= _APART)] = 0
    return worst
