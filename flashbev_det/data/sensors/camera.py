"""An image is undistorted, resized and cropped for a network.

Pixel centres are at integers, and sizes are (width, height).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from flashbev_det.core.geometry.frames import affine, resizing
from flashbev_det.core.geometry.lens import Lens

# With these instructions torch has the same filter, several times as fast. Without them it is the slower one.
_TORCH_IS_FASTER = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")

_CELLS = 384  # Of a map, along the image's longer side. A lens is smooth enough to interpolate within them.
_NOWHERE = -1000.0  # A position in the source that gives a black pixel.


def resized(image: Image.Image, size: tuple[int, int], rows: range | None = None) -> np.ndarray:
    """Resize an image to (H, W, 3) uint8 RGB. With `rows`, only those of the result are made."""
    rows = range(size[1]) if rows is None else rows
    draft = image.draft("RGB", size)  # A JPEG decodes faster at a half, quarter or eighth.
    image.load()
    image = image if image.mode == "RGB" else image.convert("RGB")
    if draft and draft[1][2:] != image.size:  # The picture ends within a pixel, which only Pillow can heed.
        return np.asarray(image.resize(size, Image.Resampling.BILINEAR, draft[1]))[rows.start : rows.stop]

    # Both images divide into this many bands of whole rows. A run of bands can be resized by itself with the
    # same weights, if the filter has a margin on each side: a row of whichever image is coarser.
    bands = math.gcd(image.height, size[1])
    before = image.height // bands
    after = size[1] // bands
    margin = math.ceil(after / before)
    first = max((rows.start - margin) // after, 0)
    end = min(math.ceil((rows.stop + margin) / after), bands)
    if end - first < bands:
        image = image.crop((0, first * before, image.width, end * before))
    pixels = _filtered(image, size[0], (end - first) * after)
    return pixels[rows.start - first * after : rows.stop - first * after]


def _filtered(image: Image.Image, width: int, height: int) -> np.ndarray:
    if image.size == (width, height):
        return np.asarray(image)
    if not _TORCH_IS_FASTER:
        return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
    pixels = torch.from_numpy(np.array(image))[None].permute(0, 3, 1, 2)
    return F.interpolate(pixels, (height, width), mode="bilinear", antialias=True)[0].permute(1, 2, 0).numpy()


def cover(
    source: tuple[int, int], target: tuple[int, int], crop_top: float
) -> tuple[tuple[int, int], tuple[int, int]]:
    """Give the size at which an image just covers `target`, and the corner from which that is cut out of it.

    The cut is even on the left and right, and takes the share `crop_top` of the spare rows from the top.
    """
    size = _scaled(source, np.full(2, np.divide(target, source).max()))
    left, top = np.round(np.subtract(size, target) * (0.5, crop_top)).astype(int).tolist()
    return size, (left, top)


def fit(source: tuple[int, int], target: tuple[int, int], crop_top: float) -> np.ndarray:
    """Give the target_from_source (3, 3) that resizes and cuts an image as `cover` says."""
    size, corner = cover(source, target, crop_top)
    return affine(np.eye(2), np.negative(corner)) @ resizing(np.divide(size, source))


def warp_image(image: Image.Image, target: tuple[int, int], target_from_source: np.ndarray) -> np.ndarray:
    """Warp an image to (H, W, 3) uint8 RGB, which is black outside the source."""
    # Warping alone would alias, so a filtered resize does the scaling first.
    size = _scaled(image.size, np.linalg.norm(target_from_source[:2, :2], axis=0))
    rest = target_from_source @ np.linalg.inv(resizing(np.divide(size, image.size)))
    left, top = corner = np.round(-rest[:2, 2]).astype(int)
    is_cut = np.abs(rest - affine(np.eye(2), -corner)).max() < 1e-9
    if is_cut and (corner >= 0).all() and (corner + target <= size).all():  # As always without augmentation.
        return resized(image, size, range(top, top + target[1]))[:, left : left + target[0]]
    return cv2.warpAffine(resized(image, size), rest[:2], target, flags=cv2.INTER_LINEAR)


def _scaled(size: tuple[int, int], scale: np.ndarray) -> tuple[int, int]:
    width, height = np.round(scale * size).astype(int).tolist()
    return width, height


def planes(images: Sequence[np.ndarray]) -> np.ndarray:
    """Stack N images (H, W, 3) as (N, 3, H, W). OpenCV does it ten times as fast as NumPy or torch."""
    stacked = np.empty((len(images), 3, *images[0].shape[:2]), np.uint8)
    for image, own in zip(images, stacked, strict=True):
        cv2.split(image, list(own))
    return stacked


def cut_nearest(
    image: Image.Image, size: np.ndarray, corner: np.ndarray, target: tuple[int, int]
) -> np.ndarray:
    """Resize by nearest neighbour as SimpleBEV does, and cut `target` from `corner` on, black outside."""
    small = image.convert("RGB").resize(size.tolist(), Image.Resampling.NEAREST)
    return np.asarray(small.crop((*corner.tolist(), *(corner + target).tolist())))


def cut_intrinsics(intrinsics: np.ndarray, scale: np.ndarray, corner: np.ndarray) -> np.ndarray:
    """Give the intrinsics after `cut_nearest`. As published, they have no half-pixel term and no skew."""
    intrinsics = affine(np.diag(scale), -corner) @ intrinsics
    intrinsics[0, 1] = 0
    return intrinsics


@dataclass(frozen=True)
class Undistortion:
    """This takes a camera with a lens to one of its pinhole views, whose image has the camera's size."""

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
        """Give the view's image (H, W, 3) in uint8 RGB, moved by the affine `target_from_view`."""
        size, positions = self.lookup(image.size, target, target_from_view, nearest=nearest)
        pixels = np.asarray(image.convert("RGB")) if nearest else resized(image, size)
        return cv2.remap(pixels, positions, None, cv2.INTER_NEAREST if nearest else cv2.INTER_LINEAR)  # type: ignore[call-overload, unused-ignore]

    def lookup(
        self, source: tuple[int, int], target: tuple[int, int], target_from_view: np.ndarray, *, nearest: bool
    ) -> tuple[tuple[int, int], np.ndarray]:
        """Give the size that the image is first filtered to, and where (H, W, 2) each pixel lies in that.

        The view's image is never made. The cached map is warped in its place, so the pixels are
        interpolated as often as without a lens.
        """
        ray_from_view = self.camera_from_view @ np.linalg.inv(self.pinhole)
        nodes, view_from_node = _map(self.lens, source, tuple(self.intrinsic.flat), tuple(ray_from_view.flat))
        positions = cv2.warpAffine(
            nodes, (target_from_view @ view_from_node)[:2], target, borderValue=[np.nan] * 4
        )
        size = source
        if not nearest:  # The filter is for the middle of the view, where a wide lens needs the strongest.
            focal_lengths = np.linalg.norm((target_from_view @ self.pinhole)[:2, :2], axis=0)
            size = _scaled(source, (focal_lengths / self.intrinsic.diagonal()[:2]).clip(1 / min(source), 1))
            positions = cv2.transform(positions, resizing(np.divide(size, source))[:2])
        cv2.patchNaNs(positions, _NOWHERE)
        return size, positions


