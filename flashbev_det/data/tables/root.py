"""A dataset is opened from its cached index, with the cameras and the classes that a run uses."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import attrgetter
from pathlib import Path
from typing import TypeVar

import numpy as np

from flashbev_det.core.classes import NUSCENES, Classes, parse_classes
from flashbev_det.core.errors import require
from flashbev_det.core.geometry.lens import view_count
from flashbev_det.core.geometry.radar import AGE
from flashbev_det.core.geometry.region import Coverage, Region
from flashbev_det.data.cache import cached_arrays
from flashbev_det.data.sensors.lidar import NUSCENES_LAYOUT, ScanLayout
from flashbev_det.data.sensors.radar import read_sweep
from flashbev_det.data.sensors.radar_sweeps import Sweep
from flashbev_det.data.tables.clouds import lidar_gains, lidar_scales, read_cloud
from flashbev_det.data.tables.index import Annotations, Contents, Keyframes, Radars, Scans
from flashbev_det.data.tables.indexing import parse_tables
from flashbev_det.data.tables.joined import (
    Member,
    join_annotations,
    join_coverages,
    join_radars,
    join_samples,
    members_of,
    shared_places,
)
from flashbev_det.data.tables.labelled import coverage_of, read_labelled
from flashbev_det.data.tables.labels import mapped_classes, names_of, renamed, united_classes
from flashbev_det.data.tables.origin import VERSIONS, choose_version, is_imported, read_defaults, read_stated
from flashbev_det.data.tables.point_counts import Counts, changed_scans, recount
from flashbev_det.data.tables.radars import parse_radars
from flashbev_det.settings.data import DataSettings, LabelSource, SensorSource, SourceWithRadar, StoredData

log = logging.getLogger(__name__)

AnySource = TypeVar("AnySource", bound=LabelSource)


class FileListing:
    """Each folder under `root` is listed once, since asking a network disk for each file is far slower."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.listings: dict[bytes, frozenset[bytes]] = {}

    def exist(self, files: np.ndarray) -> np.ndarray:
        """Tell which of the files are there. They are UTF-8 paths from the root, in an array of any shape."""
        parts = [file.rpartition(b"/") for file in files.ravel().tolist()]
        for folder in {folder for folder, _, _ in parts} - self.listings.keys():
            self.listings[folder] = self._list(folder)
        found = [name in self.listings[folder] for folder, _, name in parts]
        return np.array(found, dtype=bool).reshape(files.shape)

    def _list(self, folder: bytes) -> frozenset[bytes]:
        try:
            with os.scandir(os.fsencode(self.root / folder.decode())) as entries:
                return frozenset(map(attrgetter("name"), filter(os.DirEntry.is_file, entries)))
        except OSError:
            return frozenset()


@dataclass(frozen=True)
class RadarSource:
    """A dataset's radar records are read on their first use. An index shares them with its splits."""

    folder: Path  # Of the tables.
    cached: bool
    chosen: tuple[str, ...] | None  # None stands for all.
    members: tuple[tuple[Member, "RadarSource"], ...] = ()  # Of joined datasets, which have no folder.

    @cached_property
    def radars(self) -> Radars:
        radars = self._read() if self.chosen == () or not self.members else self._joined()
        if not self.chosen:
            return radars
        names = radars.channels.tolist()
        require(
            len(set(self.chosen) & set(names)) == len(self.chosen),
            f"data.radars must be some of [{', '.join(names)}], each once, not {list(self.chosen)}",
        )
        columns = [names.index(name) for name in self.chosen]
        return replace(radars, channels=radars.channels[columns], latest=radars.latest[:, columns])

    def _joined(self) -> Radars:
        return join_radars([member for member, _ in self.members], [own.radars for _, own in self.members])

    def _read(self) -> Radars:
        if self.cached and self.chosen != ():
            radars = cached_arrays(self.folder, "radars", Radars, parse_radars)
        else:
            radars = parse_radars(None if self.chosen == () else self.folder)
        for remark in radars.remarks.tolist():
            log.warning(remark)
        return radars


