"""All figures of one run, and `analysis.json`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import msgspec
import numpy as np

from flashbev_det.evaluation.analysis import resampling
from flashbev_det.evaluation.analysis.causes import Cause, causes
from flashbev_det.evaluation.analysis.run import Run
from flashbev_det.evaluation.analysis.slices import Position, Slice, position, slices
from flashbev_det.evaluation.analysis.thresholds import (
    Confusion,
    Thresholds,
    WorstSample,
    confusion,
    outcomes,
    thresholds,
    worst_samples,
)
from flashbev_det.evaluation.detection.report import Report
from flashbev_det.evaluation.detection.scoring import ERRORS, defined_mean


@dataclass(frozen=True)
class Analysis:
    """It is small, and keeps none of the run's large arrays alive."""

    file: str  # Without its folders, since people share the report.
    samples: np.ndarray
    report: Report  # As from `score`.
    slices: dict[str, list[Slice]]
    causes: dict[str, Cause]
    thresholds: Thresholds
    confusion: Confusion
    position: Position
    offsets: np.ndarray  # (N, 2): some boxes' position errors, to plot
    worst: list[WorstSample]
    resampled: resampling.Resampled | None

    def class_errors(self, name: str) -> dict[str, float]:
        """Return a class's errors, with NaN for one that its labels lack, which nuScenes counts as 1."""
        unknown = self.report["unknown_errors"]
        errors = self.report["label_tp_errors"][name]
        return {error: np.nan if name in unknown.get(error, ()) else errors[error] for error in ERRORS}

    def mean_error(self, error: str) -> float:
        """Return the scorer's mean, but if some labels lack the error, that of the classes that have it."""
        if error not in self.report["unknown_errors"]:
            return float(self.report["tp_errors"][error])
        present = [name for name, count in self.report["label_counts"].items() if count]
        return defined_mean(self.class_errors(name)[error] for name in present)


@dataclass(frozen=True)
class Finding:
    section: str  # Of the page.
    claim: str
    detail: str


def analyse(file: str, run: Run, report: Report, worst: int, *, resample: bool) -> Analysis:
    limits = thresholds(run)
    seen = outcomes(run, limits)
    return Analysis(
        PurePath(file).name,
        run.samples,
        report,
        slices(run, report["mean_dist_aps"]),
        causes(run),
        limits,
        confusion(run, seen),
        *position(run, limits),
        worst_samples(run, seen, worst),
        resampling.resample(run) if resample else None,
    )


def as_json(
    runs: Sequence[Analysis], comparison: resampling.Comparison | None, findings: Sequence[Finding]
) -> bytes:
    """Standard JSON, in which an undefined figure is null."""
    content = {"findings": [f"{each.claim} {each.detail}" for each in findings], **_entries(runs[0])}
    if comparison:
        content |= {"differences": comparison, "against": _entries(runs[1])}
    return msgspec.json.format(msgspec.json.encode(content, enc_hook=lambda array: array.tolist()), indent=1)


def _entries(run: Analysis) -> dict[str, Any]:
    scores = {key: value for key, value in run.report.items() if key not in ("precision", "eval_time")}
    # A detector may have put anything here, such as its checkpoint's path. The protocol has only flags.
    scores["meta"] = {key: value for key, value in scores["meta"].items() if isinstance(value, bool)}
    parts = {name: getattr(run, name) for name in ("causes", "slices", "confusion", "position", "thresholds")}
    worst = [
        {"token": each.token, "scene": each.scene}
        | {name: len(getattr(each.outcomes, name)) for name in ("missed", "false", "found")}
        for each in run.worst
    ]
    return {"results": run.file, **scores, **parts, "worst_samples": worst}
