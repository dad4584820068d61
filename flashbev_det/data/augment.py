"""Random changes of the images and of the ego frame, as matrices that calibration and labels follow."""

import numpy as np

from flashbev_det.data.settings import Augmentation
from flashbev_det.geometry.frames import affine, yaw_matrices


def random_image_warp(ranges: Augmentation, size: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """(3, 3): zoom, turn and mirror an image of `size` (width, height) about its middle, then shift it."""
    linear = _random_similarity(ranges.image_zoom, ranges.image_rotation, (ranges.image_flip, False), rng)
    middle = (np.array(size) - 1) / 2
    shift = rng.uniform(-1, 1, 2) * ranges.image_shift * np.array(size)
    return affine(linear[:2, :2], middle - linear[:2, :2] @ middle + shift)


def random_ego_warp(ranges: Augmentation, rng: np.random.Generator) -> np.ndarray:
    """(4, 4): scale the world, turn and mirror it about the vertical, and shift it along the ground."""
    linear = _random_similarity(ranges.bev_zoom, ranges.bev_rotation, (ranges.bev_flip, ranges.bev_flip), rng)
    return affine(linear, rng.uniform(-1, 1, 3) * (ranges.bev_shift, ranges.bev_shift, 0))


def _random_similarity(
    zoom: float, degrees: float, flips: tuple[bool, bool], rng: np.random.Generator
) -> np.ndarray:
    signs = [rng.choice([-1, 1]) if flip else 1 for flip in (*flips, False)]
    return rng.uniform(1 - zoom, 1 + zoom) * yaw_matrices(np.radians(rng.uniform(-degrees, degrees))) * signs
