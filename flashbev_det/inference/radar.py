"""One radar's sweep and mount, checked."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from flashbev_det.data.calibration import read_mount
from flashbev_det.data.plausible import numbers
from flashbev_det.data.radar_points import MAX_AGE, as_points, read_format, read_sweep
from flashbev_det.data.readers import Sweep
from flashbev_det.errors import UserError, require
from flashbev_det.geometry.radar import AGE


class Radar:
    """A sweep as it was recorded, and where the radar was. Its frame has x forward, y left and z up.

    Args:
        name: For messages.
        points: A scan file, or rows of x, y, z, rcs, vx_comp and vy_comp, or of all 18 fields of nuScenes.
            That velocity is the radial one over the ground, as a vector.
        translation: The radar's position in the ego frame, in metres. For an earlier sweep, this and the
            next are where the radar was then, as seen from the present ego frame.
        rotation: From the radar's frame to the ego frame, as a unit quaternion (w, x, y, z).
        age: Seconds from the sweep to the frame.
        ego_velocity: The radar's velocity over the ground along the ego frame's x, y and z, which is taken
            out of a file's radial velocities. Without it they stay as they were measured.
        columns: The names of a file's columns, if it has none.
        dtype: The type of a file's bare numbers; by default float32.
        radial_velocity: What a file's radial velocity is: "relative" to the radar, which is the default,
            "reversed" if it is positive towards the radar, or "compensated" for the radar's motion already.
    """

    def __init__(
        self,
        name: str,
        points: str | PathLike[str] | ArrayLike,
        translation: ArrayLike,
        rotation: ArrayLike,
        *,
        age: float = 0.0,
        ego_velocity: ArrayLike | None = None,
        columns: Sequence[str] | None = None,
        dtype: str | None = None,
        radial_velocity: str | None = None,
    ) -> None:
        try:
            mount = read_mount({"translation": translation, "rotation": rotation})
            seconds = float(numbers("age", age))
            require(abs(seconds) <= MAX_AGE, f"age must be in seconds, and within {MAX_AGE}, not {age}")
            if isinstance(points, str | PathLike):
                stated = read_format({"columns": columns, "dtype": dtype, "radial_velocity": radial_velocity})
                velocity = np.zeros(3) if ego_velocity is None else numbers("ego_velocity", ego_velocity, 3)
                self.points = read_sweep(Path(points), stated, velocity @ mount.ego_from_sensor[:3, :3])
            else:
                self.points = as_points(points)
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
