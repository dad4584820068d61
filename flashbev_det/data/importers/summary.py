"""`flashbev import` prints the splits, the classes, some remarks, and the command to run next."""

import shlex
from pathlib import Path

import numpy as np
from tabulate import tabulate

from flashbev_det.data.importers.recordings import Recordings
from flashbev_det.data.tables.origin import MOTION
from flashbev_det.data.tables.root import Index


def describe(index: Index, splits: dict[str, list[str]]) -> str:
    """Describe the splits and the classes from the written tables, which are what a run will get."""
    frames = index.keyframes
    annotations = index.annotations
    boxes = annotations.boxes
    cuboids = boxes.cuboids
    in_split = {name: np.isin(frames.scene, scenes) for name, scenes in splits.items()}
    counts = [f"{name}: {len(splits[name])} scenes, {own.sum()} frames" for name, own in in_split.items()]
    distance = np.linalg.norm(cuboids.centre[:, :2] - frames.global_from_ego[boxes.sample, :2, 3], axis=1)

    has_radar = len(index.radars.channels) > 0
    rows = []
    for number in index.categories.argsort():
        own = annotations.category == number
        counted = own & (annotations.lidar_points >= 0)
        rows.append(
            [
                index.categories[number],
                *[np.count_nonzero(own & members[boxes.sample]) for members in in_split.values()],
                "{:.2f} x {:.2f} x {:.2f}".format(*np.median(cuboids.size[own], axis=0)),
                f"{distance[own].max():.0f}",
                f"{np.median(annotations.lidar_points[counted]):.0f}" if counted.any() else "-",
                np.count_nonzero(own & (annotations.lidar_points == 0)) if counted.any() else "-",
                *([f"{np.median(annotations.radar_points[own]):.0f}"] if has_radar else []),
                np.isfinite(cuboids.velocity[own, 0]).sum(),
            ]
        )
    header = ["class", *splits, "median length,\nwidth, height (m)", "farthest\n(m)", "median\npoints"]
    header += ["without\npoints", *["median\nof radar"] * has_radar, "with\nvelocity"]
    table = tabulate(rows, header, disable_numparse=True)
    return "\n".join([*counts, "", table] if rows else counts)


def remarks(root: Path, recordings: Recordings, index: Index, splits: dict[str, list[str]]) -> list[str]:
    """Say what a user would not expect of this dataset."""
    boxes = recordings.boxes
    if not len(boxes):
        command = shlex.join(["flashbev", "import", f"source={root}", "labels=boxes.csv"])
        return [f"There are no labels yet. To add some: {command}"]
    notes = _region_remarks(recordings, index)
    if set(splits) == {"train"}:
        notes.append(
            "All labelled frames are for training, so a score will not show how a model generalises."
        )
    derived = ((boxes.track != "") & np.isnan(boxes.cuboids.velocity[:, 0])).any()
    if derived and not recordings.has_motion:
        notes.append(f"Tracks give no velocities without {MOTION}.")
    if not recordings.has_motion and any(frame.radars for frame in recordings.frames):
        notes.append("Without timestamps and poses in frames.csv, radial velocities stay as measured.")
    if np.count_nonzero(index.annotations.lidar_points == 0) > len(boxes) / 2:
        notes.append("Most boxes hold no LiDAR point. Do they agree with the LiDAR's pose in the picture?")
    if not set(index.categories.tolist()) <= set(index.classes.names):
        notes.append("There are more classes than a model can have: choose some with data.classes.")
    return notes


def _region_remarks(recordings: Recordings, index: Index) -> list[str]:
    notes = [str(index.labelled)]
    if recordings.labelled is None:
        notes[0] += " That is inferred from the labels; `labelled:` in rig.yaml overrides it."
    if recordings.unlabelled:
        notes.append(f"{len(recordings.unlabelled)} DontCare regions are not labelled.")
    if index.coverage is not None:
        boxes = index.annotations.boxes
        outside = np.count_nonzero(~index.coverage.contains(boxes.sample, boxes.cuboids.centre))
        notes.append(
            "Where objects are not labelled, nothing is learned as background or scored as false. "
            f"{outside} of {len(boxes)} boxes lie there."
        )
    return notes


def next_command(root: Path, index: Index, splits: dict[str, list[str]]) -> str:
    """Give a command that runs on this dataset as it is."""
    words = [f"data.root={root}"]
    if not len(index.annotations):
        return shlex.join(["flashbev", "show", *words, f"data.scene={index.keyframes.scene[0]}"])
    if "val" not in splits:
        words.append(f"data.split={next((name for name in splits if name != 'train'), 'train')}")
    return shlex.join(["flashbev", "train" if "train" in splits else "show", *words])
