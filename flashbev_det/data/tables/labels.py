"""A task gets a sample's annotations as `Labels`. nuScenes' splits and classes, in no table, are here too."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from flashbev_det.core.classes import parse_classes
from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.core.geometry.region import Coverage
from flashbev_det.core.geometry.rows import SHARED, Rows

DETECTION_CLASSES = {
    **{f"vehicle.{name}": name for name in ("car", "truck", "trailer", "motorcycle", "bicycle")},
    **{f"vehicle.bus.{kind}": "bus" for kind in ("rigid", "bendy")},
    "vehicle.construction": "construction_vehicle",
    # Strollers, wheelchairs and personal mobility devices belong to no class.
    **{
        f"human.pedestrian.{kind}": "pedestrian"
        for kind in ("adult", "child", "construction_worker", "police_officer")
    },
    "movable_object.barrier": "barrier",
    "movable_object.trafficcone": "traffic_cone",
}


def _scenes(numbers: str) -> tuple[str, ...]:
    """Expand numbers and inclusive ranges, as in "3 12-18", to names such as "scene-0003"."""
    runs = [[int(end) for end in run.split("-")] for run in numbers.split()]
    return tuple(f"scene-{number:04d}" for run in runs for number in range(run[0], run[-1] + 1))


# The training split is published as two halves, one to train a detector on and one for a tracker.
_TRAIN_DETECT = _scenes(
    """1-2 41-76 161-168 170-176 190-196 199-200 202-204 206-214 254-264 283-306 315-318 321 323-324 347-375
    382 420-439 457-459 461-465 467-469 471-472 474-480 566 568 570-578 580 582-583 665-679 681 683-689
    739-741 744 746-747 749-752 757-765 767-769 868-873 875-878 880 882-903 945 947 949 952-953 955-961
    975-984 988-991 1011-1025 1074-1102 1104-1105"""
)
_TRAIN_TRACK = _scenes(
    """4-11 19-34 120-135 138-139 149-152 154-155 157-160 177-185 187-188 218-220 222 224-253 328 376-381
    383-386 388-403 405-408 410-419 440-456 499-502 504-515 517-518 525-539 541-546 584-600 639-664 695-698
    700-701 703-719 726-728 730-731 733-738 786-787 789-792 803-806 808-813 815-817 819-822 847-856 858
    860-866 992 994-1010 1044-1058 1106-1110"""
)
SPLITS = {
    "train": tuple(sorted(_TRAIN_DETECT + _TRAIN_TRACK)),
    "val": _scenes(
        """3 12-18 35-36 38-39 92-110 221 268-278 329-332 344-346 519-524 552-565 625-627 629-630 632-638
        770-771 775 777-778 780-784 794-800 802 904-917 919-931 962-963 966-969 971-972 1059-1073"""
    ),
    "test": _scenes(
        """77-91 111-119 140 142-148 265-266 279-282 307-314 333-343 481-498 547-551 601-604 606-624 827-831
        833-842 844-846 932-933 935-943 1026-1043"""
    ),
    "mini_train": _scenes("61 553 655 757 796 1077 1094 1100"),
    "mini_val": _scenes("103 916"),
    "train_detect": _TRAIN_DETECT,
    "train_track": _TRAIN_TRACK,
}


# These are vehicles too, in datasets whose categories lack nuScenes' prefix "vehicle.".
_VEHICLES = ("car", "truck", "bus", "trailer", "motorcycle", "bicycle")


@dataclass(frozen=True)
class Labels(Rows):
    """These are the M annotated objects of one sample. A mask or indices select some of them."""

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
        """Select the objects that `name` covers. It may be "vehicle", or a name as in `data.classes`."""
        return self[np.array([covers(name, category) for category in self.categories.tolist()], dtype=bool)]

    def moved(self, a_from_b: np.ndarray) -> "Labels":
        coverage = None if self.coverage is None else self.coverage.moved(a_from_b)
        return replace(self, cuboids=self.cuboids.moved(a_from_b), coverage=coverage)


def is_detectable(labels: Labels) -> np.ndarray:
    """Tell which objects (M,) are of `data.classes`, and not known to be without points."""
    return (labels.classes >= 0) & (labels.points != 0)


@cache
def names_of(category: str) -> Sequence[str]:
    """List a category's names, best first: itself, in lower case, its official class, and its prefixes."""
    parts = category.split(".")
    prefixes = [".".join(parts[:length]) for length in range(len(parts) - 1, 0, -1)]
    return category, category.lower(), DETECTION_CLASSES.get(category, category), *prefixes


def renamed(category: str, class_map: Mapping[str, str]) -> str:
    """Give a category's name under `data.class_map`. With {Van: car}, KITTI's Car joins the vans too."""
    names = [class_map[name] for name in names_of(category) if name in class_map]
    names += [new for new in class_map.values() if new.lower() == category.lower()]
    return names[0] if names else category


def united_classes(stated: Sequence[object]) -> list[str] | None:
    """Give the default `data.classes` of several datasets, from each one's own. `Car` belongs to a `car`."""
    if all(each is None for each in stated):
        return None
    names = list(dict.fromkeys(name for each in stated for name in parse_classes(each).names))
    return [name for name in names if name == name.lower() or name.lower() not in names]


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
    """Tell whether a name covers a category. As in SimpleBEV, "vehicle" covers cycles and ambulances too."""
    return name in names_of(category) or (
        name == "vehicle" and (name in category or category.lower() in _VEHICLES)
    )
