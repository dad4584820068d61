"""Rare classes are topped up with objects pasted from other frames, each where it was recorded."""

import logging
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import joblib
import numpy as np
import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.data.cache import cached_folder, damaged
from flashbev_det.data.sensors.lidar import Cloud
from flashbev_det.data.tables.labels import Labels
from flashbev_det.data.tables.splits import Split
from flashbev_det.data.threads import limit_threads, start_method
from flashbev_ops import rotated_iou

log = logging.getLogger(__name__)

_VERSION = 2
_MIN_POINTS = 5
_BUILD_SECONDS = 4 * 3600  # How long to wait for another process, which reads every training scan.

LabelledCloud = tuple[Cloud, Labels]
Read = Callable[[int], LabelledCloud]


class ObjectBank:
    """The objects of a split's clouds are cut out once, and kept in the cache under a hash of `sources`.

    The cache removes a bank that no run has used for long.

    An object's box and points are stored in the frame of the LiDAR that recorded them.
    """

    def __init__(self, read: Read, samples: int, names: Sequence[str], sources: object, workers: int) -> None:
        write = partial(_write_bank, read, samples, workers)
        self.folder = cached_folder(f"objects-{_VERSION}", str(joblib.hash(sources)), write, _BUILD_SECONDS)
        with np.load(self.folder / "objects.npz") as objects:
            self.boxes = objects["boxes"]
            self.classes = objects["classes"]
            self.sizes = objects["sizes"]
            self.checksums = objects["checksums"]
        self.names = np.array(names)
        self.starts = np.cumsum([0, *self.sizes])
        self.by_class = [np.flatnonzero(self.classes == label) for label in range(len(names))]

    @cached_property
    def points(self) -> np.ndarray:
        """Each worker maps the file into memory on its first use."""
        return np.memmap(self.folder / "points.bin", np.float32, "r").reshape(-1, 5)

    def paste(self, cloud: Cloud, labels: Labels, wanted: int, rng: np.random.Generator) -> LabelledCloud:
        """Draw what each class lacks of `wanted` objects, and add those that overlap no other box."""
        boxes, classes = _objects_with_points(cloud, labels)
        lacking = wanted - np.bincount(classes, minlength=len(self.by_class))
        drawn = np.concatenate(
            [
                rng.choice(objects, np.clip(count, 0, len(objects)), replace=False)
                for objects, count in zip(self.by_class, lacking, strict=True)
            ]
        )
        outlines = torch.from_numpy(np.concatenate([self.boxes[drawn], boxes])[:, [0, 1, 3, 4, 6]])
        overlaps = rotated_iou(outlines[: len(drawn)], outlines, "tensorized").numpy() > 0
        drawn = drawn[without_conflicts(np.ones(len(drawn), bool), overlaps)]

        covered = np.zeros(len(cloud.points), bool)
        for inside in points_inside(self.boxes[drawn], cloud.points):
            covered[inside] = True
        pasted = [self.points[self.starts[each] : self.starts[each + 1]] for each in drawn]
        # The file has gigabytes, of which a start checks only a part.
        if [zlib.crc32(each.tobytes()) for each in pasted] != self.checksums[drawn].tolist():
            raise damaged(self.folder)
        points = np.concatenate([*pasted, cloud.points.compress(~covered, axis=0)])
        cuboids = Cuboids.from_flat(self.boxes[drawn]).moved(cloud.world_from_lidar)
        added = Labels(
            cuboids=cuboids,
            categories=self.names[self.classes[drawn]],
            classes=self.classes[drawn],
            is_hidden=np.zeros(len(drawn), bool),
            points=self.sizes[drawn],
            lidar_points=self.sizes[drawn],
            attributes=np.zeros_like(self.classes[drawn]),
        )
        return replace(cloud, points=points), labels + added


def scan_stamps(split: Split, sweeps: int) -> list[tuple[int, int]]:
    """Give the size and the time of change of each file that the split's clouds are made of."""
    rows = np.unique(split.scans.history(split.keyframes.scan, sweeps))
    stats = [(split.root / file.decode()).stat() for file in split.scans.file[rows] if file]
    return [(stat.st_size, stat.st_ctime_ns) for stat in stats]


def without_conflicts(allowed: np.ndarray, conflicts: np.ndarray) -> np.ndarray:
    """Accept in turn each of M `allowed` boxes that has no conflict (M, M + K) with one that is there."""
    is_there = np.arange(conflicts.shape[1]) >= len(allowed)
    for row in np.flatnonzero(allowed):
        is_there[row] = not conflicts[row, is_there].any()
    return is_there[: len(allowed)]


def points_inside(boxes: np.ndarray, points: np.ndarray) -> list[np.ndarray]:
    """Give for each flat box (M, 9) the indices of the points (P, 3+) that lie in it."""
    cuboids = Cuboids.from_flat(boxes)
    x, y = np.ascontiguousarray(points[:, :2].T)
    rows = []
    for number, (centre_x, centre_y, _, length, width, *_) in enumerate(boxes.tolist()):
        radius = (length + width) / 2  # A coarse test first spares most of the products.
        near = np.flatnonzero((np.abs(x - centre_x) <= radius) & (np.abs(y - centre_y) <= radius))
        rows.append(near[cuboids[number : number + 1].contain(points[near, :3])[0]])
    return rows


def _objects_with_points(cloud: Cloud, labels: Labels) -> tuple[np.ndarray, np.ndarray]:
    """Give the flat boxes, in the LiDAR's frame, and the classes of the objects that the keyframe hit."""
    hit = labels[(labels.classes >= 0) & (labels.lidar_points != 0)]
    return hit.cuboids.moved(np.linalg.inv(cloud.world_from_lidar)).flat(), hit.classes


def _write_bank(read: Read, samples: int, workers: int, folder: Path) -> None:
    log.info("Cutting the objects out of the training scans, once, into %s", folder.parent)
    # The loader gets its own generator, or a run's random numbers would depend on whether it had the cache.
    loader = DataLoader(
        range(samples),  # type: ignore[arg-type, var-annotated]
        batch_size=None,
        collate_fn=partial(_cut, read),
        num_workers=workers,
        worker_init_fn=limit_threads,
        multiprocessing_context=start_method(workers),
        generator=torch.Generator(),
    )
    tables = []
    with (folder / "points.bin").open("wb") as file:
        for points, *table in tqdm(loader, "Objects", unit="sample", disable=None):
            file.write(points.tobytes())
            tables.append(table)
    boxes, classes, sizes, checksums = map(np.concatenate, zip(*tables, strict=True))
    np.savez(folder / "objects.npz", boxes=boxes, classes=classes, sizes=sizes, checksums=checksums)


def _cut(read: Read, sample: int) -> tuple[np.ndarray, ...]:
    """Cut out the points of a sample's objects in turn, and give their boxes, classes, counts and CRCs."""
    cloud, labels = read(sample)
    boxes, classes = _objects_with_points(cloud, labels)
    inside = points_inside(boxes, cloud.points)
    sizes = np.array([len(each) for each in inside], dtype=int)
    kept = sizes >= _MIN_POINTS
    points = [cloud.points[:0], *(cloud.points[inside[number]] for number in np.flatnonzero(kept))]
    checksums = np.array([zlib.crc32(each.tobytes()) for each in points[1:]], np.uint32)
    return np.concatenate(points), boxes[kept], classes[kept], sizes[kept], checksums