def pinhole_images(
    image: Image.Image, intrinsic: np.ndarray, lens: Lens
) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Give each view's pixels (H, W, 3) at the camera's size, its intrinsic and its `camera_from_view`."""
    return [
        (Undistortion(lens, intrinsic, *view).warp(image, image.size, np.eye(3)), *view)
        for view in lens.pinholes(intrinsic, image.size)
    ]


@lru_cache(maxsize=128)  # At most 1.2 MB each.
def _map(
    lens: Lens, size: tuple[int, int], intrinsic: tuple[float, ...], ray_from_view: tuple[float, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Find where a grid of nodes over the view lies in the source, and give `view_from_node` (3, 3) too.

    The first is (rows, columns, 2) float32, with NaN beyond the lens's `max_angle`. The matrices come as flat
    tuples, which can be a cache's key.
    """
    cells = np.ceil(np.multiply(size, _CELLS / max(size))).astype(int)
    view_from_node = affine(np.diag(size / cells), (-0.5, -0.5))
    x, y = np.meshgrid(np.arange(cells[0] + 1), np.arange(cells[1] + 1))
    rays = np.dstack([x, y, np.ones_like(x)]) @ (np.reshape(ray_from_view, (3, 3)) @ view_from_node).T
    return lens.project(rays, np.reshape(intrinsic, (3, 3))).astype(np.float32), view_from_node
