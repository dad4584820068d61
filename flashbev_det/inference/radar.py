"""One radar's sweep and mount, checked."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from numpy.typing import ArrayLike

from flashbev_det.data.calibration import read_mount
from flashbev_det.data.plausible import numbers
from flashbev_det.data.radar_points import MAX_AGE, as_points, read_sweep
from flashbev_det.data.readers import Sweep
from flashbev_det.errors import UserError, require
from flashbev_det.geometry.radar import AGE


class Radar:
    """A sweep as it was recorded, and where the radar was. Its frame has x forward, y left and z up.

    Args:
        name: For messages.
        points: A PCD file, or rows of x, y, z, rcs, vx_comp and vy_comp, or of all 18 fields of nuScenes.
            That velocity is the radial one over the ground, as a vector.
        translation: The radar's position in the ego frame, in metres. For an earlier sweep, this and the
            next are where the radar was then, as seen from the present ego frame.
        rotation: From the radar's frame to the ego frame, as a unit quaternion (w, x, y, z).
        age: Seconds from the sweep to the frame.
    """

    def __init__(
        self,
        name: str,
        points: str | PathLike[str] | ArrayLike,
        translation: ArrayLike,
        rotation: ArrayLike,
        *,
        age: float = 0.0,
    ) -> None:
        try:
            mount = read_mount({"translation": translation, "rotation": rotation})
            seconds = float(numbers("age", age))
            require(abs(seconds) <= MAX_AGE, f"age must be in seconds, and within {MAX_AGE}, not {age}")
            self.points = (
                read_sweep(Path(points)) if isinstance(points, str | PathLike) else as_points(points)
            )
        except UserError as error:
            raise UserError(f"radar {name}: {error}") from None
        self.points[:, AGE] += seconds
        self.name, self.ego_from_radar = name, mount.ego_from_sensor


RadarInput = Sequence[Radar] | ArrayLike


def as_sweeps(radar: RadarInput) -> list[Sweep]:
    """From a list of `Radar`, or from one array of points in the ego frame."""
    if isinstance(radar, list | tuple) and all(isinstance(each, Radar) for each in radar):
        return [Sweep(each.points, each.ego_from_radar) for each in radar]
    try:
        return [Sweep(as_points(radar), None)]  # type: ignore[arg-type]
    except UserError as error:
        raise UserError(f"radar must be a list of Radar, or an array in the ego frame: {error}") from None
