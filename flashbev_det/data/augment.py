"""Random changes of the images and of the ego frame, as matrices that calibration and labels follow."""

import numpy as np

from flashbev_det.data.settings import CameraAugmentation, WorldAugmentation
from flashbev_det.geometry.frames import affine, yaw_matrices


def random_image_warp(
    ranges: CameraAugmentation, size: tuple[int, int], rng: np.random.Generator
) -> np.ndarray:
    """(3, 3): zoom, turn and mirror an image of `size` (width, height) about its middle, then shift it."""
    linear = _random_similarity(ranges.image_zoom, ranges.image_rotation, (ranges.image_flip, False), rng)
    middle = (np.array(size) - 1) / 2
    shift = rng.uniform(-1, 1, 2) * ranges.image_shift * np.array(size)
    return affine(linear[:2, :2], middle - linear[:2, :2] @ middle + shift)


def random_ego_warp(
    ranges: WorldAugmentation, rng: np.random.Generator, *, normal: bool = False
) -> np.ndarray:
    """(4, 4): scale the world, turn and mirror it about the vertical, and shift it.

    The shift is even and along the ground, or a `normal` deviate along all three axes.
    """
    linear = _random_similarity(ranges.bev_zoom, ranges.bev_rotation, (ranges.bev_flip, ranges.bev_flip), rng)
    shift = rng.normal(size=3) if normal else rng.uniform(-1, 1, 3) * (1, 1, 0)
    return affine(linear, ranges.bev_shift * shift)


def _random_similarity(
    zoom: float, degrees: float, flips: tuple[bool, bool], rng: np.random.Generator
) -> np.ndarray:
    signs = [rng.choice([-1, 1]) if flip else 1 for flip in (*flips, False)]
    return rng.uniform(1 - zoom, 1 + zoom) * yaw_matrices(np.radians(rng.uniform(-degrees, degrees))) * signs
