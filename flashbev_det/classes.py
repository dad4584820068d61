"""The nuScenes detection classes. A label is a position in `CLASSES`."""

# Classes of one group share their box branches and suppress each other.
GROUPS = (
    ("car",),
    ("truck", "construction_vehicle"),
    ("bus", "trailer"),
    ("barrier",),
    ("motorcycle", "bicycle"),
    ("pedestrian", "traffic_cone"),
)
CLASSES = tuple(name for group in GROUPS for name in group)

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
