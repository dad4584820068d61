"""How many LiDAR and radar points each box holds."""

from collections import defaultdict

import numpy as np
from joblib import Parallel, delayed
from tqdm import tqdm

from flashbev_det.data.point_counts import count_inside
from flashbev_det.data.scans import ScanLayout, read_scan
from flashbev_det.geometry.boxes import Cuboids
from flashbev_det.importing.radars import read_capture
from flashbev_det.importing.recordings import Capture, RecordedFrame, Recordings


def count_points(recordings: Recordings, layout: ScanLayout) -> np.ndarray:
    """Count each box's LiDAR and radar points (M, 2). The first is -1 in a frame without a LiDAR's scan.

    Every scan is read, so a damaged one stops the import.
    """
    boxes = recordings.boxes
    if first := next((frame.scan for frame in recordings.frames if frame.scan), None):
        read_scan(first.path, layout)  # A wrong layout is blamed on this file, whichever thread is faster.
    rows_of = defaultdict(list)
    for row, name in enumerate(boxes.frame.tolist()):
        rows_of[name].append(row)
    frames = [(frame, np.array(rows_of[frame.name], int)) for frame in recordings.frames]
    jobs = (delayed(_count)(frame, boxes.cuboids[rows], layout) for frame, rows in frames)
    results = Parallel(-1, prefer="threads", return_as="generator")(jobs)
    progress = tqdm(results, "Counting points", len(frames), unit="frame", disable=None)
    counts = np.empty((len(boxes), 2), int)
    for inside, (_, rows) in zip(progress, frames, strict=True):
        counts[rows] = inside
    return counts


def _count(frame: RecordedFrame, cuboids: Cuboids, layout: ScanLayout) -> np.ndarray:
    counts = np.tile([-1, 0], (len(cuboids), 1))
    if scan := frame.scan:
        counts[:, 0] = _inside(cuboids, scan, read_scan(scan.path, layout)[:, :3])
    for sweep in frame.radars.values():
        points = read_capture(sweep)[:, :3]
        counts[:, 1] += _inside(cuboids, sweep, points, is_flat=not points[:, 2].any())
    return counts


def _inside(cuboids: Cuboids, capture: Capture, points: np.ndarray, *, is_flat: bool = False) -> np.ndarray:
    """Count a sensor's points (P, 3) in each box. If it measures no heights, those above and below count."""
    cuboids = cuboids.moved(np.linalg.inv(capture.ego_from_sensor))
    if is_flat:
        cuboids.centre[:, 2] = 0
    return count_inside(cuboids, points)
