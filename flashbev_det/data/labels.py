"""A sample's annotations as a task gets them, and the rule that says which class a category belongs to."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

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


def covers(name: str, category: str) -> bool:
    """As in SimpleBEV, "vehicle" covers cycles and emergency vehicles too."""
    return name in names_of(category) or (
        name == "vehicle" and (name in category or category.lower() in _VEHICLES)
    )
