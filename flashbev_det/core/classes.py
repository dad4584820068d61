"""A run's detection classes are parsed here, and nuScenes' own classes and attributes are listed."""

from dataclasses import dataclass

from flashbev_det.core.errors import UserError, require

MAX_CLASSES = 62  # What the kernels' packed groups hold.

ATTRIBUTES = (
    "",
    "vehicle.moving",
    "vehicle.parked",
    "vehicle.stopped",
    "cycle.with_rider",
    "cycle.without_rider",
    "pedestrian.moving",
    "pedestrian.standing",
    "pedestrian.sitting_lying_down",
)

# A class's usual attribute at rest, and above `MOVING_SPEED`.
USUAL_ATTRIBUTES = {
    **dict.fromkeys(
        ("car", "truck", "construction_vehicle", "trailer"), ("vehicle.parked", "vehicle.moving")
    ),
    "bus": ("vehicle.stopped", "vehicle.moving"),
    **dict.fromkeys(("motorcycle", "bicycle"), ("cycle.without_rider", "cycle.with_rider")),
    "pedestrian": ("pedestrian.standing", "pedestrian.moving"),
    **dict.fromkeys(("barrier", "traffic_cone"), ("", "")),
}
MOVING_SPEED = 0.2  # m/s


@dataclass(frozen=True)
class Classes:
    """A label is a position in `names`. Classes of one group share box branches and suppress each other."""

    groups: tuple[tuple[str, ...], ...]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for group in self.groups for name in group)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(len, self.groups))


NUSCENES = Classes(
    (
        ("car",),
        ("truck", "construction_vehicle"),
        ("bus", "trailer"),
        ("barrier",),
        ("motorcycle", "bicycle"),
        ("pedestrian", "traffic_cone"),
    )
)


def parse_classes(value: object) -> Classes:
    """Read `data.classes`, which is a list of names in which an inner list is a group."""
    if value is None:
        return NUSCENES
    entries = value if isinstance(value, list) else []
    classes = Classes(tuple(tuple(entry) if isinstance(entry, list) else (entry,) for entry in entries))
    names = classes.names
    require(
        all(classes.groups)
        and all(isinstance(name, str) and name for name in names)
        and 1 <= len(set(names)) == len(names) <= MAX_CLASSES,
        f"data.classes must list 1 to {MAX_CLASSES} distinct names, as in [car,[truck,bus]], not {value}",
    )
    return classes


def parse_class_map(value: object) -> dict[str, str] | None:
    """Check `data.class_map`. Hydra makes a number of a name such as 7, so each is turned back into text."""
    if value is None:
        return None
    if not (isinstance(value, dict) and all(type(new) in (str, int) and new != "" for new in value.values())):
        raise UserError(
            f"data.class_map must give labels new names, in quotes, as in '{{Van:car}}', not {value}"
        )
    return {str(old): str(new) for old, new in value.items()}
