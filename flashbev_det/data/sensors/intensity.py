"""LiDARs give intensities up to 1, 255 or 65,535. A model must get them on the scale that it learned."""

import logging

import numpy as np

log = logging.getLogger(__name__)

NUSCENES_SCALE = 255


def scale_of(intensities: np.ndarray) -> float:
    """Give the top of the scale that these intensities are on, or 0 if there are none."""
    positive = intensities[intensities > 0]
    if not len(positive):
        return 0.0
    if np.quantile(positive, 0.99) <= 2:  # On this scale, some sensors give retroreflectors more than 1.
        return 1.0
    return 255.0 if positive.max() <= 256 else 65535.0


def intensity_gain(intensities: np.ndarray, learned: float | None, owner: object) -> float:
    """Give the factor that takes `owner`'s intensities to a model's `data.intensity_scale`, and report it."""
    own = scale_of(intensities)
    if not len(intensities) or own == (NUSCENES_SCALE if learned is None else learned):
        return 1.0
    if learned is None:
        log.warning(
            "The intensities of %s run to %g, and nuScenes' to 255. The checkpoint does not state its scale.",
            owner,
            own,
        )
    elif not own:
        log.warning("The scans of %s have no intensities, though the model was trained with them.", owner)
    else:
        log.warning("The intensities of %s run to %g, and are scaled to the model's %g.", owner, own, learned)
        return learned / own
    return 1.0
