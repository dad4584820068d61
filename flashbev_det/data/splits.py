"""The official splits, as far as a dataset holds them."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from nuscenes.utils.splits import create_splits_scenes

from flashbev_det.data.index import CAMERAS, Annotations, Index, Keyframes, Scans, read_index
from flashbev_det.errors import UserError, require
from flashbev_det.geometry.boxes import GroundTruth

log = logging.getLogger(__name__)

# Each version's training and validation split, in the order that they are looked for.
VERSIONS = {
    "v1.0-trainval": ("train", "val"),
    "v1.0-mini": ("mini_train", "mini_val"),
    "v1.0-test": (None, "test"),
}


@dataclass(frozen=True)
class Split:
    name: str
    root: Path
    synthetic: bool
    keyframes: Keyframes
    scans: Scans  # Of the whole dataset.
    annotations: Annotations
    notes: tuple[str, ...]  # Why its scores do not compare with published ones.

    def ground_truth(self) -> GroundTruth:
        frames, annotations = self.keyframes, self.annotations
        return GroundTruth(frames.token, frames.global_from_ego, annotations.boxes, annotations.is_rack)


def open_dataset(root: str, version: str | None, preferred: str | None = None) -> Index:
    """Read `version`'s tables. Without one, take `preferred` if it is there, else the first that is."""
    folder = Path(root).expanduser()
    require(folder.is_dir(), f"data.root: {folder} is not a folder")
    require(version in (None, *VERSIONS), f"data.version must be one of {', '.join(VERSIONS)}, not {version}")
    found = [name for name in VERSIONS if (folder / name).is_dir()]
    require(found, f"data.root: {folder} is not a nuScenes root, which holds one of {', '.join(VERSIONS)}")
    require(version in (None, *found), f"data.version: {folder} holds {', '.join(found)}, but not {version}")
    return read_index(folder, version or (preferred if preferred in found else found[0]))


def select_split(index: Index, name: str | None, *, images: bool = False, sweeps: int = 0) -> Split:
    """The scenes of split `name` (by default the version's validation split) that are present.

    If `images` or so many `sweeps` a sample are needed, a scene without any is absent: nuScenes comes in
    ten parts of whole scenes.
    """
    name = name or VERSIONS[index.version][1]
    official = create_splits_scenes()
    require(name in official, f"there is no split called {name}; choose from {', '.join(official)}")
    rows = np.flatnonzero(np.isin(index.keyframes.scene, official[name]))
    require(len(rows), f"{index.root / index.version} has no scene of the split {name}")
    if images:
        rows = _with_files(index, rows, index.keyframes.image_file[rows], "image")
        require(len(rows), f"{index.root / 'samples'} has no camera images of the split {name}")
    if sweeps:
        history = index.scans.history(index.keyframes.scan[rows], sweeps)
        rows = _with_files(index, rows, index.scans.file[history], "scan")
        require(len(rows), f"{index.root / 'samples'} has no LiDAR scans of the split {name}")

    new_row = np.full(len(index.keyframes) + 1, -1)  # The extra place keeps "no predecessor" at -1.
    new_row[rows] = np.arange(len(rows))
    keyframes = replace(index.keyframes[rows], previous=new_row[index.keyframes.previous[rows]])
    annotations = index.annotations[new_row[index.annotations.boxes.sample] >= 0]
    boxes = replace(annotations.boxes, sample=new_row[annotations.boxes.sample])

    scenes, expected = len(set(keyframes.scene)), len(official[name])
    log.info("%s: %d of %d scenes, %d samples", name, scenes, expected, len(rows))
    notes = []
    if index.synthetic:
        notes.append("The data is synthetic: these are not nuScenes scores.")
    elif scenes < expected:
        notes.append(f"Only {scenes} of the {expected} scenes of {name} are present.")
    return Split(
        name,
        index.root,
        index.synthetic,
        keyframes,
        index.scans,
        replace(annotations, boxes=boxes),
        tuple(notes),
    )


def _with_files(index: Index, rows: np.ndarray, files: np.ndarray, kind: str) -> np.ndarray:
    """Those `rows` whose scene has any of its `files` (S, K). Then it must have all."""
    frames = index.keyframes[rows]
    exists = np.array([[(index.root / file.decode()).is_file() for file in own] for own in files])
    present = np.isin(frames.scene, frames.scene[exists.any(1)])
    missing = np.argwhere(present[:, None] & ~exists)
    if len(missing):
        row, place = missing[0]
        file = files[row, place].decode()
        what = f"the {kind} {index.root / file}" if file else f"the {CAMERAS[place]} record"
        remedy = "; data.sweeps=1 does without sweeps" if kind == "scan" and exists[present, 0].all() else ""
        raise UserError(
            f"{what} of sample {frames.token[row]} is missing, though {frames.scene[row]} has other {kind}s "
            f"({len(missing)} missing in all){remedy}"
        )
    return rows[present]
