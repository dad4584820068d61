"""Splits, as far as a dataset holds them."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np
from nuscenes.utils.splits import create_splits_scenes

from flashbev_det.classes import NUSCENES, Classes
from flashbev_det.data.files import files_exist
from flashbev_det.data.index import Annotations, Keyframes, Scans
from flashbev_det.data.root import Index
from flashbev_det.errors import UserError, require
from flashbev_det.geometry.boxes import GroundTruth
from flashbev_det.jsonfile import read_json

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Split:
    name: str
    root: Path
    synthetic: bool
    cameras: tuple[str, ...]
    classes: Classes
    keyframes: Keyframes
    scans: Scans  # Of the whole dataset.
    annotations: Annotations
    notes: tuple[str, ...]  # Why its scores do not compare with published ones.
    is_unlabelled: bool  # Not merely empty.

    def ground_truth(self) -> GroundTruth:
        frames, annotations = self.keyframes, self.annotations
        return GroundTruth(
            frames.token, frames.global_from_ego, annotations.boxes, annotations.is_rack, self.classes
        )


def select_split(
    index: Index, choice: str | list[str] | None, *, images: bool = False, sweeps: int = 0
) -> Split:
    """The scenes that are present of a named split (by default the validation split), or of a list.

    If `images` or so many `sweeps` a sample are needed, a scene without any is absent: nuScenes comes in
    ten parts of whole scenes.
    """
    name, wanted, official = _scenes(index, index.default_splits[1] if choice is None else choice)
    rows = np.flatnonzero(np.isin(index.keyframes.scene, wanted))
    require(
        len(rows),
        f"{index.root / index.version} has no scene of the split {name}: "
        "name another split, list scenes as in data.split=[NAME,NAME], or add a splits.json",
    )
    if images:
        rows = _with_files(index, rows, index.keyframes.image_file[rows], "image")
        require(len(rows), f"{index.root / 'samples'} has no camera images of the split {name}")
    if sweeps:
        require(len(index.scans), f"{index.root / index.version} has no LiDAR, which this model needs")
        history = index.scans.history(index.keyframes.scan[rows], sweeps)
        rows = _with_files(index, rows, index.scans.file[history], "scan")
        require(len(rows), f"{index.root / 'samples'} has no LiDAR scans of the split {name}")

    new_row = np.full(len(index.keyframes) + 1, -1)  # The extra place keeps "no predecessor" at -1.
    new_row[rows] = np.arange(len(rows))
    keyframes = replace(index.keyframes[rows], previous=new_row[index.keyframes.previous[rows]])
    annotations = index.annotations[new_row[index.annotations.boxes.sample] >= 0]
    annotations = replace(
        annotations, boxes=replace(annotations.boxes, sample=new_row[annotations.boxes.sample])
    )

    scenes, expected = len(set(keyframes.scene)), len(set(wanted))
    log.info("%s: %d of %d scenes, %d samples", name, scenes, expected, len(rows))
    notes = []
    if index.synthetic:
        notes.append("The data is synthetic: these are not nuScenes scores.")
    elif scenes < expected:
        notes.append(f"Only {scenes} of the {expected} scenes of {name} are present.")
    if not official:
        notes.append("The scenes are not those of an official split.")
    if set(index.classes.names) != set(NUSCENES.names):
        notes.append("The classes are not the ten official ones.")
    is_unlabelled = not len(annotations if name == "test" else index.annotations)
    shared = index.root, index.synthetic, index.cameras, index.classes
    return Split(name, *shared, keyframes, index.scans, annotations, tuple(notes), is_unlabelled)


def _scenes(index: Index, choice: str | list[str]) -> tuple[str, list[str], bool]:
    """A split's name, its scenes' names, and whether it is official."""
    folder = index.root / index.version
    if isinstance(choice, list):
        unknown = sorted(set(choice) - set(index.keyframes.scene.tolist()))
        require(not unknown, f"data.split: {folder} has no scene called {', '.join(unknown)}")
        return "listed scenes", choice, False
    official, path = create_splits_scenes(), folder / "splits.json"
    try:
        splits = official | (read_json(path, dict[str, list[str]]) if path.exists() else {})
    except msgspec.ValidationError as error:
        raise UserError(f"{path} must map each split's name to a list of scene names") from error
    require(choice in splits, f"there is no split called {choice}; choose from {', '.join(splits)}")
    return choice, splits[choice], set(splits[choice]) == set(official.get(choice, ()))


def _with_files(index: Index, rows: np.ndarray, files: np.ndarray, kind: str) -> np.ndarray:
    """Those `rows` whose scene has any of its `files` (S, K). Then it must have all."""
    scene, exists = index.keyframes.scene[rows], files_exist(index.root, files)
    present = np.isin(scene, np.unique(scene[exists.any(1)]))
    missing = np.argwhere(present[:, None] & ~exists)
    if len(missing):
        row, place = missing[0]
        file = files[row, place].decode()
        what = f"the {kind} {index.root / file}" if file else f"the {index.cameras[place]} record"
        remedy = "flashbev check lists them"
        if kind == "scan" and exists[present, 0].all():
            remedy = "data.sweeps=1 does without sweeps"
        elif kind == "image" and not exists[:, place].any():
            remedy = "data.cameras=[...] does without a camera"
        raise UserError(
            f"{what} of sample {index.keyframes.token[rows[row]]} is missing, though {scene[row]} has other "
            f"{kind}s ({len(missing)} missing in all); {remedy}"
        )
    return rows[present]
