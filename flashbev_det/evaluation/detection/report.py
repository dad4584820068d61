"""Scores are written as `metrics.json`, and printed as a table for people."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, cast

from tabulate import tabulate

from flashbev_det.core.files import Outputs, write_file
from flashbev_det.evaluation.detection.kitti import format_kitti
from flashbev_det.evaluation.detection.scoring import DetectionScores, class_errors, overall_errors

_LACKED = {"orient_err": "headings", "vel_err": "velocities", "attr_err": "attributes"}
_COUNTS = ("samples", "boxes", "eval_time", "synthetic", "imported")  # These describe the run.
_DETAILS = ("cfg", "iou_thresholds", "label_aps", "label_tp_errors", "tp_scores", "label_metrics")
_ERRORS = {"trans_err": "ATE", "scale_err": "ASE", "orient_err": "AOE", "vel_err": "AVE", "attr_err": "AAE"}
_MOST_SHOWN = 9


Report = dict[str, Any]  # Each of a model's tasks adds scores of its own, so the keys are open.


class DetectionReport(DetectionScores):
    """A report on boxes has what `build_report` adds to their scores."""

    samples: int
    split: str
    synthetic: bool
    notes: list[str]


def scored_task(folder: Path) -> Literal["model", "tracking", "kitti"] | None:
    """Say what the folder's `metrics.json` is of, or None if there is none that `write_report` wrote."""
    file = folder / "metrics.json"
    keys = set(re.findall(rb'^  "(\w+)":', file.read_bytes(), re.MULTILINE)) if file.is_file() else set()
    if not {b"samples", b"notes"} <= keys:
        return None
    if b"amota" in keys:
        return "tracking"
    return "model" if b"split" in keys else "kitti"


def has_other_scores(folder: Path) -> bool:
    """Say whether the folder's `metrics.json` is of tracks or is a user's own, and so must be kept."""
    return (folder / "metrics.json").exists() and scored_task(folder) in (None, "tracking")


SCORES = Outputs(
    ("metrics.json", "metrics_official.json", "pr_curves.png"),
    lambda file: not has_other_scores(file.parent),
)


def headlines(scores: Report) -> dict[str, str]:
    """Return the keys of the main scores that a model has, with their names for people."""
    masks = [key for key in scores if key.endswith("_iou") and f"{key}_all" in scores]
    names = {"mean_ap": "mAP", "nd_score": "NDS"}
    if scores.get("unknown_errors") and not scores.get("imported"):  # Otherwise it equals NDS.
        names["nd_score_known"] = "NDS-known"
    names |= {"mean_ap_bev": "BEV mAP", "mean_ap_3d": "3D mAP", "weighted_ap": "weighted AP"}
    names |= {key: f"{key.removesuffix('_miou')} mIoU" for key in scores if key.endswith("_miou")}
    names |= {key: f"{key.removesuffix('_iou')} IoU" for key in masks}
    return {key: name for key, name in names.items() if key in scores}


def selection_key(scores: Report) -> str | None:
    """Name the score that tells which of two checkpoints is the better one, if there is any."""
    keys = ["weighted_ap", *(key for key in headlines(scores) if key != "mean_ap")]
    return next((key for key in keys if key in scores), None)


def numbers(scores: Report) -> dict[str, float]:
    """Pick the scores that are single numbers."""
    single = {key: float(value) for key, value in scores.items() if isinstance(value, int | float)}
    return {key: value for key, value in single.items() if key not in _COUNTS}


def all_scores(scores: Report) -> dict[str, float]:
    """Give the single numbers, and those by class or by kind that are defined, by their paths in `scores`."""
    groups = {
        key: value
        for key, value in scores.items()
        if isinstance(value, dict) and key not in _DETAILS and not key.endswith("_rule")
    }
    if "unknown_errors" in scores:
        groups["tp_errors"] = overall_errors(cast(DetectionScores, scores))
    return numbers(scores) | dict(_fractions(groups))


