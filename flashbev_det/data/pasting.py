"""Object pasting: rare classes are topped up with objects from other frames, each at its own old place."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import joblib
import numpy as np
import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

from flashbev_det.data.cache import cached_folder
from flashbev_det.geometry.boxes import Cuboids
from flashbev_ops import rotated_iou

log = logging.getLogger(__name__)

_VERSION = 1
_MIN_POINTS = 5


@dataclass(frozen=True)
class LabelledCloud:
    points: np.ndarray  # (P, 5) float32
    boxes: np.ndarray  # (M, 9) flat
    classes: np.ndarray  # (M,)


class ObjectBank:
    """The objects of `samples` clouds, cut out once and kept in the cache under a hash of `sources`."""

    def __init__(
        self, cloud: Callable[[int], LabelledCloud], samples: int, classes: int, sources: object, workers: int
    ) -> None:
        family = f"objects-{_VERSION}-{joblib.hash(sources)}"  # Not a state: runs may use several at once.
        self.folder = cached_folder(family, "bank", partial(_write_bank, cloud, samples, workers))
        with np.load(self.folder / "objects.npz") as objects:
            self.boxes, self.classes = objects["boxes"], objects["classes"]
            self.starts = np.cumsum([0, *objects["sizes"]])
        self.by_class = [np.flatnonzero(self.classes == label) for label in range(classes)]

    @cached_property
    def points(self) -> np.ndarray:
        """Mapped by each worker on its first use."""
        return np.memmap(self.folder / "points.bin", np.float32, "r").reshape(-1, 5)

    def paste(self, cloud: LabelledCloud, wanted: int, rng: np.random.Generator) -> LabelledCloud:
        """Draw what each class lacks of `wanted`, and add those that overlap nothing, seen from above."""
        lacking = wanted - np.bincount(cloud.classes, minlength=len(self.by_class))
        drawn = np.concatenate(
            [
                rng.choice(objects, np.clip(count, 0, len(objects)), replace=False)
                for objects, count in zip(self.by_class, lacking, strict=True)
            ]
        )
        outlines = torch.from_numpy(np.concatenate([self.boxes[drawn], cloud.boxes])[:, [0, 1, 3, 4, 6]])
        overlaps = rotated_iou(outlines[: len(drawn)], outlines, "tensorized").numpy() > 0
        placed = np.arange(len(outlines)) >= len(drawn)
        for candidate, overlap in enumerate(overlaps):
            placed[candidate] = not overlap[placed].any()
        drawn = drawn[placed[: len(drawn)]]

        covered = np.zeros(len(cloud.points), bool)
        for inside in points_inside(self.boxes[drawn], cloud.points):
            covered[inside] = True
        pasted = [self.points[self.starts[each] : self.starts[each + 1]] for each in drawn]
        return LabelledCloud(
            np.concatenate([*pasted, cloud.points.compress(~covered, axis=0)]),
            np.concatenate([cloud.boxes, self.boxes[drawn]]),
            np.concatenate([cloud.classes, self.classes[drawn]]),
        )


def points_inside(boxes: np.ndarray, points: np.ndarray) -> list[np.ndarray]:
    """The rows of (P, 3+) in each flat box."""
    cuboids, (x, y) = Cuboids.from_flat(boxes), np.ascontiguousarray(points[:, :2].T)
    rows = []
    for place, (centre_x, centre_y, _, length, width, *_) in enumerate(boxes.tolist()):
        reach = (length + width) / 2  # A coarse test first spares most of the products.
        near = np.flatnonzero((np.abs(x - centre_x) <= reach) & (np.abs(y - centre_y) <= reach))
        rows.append(near[cuboids[place : place + 1].contain(points[near, :3])[0]])
    return rows


def _write_bank(cloud: Callable[[int], LabelledCloud], samples: int, workers: int, folder: Path) -> None:
    log.info("Cutting the objects out of the training scans, once, into %s", folder.parent)
    # A generator of its own, or a run would depend on whether its cache was there.
    loader = DataLoader(
        range(samples),  # type: ignore[arg-type, var-annotated]
        batch_size=None,
        collate_fn=partial(_cut, cloud),
        num_workers=workers,
        generator=torch.Generator(),
    )
    tables = []
    with (folder / "points.bin").open("wb") as file:
        for objects, sizes in tqdm(loader, "Objects", unit="sample", disable=None):
            objects.points.tofile(file)
            tables.append((objects.boxes, objects.classes, sizes))
    boxes, classes, sizes = map(np.concatenate, zip(*tables, strict=True))
    np.savez(folder / "objects.npz", boxes=boxes, classes=classes, sizes=sizes)


def _cut(cloud: Callable[[int], LabelledCloud], sample: int) -> tuple[LabelledCloud, np.ndarray]:
    """A sample's objects with their points in turn, and how many each has."""
    whole = cloud(sample)
    rows = points_inside(whole.boxes, whole.points)
    sizes = np.array([len(each) for each in rows], dtype=int)
    kept = sizes >= _MIN_POINTS
    points = [whole.points[:0], *(whole.points[rows[place]] for place in np.flatnonzero(kept))]
    return LabelledCloud(np.concatenate(points), whole.boxes[kept], whole.classes[kept]), sizes[kept]
