"""A split is cut out of an index, as far as the dataset holds its scenes and their files."""

import logging
from dataclasses import dataclass, replace
from itertools import pairwise

import msgspec
import numpy as np

from flashbev_det.core.classes import NUSCENES
from flashbev_det.core.errors import UserError, require
from flashbev_det.core.files import read_json
from flashbev_det.core.geometry.boxes import GroundTruth
from flashbev_det.data.tables.labels import SPLITS, Labels
from flashbev_det.data.tables.origin import UNLABELLED, VERSIONS
from flashbev_det.data.tables.root import Index
from flashbev_det.data.tables.usable import with_any_sensor, with_images, with_radar, with_scans

log = logging.getLogger(__name__)

_MOST_NAMED = 10


@dataclass(frozen=True)
class Split(Index):
    """A split is an index with only some scenes' keyframes and annotations. It keeps all the scans."""

    name: str
    notes: tuple[str, ...]  # Why its scores do not compare with published ones.
    is_unlabelled: bool  # True if nobody annotated it, as opposed to its having no objects.

    def labels(self, sample: int) -> Labels:
        """Give one sample's annotations, in the global frame."""
        own = self.annotations[slice(*np.searchsorted(self.annotations.boxes.sample, [sample, sample + 1]))]
        labels = Labels(
            cuboids=own.boxes.cuboids,
            categories=self.categories[own.category],
            classes=own.boxes.label,
            is_hidden=own.is_hidden,
            points=own.boxes.points,
            lidar_points=own.lidar_points,
            attributes=own.boxes.attribute,
        )
        if self.coverage is None or self.coverage.is_everywhere(sample):
            return labels
        return replace(labels, coverage=self.coverage[sample : sample + 1])

    def ground_truth(self) -> GroundTruth:
        frames = self.keyframes
        annotations = self.annotations
        is_rack = (self.categories == "static_object.bicycle_rack")[annotations.category]
        return GroundTruth(
            frames.token,
            frames.global_from_ego,
            annotations.boxes,
            is_rack,
            self.classes,
            self.imported,
            self.coverage,
        )


def select_split(
    index: Index,
    choice: str | list[str] | None,
    *,
    images: bool = False,
    sweeps: int = 0,
    radar_sweeps: int = 0,
    key: str = "data.split",
) -> Split:
    """Select the present scenes of a list, or of a named split, which by default is that for validation.

    A model may need `images`, or a number of `sweeps` or `radar_sweeps` for each sample. A scene that has
    none of a sensor's files is left out, because nuScenes is downloaded in ten parts of whole scenes.
    Messages name the setting `key`.
    """
    name, wanted, official = _scenes(index, _usual_split(index) if choice is None else choice, key)
    rows = np.flatnonzero(np.isin(index.keyframes.scene, wanted))
    gaps = [] if official else _unknown_scenes(index, name, wanted)
    if not len(rows):
        fault = f"{index.root / index.version} has no scene of the split {name}"
        raise UserError(". ".join([f"{fault}: {_advice(index, name, key)}", *gaps]))
    sensor_count = sum(map(bool, (images, sweeps, radar_sweeps)))
    alone = sensor_count == 1
    if images:
        rows = with_images(index, rows, name, gaps, alone)
    if sweeps:
        rows = with_scans(index, rows, sweeps, name, gaps, alone)
    if radar_sweeps:
        rows = with_radar(index, rows, radar_sweeps, name, gaps, alone)
    if sensor_count > 1:
        rows = with_any_sensor(index, rows, images, bool(sweeps), bool(radar_sweeps), gaps)
    for gap in gaps:
        log.warning(gap)

    selected = _with_samples(index, rows)
    scenes = len(set(selected.keyframes.scene))
    expected = len(set(wanted))
    if not isinstance(choice, list) or scenes < expected or key == "data.train_split":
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
    notes += [*index.remarks, *gaps]
    is_unlabelled = not len((selected if name == "test" else index).annotations)
    return Split(**vars(selected), name=name, notes=tuple(notes), is_unlabelled=is_unlabelled)


def _usual_split(index: Index) -> str:
    """Name the split for validation, unless the dataset has none because it has no labels yet."""
    own = own_splits(index)
    usual = index.default_splits[1]
    return UNLABELLED if UNLABELLED in own and usual not in own else usual


def _with_samples(index: Index, rows: np.ndarray) -> Index:
    """Keep only these keyframes and their annotations, and renumber what refers to them."""
    new_row = np.full(len(index.keyframes) + 1, -1)  # The extra entry keeps "no predecessor" at -1.
    new_row[rows] = np.arange(len(rows))
    annotations = index.annotations[new_row[index.annotations.boxes.sample] >= 0]
    boxes = replace(annotations.boxes, sample=new_row[annotations.boxes.sample])
    return replace(
        index,
        keyframes=replace(index.keyframes[rows], previous=new_row[index.keyframes.previous[rows]]),
        annotations=replace(annotations, boxes=boxes),
        coverage=None if index.coverage is None else index.coverage[rows],
    )


