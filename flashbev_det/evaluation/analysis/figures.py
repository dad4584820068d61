"""All figures of one run are gathered here, and written as `analysis.json`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import msgspec
import numpy as np

from flashbev_det.core.errors import UserError
from flashbev_det.data.tables.root import Index
from flashbev_det.data.tables.splits import Split
from flashbev_det.evaluation.analysis import resampling
from flashbev_det.evaluation.analysis.causes import Cause, causes
from flashbev_det.evaluation.analysis.run import Run, match_run
from flashbev_det.evaluation.analysis.slices import Position, Slice, position, slices
from flashbev_det.evaluation.analysis.thresholds import (
    Confusion,
    ThresholdCurves,
    WorstSample,
    confusion,
    outcomes,
    thresholds,
    worst_samples,
)
from flashbev_det.evaluation.detection.protocol import Protocol, iou_thresholds
from flashbev_det.evaluation.detection.report import DetectionReport, build_report
from flashbev_det.evaluation.detection.scoring import (
    class_errors,
    overall_errors,
    summarise,
)
from flashbev_det.evaluation.submission import read_results
from flashbev_det.settings.verbs import Analyze


@dataclass(frozen=True)
class Analysis:
    """An analysis holds one run's figures. It is small, and keeps none of the run's large arrays alive."""

    file: str  # Without its folders, since people share the report.
    samples: np.ndarray
    report: DetectionReport  # As from `score`.
    slices: dict[str, list[Slice]]
    causes: dict[str, Cause]
    thresholds: ThresholdCurves
    confusion: Confusion
    position: Position
    offsets: np.ndarray  # (N, 2): some boxes' position errors, to plot
    worst: list[WorstSample]
    resampled: resampling.Resampled | None

    def class_errors(self, name: str) -> dict[str, float]:
        """Return a class's errors, with NaN for one that its labels lack, which nuScenes counts as 1."""
        return class_errors(self.report, name)

    def mean_error(self, error: str) -> float:
        """Return the scorer's mean, but if some labels lack the error, that of the classes that have it."""
        return overall_errors(self.report)[error]


@dataclass(frozen=True)
class Finding:
    """A finding is one conclusion in words."""

    section: str  # Of the page.
    claim: str
    detail: str


def analyse_file(path: Path, index: Index, split: Split, protocol: Protocol, settings: Analyze) -> Analysis:
    """Score a submission file as `flashbev score` does, and break its errors down."""
    least_iou = iou_thresholds(split.classes.names, settings.scoring, split.imported)
    submission, notes = read_results(path, index, split)
    try:
        run = match_run(submission, split, protocol, least_iou)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    scores = dict(summarise(run.classes, run.truth, run.samples, protocol, least_iou))
    scores |= {"boxes": len(submission.boxes), "meta": submission.meta, "samples": len(run.samples)}
    del submission
    report = build_report(scores, split.name, split.synthetic, len(split.keyframes), [*split.notes, *notes])
    name = os.fsencode(path.name).decode(errors="backslashreplace")
    return analyse(
        name, run, cast(DetectionReport, report), settings.worst, resample=settings.against is not None
    )


def analyse(file: str, run: Run, report: DetectionReport, worst: int, *, resample: bool) -> Analysis:
    """Compute every figure of a run, with the `worst` samples, and the bootstrap's draws if asked."""
    limits = thresholds(run)
    seen = outcomes(run, limits)
    return Analysis(
        file,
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
    """Encode the runs as standard JSON, in which an undefined figure is null."""
    content = {"findings": [f"{each.claim} {each.detail}" for each in findings], **_entries(runs[0])}
    if comparison:
        content |= {"differences": comparison, "against": _entries(runs[1])}
    return msgspec.json.format(msgspec.json.encode(content, enc_hook=lambda array: array.tolist()), indent=1)


def _entries(run: Analysis) -> dict[str, object]:
    scores = {key: value for key, value in run.report.items() if key not in ("precision", "eval_time")}
    parts = {name: getattr(run, name) for name in ("causes", "slices", "confusion", "position", "thresholds")}
    worst = [
        {"token": each.token, "scene": each.scene}
        | {name: len(getattr(each.outcomes, name)) for name in ("missed", "false", "found")}
        for each in run.worst
    ]
    return {"results": run.file, **scores, **parts, "worst_samples": worst}
