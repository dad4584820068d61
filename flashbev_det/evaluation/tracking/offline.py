"""The tracker is run over the scenes of a whole submission file, one scene at a time."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
from tqdm import tqdm

from flashbev_det.core.errors import require
from flashbev_det.core.geometry.boxes import WorldBoxes
from flashbev_det.data.tables.splits import Split, scenes_of
from flashbev_det.evaluation.submission import Submission, SubmissionFile
from flashbev_det.evaluation.tracking.protocol import tracked_names
from flashbev_det.evaluation.tracking.tracker import Tracker


def tracked_scenes(detections: SubmissionFile, split: Split, max_gap: float) -> Iterator[Submission]:
    """Give the tracks of each scene in turn. No two scenes share an identity."""
    frames = split.keyframes
    is_tracked = np.isin(split.classes.names, tracked_names(split.classes))
    with_velocity = detections.labels_with_velocity()
    tracker = Tracker(max_gap)
    for samples in scenes_with_progress(frames.scene, "Tracking"):
        scene = detections.submission(samples)
        boxes = scene.boxes[is_tracked[scene.boxes.label]]
        unturned = frames.token[boxes.sample[np.isnan(boxes.cuboids.axes[:, 0, 0])]]
        require(not len(unturned), f"a box of sample {' '.join(unturned[:1])} has a rotation of zero length")
        boxes, identities = track_scene(tracker, boxes, samples, frames.timestamp, with_velocity)
        # nuScenes' scorers skip a box whose num_pts is 0, and the output has no num_pts.
        is_scored = (boxes.points != 0) | split.imported
        yield replace(scene, boxes=boxes[is_scored], identities=identities[is_scored])


def tracking_notes(detections: SubmissionFile, split: Split, max_gap: float, boxes: int) -> list[str]:
    """Say what a user should know of the tracks of a file, which have this many `boxes`."""
    frames = split.keyframes
    notes = []
    found = [split.classes.names[label] for label in sorted(detections.labels())]
    if left_out := [name for name in found if name not in tracked_names(split.classes)]:
        notes.append(f"Classes that the nuScenes tracking task lacks are left out: {', '.join(left_out)}.")
    if len(detections.tables) < len(frames):
        notes.append(
            f"Only {len(detections.tables)} of the {len(frames)} samples of {split.name} are covered."
        )
    if not boxes:
        notes.append("There are no predicted boxes.")
    intervals = np.diff(frames.timestamp)[frames.scene[1:] == frames.scene[:-1]] / 1e6
    if not (intervals <= max_gap).any():
        reason = f"are more than {max_gap:g} s apart: raise max_gap"
        notes.append(
            f"No track can continue, since samples {reason if len(intervals) else 'share no scene'}."
        )
    return notes


def scenes_with_progress(scene: np.ndarray, work: str) -> Iterator[range]:
    yield from tqdm(scenes_of(scene), work, unit="scene", leave=False, disable=None)


def track_scene(
    tracker: Tracker, boxes: WorldBoxes, samples: range, timestamp: np.ndarray, with_velocity: Collection[int]
) -> tuple[WorldBoxes, np.ndarray]:
    """Return the boxes, where one without a velocity now has its track's, and their identities (M,).

    Args:
        boxes: Of the scene's `samples`, by sample.
        timestamp: (S,) microseconds, of all samples.
        with_velocity: The classes whose velocities count. The format needs one, so the others' are zeros.
    """
    flat = boxes.cuboids.flat()
    unknown = ~np.isfinite(flat[:, 7:]).all(1) | ~np.isin(boxes.label, list(with_velocity))
    flat[unknown, 7:] = np.nan
    identities = np.empty(len(boxes), dtype=int)
    estimates = np.zeros((len(boxes), 3))
    starts = np.searchsorted(boxes.sample, np.arange(samples.start, samples.stop + 1))
    times = timestamp[samples]
    tracker.reset()
    for (start, end), elapsed in zip(pairwise(starts), np.diff(times, prepend=times[:1]) / 1e6, strict=True):
        own = slice(start, end)
        identities[own], estimates[own, :2] = tracker.update(
            flat[own], boxes.label[own], boxes.score[own], elapsed
        )
    velocity = np.where(unknown[:, None], estimates, boxes.cuboids.velocity)
    return replace(boxes, cuboids=replace(boxes.cuboids, velocity=velocity)), identities
