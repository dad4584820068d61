"""The image that an ideal pinhole camera would have taken, from one that was taken through a lens."""

from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np
from PIL import Image

from flashbev_det.data.images import shrunk
from flashbev_det.geometry.frames import affine, resizing
from flashbev_det.geometry.lens import Lens

_CELLS = 384  # Of a map, along the image's longer side. A lens is smooth enough to interpolate within them.
_NOWHERE = -1000.0  # A position in the source that gives a black pixel.


@dataclass(frozen=True)
class Undistortion:
    """From a camera with a lens to one of its pinhole views, whose image has the camera's size."""

    lens: Lens
    intrinsic: np.ndarray  # (3, 3) of the real camera
    pinhole: np.ndarray  # (3, 3): the intrinsic of the view
    camera_from_view: np.ndarray  # (3, 3)

    def warp(
        self,
        image: Image.Image,
        target: tuple[int, int],
        target_from_view: np.ndarray,
        *,
        nearest: bool = False,
    ) -> np.ndarray:
        """(H, W, 3) uint8 RGB: the view's image, moved by the affine `target_from_view`.

        The view's image is never made. The cached map is warped in its place, so the pixels are
        interpolated as often as without a lens.
        """
        source, ray_from_view = image.size, self.camera_from_view @ np.linalg.inv(self.pinhole)
        nodes, view_from_node = _map(self.lens, source, tuple(self.intrinsic.flat), tuple(ray_from_view.flat))
        positions = cv2.warpAffine(
            nodes, (target_from_view @ view_from_node)[:2], target, borderValue=[np.nan] * 4
        )
        if nearest:
            pixels = np.asarray(image.convert("RGB"))
        else:  # The filter is for the middle of the view, where a wide lens needs the strongest.
            scale = (
                np.linalg.norm((target_from_view @ self.pinhole)[:2, :2], axis=0)
                / self.intrinsic.diagonal()[:2]
            )
            pixels = shrunk(image, scale.clip(1 / min(source), 1))
            positions = cv2.transform(positions, resizing(np.divide(pixels.shape[1::-1], source))[:2])
        cv2.patchNaNs(positions, _NOWHERE)
        return cv2.remap(pixels, positions, None, cv2.INTER_NEAREST if nearest else cv2.INTER_LINEAR)  # type: ignore[call-overload, unused-ignore]


@lru_cache(maxsize=128)  # At most 1.2 MB each.
def _map(
    lens: Lens, size: tuple[int, int], intrinsic: tuple[float, ...], ray_from_view: tuple[float, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Where a grid of nodes over the view lies in the source, and the (3, 3) from nodes to the view's pixels.

    The first is (rows, columns, 2) float32, with NaN beyond the lens's reach. The matrices come as flat
    tuples, which can be a cache's key.
    """
    cells = np.ceil(np.multiply(size, _CELLS / max(size))).astype(int)
    view_from_node = affine(np.diag(size / cells), (-0.5, -0.5))
    x, y = np.meshgrid(np.arange(cells[0] + 1), np.arange(cells[1] + 1))
    rays = np.dstack([x, y, np.ones_like(x)]) @ (np.reshape(ray_from_view, (3, 3)) @ view_from_node).T
    return lens.project(rays, np.reshape(intrinsic, (3, 3))).astype(np.float32), view_from_node
