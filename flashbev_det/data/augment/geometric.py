"""The images and the world are changed at random, by matrices that calibration and labels follow."""

import cv2
import numpy as np
import torch
from torch import Tensor

from flashbev_det.core.batch import Frame
from flashbev_det.core.geometry.frames import affine, yaw_matrices
from flashbev_det.settings.data import Augmentation
from flashbev_ops import BEVGrid

_LUMA = np.array([0.299, 0.587, 0.114])
_MID_GREY = 110


def random_image_warp(
    ranges: Augmentation, size: tuple[int, int], rng: np.random.Generator, mirrored: bool = False
) -> np.ndarray:
    """Draw a (3, 3) that zooms, turns and mirrors an image of `size` about its middle, and then shifts it.

    With `flip_together`, the image is mirrored just if its world is `mirrored`. A camera sees a heading
    against its ray, so an image that is mirrored alone would contradict the labels' headings.
    """
    flip = ranges.image_flip and not ranges.undo_flips
    flips = flip and not ranges.flip_together, False
    linear = _random_similarity(ranges.image_zoom, ranges.image_rotation, flips, rng)
    if flip and ranges.flip_together and mirrored:
        linear[:, 0] *= -1
    middle = (np.array(size) - 1) / 2
    shift = rng.uniform(-1, 1, 2) * ranges.image_shift * np.array(size)
    return affine(linear[:2, :2], middle - linear[:2, :2] @ middle + shift)


def random_colour_matrix(ranges: Augmentation, rng: np.random.Generator) -> np.ndarray:
    """Draw a (3, 4) that changes the brightness, contrast, saturation and white balance of (R, G, B, 1)."""
    if not ranges.image_colour:
        return np.eye(3, 4)
    brightness, contrast, saturation = 1 + ranges.image_colour * rng.uniform(-1, 1, 3)
    gains = brightness * (1 + ranges.image_colour / 4 * rng.uniform(-1, 1, (3, 1)))
    linear = contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA)
    return gains * np.column_stack([linear, np.full(3, (1 - contrast) * _MID_GREY)])


def random_colours(ranges: Augmentation, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Change the colours of an image (H, W, 3), in one pass."""
    return cv2.transform(image, random_colour_matrix(ranges, rng)) if ranges.image_colour else image


def random_window(ranges: Augmentation, size: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Draw SimpleBEV's zoom and shift: the size to resize an image to, and the crop's corner in that."""
    resized = (size * rng.uniform(1 - ranges.image_zoom, 1 + ranges.image_zoom)).astype(int)
    limit = int(ranges.image_shift * size.min())
    return [resized, ((resized - size) / 2).astype(int) + rng.integers(-limit, limit + 1, 2)]


def random_world_warp(ranges: Augmentation, rng: np.random.Generator) -> np.ndarray:
    """Draw a (4, 4) that scales the world, turns and mirrors it about the vertical axis, and shifts it."""
    flip = ranges.bev_flip and not ranges.undo_flips
    flips = flip and "x" in ranges.flip_axes, flip and "y" in ranges.flip_axes
    linear = _random_similarity(ranges.bev_zoom, ranges.bev_rotation, flips, rng)
    shift = rng.normal(size=3) if ranges.normal_shift else rng.uniform(-1, 1, 3) * (1, 1, 0)
    if ranges.bev_tilt:
        pitch_and_roll = ranges.bev_tilt * rng.uniform(-1, 1, 3) * (1, 1, 0)
        linear = cv2.Rodrigues(np.radians(pitch_and_roll))[0] @ linear
    return affine(linear, ranges.bev_shift * shift)


def random_points(ranges: Augmentation, frame: Frame, rng: np.random.Generator) -> Frame:
    """Drop some of the LiDAR's and the radars' points, shift the others, and scale the LiDAR's intensity."""
    if not (ranges.point_dropout or ranges.point_noise or ranges.lidar_gain):
        return frame

    def changed(cloud: Tensor, gain: float = 1.0) -> Tensor:
        is_kept = rng.random(len(cloud)) >= rng.uniform(0, ranges.point_dropout)
        points = cloud.numpy().compress(is_kept, axis=0)
        points[:, :3] += ranges.point_noise * rng.standard_normal((len(points), 3), np.float32)
        points[:, 3] *= gain
        return torch.from_numpy(points)

    if frame.lidar is not None:
        frame = frame._replace(lidar=changed(frame.lidar, 1 + ranges.lidar_gain * rng.uniform(-1, 1)))
    return frame if frame.radar is None else frame._replace(radar=changed(frame.radar))


def mirror(grid: BEVGrid, flipped: np.ndarray) -> np.ndarray:
    """Give the (4, 4) that reverses the grid's cells along those of x and y that `flipped` (2,) marks."""
    sums = np.array([grid.x[0] + grid.x[1], grid.y[0] + grid.y[1]])
    return affine(np.diag([*(1 - 2 * flipped), 1]), [*(flipped * sums), 0])


def _random_similarity(
    zoom: float, degrees: float, flips: tuple[bool, bool], rng: np.random.Generator
) -> np.ndarray:
    signs = [rng.choice([-1, 1]) if flip else 1 for flip in (*flips, False)]
    return rng.uniform(1 - zoom, 1 + zoom) * yaw_matrices(np.radians(rng.uniform(-degrees, degrees))) * signs
