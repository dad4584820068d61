"""Scores as `metrics.json`, and as a table for people."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

from flashbev_det.metrics.scoring import ERRORS

Report = dict[str, Any]

HEADLINES = {"mean_ap": "mAP", "nd_score": "NDS", "vehicle_iou": "vehicle IoU"}  # A model may lack any.


def build_report(
    scores: dict[str, Any],
    *,
    split: str,
    synthetic: bool,
    split_samples: int,
    boxes: int | None,
    notes: Sequence[str],
) -> Report:
    """Add what a reader needs to judge `scores`, which cover `boxes` detections, if the model gives any."""
    notes = [*notes, *subset_notes(scores["samples"], split_samples, split)]
    if boxes == 0:
        notes.append("There are no predicted boxes.")
    if absent := [name for name, count in scores.get("label_counts", {}).items() if not count]:
        notes.append(f"Classes without scored boxes count as AP 0, as in the devkit: {', '.join(absent)}.")
    return {**scores, "split": split, "synthetic": synthetic, "notes": notes}


def subset_notes(samples: int, split_samples: int, split: str) -> list[str]:
    note = f"Only {samples} of the {split_samples} samples of {split} are covered."
    return [note] if samples < split_samples else []


def write_report(folder: Path, report: Report) -> None:
    summary = {key: value for key, value in report.items() if key != "precision"}  # That is for a plot.
    (folder / "metrics.json").write_text(json.dumps(summary, indent=2))


def format_report(report: Report) -> str:
    lines = [f"{'Synthetic ' if report['synthetic'] else ''}{report['split']}, samples: {report['samples']}"]
    if "mean_ap" in report:
        lines.append(_class_table(report))
    lines.append("   ".join(f"{name} {report[key]:.4f}" for key, name in HEADLINES.items() if key in report))
    if "vehicle_iou" in report:
        lines[-1] += f" ({report['vehicle_iou_all']:.4f} with hidden ones)"
    lines += [f"Note: {note}" for note in report["notes"]]
    if "active_centres" in report:
        lines.append(f"Objects whose centre cell was active: {100 * report['active_centres']:.1f}%")
    return "\n".join(lines)


def _class_table(report: Report) -> str:
    rows = [
        [name, count, report["mean_dist_aps"][name], *(report["label_tp_errors"][name][e] for e in ERRORS)]
        for name, count in report["label_counts"].items()
    ]
    total = sum(report["label_counts"].values())
    rows.append(["all", total, report["mean_ap"], *(report["tp_errors"][error] for error in ERRORS)])
    rows = [[None if value != value else value for value in row] for row in rows]
    return tabulate(
        rows, ["class", "boxes", "AP", "ATE", "ASE", "AOE", "AVE", "AAE"], floatfmt=".3f", missingval="-"
    )
