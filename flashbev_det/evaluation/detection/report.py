"""Scores as `metrics.json`, and as a table for people."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

from flashbev_det.core.files import Outputs, write_file
from flashbev_det.evaluation.detection.kitti import format_kitti
from flashbev_det.evaluation.detection.scoring import ERRORS

Report = dict[str, Any]

_LACKED = {"orient_err": "headings", "vel_err": "velocities", "attr_err": "attributes"}
_COUNTS = ("samples", "boxes", "eval_time", "synthetic", "imported")  # These describe the run.


def has_tracking_scores(folder: Path) -> bool:
    """Say whether the folder's `metrics.json` is of tracks, so that other scores must not replace it."""
    report = folder / "metrics.json"
    return report.is_file() and b'\n  "amota":' in report.read_bytes()


SCORES = Outputs(
    ("metrics.json", "metrics_official.json", "pr_curves.png"),
    lambda file: not has_tracking_scores(file.parent),
)


def headlines(scores: Report) -> dict[str, str]:
    """The keys of the main scores that a model has, with their names for people."""
    masks = [key for key in scores if key.endswith("_iou") and f"{key}_all" in scores]
    names = {"mean_ap": "mAP", "nd_score": "NDS"}
    if scores.get("unknown_errors") and not scores.get("imported"):  # Otherwise it equals NDS.
        names["nd_score_known"] = "NDS-known"
    names |= {"mean_ap_bev": "BEV mAP", "mean_ap_3d": "3D mAP", "weighted_ap": "weighted AP"}
    names |= {key: f"{key.removesuffix('_iou')} IoU" for key in masks}
    return {key: name for key, name in names.items() if key in scores}


def selection_key(scores: Report) -> str | None:
    """Name the score that tells which of two checkpoints is the better one, if there is any."""
    keys = ["weighted_ap", *(key for key in headlines(scores) if key != "mean_ap")]
    return next((key for key in keys if key in scores), None)


def numbers(scores: Report) -> dict[str, float]:
    """The scores that are single numbers."""
    single = {key: float(value) for key, value in scores.items() if isinstance(value, int | float)}
    return {key: value for key, value in single.items() if key not in _COUNTS}


def build_report(
    scores: Report, split: str, synthetic: bool, split_samples: int, notes: Sequence[str]
) -> Report:
    """Adds what a reader needs to judge `scores`."""
    scores = dict(scores)
    notes = [*notes, *scores.pop("detection_notes", ())]
    if scores["samples"] < split_samples:
        notes.append(f"Only {scores['samples']} of the {split_samples} samples of {split} are covered.")
    if scores.get("boxes") == 0:
        notes.append("There are no predicted boxes.")
    if absent := [name for name, count in scores.get("label_counts", {}).items() if not count]:
        is_left_out = math.isnan(scores["mean_dist_aps"][absent[0]])
        fate = "are left out of the means" if is_left_out else "count as AP 0, as in the devkit"
        notes.append(f"Classes without scored boxes {fate}: {', '.join(absent)}.")
    if unknown := scores.get("unknown_errors"):
        lacked = [
            f"{_LACKED[error]} (of {', '.join(names)})" if names else _LACKED[error]
            for error, names in unknown.items()
        ]
        effect = (
            "NDS is over the errors that exist."
            if scores.get("imported")
            else "NDS counts such an error as 1, so perfect boxes score less than 1. "
            "NDS-known (nd_score_known) is over the errors that exist."
        )
        notes.append(f"The labels have no {' and no '.join(lacked)}. {effect}")
    return {**scores, "split": split, "synthetic": synthetic, "notes": notes}


def write_report(folder: Path, report: Report) -> None:
    summary = {key: value for key, value in report.items() if key != "precision"}  # That is for a plot.
    write_file(folder / "metrics.json", json.dumps(summary, indent=2))


def format_report(report: Report) -> str:
    lines = [f"{'Synthetic ' if report['synthetic'] else ''}{report['split']}, samples: {report['samples']}"]
    if "mean_ap" in report:
        lines.append(_class_table(report))
    rest, figures = numbers(report), []
    for key, name in headlines(report).items():
        hidden = f" ({rest.pop(f'{key}_all'):.4f} with hidden ones)" if f"{key}_all" in rest else ""
        figures.append(f"{name} {rest.pop(key):.4f}{hidden}")
    apart = ("active_centres", "nd_score_known")
    figures += [f"{key} {value:.4f}" for key, value in rest.items() if key not in apart]
    lines.append("   ".join(figures))
    if "kitti" in report:
        lines.append(format_kitti(report))
    lines += [f"Note: {note}" for note in report["notes"]]
    if not math.isnan(report.get("active_centres", math.nan)):
        lines.append(f"Objects whose centre cell was active: {100 * report['active_centres']:.1f}%")
    return "\n".join(lines)


def _class_table(report: Report) -> str:
    rows = [
        [name, count, report["mean_dist_aps"][name], *(report["label_tp_errors"][name][e] for e in ERRORS)]
        for name, count in report["label_counts"].items()
    ]
    total = sum(report["label_counts"].values())
    rows.append(["all", total, report["mean_ap"], *(report["tp_errors"][error] for error in ERRORS)])
    headers = ["class", "boxes", "AP", "ATE", "ASE", "AOE", "AVE", "AAE"]
    if "iou_thresholds" in report:
        headers += ["at IoU", "BEV AP", "3D AP"]
        for row in rows[:-1]:
            row += [report[key][row[0]] for key in ("iou_thresholds", "ap_bev", "ap_3d")]
        rows[-1] += [None, report["mean_ap_bev"], report["mean_ap_3d"]]
    rows = [[None if value != value else value for value in row] for row in rows]
    return tabulate(rows, headers, floatfmt=".3f", missingval="-")
