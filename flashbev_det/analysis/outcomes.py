"""What a user would see with each class at its best threshold: the confusion, and the worst samples."""

from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from flashbev_det.analysis.run import Run, is_missed
from flashbev_det.analysis.thresholds import Thresholds
from flashbev_det.geometry.boxes import WorldBoxes
from flashbev_det.metrics.matching import FALSE, match, near_pairs

_APART = 4  # Keyframes. Nearer ones show the same mistakes.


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


def outcomes(run: Run, thresholds: Thresholds) -> Outcomes:
    """Boxes are matched best first, so dropping the weaker ones changes no other match."""
    by_class = []
    for own in run.classes:
        kept = np.count_nonzero(own.ranked.score >= thresholds.used(own.name))
        boxes, matched = own.ranked[:kept], run.match(own)[:kept]
        found, missed = own.wanted[matched[matched >= 0]], own.wanted[is_missed(matched, len(own.wanted))]
        by_class.append((boxes[matched >= 0], found, boxes[matched == FALSE], missed))
    right, found, false, missed = [reduce(add, tables) for tables in zip(*by_class, strict=True)]
    unscored = run.unscored[np.unique(near_pairs(false, run.unscored, max(run.protocol.dist_ths))[1])]
    return Outcomes(right, found, false[np.argsort(-false.score, kind="stable")], missed, unscored)


def confusion(run: Run, seen: Outcomes) -> Confusion:
    """The false boxes are matched once more, to the missed labels of any class."""
    names, distance, false, missed = run.truth.classes.names, run.protocol.dist_th_tp, seen.false, seen.missed
    matched = match(*near_pairs(false, missed, distance), distance, len(false))
    counts = np.zeros((len(names) + 1, len(names) + 1), int)
    np.add.at(counts, (seen.found.label, seen.right.label), 1)
    np.add.at(counts, (np.append(missed.label, -1)[matched], false.label), 1)
    np.add.at(counts, (missed.label[is_missed(matched, len(missed))], -1), 1)
    order = [*(names.index(own.name) for own in run.classes), -1]
    return Confusion([own.name for own in run.classes], counts[np.ix_(order, order)])


def worst_samples(run: Run, seen: Outcomes, count: int) -> list[WorstSample]:
    """Those with the most missed labels and false boxes, without the neighbours of a worse one."""
    frames, worst = run.split.keyframes, list[WorstSample]()
    mistakes = np.bincount(np.append(seen.false.sample, seen.missed.sample), minlength=len(frames))
    while len(worst) < count and mistakes.any():
        sample = int(mistakes.argmax())
        token, scene = str(frames.token[sample]), str(frames.scene[sample])
        worst.append(WorstSample(sample, token, scene, seen.of_sample(sample)))
        mistakes[(frames.scene == scene) & (np.abs(np.arange(len(frames)) - sample) <= _APART)] = 0
    return worst
