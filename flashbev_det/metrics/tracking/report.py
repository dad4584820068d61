"""Tracking scores as a table for people."""

import math

from tabulate import tabulate

from flashbev_det.metrics.report import Report
from flashbev_det.metrics.tracking.protocol import COUNTS

_SHOWN = ("gt", "amota", "amotp", "mota", "motp", "recall", "mt", "ml", "fp", "fn", "ids", "frag")


def class_notes(scores: Report) -> list[str]:
    """On the classes whose figures say nothing of a tracker's quality."""
    table = scores["label_metrics"]
    absent = [name for name, count in table["gt"].items() if math.isnan(count)]
    unreached = [name for name, count in table["tp"].items() if count == 0 and scores["boxes"]]
    notes = {
        "Classes without scored labels are left out of the means, as in the devkit": absent,
        "Classes under 10% recall get the worst figures, as in the devkit": unreached,
    }
    return [f"{note}: {', '.join(names)}." for note, names in notes.items() if names]


def format_tracking(report: Report) -> str:
    table = report["label_metrics"]
    rows = [[name, *(_cell(figure, table[figure][name]) for figure in _SHOWN)] for name in table["gt"]]
    overall = report | {"gt": sum(count for count in table["gt"].values() if not math.isnan(count))}
    rows.append(["all", *(_cell(figure, overall[figure]) for figure in _SHOWN)])
    headers = ["class", "boxes", *map(str.upper, _SHOWN[1:])]
    return "\n".join(
        [
            f"{'Synthetic ' if report['synthetic'] else ''}{report['split']}, samples: {report['samples']}",
            tabulate(rows, headers, disable_numparse=True, colalign=["left", *["right"] * len(_SHOWN)]),
            headline(report),
            *(f"Note: {note}" for note in report["notes"]),
        ]
    )


def headline(scores: Report) -> str:
    return f"AMOTA {scores['amota']:.4f}   AMOTP {scores['amotp']:.4f}"


def _cell(figure: str, value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.0f}" if figure in (*COUNTS, "gt") else f"{value:.3f}"
