"""Counts the points in boxes, and keeps an import's counts true when the scans that it links to change."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from flashbev_det.core.errors import UserError
from flashbev_det.core.files import read_json
from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.data.sensors.lidar import ScanLayout, read_scan
from flashbev_det.data.tables.index import Contents

COUNTED = "counted.json"  # In the folder of tables: the stamp that each scan had when it was counted.

Stamp = tuple[int, int]  # A file's size and time of modification.


@dataclass(frozen=True)
class Counts:
    lidar_points: np.ndarray  # (M,): one for each annotation


def count_inside(cuboids: Cuboids, points: np.ndarray) -> np.ndarray:
    """Count the points (P, 3) in each of the boxes, which are in the same frame."""
    # With the points sorted along x, each box need only test the slice that it can reach.
    points = points[points[:, 0].argsort()]
    reach = np.linalg.norm(cuboids.size, axis=1) / 2
    slices = np.searchsorted(points[:, 0], [cuboids.centre[:, 0] - reach, cuboids.centre[:, 0] + reach]).T
    counts = [cuboids[n : n + 1].contain(points[low:high]).sum() for n, (low, high) in enumerate(slices)]
    return np.array(counts, int)


def stamp(path: Path) -> Stamp | None:
    """Stamp the file that `path` leads to, if there is one."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def changed_scans(tables: Path, contents: Contents) -> dict[int, Stamp]:
    """Give the present stamp, by sample, of each scan that is not known to be the one that was counted."""
    if not len(contents.scans):
        return {}
    path = tables / COUNTED
    try:
        counted = read_json(path, dict[str, Stamp | None]) if path.is_file() else {}
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is not as flashbev import wrote it: delete it") from error
    files = map(bytes.decode, contents.scans.file[contents.keyframes.scan].tolist())
    return {
        sample: now
        for sample, file in enumerate(files)
        if file and (now := stamp(tables.parent / file)) and now != counted.get(file)
    }


def recount(tables: Path, contents: Contents, samples: list[int], layout: ScanLayout) -> Counts:
    """Count the LiDAR points in the boxes of these `samples` again, and keep the other counts."""
    boxes, scans = contents.annotations.boxes, contents.scans
    counts = np.array(contents.annotations.lidar_points)
    for sample in samples:
        own = slice(*np.searchsorted(boxes.sample, [sample, sample + 1]))
        row = contents.keyframes.scan[sample]
        counts[own] = -1
        with suppress(UserError):  # A damaged scan's counts are unknown. A run that needs it will name it.
            points = read_scan(tables.parent / scans.file[row].decode(), layout)
            cuboids = boxes.cuboids[own].moved(np.linalg.inv(scans.global_from_lidar[row]))
            counts[own] = count_inside(cuboids, points[:, :3])
    return Counts(counts)
