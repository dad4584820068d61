"""The scans that an index lists are read, and merged into one cloud over LiDARs and over time."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from flashbev_det.core.geometry.frames import transform
from flashbev_det.data.sensors.lidar import NUSCENES_LAYOUT, ScanLayout, read_scan
from flashbev_det.data.tables.index import Scans

_OWN_CAR = 1.0  # Metres from the sensor.


def read_cloud(
    root: Path, scans: Scans, layout: ScanLayout = NUSCENES_LAYOUT, near: float | None = None
) -> np.ndarray:
    """Read and merge the `scans` of one sample. `merge_scans` describes the result."""
    return merge_scans(scans, read_scans(root, scans, layout), near)


def read_scans(root: Path, scans: Scans, layout: ScanLayout) -> list[np.ndarray]:
    """Read each scan's points (P, 5), in its own LiDAR's frame. A dropped scan has none."""
    nothing = np.zeros((0, 5), np.float32)
    return [read_scan(root / file.decode(), layout) if file else nothing for file in scans.file]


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
            cloud = scan.compress(np.abs(scan[:, :2]).max(1) >= (near or _OWN_CAR), axis=0)
        else:
            cloud = scan.copy()
        if number:
            cloud[:, :3] = transform(first_from_lidar[number], cloud[:, :3])
        cloud[:, 4] = 1e-6 * (scans.timestamp[0] - scans.timestamp[number])
        clouds.append(cloud)
    return np.concatenate(clouds)
