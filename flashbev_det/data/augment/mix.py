"""Mixing puts objects of other frames into every sensor of a training sample.

An object is turned about the vehicle and moved along its ray, so the sensors still see the same sides of it.
The objects are kept in memory. `paste` is VoxelNeXt's way, for a LiDAR alone, with a database on the disk.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import cv2
import numpy as np
import torch
from joblib import Parallel, delayed
from torch import Tensor

from flashbev_det.core.batch import Cameras, Frame
from flashbev_det.core.geometry import radar
from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.core.geometry.frames import affine, rotate, transform, yaw_matrices
from flashbev_det.core.geometry.rows import Rows
from flashbev_det.data.augment.geometric import random_colours
from flashbev_det.data.augment.paste import points_inside, without_conflicts
from flashbev_det.data.tables.labels import Labels, is_detectable
from flashbev_det.data.tables.usable import spread
from flashbev_det.settings.data import Augmentation
from flashbev_ops import BEVGrid

log = logging.getLogger(__name__)

_MAX_FRAMES = 1000  # So many frames lend their objects, which bounds the memory and the wait.
_RARITY = 0.25  # An object's chance falls with this power of its class's count.
_MAX_TURN = np.radians(12)
# An object's distance changes by up to this factor, but not for a LiDAR: its points would lie between the
# beams, by which alone a network could tell an added object from the background.
_MAX_STRETCH = 1.3
_OPAQUE = (0.92, 0.92, 0.8)  # This share of a box's length, width and height stops a LiDAR's beams.
_GAP = 0.4  # The least metres between an added box and any other.

# Metres around a box whose points go with it. A radar's points scatter further than a LiDAR's, above all in
# height. A LiDAR's box is not made taller, or the ground beneath would go with it.
_MARGINS = {"lidar": (0.2, 0.2, 0.0), "radar": (0.5, 0.5, 1.0)}

_NEAREST = 0.5  # A box has an outline only if its corners are this many metres before the camera.
_MAX_HIDDEN = 0.5  # The share of its outline that an added box may have in common with another.
_MAX_SURROUND = 0.3  # A patch reaches beyond its box's outline, which its edge would else give away.


@dataclass(frozen=True)
class _Cutout:
    """A cutout holds what the sensors recorded of one object."""

    points: dict[str, np.ndarray]  # By sensor, in the frame of its own sample's grid.
    patch: np.ndarray | None = None  # (H, W, 3), if a camera saw the whole object
    corners: np.ndarray | None = None  # (8, 2): the box's corners in that patch


@dataclass(frozen=True)
class MixedObjects(Rows):
    """These are some objects of a pool, and where they go."""

    objects: np.ndarray  # (M,): their rows in the pool
    moves: np.ndarray  # (M, 4, 4): from the grid of each one's own sample to that of the new one


class ObjectPool:
    """The pool holds the objects of a split that lie on the grid, and that some sensor shows.

    Args:
        read: Gives a sample without augmentation and without a batch axis, and its labels.
        samples: How many samples there are.
    """

    def __init__(self, read: Callable[[int], tuple[Frame, Labels]], samples: int, grid: BEVGrid) -> None:
        lenders = spread(np.arange(samples), _MAX_FRAMES).tolist()
        jobs = (delayed(lambda sample: _cut_out(*read(sample), grid))(sample) for sample in lenders)
        labels, cutouts = zip(*Parallel(4, prefer="threads")(jobs), strict=True)
        self.labels: Labels = reduce(add, labels)
        self.cutouts: list[_Cutout] = [cutout for own in cutouts for cutout in own]
        weights = np.bincount(self.labels.classes)[self.labels.classes] ** -_RARITY
        self.chances = weights / weights.sum()
        has_lidar = any("lidar" in cutout.points for cutout in self.cutouts)
        self.stretch = 1.0 if has_lidar else _MAX_STRETCH
        log.info("%d objects of %d frames are mixed into others.", len(self.cutouts), len(lenders))

    def draw(self, warp: np.ndarray, ranges: Augmentation, rng: np.random.Generator) -> MixedObjects:
        """Choose objects and their places, for a sample whose world has had this `warp`."""
        count = rng.integers(2 * ranges.mix + 1) if self.cutouts else 0
        objects = rng.choice(len(self.cutouts), count, p=self.chances) if count else np.empty(0, int)
        moves = _random_moves(self.labels.cuboids.centre[objects], self.stretch, ranges, rng)
        return MixedObjects(objects, warp @ moves)

    def earlier(self, placed: MixedObjects, earlier_from_grid: np.ndarray, seconds: float) -> MixedObjects:
        """Place the same objects `seconds` earlier, on that frame's grid. One without a velocity stands."""
        velocity = rotate(placed.moves, np.nan_to_num(self.labels.cuboids.velocity[placed.objects]))
        moves = placed.moves.copy()
        moves[:, :3, 3] -= seconds * velocity
        return MixedObjects(placed.objects, earlier_from_grid @ moves)

    def add(
        self,
        frame: Frame,
        labels: Labels,
        drawn: MixedObjects,
        lidar_position: np.ndarray,
        ranges: Augmentation,
        rng: np.random.Generator,
    ) -> tuple[Frame, Labels, MixedObjects]:
        """Add those of the `drawn` objects that fit to a frame and its labels, and say which did."""
        added = self.labels[drawn.objects]
        added = replace(added, cuboids=added.cuboids.moved(drawn.moves))
        touches = _touching(added.cuboids, added.cuboids + labels.cuboids)
        rows = np.flatnonzero(without_conflicts(labels.is_labelled(added.cuboids.centre), touches))
        cutouts = [self.cutouts[each] for each in drawn.objects]

        if frame.cameras is not None and len(rows):
            patches = [cutouts[row] for row in rows]
            fits, cameras = _into_images(
                frame.cameras, labels.cuboids, added.cuboids[rows], patches, ranges, rng
            )
            frame = frame._replace(cameras=cameras)
            rows = rows[fits]
        for sensor, points in _clouds(frame).items():
            kept = np.ones(len(points), bool)
            for covered in _inside(added.cuboids[rows], sensor, points):
                kept[covered] = False
            if sensor == "lidar":
                kept[_in_shadow(added.cuboids[rows], points, lidar_position)] = False
            clouds = [_moved(sensor, cutouts[row].points[sensor], drawn.moves[row]) for row in rows]
            joined = np.concatenate([*clouds, points.compress(kept, axis=0)])
            cloud = torch.from_numpy(joined)
            frame = frame._replace(lidar=cloud) if sensor == "lidar" else frame._replace(radar=cloud)
        return frame, labels + added[rows], drawn[rows]


