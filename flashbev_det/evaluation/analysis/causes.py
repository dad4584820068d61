"""Each false box and each missed label gets one cause, and each cause is mended alone to see its cost.

The idea is that of TIDE (Bolya et al., 2020), here with distances between centres in place of overlaps.
"""

from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np
from scipy.spatial import KDTree

from flashbev_det.core.geometry.boxes import WorldBoxes
from flashbev_det.evaluation.analysis.run import Run, ap_of_ranks, is_missed
from flashbev_det.evaluation.detection.matching import FALSE, IGNORED, Matches, search_points

CAUSES = ("missed", "wrong_class", "position", "duplicate", "background", "unscored")
_IGNORED, _HIT, _WRONG_CLASS, _POSITION, _DUPLICATE, _BACKGROUND, _UNSCORED = range(-1, 6)


@dataclass(frozen=True)
class Cause:
    """This is what one kind of mistake costs."""

    gain: float  # Of mAP, if only this cause were mended.
    count: int  # The false boxes or missed labels, at the distance that the errors are measured at.
    classes: dict[str, float]  # The gain of each class's AP.


@dataclass(frozen=True)
class _Nearest:
    """Each box of a class has a label here, by its position among all classes' labels, or -1."""

    label: np.ndarray
    distance: np.ndarray  # Infinite without one.


@dataclass(frozen=True)
class _Blame:
    """These are the causes of one class's D boxes, at one matching distance."""

    cause: np.ndarray  # (D,): `_IGNORED`, `_HIT`, or a position in `CAUSES`
    label: np.ndarray  # (D,): the missed label that a box of the wrong class or position stands for, or -1


def causes(run: Run) -> dict[str, Cause]:
    """Return the cost of each of `CAUSES`."""
    protocol = run.protocol
    classes = run.classes
    starts = np.cumsum([0, *(len(own.wanted) for own in classes)])
    labels = reduce(add, (own.wanted for own in classes))
    radius = 2 * max(protocol.dist_ths)
    same = [_nearest(own.ranked, own.wanted, radius, starts[n]) for n, own in enumerate(classes)]
    others = [_nearest(own.ranked, labels, protocol.dist_th_tp, 0) for own in classes]
    unscored = [_nearest(own.ranked, run.unscored, radius, 0) for own in classes]

    gains = np.zeros((len(CAUSES), len(classes)))
    counts = np.zeros(len(CAUSES), int)
    for distance in protocol.dist_ths:
        # The extra entry answers for "no label".
        missed = np.concatenate(
            [*(is_missed(own.by_distance[distance], len(own.wanted)) for own in classes), [False]]
        )
        near = max(distance, protocol.dist_th_tp)
        blames = [
            _blame(own.by_distance[distance], same[n], others[n], unscored[n], missed, near)
            for n, own in enumerate(classes)
        ]
        renamed = np.full(len(missed), -np.inf)  # The best score of a box of another class on each label.
        for own, blame in zip(classes, blames, strict=True):
            rows = np.flatnonzero(blame.cause == _WRONG_CLASS)
            np.maximum.at(renamed, blame.label[rows], own.ranked.score[rows])
            counts += np.bincount(blame.cause[blame.cause > _HIT], minlength=len(CAUSES)) * (
                distance == protocol.dist_th_tp
            )
        unseen = missed.copy()
        for blame in blames:
            unseen[blame.label] = False
        counts[0] += unseen.sum() * (distance == protocol.dist_th_tp)
        for n, (own, blame) in enumerate(zip(classes, blames, strict=True)):
            span = slice(starts[n], starts[n + 1])
            gains[:, n] += _gains(own, blame, unseen[span].sum(), renamed[span]) / len(protocol.dist_ths)
    names = [own.name for own in classes]
    in_means = [not own.is_left_out for own in classes]
    return {
        cause: Cause(float(gain[in_means].mean()), int(count), dict(zip(names, gain.tolist(), strict=True)))
        for cause, gain, count in zip(CAUSES, gains, counts, strict=True)
    }


def _nearest(boxes: WorldBoxes, labels: WorldBoxes, radius: float, first: int) -> _Nearest:
    """Find each box's nearest of `labels` within `radius`, which are numbered from `first`."""
    # A search by sample stays in the cache. Any order is right, and 16 bits get a radix sort.
    order = np.argsort(boxes.sample.astype(np.uint16), kind="stable")
    tree = KDTree(search_points(labels, radius), balanced_tree=False)
    distance = np.empty(len(boxes))
    label = np.empty(len(boxes), int)
    distance[order], label[order] = tree.query(
        search_points(boxes, radius)[order], distance_upper_bound=radius
    )
    return _Nearest(np.where(np.isfinite(distance), first + label, -1), distance)


def _blame(
    match: np.ndarray, same: _Nearest, anyone: _Nearest, unscored: _Nearest, missed: np.ndarray, near: float
) -> _Blame:
    """Blame each box by the nearest label of its own class, of any class, and of the unscored ones."""
    is_false = match == FALSE
    own_missed = missed[same.label]
    other_missed = missed[anyone.label]
    # A box that has drifted from its label onto a neighbour that is found anyway has the right class.
    wrong_class = is_false & (anyone.distance < same.distance) & (other_missed | ~own_missed)
    on_unscored = unscored.distance < np.minimum(anyone.distance, same.distance).clip(max=near)
    cases = [match == IGNORED, match >= 0, on_unscored, wrong_class, own_missed, same.distance < near]
    cause = np.select(cases, [_IGNORED, _HIT, _UNSCORED, _WRONG_CLASS, _POSITION, _DUPLICATE], _BACKGROUND)
    stands_for = [(cause == _WRONG_CLASS) & other_missed, cause == _POSITION]
    label = np.select(stands_for, [anyone.label, same.label], -1)
    return _Blame(cause, label)


def _gains(own: Matches, blame: _Blame, unseen: int, renamed: np.ndarray) -> np.ndarray:
    """Return what mending each of `CAUSES` adds to a class's AP. Its false boxes go, or become hits."""
    labels = len(own.wanted)
    if not labels:
        return np.zeros(len(CAUSES))
    hits = np.flatnonzero(blame.cause == _HIT)
    false = np.flatnonzero(blame.cause > _HIT)
    misplaced = np.flatnonzero(blame.cause == _POSITION)
    new_hits = {
        _POSITION: misplaced[np.unique(blame.label[misplaced], return_index=True)[1]],
        _WRONG_CLASS: np.searchsorted(-own.ranked.score, -renamed[np.isfinite(renamed)]),
    }
    # Nothing says how a missed label's box would have scored, so the label is taken away instead.
    mended = [ap_of_ranks(hits, false, labels - unseen) if unseen < labels else 1.0]
    for cause in range(1, len(CAUSES)):
        more = np.sort(np.append(hits, new_hits[cause])) if cause in new_hits else hits
        mended.append(ap_of_ranks(more, false[blame.cause[false] != cause], labels))
    return np.array(mended) - ap_of_ranks(hits, false, labels)
