"""The differences of two runs get confidence intervals from a paired bootstrap over scenes.

Samples of one scene show the same objects, so it is scenes that are drawn. A draw only gives each scene a
weight, and so its running counts are one matrix product with the scenes' own running counts.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from flashbev_det.evaluation.analysis.run import Run, ap_of_counts, recall_steps
from flashbev_det.evaluation.detection.matching import FALSE, Matches
from flashbev_det.evaluation.detection.scoring import (
    ERRORS,
    FIRST_RECALL,
    DetectionScores,
    detection_score,
    undefined_errors,
)

DRAWS = 1000
CONFIDENCE = 0.95
FEW_SCENES = 10  # With fewer, a bootstrap's intervals are much too narrow.
_STOPS = 256  # Hits at which a class's counts are exact. Between them the counts are interpolated.


@dataclass(frozen=True)
class Resampled:
    """These are a run's scores in each of B draws. The first draw is the split itself."""

    scenes: int
    aps: dict[str, np.ndarray]  # By class: (B,)
    errors: dict[str, np.ndarray]  # By class: (5, B)
    imported: bool  # Then a class that a draw lacks has NaN, and NDS is over the errors that exist.

    def means(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each draw's mAP (B,), NDS (B,) and mean errors (5, B)."""
        mean_ap, mean_errors = [
            np.ma.masked_invalid(list(by_class.values())).mean(0).filled(np.nan)
            for by_class in (self.aps, self.errors)
        ]
        in_nds = mean_errors[~np.isnan(mean_errors[:, 0])] if self.imported else mean_errors
        return mean_ap, detection_score(mean_ap, in_nds), mean_errors


@dataclass(frozen=True)
class Difference:
    """A difference is `results` minus `against`. With one scene there is no interval."""

    difference: float
    low: float
    high: float

    @property
    def is_clear(self) -> bool:
        return self.low > 0 or self.high < 0


@dataclass(frozen=True)
class Comparison:
    scenes: int
    draws: int
    confidence: float
    mean_ap: Difference
    nd_score: Difference
    tp_errors: dict[str, Difference]
    mean_dist_aps: dict[str, Difference]


def scene_weights(scenes: int) -> np.ndarray:
    """Draw how often each scene counts, as (1 + DRAWS, scenes). The seed is fixed, so two runs agree."""
    drawn = np.random.default_rng(0).multinomial(scenes, np.full(scenes, 1 / scenes), DRAWS)
    return np.vstack([np.ones(scenes), drawn])


def resample(run: Run) -> Resampled:
    """Score a run in every draw."""
    scene = np.zeros(len(run.split.keyframes), int)
    names, scene[run.samples] = np.unique(run.split.keyframes.scene[run.samples], return_inverse=True)
    weights = scene_weights(len(names))
    aps = {}
    errors = {}
    for own in run.classes:
        aps[own.name], errors[own.name] = _class_scores(run, own, scene, weights)
    return Resampled(len(names), aps, errors, run.truth.imported)


def compare(*runs: tuple[DetectionScores, Resampled | None]) -> Comparison:
    """Compare the scores and the draws of `results` with those of `against`."""
    (report, drawn), (other_report, other_drawn) = runs
    assert drawn and other_drawn

    def difference(
        value: float, other_value: float, draws: np.ndarray, other_draws: np.ndarray
    ) -> Difference:
        # The draws' errors are a little off the scorer's, so only their spread about the first is used.
        exact = value - other_value
        moves = draws - other_draws
        spread = moves[1:] - moves[0]
        if drawn.scenes == 1 or np.isnan(spread).all():
            return Difference(exact, np.nan, np.nan)
        ends = np.nanquantile(spread, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
        return Difference(exact, *np.round(exact + ends, 12).tolist())

    mean_ap, nd_score, errors = drawn.means()
    other_mean_ap, other_nd_score, other_errors = other_drawn.means()
    by_error = {
        error: difference(report["tp_errors"][error], other_report["tp_errors"][error], draws, other_draws)
        for error, draws, other_draws in zip(ERRORS, errors, other_errors, strict=True)
    }
    by_class = {
        name: difference(ap, other_report["mean_dist_aps"][name], drawn.aps[name], other_drawn.aps[name])
        for name, ap in report["mean_dist_aps"].items()
    }
    return Comparison(
        scenes=drawn.scenes,
        draws=DRAWS,
        confidence=CONFIDENCE,
        mean_ap=difference(report["mean_ap"], other_report["mean_ap"], mean_ap, other_mean_ap),
        nd_score=difference(report["nd_score"], other_report["nd_score"], nd_score, other_nd_score),
        tp_errors=by_error,
        mean_dist_aps=by_class,
    )


def _class_scores(
    run: Run, own: Matches, scene: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a class's AP (B,) and errors (5, B), for the `weights` (B, scenes) and each sample's scene."""
    labels = weights @ np.bincount(scene[own.wanted.sample], minlength=weights.shape[1])[:, None]
    aps = []
    errors = np.ones((len(ERRORS), len(weights)))
    of_box = scene[own.ranked.sample]
    for distance, match in own.by_distance.items():
        is_hit = match >= 0
        counts = _RunningCounts(is_hit, of_box, weights)
        false = counts.running(match == FALSE)
        aps.append(ap_of_counts(counts.reader(false), counts.hits, false[:, -1:], labels))
        if distance == run.protocol.dist_th_tp:
            errors = _mean_errors(counts, is_hit, run.errors[own.name], labels)
    errors[np.isin(ERRORS, list(undefined_errors(own)))] = np.nan
    is_left_out = own.imported & (labels[:, 0] == 0)
    return np.where(is_left_out, np.nan, np.mean(aps, 0)), np.where(is_left_out, np.nan, errors)


def _mean_errors(
    counts: "_RunningCounts", is_hit: np.ndarray, pairs: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Return the errors (5, B) as the scorer does, but for how it interpolates between hits and in ties."""
    done, part = [each[:, FIRST_RECALL:] for each in recall_steps(labels)]
    reached = done + part <= counts.hits
    errors = []
    at = counts.locate(np.clip(done + part, 1, np.maximum(counts.hits, 1)))
    for values in pairs:
        known = counts.running(is_hit, ~np.isnan(values))
        means = at(counts.running(is_hit, np.nan_to_num(values))) / np.maximum(at(known), 1e-9)
        mean = (means * reached).sum(1) / np.maximum(reached.sum(1), 1)
        errors.append(np.where(reached.any(1) & (known[:, -1] > 0), mean, 1))
    return np.array(errors)


class _RunningCounts:
    """Each draw's sums over a class's ranking are kept at C stops: around some hits, and at the ends."""

    def __init__(self, is_hit: np.ndarray, scene: np.ndarray, weights: np.ndarray) -> None:
        hits = np.flatnonzero(is_hit)
        chosen = hits[np.linspace(0, len(hits) - 1, min(len(hits), _STOPS)).round().astype(int)]
        stops = np.concatenate([[0], np.column_stack([chosen, chosen + 1]).ravel(), [len(is_hit)]])
        self.weights = weights
        self.shape = (len(stops), weights.shape[1])
        self.cell = np.repeat(np.arange(1, len(stops)), np.diff(stops)) * self.shape[1] + scene
        self.running_hits = self.running(is_hit)
        self.hits = self.running_hits[:, -1:]

    def running(self, rows: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
        """Count the boxes `rows` before each stop, or sum their `values`, as (B, C)."""
        table = np.bincount(self.cell[rows], values, self.shape[0] * self.shape[1]).reshape(self.shape)
        return self.weights @ table.cumsum(0).T

    def locate(self, number: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function that reads running sums (B, C) where each draw has `number` (B, R) hits."""
        # With each draw's counts raised above those of the one before, one search serves all.
        draw = np.arange(len(number))[:, None]
        raised = draw * (self.hits.max() + 2)
        flat = (self.running_hits + raised).ravel()
        number = number + raised
        after = np.minimum(np.searchsorted(flat, number), (draw + 1) * self.shape[0] - 1)
        share = (number - flat[after - 1]) / np.maximum(flat[after] - flat[after - 1], 1)
        return lambda sums: (1 - share) * sums.take(after - 1) + share * sums.take(after)

    def reader(self, sums: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        return lambda number: self.locate(number)(sums)
