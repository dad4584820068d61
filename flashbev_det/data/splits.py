"""Splits, as far as a dataset holds them."""

import logging
from dataclasses import dataclass, replace

import msgspec
import numpy as np
from nuscenes.utils.splits import create_splits_scenes

from flashbev_det.classes import NUSCENES
from flashbev_det.data.files import files_exist
from flashbev_det.data.labels import Labels
from flashbev_det.data.root import Index
from flashbev_det.errors import UserError, require
from flashbev_det.geometry.boxes import GroundTruth
from flashbev_det.jsonfile import read_json

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Split(Index):
    """An index with only the keyframes and annotations of some scenes. Its scans are the whole dataset's."""

    name: str
    notes: tuple[str, ...]  # Why its scores do not compare with published ones.
    is_unlabelled: bool  # True if nobody annotated it, as opposed to its having no objects.

    def labels(self, sample: int) -> Labels:
        """One sample's annotations, in the global frame."""
        own = self.annotations[slice(*np.searchsorted(self.annotations.boxes.sample, [sample, sample + 1]))]
        boxes, categories = own.boxes, self.categories[own.category]
        return Labels(boxes.cuboids, categories, boxes.label, own.is_hidden, boxes.points, own.lidar_points)

    def ground_truth(self) -> GroundTruth:
        frames, annotations = self.keyframes, self.annotations
        is_rack = (self.categories == "static_object.bicycle_rack")[annotations.category]
        return GroundTruth(frames.token, frames.global_from_ego, annotations.boxes, is_rack, self.classes)


def select_split(
    index: Index, choice: str | list[str] | None, *, images: bool = False, sweeps: int = 0
) -> Split:
    """The scenes that are present of a named split (by default the validation split), or of a list.

    A model may need `images`, or a number of `sweeps` for each sample. A scene that has none of those files
    is left out, because nuScenes is downloaded in ten parts of whole scenes.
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

    new_row = np.full(len(index.keyframes) + 1, -1)  # The extra entry keeps "no predecessor" at -1.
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
    tables = vars(replace(index, keyframes=keyframes, annotations=annotations))
    return Split(**tables, name=name, notes=tuple(notes), is_unlabelled=is_unlabelled)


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
        row, column = missing[0]
        file = files[row, column].decode()
        what = f"the {kind} {index.root / file}" if file else f"the {index.cameras[column]} record"
        remedy = "flashbev check lists them"
        if kind == "scan" and exists[present, 0].all():
            remedy = "data.sweeps=1 does without sweeps"
        elif kind == "image" and not exists[:, column].any():
            remedy = "data.cameras=[...] does without a camera"
        raise UserError(
            f"{what} of sample {index.keyframes.token[rows[row]]} is missing, though {scene[row]} has other "
            f"{kind}s ({len(missing)} missing in all); {remedy}"
        )
    return rows[present]
