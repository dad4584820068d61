"""Reading a submission file against a dataset, for the verbs that take `results`."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from flashbev_det.core.classes import NUSCENES
from flashbev_det.core.errors import require
from flashbev_det.data.tables.labels import DETECTION_CLASSES, SPLITS
from flashbev_det.data.tables.root import Index
from flashbev_det.data.tables.splits import Split
from flashbev_det.evaluation.detection.official import CANNOT
from flashbev_det.evaluation.detection.protocol import PROTOCOL
from flashbev_det.evaluation.submission import (
    BARE_DETECTIONS,
    DETECTIONS,
    Format,
    Submission,
    read_submission,
)


def read_results(
    path: Path, index: Index, split: Split, form: Format = DETECTIONS
) -> tuple[Submission, list[str]]:
    """The part of a file that is about `split`, and notes. A file without samples covers all of them."""
    tokens = split.keyframes.token
    limit = np.inf if split.imported else PROTOCOL.max_boxes_per_sample
    submission, others = read_submission(path, tokens, split.classes, form, limit)
    require(len(submission.samples) or not others, f"{path} has no sample of {split.name}: check data.split")
    # Tables that are an excerpt, as v1.0-mini is, lack most samples of a file for the whole dataset.
    unknown = sorted(set(others) - set(index.keyframes.token.tolist()))
    require(
        not unknown or len(tokens) == len(submission.samples) <= len(unknown),
        f"{path} has sample tokens that {index.root / index.version} does not know ({len(unknown)}, such as "
        f"{' '.join(unknown[:1])}): remove them, or check data.root and data.version",
    )
    if not len(submission.samples):
        submission = replace(submission, samples=np.arange(len(tokens)))
    ignored = f"{len(others)} samples of the file are not in {split.name}, and are left out."
    notes = [ignored] if others else []
    return submission, notes if form is BARE_DETECTIONS else [*notes, *_unfound(submission, split)]


def require_official_dataset(split: Split) -> None:
    """The devkit drops the labels of other categories, and has its own lists under its splits' names."""
    used = split.categories[np.unique(split.annotations.category[split.annotations.boxes.label >= 0])]
    foreign = ", ".join(name for name in used.tolist() if name not in DETECTION_CLASSES)
    require(not foreign, f"{CANNOT} the categories {foreign}: it knows only nuScenes', such as vehicle.car")
    require(
        split.name not in SPLITS or set(split.keyframes.scene.tolist()) <= set(SPLITS[split.name]),
        f"{CANNOT} a split {split.name} of other scenes than the official one: rename it in splits.json",
    )


def _unfound(submission: Submission, split: Split) -> list[str]:
    """A model of only some of a dataset's own classes scores lower here than in `eval`, which knows them."""
    classes = split.classes
    found = set(np.unique(submission.boxes.label).tolist())
    # A class that an imported split lacks lowers no score.
    wanted = set(split.annotations.boxes.label.tolist()) if split.imported else set(range(len(classes.names)))
    unfound = ", ".join(name for label, name in enumerate(classes.names) if label in wanted - found)
    if not found or not unfound or set(classes.names) == set(NUSCENES.names):
        return []
    return [f"The file has no box of {unfound}. If its model has fewer classes, name them with data.classes."]
