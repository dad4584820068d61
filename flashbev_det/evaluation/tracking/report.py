"""Tracking scores are printed as a table, and on request beside the nuScenes devkit's own."""

import json
import math
import tempfile
import warnings
from collections.abc import Mapping
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from tabulate import tabulate

from flashbev_det.core.classes import NUSCENES
from flashbev_det.core.errors import require
from flashbev_det.core.files import write_file
from flashbev_det.data.tables.splits import Split
from flashbev_det.evaluation.detection.official import (
    devkit_errors,
    differences,
    require_devkit,
)
from flashbev_det.evaluation.detection.report import Report, build_report
from flashbev_det.evaluation.submission import Submission
from flashbev_det.evaluation.tracking.protocol import (
    COUNTS,
    FIGURES,
    TrackingProtocol,
    departures,
    tracked_names,
)
from flashbev_det.evaluation.tracking.scoring import Timeline, score_tracks

_SHOWN = ("gt", "amota", "amotp", "mota", "motp", "recall", "mt", "ml", "fp", "fn", "ids", "frag")


def tracking_report(
    submission: Submission, notes: list[str], split: Split, protocol: TrackingProtocol
) -> Report:
    """Score the tracks, and add to the `notes` what a reader needs to judge the scores."""
    frames = split.keyframes
    instance = split.annotations.instance
    timeline = Timeline(frames.scene, frames.timestamp, instance)
    scores = score_tracks(submission, split.ground_truth(), timeline, protocol)
    scores |= {"meta": submission.meta, "samples": len(submission.samples)}
    notes = [*split.notes, *notes]
    if len(set(instance.tolist())) == len(instance):
        notes.append("No object is labelled in two samples, so these scores say nothing of identities.")
    if not split.has_motion:  # Its timestamps may only fill the place of unknown ones.
        for figure in ("tid", "lgd"):
            scores[figure] = math.nan
            scores["label_metrics"][figure] = dict.fromkeys(protocol.tracking_names, math.nan)
    notes += [*departures(protocol, split.classes), *_class_notes(scores)]
    return build_report(scores, split.name, split.synthetic, len(frames), notes)


def _class_notes(scores: Report) -> list[str]:
    """Name the classes whose figures say nothing of a tracker's quality."""
    table = scores["label_metrics"]
    absent = [name for name, count in table["gt"].items() if math.isnan(count)]
    unreached = [name for name, count in table["tp"].items() if count == 0 and scores["boxes"]]
    notes = {
        "Classes without scored labels are left out of the means, as in the devkit": absent,
        "Classes under 10% recall get the worst figures, as in the devkit": unreached,
    }
    return [f"{note}: {', '.join(names)}." for note, names in notes.items() if names]


def format_tracking(report: Report) -> str:
    """Lay out a report for the terminal."""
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


def require_tracking_devkit(split: str, protocol: TrackingProtocol) -> None:
    """Refuse, before any work is done, to score tracks in a way that the devkit could not follow."""
    require_devkit(split)
    require(
        find_spec("motmetrics") and version("motmetrics").startswith("1.4."),
        "the devkit's tracking scorer needs motmetrics 1.4, whose figures ours follow: "
        "pip install 'motmetrics~=1.4.0'",
    )
    require(
        set(protocol.tracking_names) == set(tracked_names(NUSCENES)),
        "scoring.official: the devkit cannot score other tracking classes than its seven, and here they are "
        + ", ".join(protocol.tracking_names),
    )


def devkit_tracking(results: Path, tables: Path, split: str, cfg: Mapping[str, object]) -> Report:
    """Return the devkit's summary of a submission file, by the protocol `cfg`."""
    with (
        devkit_errors(results),
        tempfile.TemporaryDirectory() as scratch,
        warnings.catch_warnings(record=True),
    ):
        from nuscenes.eval.tracking.data_classes import TrackingConfig
        from nuscenes.eval.tracking.evaluate import TrackingEval

        protocol = TrackingConfig(**cfg, pretty_tracking_names={}, tracking_colors={})
        evaluation = TrackingEval(
            protocol, str(results), split, scratch, tables.name, str(tables.parent), False
        )
        return dict(evaluation.evaluate()[0].serialize())


def tracking_differences(ours: Report, theirs: Report) -> list[tuple[float, str]]:
    """Return the distance and the name of every figure, overall and by class."""
    return list(differences(ours, {key: theirs[key] for key in (*FIGURES, "label_metrics")}))


def check_tracking(report: Report, results: Path, tables: Path, split: str, folder: Path) -> str:
    """Write the devkit's summary into `folder`, and say how far the scores of `report` are from it."""
    theirs = devkit_tracking(results, tables, split, report["cfg"])
    write_file(folder / "metrics_official.json", json.dumps(theirs, indent=2))
    largest, name = max(found := tracking_differences(report, theirs))
    return (
        f"nuscenes-devkit {version('nuscenes-devkit')} with motmetrics {version('motmetrics')}: "
        f"{headline(theirs)}\nThe largest difference from the devkit, over {len(found)} figures, is "
        f"{largest:.1e}{f', in {name}' if largest else ''}."
    )
