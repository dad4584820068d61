"""A sample's annotations as a task gets them, and the rule that says which class a category belongs to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from flashbev_det.classes import parse_classes
from flashbev_det.data.official import DETECTION_CLASSES
from flashbev_det.geometry.boxes import Cuboids
from flashbev_det.geometry.region import Coverage
from flashbev_det.geometry.rows import SHARED, Rows

# These are vehicles too, in datasets whose categories lack nuScenes' prefix "vehicle.".
_VEHICLES = ("car", "truck", "bus", "trailer", "motorcycle", "bicycle")


@dataclass(frozen=True)
class Labels(Rows):
    """The M annotated objects of one sample. Indexing with a mask or with indices gives a subset."""

    cuboids: Cuboids  # In the grid's frame, moved by the same augmentation as the sensors.
    categories: np.ndarray  # (M,) str: the dataset's own names, such as "vehicle.car"
    classes: np.ndarray  # (M,): the position in `data.classes`, or -1
    is_hidden: np.ndarray  # (M,) bool: less than 40% visible
    points: np.ndarray  # (M,): LiDAR and radar points in the box; negative if unknown
    lidar_points: np.ndarray  # (M,): LiDAR points alone
    attributes: np.ndarray  # (M,): the position in `classes.ATTRIBUTES`, whose first stands for none
    coverage: Coverage | None = field(default=None, metadata=SHARED)  # Of this sample; None is everywhere.

    @property
    def is_all_labelled(self) -> bool:
        return self.coverage is None

    def is_labelled(self, points: np.ndarray) -> np.ndarray:
        """Tell whether objects are labelled at each of the points (P, 3), which are in the cuboids' frame."""
        if self.coverage is None:
            return np.ones(len(points), bool)
        return self.coverage.contains(0, points)

    def of_class(self, name: str) -> "Labels":
        """The objects that `name` covers. It may be "vehicle", or any name that `data.classes` takes."""
        return self[np.array([covers(name, category) for category in self.categories.tolist()], dtype=bool)]

    def moved(self, a_from_b: np.ndarray) -> "Labels":
        coverage = None if self.coverage is None else self.coverage.moved(a_from_b)
        return replace(self, cuboids=self.cuboids.moved(a_from_b), coverage=coverage)


def is_detectable(labels: Labels) -> np.ndarray:
    """(M,) bool: the objects that are of `data.classes`, and not known to be without points."""
    return (labels.classes >= 0) & (labels.points != 0)


@cache
def names_of(category: str) -> Sequence[str]:
    """What a category may be called, best first: itself, in lower case, its official class, a prefix."""
    parts = category.split(".")
    prefixes = [".".join(parts[:length]) for length in range(len(parts) - 1, 0, -1)]
    return category, category.lower(), DETECTION_CLASSES.get(category, category), *prefixes


def renamed(category: str, class_map: Mapping[str, str]) -> str:
    """Give a category's name under `data.class_map`. With {Van: car}, KITTI's Car joins the vans too."""
    names = [class_map[name] for name in names_of(category) if name in class_map]
    names += [new for new in class_map.values() if new.lower() == category.lower()]
    return names[0] if names else category


def mapped_classes(classes: object, class_map: Mapping[str, str]) -> list[str | list[str]]:
    """Give the value of `data.classes` that a dataset's default `classes` become under `data.class_map`."""

    def new_names(name: str) -> list[str]:
        official = [each for each, own in DETECTION_CLASSES.items() if own == name and classes is None]
        pairs = [(each, renamed(each, class_map)) for each in official or [name]]
        return [name if new == old else new for old, new in pairs]

    groups = [[new for name in group for new in new_names(name)] for group in parse_classes(classes).groups]
    if classes is None:  # The map may name categories that nuScenes' classes leave out.
        groups += [[new] for new in class_map.values()]
    entries: list[str | list[str]] = []
    taken: set[str] = set()
    for group in groups:
        if fresh := [name for name in dict.fromkeys(group) if name not in taken]:
            entries.append(fresh if len(fresh) > 1 else fresh[0])
        taken.update(group)
    return entries


def covers(name: str, category: str) -> bool:
    """As in SimpleBEV, "vehicle" covers cycles and emergency vehicles too."""
    return name in names_of(category) or (
        name == "vehicle" and (name in category or category.lower() in _VEHICLES)
    )
