"""Vehicle masks by SimpleBEV's published rule."""

import cv2
import numpy as np

from flashbev_det.geometry.boxes import Cuboids
from flashbev_ops import BEVGrid


def vehicle_masks(vehicles: Cuboids, is_hidden: np.ndarray, grid: BEVGrid) -> tuple[np.ndarray, np.ndarray]:
    """The cells under a vehicle, and the cells not under a hidden one: each (X, Y) bool.

    Roof corners are truncated towards index 0 and the outline is drawn too, so a mask is larger than
    its box and about half a cell off. Published IoU is measured against exactly these masks.
    """
    roofs = ((vehicles.corners()[:, :4, :2] - grid.low[:2]) / grid.cell[:2] - 0.5).astype(np.int32)
    vehicle, hidden = np.zeros((2, *grid.shape[:2]), np.uint8)
    for roof, ignored in zip(np.ascontiguousarray(roofs[..., ::-1]), is_hidden, strict=True):
        for mask in (vehicle, hidden) if ignored else (vehicle,):
            cv2.fillPoly(mask, [roof], (1,))
    return vehicle == 1, hidden == 0