@dataclass(frozen=True)
class Index:
    """An index is an opened dataset: its arrays, under the cameras and the classes of one run."""

    root: Path
    version: str
    synthetic: bool
    cameras: tuple[str, ...]
    classes: Classes
    scan_layout: ScanLayout
    remarks: tuple[str, ...]  # What was left out or assumed in reading the tables.
    categories: np.ndarray  # The dataset's own names, which `Annotations.category` points to.
    keyframes: Keyframes
    scans: Scans
    annotations: Annotations
    radar_source: RadarSource
    imported: bool  # Whether `flashbev import` wrote it. Then a box counts even if no point hit it.
    has_motion: bool  # False if it was imported without its frames' times or poses.
    is_stationary: bool  # Whether its rig was declared to stand still.
    labelled: Region
    coverage: Coverage | None  # That region in each keyframe, for global points; None stands for everywhere.
    # If several datasets were joined: each of them, and the most images that any of their samples gives.
    members: tuple[tuple[Member, "Index"], ...] = field(default=(), kw_only=True)
    most_views: int = field(default=0, kw_only=True)

    @property
    def radars(self) -> Radars:
        return self.radar_source.radars

    @cached_property
    def files(self) -> FileListing:
        """The listing is kept, since the training and the validation split share their folders."""
        return FileListing(self.root)

    @cached_property
    def has_scan(self) -> np.ndarray:
        """Tell whether each keyframe (S,) has a scan, and no file of its LiDARs is missing."""
        if not len(self.scans):
            return np.zeros(len(self.keyframes), bool)
        files = self.scans.file[self.scans.history(self.keyframes.scan, 1)]
        exists = self.files.exist(files)
        return exists.any(1) & (exists | (files == b"")).all(1)

    def origin_of(self, sample: int) -> tuple["Index", str, str]:
        """Give the one of several datasets that a keyframe comes from, and its scene and its token there."""
        scene = str(self.keyframes.scene[sample])
        token = str(self.keyframes.token[sample])
        for member, own in self.members:
            if scene.startswith(prefix := member.named([""]).item()):
                return own, scene.removeprefix(prefix), token.removeprefix(prefix)
        return self, scene, token

    def read_scan(self, sample: int) -> np.ndarray:
        """Read a keyframe's points (P, 5) of all LiDARs, without sweeps, in the first LiDAR's frame."""
        rows = self.scans.history(self.keyframes.scan[sample], 1)
        return read_cloud(self.root, self.scans[rows], self.scan_layout)

    def read_sweeps(self, sample: int, count: int, now: float, world_from_global: np.ndarray) -> list[Sweep]:
        """Read up to `count` sweeps of each radar in turn, newest first, aged from the microsecond `now`."""
        rows = self.radars.history(self.keyframes.token[sample], count).T.ravel()
        records = self.radars.sweeps[rows[rows >= 0]]
        sweeps = []
        for file, time, pose in zip(records.file, records.timestamp, records.global_from_radar, strict=True):
            points = read_sweep(self.root / file.decode())
            points[:, AGE] = (now - time) / 1e6
            sweeps.append(Sweep(points, world_from_global @ pose))
        return sweeps

    @property
    def default_splits(self) -> tuple[str, str]:
        """These are the names of the splits for training and for validation."""
        return VERSIONS.get(self.version, ("train", "val"))


def open_data(source: LabelSource, preferred: str | None = None, *, stored_map: bool = False) -> Index:
    """Open the dataset that a verb's `data` settings name, and report the labels that belong to no class.

    A `stored_map` is a checkpoint's `data.class_map`, which may name labels that this dataset lacks.
    """
    filled = with_defaults(source, preferred)
    # A model's classes were fixed when it was made, and None then meant nuScenes' ten.
    classes = parse_classes((source if isinstance(source, DataSettings) else filled).classes)
    if isinstance(source.root, list):
        index = _open_several(filled, preferred, classes)
    else:
        index = open_dataset(
            source.root,
            source.version,
            preferred,
            cameras=filled.cameras if isinstance(filled, SensorSource) else None,
            radars=filled.radars if isinstance(filled, SourceWithRadar) else None,
            classes=classes,
            scan_layout=ScanLayout.of(filled) if isinstance(filled, SensorSource) else NUSCENES_LAYOUT,
        )
    if source.class_map:
        if not stored_map:
            _check_class_map(index, source.class_map)
        index = _with_class_map(index, source.class_map)
    _report_unclassed(index)
    _report_lacking(index)
    return index


