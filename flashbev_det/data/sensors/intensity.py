"""LiDARs give intensities up to 1, 255 or 65,535. A model must get them on the scale that it learned."""

import logging
from contextlib import suppress

import numpy as np

from flashbev_det.core.errors import UserError
from flashbev_det.data.tables.root import Index
from flashbev_det.data.usable import spread

log = logging.getLogger(__name__)

NUSCENES_SCALE = 255


def dataset_intensities(index: Index) -> np.ndarray:
    """Read the intensities of a few scans from all over a dataset, so that its splits get one scale."""
    found = [np.empty(0, np.float32)]
    for sample in spread(np.flatnonzero(index.has_scan)):
        with suppress(UserError):  # A damaged scan is named by the run that needs it.
            found.append(index.read_scan(sample)[:, 3])
    return np.concatenate(found)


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