def split_remarks(index: Index) -> list[str]:
    """Name the scenes of the dataset's own splits that do not exist."""
    return [note for split in own_splits(index).items() for note in _unknown_scenes(index, *split)]


def _advice(index: Index, split: str, key: str) -> str:
    """Say how to get a split of which these tables have no scene. Another official version may hold it."""
    home = next((version for version, own in VERSIONS.items() if split in own), index.version)
    if home != index.version and (index.root / home).is_dir():
        return f"it is in the tables beside these, so add data.version={home}"
    return f"name another split, list scenes as in {key}=[{index.keyframes.scene[0]}], or add a splits.json"


def _scenes(index: Index, choice: str | list[str], key: str) -> tuple[str, list[str], bool]:
    """Give a split's name, its scenes' names, and whether it is official."""
    if isinstance(choice, list):
        return "listed scenes", _listed_scenes(index, choice, key), False
    splits = _all_splits(index)
    require(choice in splits, f"{key}: there is no split called {choice}; choose from {', '.join(splits)}")
    return choice, splits[choice], set(splits[choice]) == set(SPLITS.get(choice, ()))


def _listed_scenes(index: Index, names: list[str], key: str) -> list[str]:
    """Give the scenes of these names, and the present ones of any split among them."""
    present = set(index.keyframes.scene.tolist())
    others = [name for name in names if name not in present]
    splits = _all_splits(index) if others else {}
    unknown = ", ".join(sorted(set(others) - splits.keys()))
    require(
        not unknown, f"{key}: {index.root / index.version} has no scene called {unknown}, and no such split"
    )
    scenes = [name for name in names if name in present]
    for name in others:
        own = [scene for scene in splits[name] if scene in present]
        require(own, f"{key}: {index.root / index.version} has no scene of the split {name}")
        scenes += own
    return scenes


def _all_splits(index: Index) -> dict[str, list[str]]:
    return {name: list(scenes) for name, scenes in SPLITS.items()} | own_splits(index)


def noting_overlap(split: Split, index: Index, trained: str | list[str]) -> Split:
    """Add a note to a split if some of its scenes are among those that a model is `trained` on."""
    splits = _all_splits(index)
    names = trained if isinstance(trained, list) else [trained]
    scenes = set(split.keyframes.scene.tolist())
    seen = scenes & {scene for name in names for scene in (name, *splits.get(name, ()))}
    note = f"The model is trained on {len(seen)} of these {len(scenes)} scenes, so its scores are too good."
    return replace(split, notes=(*split.notes, note)) if seen else split


def scenes_of(names: np.ndarray) -> list[range]:
    """List each scene's samples. `names` (S,) has each sample's scene, and those of one stand together."""
    bounds = [0, *(np.flatnonzero(names[1:] != names[:-1]) + 1).tolist(), len(names)]
    return [range(start, end) for start, end in pairwise(bounds)]


def own_splits(index: Index) -> dict[str, list[str]]:
    """Read the dataset's `splits.json`, which may be absent."""
    if index.members:
        return _joined_splits(index)
    path = index.root / index.version / "splits.json"
    try:
        return read_json(path, dict[str, list[str]]) if path.exists() else {}
    except msgspec.ValidationError as error:
        raise UserError(f"{path} must map each split's name to a list of scene names") from error


def _joined_splits(index: Index) -> dict[str, list[str]]:
    """Join the splits of several datasets by name. Each one's usual two are also its train and val."""
    joined: dict[str, list[str]] = {}
    for member, own in index.members:
        splits = {name: list(scenes) for name, scenes in SPLITS.items()} | own_splits(own)
        splits |= {
            name: splits[usual] for name, usual in zip(index.default_splits, own.default_splits, strict=True)
        }
        for name, scenes in splits.items():
            if present := np.intersect1d(scenes, own.keyframes.scene).tolist():
                joined.setdefault(name, []).extend(member.named(present).tolist())
    return joined


def _unknown_scenes(index: Index, name: str, scenes: list[str]) -> list[str]:
    """Give a note if any of these scenes does not exist. Quotes show a stray space."""
    unknown = sorted(set(scenes) - set(index.keyframes.scene.tolist()))
    more = f" and {len(unknown) - _MOST_NAMED} more" if len(unknown) > _MOST_NAMED else ""
    listed = ", ".join(map(repr, unknown[:_MOST_NAMED])) + more
    return [f"The split {name} of splits.json names scenes that do not exist: {listed}."] if unknown else []