def _open_several(source: LabelSource, preferred: str | None, classes: Classes) -> Index:
    """Open each dataset with those of the chosen sensors that it has, and with any scan layout of its own."""
    given = source if isinstance(source, SensorSource) else SensorSource()
    radars = source.radars if isinstance(source, SourceWithRadar) else None
    indexes = []
    for root in source.root:
        own = with_defaults(SensorSource(root=root, version=source.version), preferred)
        layout = ScanLayout.of(own if own.scan_columns or is_imported(root, source.version) else given)
        index = open_dataset(root, source.version, preferred, classes=classes, scan_layout=layout)
        if given.cameras is not None:
            names = tuple(name for name in given.cameras if name in index.cameras)
            keyframes = index.keyframes.with_cameras([index.cameras.index(name) for name in names])
            index = replace(index, cameras=names, keyframes=keyframes)
        if radars is not None:
            names = tuple(name for name in radars if name in index.radars.channels)
            index = replace(index, radar_source=replace(index.radar_source, chosen=names))
        indexes.append(index)
    unknown = set(given.cameras or ()) - {name for index in indexes for name in index.cameras}
    unknown |= set(radars or ()) - {name for index in indexes for name in index.radar_source.chosen or ()}
    require(not unknown, f"none of the datasets of data.root has the sensor {', '.join(sorted(unknown))}")
    for index in indexes:
        require(
            len(index.annotations) or not any(len(other.annotations) for other in indexes),
            f"data.root: {index.root} has no labels, so beside the others its frames would count as empty",
        )
    return _joined(indexes)


def _joined(indexes: list[Index]) -> Index:
    root, members = members_of([index.root for index in indexes])
    cameras, columns = shared_places([index.cameras for index in indexes])
    frames = [index.keyframes for index in indexes]
    keyframes, scans = join_samples(members, frames, [index.scans for index in indexes], columns)
    categories, annotations = join_annotations(
        [index.annotations for index in indexes],
        [index.categories for index in indexes],
        list(map(len, frames)),
    )
    coverage = None
    if any(index.coverage is not None for index in indexes):
        coverage = join_coverages(
            [
                coverage_of(Region(), index.keyframes, []) if index.coverage is None else index.coverage
                for index in indexes
            ]
        )
    folders = [root / member.folder for member in members]
    _, rigs = np.unique(keyframes.lens, axis=0, return_index=True) if cameras else (None, [0])
    return Index(
        root=root,
        version="",
        synthetic=any(index.synthetic for index in indexes),
        cameras=tuple(cameras),
        classes=indexes[0].classes,
        scan_layout=ScanLayout(
            members=tuple(zip(folders, _on_one_scale(indexes, scans.lidar_count), strict=True))
        ),
        remarks=tuple(remark for index in indexes for remark in index.remarks),
        categories=categories,
        keyframes=keyframes,
        scans=scans,
        annotations=annotations,
        radar_source=RadarSource(
            root, False, None, tuple(zip(members, [each.radar_source for each in indexes], strict=True))
        ),
        imported=any(index.imported for index in indexes),
        has_motion=all(index.has_motion for index in indexes),
        is_stationary=all(index.is_stationary for index in indexes),
        labelled=indexes[0].labelled if len({index.labelled for index in indexes}) == 1 else Region(),
        coverage=coverage,
        members=tuple(zip(members, indexes, strict=True)),
        most_views=max(sum(map(view_count, keyframes.lenses(row))) for row in rigs),
    )


