"""With `scoring.official=true`, the nuScenes devkit scores a file too, and is compared with our scorer."""

import json
import math
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from flashbev_det.core.errors import UserError, require
from flashbev_det.core.files import write_file
from flashbev_det.data.tables.labels import DETECTION_CLASSES, SPLITS
from flashbev_det.data.tables.splits import Split
from flashbev_det.evaluation.detection.protocol import PROTOCOL, Protocol
from flashbev_det.evaluation.detection.report import Report

_SCORES = ("mean_ap", "nd_score", "mean_dist_aps", "label_aps", "tp_errors", "tp_scores", "label_tp_errors")
CANNOT = "scoring.official: the devkit cannot score"


def require_devkit_can_score(split: Split, protocol: Protocol) -> None:
    """Refuse, before any work is done, to score detections in a way that the devkit could not follow."""
    require_devkit(split.name)
    require(
        set(protocol.class_range) == set(PROTOCOL.class_range),
        f"{CANNOT} other classes than its ten, and here they are {', '.join(protocol.class_range)}",
    )
    require_official_dataset(split)


def require_devkit(split: str) -> None:
    """Refuse to go on without the devkit, or with a split that it cannot be told by name."""
    require(
        find_spec("nuscenes"),
        "scoring.official needs the nuScenes devkit, which is not installed: "
        "pip install nuscenes-devkit (it needs Python 3.12 or older)",
    )
    require(split != "listed scenes", f"{CANNOT} a list of scenes: name them as a split in splits.json")


def require_official_dataset(split: Split) -> None:
    """Refuse categories that the devkit would drop, and a split that it has another list of scenes for."""
    require(not split.members, f"{CANNOT} several datasets at once")
    used = split.categories[np.unique(split.annotations.category[split.annotations.boxes.label >= 0])]
    foreign = ", ".join(name for name in used.tolist() if name not in DETECTION_CLASSES)
    require(not foreign, f"{CANNOT} the categories {foreign}: it knows only nuScenes', such as vehicle.car")
    require(
        split.name not in SPLITS or set(split.keyframes.scene.tolist()) <= set(SPLITS[split.name]),
        f"{CANNOT} a split {split.name} of other scenes than the official one: rename it in splits.json",
    )


@contextmanager
def devkit_errors(results: Path) -> Iterator[None]:
    """Turn the devkit's refusal of a dataset or a file, which may be any error, into a `UserError`."""
    try:
        yield
    except Exception as error:
        reason = str(error).removeprefix("Error: ") if isinstance(error, AssertionError) else repr(error)
        raise UserError(
            f"{CANNOT} {results} on this dataset, so metrics.json has only our scores. It says: {reason}"
        ) from error


def devkit_detection(results: Path, tables: Path, split: str, cfg: Mapping[str, object]) -> Report:
    """Return the devkit's summary of a submission file, by the protocol `cfg`."""
    with devkit_errors(results), tempfile.TemporaryDirectory() as scratch:
        from nuscenes import NuScenes
        from nuscenes.eval.detection.data_classes import DetectionConfig
        from nuscenes.eval.detection.evaluate import DetectionEval

        dataset = NuScenes(tables.name, str(tables.parent), verbose=False)
        protocol = DetectionConfig.deserialize(cfg)
        evaluation = DetectionEval(dataset, protocol, str(results), split, scratch, verbose=False)
        return dict(evaluation.evaluate()[0].serialize())


def differences(ours: Any, theirs: Any, path: str = "") -> Iterator[tuple[float, str]]:
    """Yield the distance and the dotted name of each number in `theirs`. NaN equals only NaN."""
    if isinstance(theirs, Mapping):
        for key, value in theirs.items():
            yield from differences(ours[key], value, f"{path}{key}.")
    elif math.isnan(ours) or math.isnan(theirs):
        yield 0.0 if math.isnan(ours) and math.isnan(theirs) else math.inf, path[:-1]
    else:
        yield float(abs(ours - theirs)), path[:-1]


def check_detection(report: Report, results: Path, tables: Path, split: str, folder: Path) -> str:
    """Write the devkit's summary into `folder`, and say how far the scores of `report` are from it."""
    theirs = devkit_detection(results, tables, split, report["cfg"])
    write_file(folder / "metrics_official.json", json.dumps(theirs, indent=2))
    found = list(differences(report, {key: theirs[key] for key in _SCORES}))
    largest, name = max(found)
    return (
        f"nuscenes-devkit {version('nuscenes-devkit')}: mAP {theirs['mean_ap']:.4f}   "
        f"NDS {theirs['nd_score']:.4f}\n"
        f"The largest difference from the devkit, over {len(found)} figures, is {largest:.1e}"
        + (f", in {name}." if largest else ".")
    )
