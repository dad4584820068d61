"""From LiDAR files to one cloud."""

from pathlib import Path

import numpy as np

from flashbev_det.data.index import Scans
from flashbev_det.errors import UserError, require

_POINT_BYTES = 20  # x, y, z, intensity and ring, in float32.
_OWN_CAR = 1.0  # Metres from the sensor.


def read_scan(path: Path) -> np.ndarray:
    """(P, 5) float32."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"the scan {path} cannot be read: {error.strerror}") from error
    require(
        len(content) % _POINT_BYTES == 0,
        f"the scan {path} has {len(content)} bytes, which is no whole number of {_POINT_BYTES}-byte points",
    )
    return np.frombuffer(content, "<f4").reshape(-1, 5).copy()


def read_cloud(root: Path, scans: Scans) -> np.ndarray:
    """(P, 5) float32 of x, y, z, intensity and time lag, in the frame and from the time of the first scan.

    As VoxelNeXt was trained, the car's own returns are dropped from all scans but the first.
    """
    first_from_lidar = np.linalg.inv(scans.global_from_lidar[0]) @ scans.global_from_lidar
    clouds = []
    for sweep, file in enumerate(scans.file):
        points = read_scan(root / file.decode())
        if sweep:
            points = points.compress(np.abs(points[:, :2]).max(1) >= _OWN_CAR, axis=0)
            points[:, :3] = points[:, :3] @ first_from_lidar[sweep, :3, :3].T + first_from_lidar[sweep, :3, 3]
        points[:, 4] = 1e-6 * (scans.timestamp[0] - scans.timestamp[sweep])
        clouds.append(points)
    return np.concatenate(clouds)