def _on_one_scale(indexes: list[Index], lidars: int) -> list[ScanLayout]:
    """Give each dataset's layout, with the gains that take all their LiDARs' intensities to one scale."""
    scales = [
        lidar_scales(each.root, each.scans, each.keyframes.scan, each.scan_layout) if len(each.scans) else []
        for each in indexes
    ]
    gains = lidar_gains([scale for own in scales for scale in [*own, *[0] * (lidars - len(own))]])
    return [
        replace(index.scan_layout, lidar_gains=gains[number * lidars : (number + 1) * lidars])
        for number, index in enumerate(indexes)
    ]


def _report_lacking(index: Index) -> None:
    """Name the classes that one of several datasets has no label of, which may have been left unlabelled."""
    boxes = index.annotations.boxes
    first = 0
    for member, own in index.members:
        labels = boxes.label[(boxes.sample >= first) & (boxes.sample < first + len(own.keyframes))]
        first += len(own.keyframes)
        if lacking := [index.classes.names[label] for label in np.setdiff1d(boxes.label, [*labels, -1])]:
            log.warning(
                "%s has no label of %s, so its frames count as showing none.", member.name, ", ".join(lacking)
            )


def open_stored(given: StoredData, stored: DataSettings) -> tuple[Index, DataSettings]:
    """Open a checkpoint's `stored` data under the keys that are `given`, and give the merged settings too.

    A scan layout describes files and not a model, so a dataset that states one knows better.
    """
    own = with_defaults(SensorSource(root=given.root or stored.root, version=given.version), stored.version)
    if own.scan_columns or own.scan_dtype:
        stored = replace(stored, scan_columns=own.scan_columns, scan_dtype=own.scan_dtype)
    data = given.over(stored)
    return open_data(data, stored.version, stored_map=given.class_map is None), data


def with_defaults(source: AnySource, preferred: str | None = None) -> AnySource:
    """Copy `source`, with the dataset's own classes and scan layout, where it names none."""
    require(
        source.root is not None, "data.root= is needed: the nuScenes folder, or one from flashbev generate"
    )
    folders = [Path(root).expanduser() for root in source.roots]
    own = [read_defaults(folder / choose_version(folder, source.version, preferred)) for folder in folders]
    stated = vars(SensorSource(classes=united_classes([each.classes for each in own])) if own[1:] else own[0])
    if source.class_map and source.classes is None:
        stated["classes"] = mapped_classes(stated["classes"], source.class_map)
    return replace(source, **{key: stated.get(key) for key, value in vars(source).items() if value is None})


def open_dataset(
    root: str | Path,
    version: str | None,
    preferred: str | None = None,
    *,
    cameras: Sequence[str] | None = None,
    radars: Sequence[str] | None = None,
    classes: Classes = NUSCENES,
    scan_layout: ScanLayout = NUSCENES_LAYOUT,
    cached: bool = True,
) -> Index:
    """Open `version`. Without one, take `preferred` if it is there, else the first that is."""
    folder = Path(root).expanduser()
    version = choose_version(folder, version, preferred)
    path = folder / version
    contents = cached_arrays(path, "index", Contents, parse_tables) if cached else parse_tables(path)
    imported = is_imported(folder, version)
    if imported and cached:
        contents = _with_present_counts(path, contents)
    names = contents.cameras.tolist()
    keyframes = contents.keyframes
    if cameras is not None:
        require(
            len(set(cameras) & set(names)) == len(cameras),
            f"data.cameras must be some of {', '.join(names)}, each once, not {list(cameras)}",
        )
        keyframes = keyframes.with_cameras([names.index(name) for name in cameras])
        names = cameras
    labels = _labels(contents.categories.tolist(), classes)[contents.annotations.category]
    boxes = replace(contents.annotations.boxes, label=labels)
    if imported:
        boxes = replace(boxes, points=np.where(boxes.points == 0, -1, boxes.points))
    labelled, coverage = read_labelled(path, contents.keyframes, boxes, infer=imported)
    remarks = tuple(contents.remarks.tolist())
    for remark in remarks:
        log.warning(remark)
    stated = read_stated(path)
    index = Index(
        root=folder,
        version=version,
        synthetic=bool(contents.synthetic),
        cameras=tuple(names),
        classes=classes,
        scan_layout=scan_layout,
        remarks=remarks,
        categories=contents.categories,
        keyframes=keyframes,
        scans=contents.scans,
        annotations=replace(contents.annotations, boxes=boxes),
        radar_source=RadarSource(path, cached, None if radars is None else tuple(radars)),
        imported=imported,
        has_motion=stated.has_motion,
        is_stationary=stated.stationary,
        labelled=labelled,
        coverage=coverage,
    )
    return with_lidar_gains(index)


