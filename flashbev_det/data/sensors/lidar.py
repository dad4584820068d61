"""A LiDAR's file of any format becomes points, which are checked for a wrong layout or unit."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from flashbev_det.core.errors import UserError, require
from flashbev_det.data.sensors.plausibility import check_ranges
from flashbev_det.data.sensors.scan_formats import Fields, all_fields, format_of, lidar_fields
from flashbev_det.settings.data import SensorSource

_READ = ("x", "y", "z", "intensity")
_WIDTHS = range(3, 11)  # The row lengths that are compared.
_SAMPLE = 2520  # They are compared on so many numbers, which each of them divides.
_ADVICE = "If it is laid out otherwise, say so with data.scan_columns= and data.scan_dtype="


@dataclass(frozen=True)
class ScanLayout:
    """A layout says what scan files do not: how bare little-endian numbers lie, and the intensity's unit."""

    columns: tuple[str, ...] = (*_READ, "ring")
    dtype: str = "float32"
    intensity_gain: float = 1.0  # The factor from the files' intensities to a model's.
    lidar_gains: tuple[float, ...] = ()  # Of several LiDARs, the factors that take all to one scale.
    members: tuple[
        tuple[Path, "ScanLayout"], ...
    ] = ()  # Of joined datasets, each one's folder and own layout.

    def for_file(self, path: Path) -> "ScanLayout":
        """Give the layout of one file, which among joined datasets is that of the innermost that holds it."""
        owners = [member for member in self.members if path.is_relative_to(member[0])]
        if not owners:
            return self
        _, own = max(owners, key=lambda member: len(member[0].parts))
        return replace(own, intensity_gain=own.intensity_gain * self.intensity_gain)

    @staticmethod
    def of(source: SensorSource) -> "ScanLayout":
        columns = tuple(source.scan_columns or NUSCENES_LAYOUT.columns)
        return ScanLayout(columns, source.scan_dtype or NUSCENES_LAYOUT.dtype)


NUSCENES_LAYOUT = ScanLayout()


@dataclass(frozen=True)
class Cloud:
    """A cloud holds the points of a frame's LiDARs and of their sweeps."""

    points: np.ndarray  # (P, 5) float32: x, y and z in the LiDAR's frame, intensity, and age in seconds
    world_from_lidar: np.ndarray  # (4, 4)
    world_from_ego: np.ndarray | None = None  # (4, 4), if that is not the LiDAR's frame
    scan: np.ndarray | None = None  # (Q, 5): all points of a dataset's keyframe, without its sweeps


def read_scan(path: Path, layout: ScanLayout = NUSCENES_LAYOUT) -> np.ndarray:
    """Read (P, 5) float32 of x, y, z, intensity and an age of zero, without the rays that are NaN."""
    layout = layout.for_file(path)
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"the scan {path} cannot be read: {error.strerror}") from error
    # Without its header, a file would pass for bare numbers, of which there may be none.
    require(
        content or path.suffix.lower() not in (".pcd", ".ply", ".npy", ".feather"),
        f"the scan {path} is an empty file",
    )
    if kind := format_of(content):
        try:
            points = _points(lidar_fields(all_fields(content, kind, layout.columns)))
        except UserError as error:
            raise UserError(f"the {kind} scan {path} cannot be used: {error}") from None
    else:
        points = _bare_points(path, content, layout)
    points[:, 3] *= layout.intensity_gain
    return points


def _bare_points(path: Path, content: bytes, layout: ScanLayout) -> np.ndarray:
    dtype = np.dtype(layout.dtype).newbyteorder("<")
    point = f"{layout.dtype} points of {', '.join(layout.columns)}"
    require(
        len(content) % (len(layout.columns) * dtype.itemsize) == 0,
        f"the scan {path} has {len(content)} bytes, which is no whole number of {point}. {_ADVICE}",
    )
    numbers = np.frombuffer(content, dtype)
    width = len(layout.columns)
    try:
        with np.errstate(all="ignore"):  # Numbers of another type can be anything.
            points = _points({name: numbers[column::width] for column, name in enumerate(layout.columns)})
            _check_width(numbers, width)
    except UserError as error:
        raise UserError(f"the scan {path} cannot hold {point}: {error}. {_ADVICE}") from None
    return points


def _points(fields: Fields) -> np.ndarray:
    points = np.zeros((len(fields["x"]), 5), np.float32)
    for column, name in enumerate(_READ):
        if name in fields:
            points[:, column] = fields[name]
    if not np.isfinite(points).all():
        points = points[np.isfinite(points).all(1)]
        require(len(points), "none of its points is finite")

    is_filled = any(column.any() for column in points.T[:3])
    require(is_filled or not len(points), "all its points are zero, as in a file never filled")
    check_ranges(points)
    odd = np.count_nonzero((points[:, 3] < 0) | (points[:, 3] > 65535))
    require(odd <= 0.01 * len(points), f"{odd} of its {len(points)} intensities are not from 0 to 65535")
    return points


def _check_width(numbers: np.ndarray, width: int) -> None:
    """Refuse a wrong row length, which mixes a scan's different columns so that their means agree."""
    if len(numbers) < _SAMPLE:
        return
    sample = np.arcsinh(np.nan_to_num(numbers[:_SAMPLE].astype(float)))  # This tames outliers.

    def contrast(width: int) -> float:
        rows = len(sample) // width
        means = np.ones(rows) @ sample[: rows * width].reshape(rows, width) / rows  # Faster than `mean`.
        return (means @ means - means.sum() ** 2 / width) / width

    # A multiple of the right width can do better still, where the beams take turns.
    other = max((each for each in _WIDTHS if each % width), key=contrast)
    require(
        contrast(other) <= contrast(width) + 0.1 * sample.var(), "its numbers form rows of another length"
    )
