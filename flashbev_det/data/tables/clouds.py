"""The scans that an index lists are read, and merged into one cloud over LiDARs and over time."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import numpy as np

from flashbev_det.core.errors import UserError
from flashbev_det.core.geometry.frames import move_points
from flashbev_det.data.sensors.intensity import scale_of
from flashbev_det.data.sensors.lidar import NUSCENES_LAYOUT, ScanLayout, read_scan
from flashbev_det.data.tables.index import Scans

log = logging.getLogger(__name__)

_OWN_CAR = 1.0  # Metres from the sensor.
_FRAMES_TRIED = 8


def read_cloud(
    root: Path, scans: Scans, layout: ScanLayout = NUSCENES_LAYOUT, near: float | None = None
) -> np.ndarray:
    """Read and merge the `scans` of one sample. `merge_scans` describes the result."""
    return merge_scans(scans, read_scans(root, scans, layout), near)


def read_scans(root: Path, scans: Scans, layout: ScanLayout) -> list[np.ndarray]:
    """Read each scan's points (P, 5), in its own LiDAR's frame. A dropped scan has none."""
    nothing = np.zeros((0, 5), np.float32)
    clouds = [read_scan(root / file.decode(), layout) if file else nothing for file in scans.file]
    own = layout.for_file(root / max(scans.file, default=b"").decode())  # All are of one dataset.
    for cloud, gain in zip(clouds, cycle(own.lidar_gains)):
        cloud[:, 3] *= gain
    return clouds


def lidar_scales(root: Path, scans: Scans, keyframes: np.ndarray, layout: ScanLayout) -> list[float]:
    """Give the top of each LiDAR's scale of intensities, from a few of its scans in these `keyframes`."""
    scales = []
    for files in scans.file[scans.history(keyframes, 1)].T:
        intensities = [np.empty(0, np.float32)]
        recorded = files[files != b""]
        for file in recorded[:: len(recorded) // _FRAMES_TRIED + 1]:
            with suppress(UserError):  # A damaged or missing scan is named by the run that needs it.
                intensities.append(read_scan(root / file.decode(), layout)[:, 3])
        scales.append(scale_of(np.concatenate(intensities)))
    return scales


def lidar_gains(scales: Sequence[float]) -> tuple[float, ...]:
    """Give the factors that take these scales to the smallest of them."""
    common = min(filter(None, scales), default=0)
    if any(scale not in (0, common) for scale in scales):
        listed = ", ".join(f"{scale:g}" for scale in scales)
        log.info("The LiDARs' intensities run to %s, and are all scaled to %g.", listed, common)
    return tuple(common / scale if scale else 1.0 for scale in scales)


def merge_scans(scans: Scans, points: Sequence[np.ndarray], near: float | None = None) -> np.ndarray:
    """Merge a sample's scans, in the frame and at the time of the first.

    Args:
        scans: The keyframe of each LiDAR and then any sweeps, in the order of `Scans.history`.
        points: What `read_scans` gives for them.
        near: Returns within so many metres of a LiDAR, along x and y, are dropped as the car's own. By
            default those within 1 m are dropped from the sweeps only, as VoxelNeXt was trained.

    Returns:
        (P, 5) float32: x, y, z, intensity and the age in seconds.
    """
    first_from_lidar = np.linalg.inv(scans.global_from_lidar[0]) @ scans.global_from_lidar
    clouds = []
    for number, scan in enumerate(points):
        if near or number >= scans.lidar_count:
            distances = np.maximum(np.abs(scan[:, 0]), np.abs(scan[:, 1]))
            cloud = scan.compress(distances >= (near or _OWN_CAR), axis=0)
        else:
            cloud = scan.copy()
        if number:
            move_points(first_from_lidar[number], cloud)
        cloud[:, 4] = 1e-6 * (scans.timestamp[0] - scans.timestamp[number])
        clouds.append(cloud)
    return np.concatenate(clouds)