def _fractions(group: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in group.items():
        if isinstance(value, dict):
            yield from _fractions(value, f"{prefix}{key}/")
        elif isinstance(value, float) and not math.isnan(value):
            yield f"{prefix}{key}", value


def main_scores(scores: Report) -> dict[str, str]:
    """Choose those of `all_scores` that a table of several runs shows, with their names for people."""
    every = all_scores(scores)
    errors = {f"tp_errors/{key}": name for key, name in _ERRORS.items() if f"tp_errors/{key}" in every}
    return headlines(scores) | errors or {key: key for key in list(every)[:_MOST_SHOWN]}


def build_report(
    scores: Mapping[str, object], split: str, synthetic: bool, split_samples: int, notes: Sequence[str]
) -> Report:
    """Add the split, and the notes that a reader needs to judge `scores`."""
    report: Report = dict(scores)
    notes = [*notes, *report.pop("detection_notes", ())]
    if report["samples"] < split_samples:
        notes.append(f"Only {report['samples']} of the {split_samples} samples of {split} are covered.")
    if report.get("boxes") == 0:
        notes.append("There are no predicted boxes.")
    if absent := [name for name, count in report.get("label_counts", {}).items() if not count]:
        is_left_out = math.isnan(report["mean_dist_aps"][absent[0]])
        fate = "are left out of the means" if is_left_out else "count as AP 0, as in the devkit"
        notes.append(f"Classes without scored boxes {fate}: {', '.join(absent)}.")
    if unknown := report.get("unknown_errors"):
        lacked = [
            f"{_LACKED[error]} (of {', '.join(names)})" if names else _LACKED[error]
            for error, names in unknown.items()
        ]
        effect = (
            "NDS is over the errors that exist."
            if report.get("imported")
            else "NDS counts such an error as 1, so perfect boxes score less than 1. "
            "NDS-known (nd_score_known) is over the errors that exist."
        )
        notes.append(f"The labels have no {' and no '.join(lacked)}. {effect}")
    return {**report, "split": split, "synthetic": synthetic, "notes": notes}


def write_report(folder: Path, report: Mapping[str, object]) -> None:
    """Write `metrics.json` into `folder`."""
    summary = {key: value for key, value in report.items() if key != "precision"}  # That is for a plot.
    write_file(folder / "metrics.json", json.dumps(summary, indent=2))


def format_report(report: Report) -> str:
    """Lay out a report for the terminal."""
    lines = [f"{'Synthetic ' if report['synthetic'] else ''}{report['split']}, samples: {report['samples']}"]
    if "mean_ap" in report:
        lines.append(_class_table(cast(DetectionScores, report)))
    for task in (key.removesuffix("_miou") for key in report if key.endswith("_miou")):
        ious = [
            (name, None if math.isnan(iou) else iou) for name, iou in report.get(f"{task}_iou", {}).items()
        ]
        lines.append(tabulate(ious, [task, "IoU"], floatfmt=".3f", missingval="-"))
    rest = numbers(report)
    figures = []
    for key, name in headlines(report).items():
        hidden = f" ({rest.pop(f'{key}_all'):.4f} with hidden ones)" if f"{key}_all" in rest else ""
        figures.append(f"{name} {rest.pop(key):.4f}{hidden}")
    apart = ("active_centres", "nd_score_known")
    figures += [f"{key} {value:.4f}" for key, value in rest.items() if key not in apart]
    lines.append("   ".join(figures))
    for key in (key for key in report if key.endswith("_iou_by_range")):
        bands = [f"{band}: {'-' if math.isnan(iou) else f'{iou:.3f}'}" for band, iou in report[key].items()]
        lines.append(f"{key.removesuffix('_iou_by_range')} IoU {'   '.join(bands)}")
    if "kitti" in report:
        lines.append(format_kitti(report["kitti"]))
    lines += [f"Note: {note}" for note in report["notes"]]
    if not math.isnan(report.get("active_centres", math.nan)):
        lines.append(f"Objects whose centre cell was active: {100 * report['active_centres']:.1f}%")
    return "\n".join(lines)


def _class_table(scores: DetectionScores) -> str:
    """Lay out a row for each class and one for all, with a dash for each figure that is undefined."""
    counts = scores["label_counts"]
    rows: list[list[str | float]] = [
        [name, count, scores["mean_dist_aps"][name], *class_errors(scores, name).values()]
        for name, count in counts.items()
    ]
    total: list[str | float] = [
        "all",
        sum(counts.values()),
        scores["mean_ap"],
        *overall_errors(scores).values(),
    ]
    headers = ["class", "boxes", "AP", *_ERRORS.values()]
    if "iou_thresholds" in scores:
        headers += ["at IoU", "BEV AP", "3D AP"]
        for row, name in zip(rows, counts, strict=True):
            row += [scores["iou_thresholds"][name], scores["ap_bev"][name], scores["ap_3d"][name]]
        total += [math.nan, scores["mean_ap_bev"], scores["mean_ap_3d"]]
    cells = [[None if value != value else value for value in row] for row in (*rows, total)]
    return tabulate(cells, headers, floatfmt=".3f", missingval="-")
