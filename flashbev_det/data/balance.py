"""Class-balanced resampling (CBGS, Zhu et al.)."""

import numpy as np

from flashbev_det.errors import require
from flashbev_det.geometry.boxes import WorldBoxes


def balanced_samples(boxes: WorldBoxes, classes: int, rng: np.random.Generator) -> np.ndarray:
    """An epoch in which each class contributes equally many of the samples that hold it, with replacement."""
    boxes = boxes[boxes.points != 0]
    holders = [np.unique(boxes.sample[boxes.label == label]) for label in range(classes)]
    total = sum(map(len, holders))
    require(total, "data.balance=true needs boxes of a detection class in the training split")
    share = max(total // classes, 1)
    return np.concatenate([rng.choice(samples, share) for samples in holders if len(samples)])