def _cut_out(frame: Frame, labels: Labels, grid: BEVGrid) -> tuple[Labels, list[_Cutout]]:
    """Cut out a frame's objects. One that no sensor shows is left, since its label would only be noise."""
    x, y, _ = labels.cuboids.centre.T
    on_grid = (x >= grid.x[0]) & (x < grid.x[1]) & (y >= grid.y[0]) & (y < grid.y[1])
    labels = replace(labels[is_detectable(labels) & on_grid], coverage=None)
    clouds = _clouds(frame)
    inside = {sensor: _inside(labels.cuboids, sensor, points) for sensor, points in clouds.items()}
    cutouts = []
    for row in range(len(labels)):
        points = {sensor: clouds[sensor][own[row]] for sensor, own in inside.items()}
        patch = _patch(frame.cameras, labels.cuboids[row : row + 1]) if frame.cameras else ()
        cutouts.append(_Cutout(points, *patch))
    shown = [row for row, each in enumerate(cutouts) if each.patch is not None or _has_points(each)]
    return labels[np.array(shown, int)], [cutouts[row] for row in shown]


def _has_points(cutout: _Cutout) -> bool:
    return any(map(len, cutout.points.values()))


def _random_moves(
    centres: np.ndarray, stretch: float, ranges: Augmentation, rng: np.random.Generator
) -> np.ndarray:
    """Draw moves (M, 4, 4) for objects at `centres`: a turn and a mirror about the origin, and a shift."""
    count = len(centres)
    may_flip = [ranges.bev_flip and axis in ranges.flip_axes for axis in "xyz"]
    signs = np.where(may_flip, rng.choice([-1, 1], (count, 1, 3)), 1)
    linear = yaw_matrices(rng.uniform(-_MAX_TURN, _MAX_TURN, count)) * signs
    stretches = stretch ** rng.uniform(-1, 1, (count, 1))
    return affine(linear, (stretches - 1) * rotate(linear, centres) * (1, 1, 0))


