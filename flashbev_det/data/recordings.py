"""Which of a split's samples a model can use, found before its first step."""

import logging
from typing import Any

import numpy as np

from flashbev_det.data.images import open_image
from flashbev_det.data.plausible import check_count, check_intervals, check_views
from flashbev_det.data.root import Index
from flashbev_det.data.scans import intensity_doubt, read_scan
from flashbev_det.errors import UserError, require

log = logging.getLogger(__name__)


def with_images(index: Index, rows: np.ndarray, split: str, notes: list[str]) -> np.ndarray:
    """Those keyframes of `rows` that have an image, after a look at their calibration and first files."""
    check_count(len(index.cameras))
    frames = index.keyframes
    rows = _with_files(index, rows, frames.image_file[rows], "image", notes)
    require(len(rows), f"{index.root / 'samples'} has no camera images of the split {split}")
    check_lenses(index, rows)
    check_views(frames.lenses(rows[0]))
    for file, size in zip(frames.image_file[rows[0]], frames.image_size[rows[0]].tolist(), strict=True):
        if file:
            with open_image(index.root / file.decode(), tuple(size)):
                pass
    if len(dropped := np.argwhere(frames.image_file[rows] == b"")):
        row, camera = dropped[0]
        notes.append(
            f"{len(dropped)} camera frames of {split} were dropped, the first by {index.cameras[camera]} in "
            f"sample {frames.token[rows[row]]}. Their samples are seen by the other cameras only."
        )
    return rows


def with_scans(index: Index, rows: np.ndarray, sweeps: int, split: str, notes: list[str]) -> np.ndarray:
    """Those keyframes of `rows` that have a scan, after a look at their times and at the first file."""
    require(len(index.scans), f"{index.root / index.version} has no LiDAR, which this model needs")
    frames, scans = index.keyframes, index.scans
    rows = _with_files(index, rows, scans.file[scans.history(frames.scan[rows], sweeps)], "scan", notes)
    require(len(rows), f"{index.root / 'samples'} has no LiDAR scans of the split {split}")
    if sweeps > 1:
        check_sweep_times(index, frames.scan[rows], "; data.sweeps=1 does without sweeps")
    first = index.root / scans.file[frames.scan[rows[0]]].decode()
    if doubt := intensity_doubt(read_scan(first, index.scan_layout)):
        log.warning("The scan %s: %s", first, doubt)
    if fault := _lens_fault(index, rows):
        log.warning("Pictures leave out %s", fault)
    return rows


def check_lenses(index: Index, rows: Any) -> None:
    """The index only records these faults, since a LiDAR model and the scorer do without cameras."""
    if fault := _lens_fault(index, rows):
        raise UserError(fault + _without(index, (index.keyframes.lens_fault[rows] != b"").any(0)))


def check_sweep_times(index: Index, scans: np.ndarray, remedy: str = "") -> None:
    """A point's age is an input of the model."""
    times, previous = index.scans.timestamp, index.scans.previous[scans]
    try:
        check_intervals((times[scans] - times[previous])[previous != scans], "successive scans")
    except UserError as error:
        raise UserError(f"{index.root / index.version / 'sample_data.json'}: {error}{remedy}") from None


def _lens_fault(index: Index, rows: Any) -> str | None:
    faults = index.keyframes.lens_fault[rows]
    if not len(found := np.argwhere(faults != b"")):
        return None
    row, camera = found[0]
    return f"camera {index.cameras[camera]} of {index.root / index.version}: {faults[row, camera].decode()}"


def _without(index: Index, unusable: np.ndarray) -> str:
    """The advice to leave out some cameras, if any others remain."""
    others = [name for name, bad in zip(index.cameras, unusable, strict=True) if not bad]
    return f"; data.cameras=[{','.join(others)}] does without it" if others else ""


def _with_files(index: Index, rows: np.ndarray, files: np.ndarray, kind: str, notes: list[str]) -> np.ndarray:
    """Those `rows` that recorded any of their `files` (S, K). A scene must have all of those, or none."""
    scene, exists, recorded = index.keyframes.scene[rows], index.files.exist(files), files != b""
    present = np.isin(scene, np.unique(scene[exists.any(1)]))
    missing = present[:, None] & recorded & ~exists
    if missing.any():
        row, column = np.argwhere(missing)[0]
        remedy = "; flashbev check lists them"
        if kind == "scan" and not missing[:, 0].any():
            remedy = "; data.sweeps=1 does without sweeps"
        elif kind == "image" and not exists[:, column].any():
            remedy = _without(index, missing.any(0)) or remedy
        raise UserError(
            f"the {kind} {index.root / files[row, column].decode()} of sample "
            f"{index.keyframes.token[rows[row]]} is missing, though {scene[row]} has other "
            f"{kind}s ({missing.sum()} missing in all){remedy}"
        )
    if len(empty := rows[~recorded.any(1)]):
        first = index.keyframes.token[empty[0]]
        notes.append(f"{len(empty)} samples recorded no {kind}, and are left out. The first is {first}.")
    return rows[present & recorded.any(1)]
