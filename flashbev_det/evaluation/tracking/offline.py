"""The tracker is run over the scenes of a whole submission file."""

from dataclasses import replace

import numpy as np
from tqdm import tqdm

from flashbev_det.core.errors import require
from flashbev_det.core.geometry.boxes import WorldBoxes
from flashbev_det.data.tables.splits import Split
from flashbev_det.evaluation.submission import Submission
from flashbev_det.evaluation.tracking.protocol import tracked_names
from flashbev_det.evaluation.tracking.tracker import Tracker


def track_submission(detections: Submission, split: Split, max_gap: float) -> tuple[Submission, list[str]]:
    """Return the tracking submission for a file's detections, and notes on it."""
    frames = split.keyframes
    names = split.classes.names
    notes = []

    boxes = detections.boxes
    is_tracked = np.isin(names, tracked_names(split.classes))
    if left_out := [names[label] for label in np.unique(boxes.label) if not is_tracked[label]]:
        notes.append(f"Classes that the nuScenes tracking task lacks are left out: {', '.join(left_out)}.")
    rows = np.flatnonzero(is_tracked[boxes.label])
    boxes = boxes[rows[np.argsort(boxes.sample[rows], kind="stable")]]
    unturned = frames.token[boxes.sample[np.isnan(boxes.cuboids.axes[:, 0, 0])]]
    require(not len(unturned), f"a box of sample {' '.join(unturned[:1])} has a rotation of zero length")

    boxes, identities = track_scenes(boxes, frames.scene, frames.timestamp, max_gap)
    # nuScenes' scorers skip a box whose num_pts is 0, and the output has no num_pts.
    is_scored = (boxes.points != 0) | split.imported
    tracks = Submission(np.sort(detections.samples), boxes[is_scored], detections.meta, identities[is_scored])

    if len(tracks.samples) < len(frames):
        notes.append(f"Only {len(tracks.samples)} of the {len(frames)} samples of {split.name} are covered.")
    if not len(tracks.boxes):
        notes.append("There are no predicted boxes.")
    intervals = np.diff(frames.timestamp)[frames.scene[1:] == frames.scene[:-1]] / 1e6
    if not (intervals <= max_gap).any():
        reason = f"are more than {max_gap:g} s apart: raise max_gap"
        notes.append(
            f"No track can continue, since samples {reason if len(intervals) else 'share no scene'}."
        )
    return tracks, notes


def track_scenes(
    boxes: WorldBoxes, scene: np.ndarray, timestamp: np.ndarray, max_gap: float
) -> tuple[WorldBoxes, np.ndarray]:
    """Return the boxes, where one without a velocity now has its track's, and their identities (M,).

    Args:
        boxes: By sample.
        scene: (S,) of the samples, which are in order of scene and time.
        timestamp: (S,) microseconds.
    """
    flat = boxes.cuboids.flat()
    tracker = Tracker(max_gap)
    unknown = _lacks_velocity(flat[:, 7:], boxes.label)
    flat[unknown, 7:] = np.nan
    identities = np.empty(len(boxes), dtype=int)
    estimates = np.zeros((len(boxes), 3))
    starts = np.searchsorted(boxes.sample, np.arange(len(scene) + 1))
    for sample in tqdm(range(len(scene)), "Tracking", unit="sample", leave=False, disable=None):
        continues = sample and scene[sample] == scene[sample - 1]
        if not continues:
            tracker.reset()
        elapsed = (timestamp[sample] - timestamp[sample - 1]) / 1e6 if continues else 0.0
        own = slice(starts[sample], starts[sample + 1])
        identities[own], estimates[own, :2] = tracker.update(
            flat[own], boxes.label[own], boxes.score[own], elapsed
        )
    velocity = np.where(unknown[:, None], estimates, boxes.cuboids.velocity)
    return replace(boxes, cuboids=replace(boxes.cuboids, velocity=velocity)), identities


def _lacks_velocity(velocity: np.ndarray, label: np.ndarray) -> np.ndarray:
    """Say which velocities are unknown. The format needs one, so a detector without any writes zeros."""
    is_finite = np.isfinite(velocity).all(1)
    return ~is_finite | ~np.isin(label, label[is_finite & velocity.any(1)])
