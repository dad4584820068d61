"""`scoring.official=true` for tracking: the nuScenes devkit's own scores beside ours."""

import json
import tempfile
import warnings
from collections.abc import Mapping
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from flashbev_det.classes import NUSCENES
from flashbev_det.errors import require
from flashbev_det.metrics.official import devkit_errors, differences, require_devkit
from flashbev_det.metrics.report import Report
from flashbev_det.metrics.tracking.protocol import FIGURES, TrackingProtocol, tracked_names
from flashbev_det.metrics.tracking.report import headline
from flashbev_det.outputs import write_file


def require_tracking_devkit(split: str, protocol: TrackingProtocol) -> None:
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


def devkit_tracking(results: Path, tables: Path, split: str, cfg: Mapping[str, Any]) -> Report:
    """The devkit's summary of a submission file, by the protocol `cfg`."""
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
    """The distance and the name of every figure, overall and by class."""
    return list(differences(ours, {key: theirs[key] for key in (*FIGURES, "label_metrics")}))


def check_tracking(report: Report, results: Path, tables: Path, split: str, folder: Path) -> str:
    """Writes the devkit's summary into `folder`, and says how far the scores of `report` are from it."""
    theirs = devkit_tracking(results, tables, split, report["cfg"])
    write_file(folder / "metrics_official.json", json.dumps(theirs, indent=2))
    largest, name = max(found := tracking_differences(report, theirs))
    return (
        f"nuscenes-devkit {version('nuscenes-devkit')} with motmetrics {version('motmetrics')}: "
        f"{headline(theirs)}\nThe largest difference from the devkit, over {len(found)} figures, is "
        f"{largest:.1e}{f', in {name}' if largest else ''}."
    )
