"""The tracker over the recorded scenes of a dataset."""

from dataclasses import replace

import numpy as np
from tqdm import tqdm

from flashbev_det.geometry.boxes import WorldBoxes
from flashbev_det.tracking.tracker import Tracker


def track_scenes(
    boxes: WorldBoxes, scene: np.ndarray, timestamp: np.ndarray, max_gap: float
) -> tuple[WorldBoxes, np.ndarray]:
    """The boxes, where one without a velocity now has its track's; and their identities (M,).

    Args:
        boxes: By sample.
        scene: (S,) of the samples, which are in order of scene and time.
        timestamp: (S,) microseconds.
    """
    flat, tracker = boxes.cuboids.flat(), Tracker(max_gap)
    unknown = _lacks_velocity(flat[:, 7:], boxes.label)
    flat[unknown, 7:] = np.nan
    identities, estimates = np.empty(len(boxes), dtype=int), np.zeros((len(boxes), 3))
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
    """The format requires a velocity, so a detector that has none for a class writes zeros throughout."""
    is_finite = np.isfinite(velocity).all(1)
    return ~is_finite | ~np.isin(label, label[is_finite & velocity.any(1)])
