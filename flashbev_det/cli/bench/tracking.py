"""The tracker and the tracking scorer are timed on generated tables, beside the devkit's scorer."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from flashbev_det.cli.bench.tables import table
from flashbev_det.core.classes import NUSCENES
from flashbev_det.data.synthetic.scale import write_scale_dataset
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.data.tables.splits import select_split
from flashbev_det.evaluation.submission import (
    BARE_DETECTIONS,
    TRACKS,
    read_split,
    read_submission,
    submission_writer,
)
from flashbev_det.evaluation.tracking.offline import tracked_scenes
from flashbev_det.evaluation.tracking.protocol import tracking_protocol
from flashbev_det.evaluation.tracking.report import (
    devkit_tracking,
    require_tracking_devkit,
    tracking_differences,
)
from flashbev_det.evaluation.tracking.scoring import Timeline, score_tracks
from flashbev_det.settings.verbs import MAX_GAP

SHARE = 0.05  # Of nuScenes' size. The devkit's time grows faster than the number of scenes.


@dataclass(frozen=True)
class TrackingResult:
    samples: int
    boxes: int
    seconds: dict[str, float]  # Of the CPU.
    speedup: float  # Of scoring, from the dataset's tables and the submission file to the figures.
    difference: float  # The largest between our figures and the devkit's.


def run_tracking() -> TrackingResult:
    protocol = tracking_protocol(NUSCENES)
    seconds = {}
    require_tracking_devkit("val", protocol)

    @contextmanager
    def timed(name: str) -> Iterator[None]:
        start = time.process_time()
        yield
        seconds[name] = time.process_time() - start

    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, FLASHBEV_CACHE=f"{scratch}/cache"):
        root = Path(scratch, "root")
        file = Path(scratch, "tracks.json")
        write_scale_dataset(root, SHARE)
        with timed("index the tables, once"):
            open_dataset(root, None)
        with timed("track"):
            split = select_split(index := open_dataset(root, None), "val")
            frames = split.keyframes
            found, _ = read_split(root / "results.json", index, split, BARE_DETECTIONS)
            with submission_writer(file, found.meta, frames.token, NUSCENES) as write:
                for scene in tracked_scenes(found, split, MAX_GAP):
                    write(scene)
        with timed("score"):
            split = select_split(open_dataset(root, None), "val")
            tracks, _ = read_submission(file, frames.token, form=TRACKS)
            timeline = Timeline(frames.scene, frames.timestamp, split.annotations.instance)
            ours = score_tracks(tracks, split.ground_truth(), timeline, protocol)
        with timed("devkit's load and score"):
            theirs = devkit_tracking(file, root / split.version, "val", ours["cfg"])

    difference, _ = max(tracking_differences(ours, theirs))
    if difference > 1e-6:
        raise RuntimeError("our scores are not the devkit's, so their times are not reported")
    speedup = seconds["devkit's load and score"] / seconds["score"]
    return TrackingResult(len(frames), len(tracks.boxes), seconds, speedup, difference)


def format_tracking(result: TrackingResult) -> list[str]:
    rows = [[name, f"{seconds:.2f}"] for name, seconds in result.seconds.items()]
    return [
        f"Tracking {result.boxes:,} generated boxes in {result.samples:,} samples, one run each. Scoring is "
        f"{result.speedup:.0f} times faster than the devkit's, and differs by {result.difference:.1e}.",
        table(rows, ("Work", "CPU seconds")),
    ]
