"""How many LiDAR points each box holds."""

import logging
from collections import defaultdict

import numpy as np
from joblib import Parallel, delayed
from tqdm import tqdm

from flashbev_det.data.calibration import Mount
from flashbev_det.data.scans import ScanLayout, intensity_doubt, read_scan
from flashbev_det.geometry.boxes import Cuboids
from flashbev_det.importing.recordings import Capture, Recordings

log = logging.getLogger(__name__)


def count_points(recordings: Recordings, layout: ScanLayout) -> np.ndarray:
    """(M,), with -1 in a frame without a scan. Every scan is read, so a damaged one stops the import."""
    boxes, rows_of = recordings.boxes, defaultdict(list)
    for row, frame in enumerate(boxes.frame.tolist()):
        rows_of[frame].append(row)
    scans = [(each.scan, np.array(rows_of[each.name], int)) for each in recordings.frames if each.scan]
    counts = np.full(len(boxes), -1)
    if scans and (doubt := intensity_doubt(read_scan(scans[0][0].path, layout))):
        log.warning("The scan %s: %s", scans[0][0].path, doubt)

    jobs = (delayed(_count)(scan, boxes.cuboids[rows], layout) for scan, rows in scans)
    results = Parallel(-1, prefer="threads", return_as="generator")(jobs)
    progress = tqdm(results, "Counting points", len(scans), unit="scan", disable=None)
    for inside, (_, rows) in zip(progress, scans, strict=True):
        counts[rows] = inside
    return counts


def _count(scan: Capture, cuboids: Cuboids, layout: ScanLayout) -> list[int]:
    assert isinstance(scan.calibration, Mount)
    points = read_scan(scan.path, layout)[:, :3]
    cuboids = cuboids.moved(np.linalg.inv(scan.calibration.ego_from_sensor))
    # With the points sorted along x, each box need only test the slice that it can reach.
    points = points[points[:, 0].argsort()]
    reach = np.linalg.norm(cuboids.size, axis=1) / 2
    slices = np.searchsorted(points[:, 0], [cuboids.centre[:, 0] - reach, cuboids.centre[:, 0] + reach]).T
    return [int(cuboids[n : n + 1].contain(points[low:high]).sum()) for n, (low, high) in enumerate(slices)]