def _touching(first: Cuboids, second: Cuboids) -> np.ndarray:
    """Mark the pairs (M, K) of boxes that nearly touch from above, so that no side of one separates them."""
    apart = second.centre[None, :, :2] - first.centre[:, None, :2]
    axes = np.broadcast_arrays(first.axes[:, None, :2, :2], second.axes[None, :, :2, :2])
    normals = np.concatenate(axes, -1)  # (M, K, 2, 4)
    sizes = np.broadcast_arrays(first.size[:, None, :2], second.size[None, :, :2])
    halves = (np.concatenate(sizes, -1) + _GAP) / 2
    extents = (np.abs(normals.swapaxes(-1, -2) @ normals) * halves[..., None, :]).sum(-1)
    return (np.abs((apart[..., None] * normals).sum(-2)) < extents).all(-1)


def _clouds(frame: Frame) -> dict[str, np.ndarray]:
    clouds: dict[str, Tensor | None] = {sensor: getattr(frame, sensor) for sensor in _MARGINS}
    return {sensor: points.numpy() for sensor, points in clouds.items() if points is not None}


def _inside(cuboids: Cuboids, sensor: str, points: np.ndarray) -> list[np.ndarray]:
    """List the rows of the points that go with each box."""
    widened = replace(cuboids, size=cuboids.size + np.multiply(2, _MARGINS[sensor]))
    return points_inside(widened.flat(), points)


