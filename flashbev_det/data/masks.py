"""Objects become maps as seen from above, by SimpleBEV's published rules."""

import cv2
import numpy as np

from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.data.tables.labels import Labels
from flashbev_ops import BEVGrid


def labelled_cells(labels: Labels, grid: BEVGrid) -> np.ndarray:
    """Find the cells (X, Y) in which an object that stands there would be labelled."""
    if labels.coverage is None:
        return np.ones(grid.shape[:2], bool)
    x, y = [grid.low[axis] + grid.cell[axis] * (np.arange(grid.shape[axis]) + 0.5) for axis in (0, 1)]
    return labels.coverage.from_above(np.stack(np.meshgrid(x, y, indexing="ij"), -1))


def object_masks(objects: Cuboids, is_hidden: np.ndarray, grid: BEVGrid) -> tuple[np.ndarray, np.ndarray]:
    """Mark the cells (X, Y) under an object, and the cells that are under no hidden one."""
    return _owners(objects, grid) >= 0, _owners(objects[is_hidden], grid) < 0


def instance_maps(objects: Cuboids, grid: BEVGrid) -> tuple[np.ndarray, np.ndarray]:
    """Draw a Gaussian (X, Y) about each object's centre, and each covered cell's offset (2, X, Y) from it.

    As published, an offset is twice the distance in cells, first along y and then along x.
    """
    centres = _in_cells(objects.centre, grid).round().astype(np.float32)
    dx, dy = [np.arange(grid.shape[axis], dtype=np.float32) - centres[:, axis, None] for axis in (0, 1)]
    heat = np.exp(-(dx[:, :, None] ** 2 + dy[:, None] ** 2).min(0, initial=np.inf) / 18)
    heat[heat < 0.001] = 0

    owners = _owners(objects, grid)
    offset = np.zeros((2, *grid.shape[:2]), np.float32)
    x, y = np.nonzero(owners >= 0)
    offset[:, x, y] = 2 * dy[owners[x, y], y], 2 * dx[owners[x, y], x]
    return heat, offset


def _owners(objects: Cuboids, grid: BEVGrid) -> np.ndarray:
    """Find the last object whose roof covers each cell (X, Y), or -1.

    Corners are truncated towards index 0 and the outline is drawn too, so a mask is larger than its
    box and about half a cell off. Published IoU is measured against exactly these masks.
    """
    roofs = _in_cells(objects.corners()[:, :4], grid).astype(np.int32)
    owners = np.full(grid.shape[:2], -1, np.int32)
    for number, roof in enumerate(np.ascontiguousarray(roofs[..., ::-1])):
        cv2.fillPoly(owners, [roof], (number,))
    return owners


def _in_cells(points: np.ndarray, grid: BEVGrid) -> np.ndarray:
    """Turn metres (..., 3) into cells (..., 2), whose centres lie at integers."""
    return (points[..., :2] - grid.low[:2]) / grid.cell[:2] - 0.5
