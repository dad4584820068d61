"""One class's figures, from its matches."""

import numpy as np

from flashbev_det.metrics.tracking.matching import Matcher, Matches
from flashbev_det.metrics.tracking.protocol import FIGURES, RECALLS, TrackingProtocol
from flashbev_det.metrics.tracking.tracks import TrackPoints


def class_figures(
    wanted: TrackPoints,
    found: TrackPoints,
    step: np.ndarray,
    seconds: np.ndarray,
    protocol: TrackingProtocol,
    *,
    as_devkit: bool,
) -> dict[str, float]:
    """AMOTA and AMOTP are means over `RECALLS`. The rest is taken at the threshold with the best MOTA.

    Args:
        step: (F,) each frame's position in its scene.
        seconds: (F,) how long each frame lasts.
        as_devkit: As for `Matcher`.
    """
    if not len(wanted):
        return dict.fromkeys(FIGURES, np.nan)
    reach = protocol.dist_th_tp
    matcher = Matcher(wanted, found, step, reach, as_devkit=as_devkit)
    thresholds, repeats = np.unique(_thresholds(matcher, found, len(wanted)), return_counts=True)
    if not len(thresholds):
        known = {"gt": len(wanted), "fn": len(wanted), "ml": len(np.unique(wanted.track))}
        return protocol.metric_worst | known | dict.fromkeys(("fp", "ids", "frag"), np.nan)

    matches = matcher.match(thresholds)
    curves = _curves(matches, wanted)
    best, unreached = curves["mota"].argmax(), len(RECALLS) - repeats.sum()
    return {
        "amota": repeats @ curves["motar"] / len(RECALLS),
        "amotp": (repeats @ curves["motp"] + unreached * reach) / len(RECALLS),
        "gt": len(wanted),
        **{name: curve[best] for name, curve in curves.items()},
        **_object_figures(wanted.track, matches.found[best] >= 0, seconds[wanted.frame]),
    }


def _thresholds(matcher: Matcher, found: TrackPoints, annotations: int) -> np.ndarray:
    """The score at each of `RECALLS` that is reached when all predictions count. A switch is no hit."""
    matches = matcher.match(np.array([-np.inf]))
    scores = np.sort(found.score[matches.found[(matches.found >= 0) & ~matches.is_switch]])[::-1]
    if not len(scores):
        return scores
    recalls = np.arange(1, len(scores) + 1) / annotations
    return np.interp(RECALLS[recalls[-1] >= RECALLS], recalls, scores)


def _curves(matches: Matches, wanted: TrackPoints) -> dict[str, np.ndarray]:
    """Figures (T,) by threshold. Each threshold has a hit, since it is at most the best hit's score."""
    matched, switches = (matches.found >= 0).sum(1), matches.is_switch.sum(1)
    hits, misses, false = matched - switches, len(wanted) - matched, matches.predictions.sum(1) - matched
    in_use = matches.predictions > 0  # A frame without any box of the class is not counted.
    in_use[:, wanted.frame] = True
    return {
        "recall": matched / len(wanted),
        "motar": np.maximum(1 - false / hits, 0),
        "mota": np.maximum(1 - (misses + switches + false) / len(wanted), 0),
        "motp": matches.distance.sum(1) / matched,
        "faf": 100 * false / in_use.sum(1),
        "tp": hits,
        "fp": false,
        "fn": misses,
        "ids": switches,
    }


def _object_figures(track: np.ndarray, is_matched: np.ndarray, seconds: np.ndarray) -> dict[str, float]:
    """How well whole objects are covered. Takes (G,) by frame, where no object skips a frame."""
    order = np.argsort(track, kind="stable")
    is_matched, position = is_matched[order], np.arange(len(track))
    _, starts, lengths = np.unique(track[order], return_index=True, return_counts=True)
    share = np.add.reduceat(is_matched, starts, dtype=int) / lengths
    tracked, before_start = share > 0, starts.repeat(lengths) - 1

    clock = np.append(0, seconds[order].cumsum())  # At each row's start.
    last_match = np.maximum.accumulate(np.where(is_matched, position, before_start))
    missed_for = clock[position + 1] - clock[last_match + 1]
    first_match = np.minimum.reduceat(np.where(is_matched, position, len(track)), starts)
    is_resumed = is_matched[1:] & ~is_matched[:-1] & (position > first_match.repeat(lengths))[1:]
    return {
        "mt": (share >= 0.8).sum(),
        "ml": (share < 0.2).sum(),
        "frag": is_resumed.sum(),
        "tid": (clock[first_match] - clock[starts])[tracked].mean(),
        "lgd": np.maximum.reduceat(missed_for, starts)[tracked].mean(),
    }