def _in_shadow(boxes: Cuboids, points: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """List the rows of the points whose rays from `origin` pass through a box."""
    rays = points[:, :3] - origin.astype(points.dtype)
    directions = rays.T / np.linalg.norm(rays, axis=1).clip(min=1e-6)
    hidden = [np.empty(0, int)]
    for centre, axes, half in zip(boxes.centre - origin, boxes.axes, boxes.size * _OPAQUE / 2, strict=True):
        # Only the rays that meet the sphere around the box need the exact test.
        tangent = centre @ centre - half @ half
        rows = np.flatnonzero(
            centre.astype(rays.dtype) @ directions > (tangent**0.5 if tangent > 0 else -np.inf)
        )
        per_ray = 1 / (rays[rows] @ axes + 1e-9)
        middle = centre @ axes * per_ray
        enters = (middle - half * np.abs(per_ray)).max(1)
        leaves = (middle + half * np.abs(per_ray)).min(1)
        hidden.append(rows[(enters > 0) & (enters < leaves.clip(max=1))])
    return np.concatenate(hidden)


def _moved(sensor: str, points: np.ndarray, a_from_b: np.ndarray) -> np.ndarray:
    if sensor == "radar":
        return radar.moved(points, a_from_b)
    return np.column_stack([transform(a_from_b, points[:, :3]), points[:, 3:]]).astype(points.dtype)


def _projected(cameras: Cameras, boxes: Cuboids) -> tuple[np.ndarray, np.ndarray]:
    """Project the boxes' corners to pixels (N, M, 8, 2) and depths (N, M, 8)."""
    matrices = cameras.image_from_grid.numpy()[:, None]
    scaled = boxes.corners() @ matrices[..., :3].swapaxes(-1, -2) + matrices[..., None, :, 3]
    return scaled[..., :2] / scaled[..., 2:].clip(min=_NEAREST), scaled[..., 2]


def _surrounded(corners: np.ndarray, share: float | np.ndarray) -> np.ndarray:
    """Move corners (..., 8, 2) outwards, to whole pixels."""
    return (corners + share * (corners - corners.mean(-2, keepdims=True))).round().astype(np.int32)


def _patch(cameras: Cameras, box: Cuboids) -> tuple[np.ndarray, ...]:
    """Cut a `_Cutout`'s patch and corners from the first image that holds the whole box, if any does."""
    size = cameras.images.shape[:1:-1]
    for image, pixels, depths in zip(cameras.images.numpy(), *_projected(cameras, box), strict=True):
        if (depths > _NEAREST).all() and ((pixels >= 0) & (pixels < size)).all():
            outline = _surrounded(pixels[0], _MAX_SURROUND).clip(min=0)
            left, top = outline.min(0)
            right, bottom = outline.max(0) + 1
            return image[:, top:bottom, left:right].transpose(1, 2, 0).copy(), pixels[0] - (left, top)
    return ()


def _into_images(
    cameras: Cameras,
    present: Cuboids,
    added: Cuboids,
    cutouts: list[_Cutout],
    ranges: Augmentation,
    rng: np.random.Generator,
) -> tuple[np.ndarray, Cameras]:
    """Draw the `added` boxes' patches beside the `present` boxes. A nearer box hides a farther one.

    Returns:
        Which of the added boxes fit into every image that sees them (M,), and the new images.
    """
    count = len(added)
    size = cameras.images.shape[:1:-1]
    pixels, depths = _projected(cameras, added + present)
    low = pixels.min(2).clip(0, size)
    high = pixels.max(2).clip(0, size)
    areas = (high - low).prod(-1) * (depths > _NEAREST).any(-1)  # (N, M + K)
    common = np.minimum(high[:, :count, None], high[:, None]) - np.maximum(low[:, :count, None], low[:, None])
    smaller = np.minimum(areas[:, :count, None], areas[:, None])
    hides = (common.clip(min=0).prod(-1) > _MAX_HIDDEN * smaller) & (smaller > 0)
    is_seen = areas[:, :count] > 0
    can_be_drawn = (depths[:, :count] > _NEAREST).all(-1) & np.array(
        [each.patch is not None for each in cutouts]
    )
    is_shown = is_seen.any(0) | list(map(_has_points, cutouts))
    fits = without_conflicts(is_shown & (can_be_drawn | ~is_seen).all(0), hides.any(0))

    shares = np.pad(rng.uniform(0, _MAX_SURROUND, (count, 8, 1)), [(0, len(present)), (0, 0), (0, 0)])
    outlines = _surrounded(pixels, shares)
    images = cameras.images.numpy().copy()
    for view, image in enumerate(images):
        drawn = np.flatnonzero((areas[view] > 0) & np.pad(fits, (0, len(present)), constant_values=True))
        owners = np.full(image.shape[1:], -1, np.int16)
        for box in drawn[np.argsort(-depths[view, drawn].mean(-1))].tolist():
            cv2.fillConvexPoly(owners, cv2.convexHull(outlines[view, box]), box)
        for box in drawn[drawn < count].tolist():
            left, top = outlines[view, box].min(0).clip(0, np.subtract(size, 1))
            right, bottom = outlines[view, box].max(0).clip(min=0) + 1
            owned = owners[top:bottom, left:right] == box
            patch = _fitted(cutouts[box], pixels[view, box] - (left, top), owned.shape[::-1])
            planes = random_colours(ranges, patch, rng).transpose(2, 0, 1)
            np.copyto(image[:, top:bottom, left:right], planes, where=owned)
    return fits, cameras._replace(images=torch.from_numpy(images))


def _fitted(cutout: _Cutout, corners: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Warp a patch into a window of `size`, in which its box has these `corners`. That may mirror it."""
    assert cutout.patch is not None and cutout.corners is not None
    points = np.column_stack([corners, np.ones(len(corners))])
    patch_from_window = np.linalg.lstsq(points, cutout.corners, rcond=None)[0].T
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(cutout.patch, patch_from_window, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
