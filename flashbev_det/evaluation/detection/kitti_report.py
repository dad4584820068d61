"""Folders of KITTI's result files are scored here, and so are submissions on a KITTI import."""

import logging
from pathlib import Path

import numpy as np

from flashbev_det.core.errors import require
from flashbev_det.data.tables.root import Index, open_dataset
from flashbev_det.data.tables.splits import Split
from flashbev_det.evaluation.detection.kitti import KittiScores, heights, score_kitti
from flashbev_det.evaluation.detection.kitti_files import (
    frame_files,
    kitti_names,
    read_cameras,
    read_objects,
    result_text,
    write_results,
)
from flashbev_det.evaluation.detection.report import Report
from flashbev_det.evaluation.submission import Submission

log = logging.getLogger(__name__)

_CAMERAS = "kitti/frames.json"  # In a dataset's folder.


class KittiReport(KittiScores):
    samples: int


def is_kitti(index: Index) -> bool:
    """Say whether the dataset has kept the calibration and the labels of KITTI's layout."""
    return (index.root / _CAMERAS).is_file()


def kitti_outputs(submission: Submission, index: Index, split: Split, output_dir: Path) -> Report:
    """Write a submission on a KITTI import as result files. Return any table, with its `notes`."""
    cameras = read_cameras(index.root / _CAMERAS)
    tokens = split.keyframes.token.tolist()
    if not all(token in cameras and cameras[token].P2 for token in tokens):
        log.info("There are no result files for KITTI, since not every frame has a camera's matrix P2.")
        return {}
    unmapped = open_dataset(index.root, index.version)  # The same annotations, without `data.class_map`.
    categories = unmapped.categories[unmapped.annotations.category]
    names = kitti_names(index.classes.names, index.annotations.boxes.label, categories)
    boxes = submission.boxes[np.argsort(submission.boxes.sample, kind="stable")]
    starts = np.searchsorted(boxes.sample, np.arange(len(tokens) + 1))
    texts = {}
    for sample in submission.samples.tolist():
        token = tokens[sample]
        # The test frames' own names repeat those of the labelled ones, so their tokens have a prefix.
        frame = token.removeprefix("testing-") if split.is_unlabelled else token
        own = boxes[starts[sample] : starts[sample + 1]]
        texts[frame] = result_text(own, names, cameras[token], split.keyframes.global_from_ego[sample])
    results = output_dir / "results_kitti"
    write_results(results, texts)
    log.info("KITTI's result files go into %s/.", results.name)
    if split.is_unlabelled:
        return {}
    labelled = [frame for frame in texts if not frame.startswith("testing-")]
    report = kitti_report(results, index.root / "kitti/label_2", labelled)
    return {key: value for key, value in report.items() if key not in ("boxes", "samples")}


def kitti_report(results: Path, labels: Path, frames: list[str] | None) -> KittiReport:
    """Score the listed `frames`, or else those that have a result file, as KITTI's scorer does."""
    result_files = frame_files(results, "results")
    label_files = frame_files(labels, "labels")
    scored = frames or list(result_files)
    unlabelled = [frame for frame in scored if frame not in label_files]
    require(
        not unlabelled,
        f"{labels} has no file for {len(unlabelled)} of the frames of {'the list' if frames else results}, "
        f"such as {''.join(unlabelled[:1])}.txt: check labels=, or list the frames to score with frames=",
    )
    found = read_objects([result_files.get(frame) for frame in scored])
    wanted = read_objects([label_files[frame] for frame in scored])
    require(
        np.isnan(wanted.score).all() or not len(found) or not np.isnan(found.score).all(),
        f"the lines in {labels} have scores, and those in {results} have none: swap results= and labels=",
    )
    require(
        heights(found).any() or not len(found),
        f"no line in {results} has a 2D box, and KITTI ignores a result that is under 25 pixels high: "
        "write each box's left, top, right and bottom in the image",
    )

    scores = score_kitti(found, wanted)
    notes = scores["notes"]
    if missing := len(set(scored) - set(result_files)):
        notes.append(f"{missing} of the listed frames have no result file, so their labels are missed.")
    if frames is None and len(scored) < len(label_files):
        notes.append(
            f"Only the {len(scored)} of {len(label_files)} labelled frames with a result file are scored. "
            "If the detector writes no file where it finds nothing, list the split's frames with frames=FILE."
        )
    return {**scores, "samples": len(scored)}
