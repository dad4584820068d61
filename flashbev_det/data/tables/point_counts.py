"""The points in boxes are counted here, and again when the scans that an import links to change."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from flashbev_det.core.errors import UserError
from flashbev_det.core.files import read_json
from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.data.sensors.lidar import ScanLayout
from flashbev_det.data.tables.clouds import read_scans
from flashbev_det.data.tables.index import Contents

COUNTED = "counted.json"  # In the folder of tables: the stamp that each scan had when it was counted.

Stamp = tuple[int, int]  # A file's size and time of modification.


@dataclass(frozen=True)
class Counts:
    lidar_points: np.ndarray  # (M,): one for each annotation


def count_inside(cuboids: Cuboids, points: np.ndarray) -> np.ndarray:
    """Count the points (P, 3) in each of the boxes, which are in the same frame."""
    # With the points sorted along x, each box need only test the slice that it spans.
    points = points[points[:, 0].argsort()]
    radius = np.linalg.norm(cuboids.size, axis=1) / 2
    slices = np.searchsorted(points[:, 0], [cuboids.centre[:, 0] - radius, cuboids.centre[:, 0] + radius]).T
    counts = [cuboids[n : n + 1].contain(points[low:high]).sum() for n, (low, high) in enumerate(slices)]
    return np.array(counts, int)


def stamp(path: Path) -> Stamp | None:
    """Stamp the file that `path` leads to, if there is one."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def changed_scans(tables: Path, contents: Contents) -> dict[int, list[Stamp | None]]:
    """Give the present stamps of each sample that has a scan which is not known to be the counted one."""
    if not len(contents.scans):
        return {}
    path = tables / COUNTED
    try:
        counted = read_json(path, dict[str, Stamp | None]) if path.is_file() else {}
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is not as flashbev import wrote it: delete it") from error
    changed = {}
    scans = contents.scans
    for sample, files in enumerate(scans.file[scans.history(contents.keyframes.scan, 1)].tolist()):
        stamps = {file: stamp(tables.parent / file) for file in map(bytes.decode, files) if file}
        if any(now and now != counted.get(file) for file, now in stamps.items()):
            changed[sample] = list(stamps.values())
    return changed


def recount(tables: Path, contents: Contents, samples: list[int], layout: ScanLayout) -> Counts:
    """Count the LiDAR points in the boxes of these `samples` again, and keep the other counts."""
    boxes = contents.annotations.boxes
    counts = np.array(contents.annotations.lidar_points)
    for sample in samples:
        own = slice(*np.searchsorted(boxes.sample, [sample, sample + 1]))
        scans = contents.scans[contents.scans.history(contents.keyframes.scan[sample], 1)]
        counts[own] = -1
        with suppress(UserError):  # A damaged scan's counts are unknown. A run that needs it will name it.
            counts[own] = sum(
                count_inside(boxes.cuboids[own].moved(np.linalg.inv(pose)), points[:, :3])
                for points, pose in zip(
                    read_scans(tables.parent, scans, layout), scans.global_from_lidar, strict=True
                )
            )
    return Counts(counts)
