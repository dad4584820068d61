"""A task builds its targets from a `Sample`: one keyframe's labels, its name, its pose and its scan."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from flashbev_det.core.batch import Frame
from flashbev_det.core.geometry.frames import transform
from flashbev_det.core.geometry.rows import SHARED
from flashbev_det.data.tables.labels import Labels
from flashbev_det.settings.data import DataSettings

Scan = tuple[np.ndarray, np.ndarray]  # The points (P, 3) in the LiDAR's frame, and `global_from_lidar`.


@dataclass(frozen=True, kw_only=True)
class Sample(Labels):
    """A sample is the `Labels` of one keyframe, together with all that places them.

    All of it is in the grid's frame as the augmentation has left it, and the matrices are (4, 4). Selecting
    objects, by indexing or with `of_class`, keeps the fields below.
    """

    root: Path = field(metadata=SHARED)  # The folder of its own dataset, if a run has several.
    version: str = field(metadata=SHARED)  # The name of the folder of tables.
    token: str = field(metadata=SHARED)
    scene: str = field(metadata=SHARED)  # Its name, such as "scene-0061".
    settings: DataSettings = field(metadata=SHARED, repr=False)  # The run's `data` group.
    global_from_ego: np.ndarray = field(metadata=SHARED)  # The vehicle's pose.
    grid_from_global: np.ndarray = field(metadata=SHARED)  # It includes the augmentation.
    augmentation: np.ndarray = field(metadata=SHARED)  # From the grid without augmentation to this one.
    frame: Frame = field(metadata=SHARED)  # The model's input, without a batch axis.
    # With `data.augmentation.undo_flips`, `frame` is mirrored by this matrix, and the model mirrors it back.
    sensors_from_grid: np.ndarray | None = field(metadata=SHARED)
    read_scan: Callable[[], Scan] = field(metadata=SHARED, repr=False)

    @property
    def grid_from_ego(self) -> np.ndarray:
        """This matrix brings labels that are stored in the vehicle's frame onto the augmented grid."""
        return self.grid_from_global @ self.global_from_ego

    def scan(self) -> np.ndarray:
        """Read the keyframe's own LiDAR points (P, 3), of which a sample without a scan has none."""
        points, global_from_lidar = self.read_scan()
        return transform(self.grid_from_global @ global_from_lidar, points)

    def as_sensed(self) -> "Sample":
        """Give the sample as the matrices of `frame` take it, for targets that lie in a camera's image."""
        if self.sensors_from_grid is None:
            return self
        return replace(self.moved(self.sensors_from_grid), sensors_from_grid=None)

    def moved(self, a_from_b: np.ndarray) -> "Sample":
        """Give the objects, the labelled region, the matrices and the scan in frame a."""
        labels = super().moved(a_from_b)
        sensors = self.sensors_from_grid
        return replace(
            self,
            cuboids=labels.cuboids,
            coverage=labels.coverage,
            grid_from_global=a_from_b @ self.grid_from_global,
            augmentation=a_from_b @ self.augmentation,
            sensors_from_grid=None if sensors is None else sensors @ np.linalg.inv(a_from_b),
        )