def with_lidar_gains(index: Index) -> Index:
    """Bring the intensities of several LiDARs to one scale, which takes a look at a few of their files."""
    if index.scans.lidar_count == 1:
        return index
    gains = lidar_gains(lidar_scales(index.root, index.scans, index.keyframes.scan, index.scan_layout))
    return replace(index, scan_layout=replace(index.scan_layout, lidar_gains=gains))


def _with_present_counts(tables: Path, contents: Contents) -> Contents:
    """Count again in the scans that have changed since their import, which only links to them."""
    if not (changed := changed_scans(tables, contents)):
        return contents
    layout = ScanLayout.of(read_defaults(tables))
    count = partial(recount, contents=contents, samples=list(changed), layout=layout)
    lidar_points = cached_arrays(tables, "counts", Counts, count, changed).lidar_points
    annotations = contents.annotations
    points = np.where(lidar_points < 0, -1, lidar_points + annotations.radar_points)
    boxes = replace(annotations.boxes, points=points)
    return replace(contents, annotations=replace(annotations, boxes=boxes, lidar_points=lidar_points))


def _labels(categories: list[str], classes: Classes) -> np.ndarray:
    """Find each category's position in `classes`, or -1."""
    names = classes.names
    labels = [next((names.index(n) for n in names_of(category) if n in names), -1) for category in categories]
    return np.array(labels, dtype=int)


def _check_class_map(index: Index, class_map: Mapping[str, str]) -> None:
    categories = index.categories.tolist()
    known = {name for category in categories for name in names_of(category)}
    unknown = [name for name in class_map if name not in known]
    require(
        not unknown or not categories,
        f"data.class_map: {', '.join(unknown)} is none of the dataset's categories: {', '.join(categories)}",
    )


def _with_class_map(index: Index, class_map: Mapping[str, str]) -> Index:
    names = np.array([renamed(category, class_map) for category in index.categories.tolist()], str)
    categories, merged = np.unique(names, return_inverse=True)
    category = merged[index.annotations.category]
    boxes = replace(index.annotations.boxes, label=_labels(categories.tolist(), index.classes)[category])
    annotations = replace(index.annotations, boxes=boxes, category=category)
    return replace(index, categories=categories, annotations=annotations)


def _report_unclassed(index: Index) -> None:
    """Name the labels that are neither learned nor scored. For nuScenes' own classes, that is as intended."""
    counts = np.bincount(index.annotations.category[index.annotations.boxes.label < 0])
    if counts.any():
        order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        is_official = set(index.classes.names) == set(NUSCENES.names) and not index.imported
        log.log(
            logging.INFO if is_official else logging.WARNING,
            "%d labels belong to no class, and are neither learned nor scored as boxes: %s.%s",
            counts.sum(),
            ", ".join(f"{index.categories[number]} ({counts[number]})" for number in order),
            "" if is_official else " data.class_map can give them a class's name.",
        )


def check_classes(index: Index) -> None:
    """Refuse a misspelt class. This is not for a trained model's, which a test set need not all have."""
    categories = index.categories.tolist()
    labels = _labels(categories, index.classes)
    for label, name in enumerate(index.classes.names):
        require(
            label in labels or name in NUSCENES.names or not categories,
            f"data.classes: {name} is none of the dataset's categories: {', '.join(categories)}",
        )
