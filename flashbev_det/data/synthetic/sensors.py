"""The cameras and the LiDAR of a rig like nuScenes' see a generated scene by casting rays."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flashbev_det.core.geometry.boxes import Cuboids, image_rectangles
from flashbev_det.core.geometry.frames import affine, transform, yaw_matrices
from flashbev_det.data.synthetic.scene import GeneratedScene
from flashbev_det.data.tables.index import CAMERAS, LIDAR

# x, y, z, yaw in degrees, focal length at a width of 1600, and seconds before the LiDAR's timestamp.
_CAMERA_MOUNTS = (
    (1.70, 0.0, 1.51, 0, 1260, 0.035),
    (1.55, 0.49, 1.50, 55, 1260, 0.043),
    (1.55, -0.49, 1.50, -55, 1260, 0.027),
    (1.03, 0.48, 1.58, 110, 1260, 0.001),
    (0.03, 0.0, 1.58, 180, 810, 0.010),
    (1.03, -0.48, 1.58, -110, 1260, 0.020),
)
_AHEAD_FROM_OPTICAL = np.array([[0, 0, 1], [-1, 0, 0], [0, -1, 0]])
_BEAMS = 32
_ELEVATIONS = (-30.67, 10.67)  # Of the lowest and the highest beam, in degrees.
_FIRINGS = 1084  # Of each beam in one turn.
_LIDAR_RANGE = 80.0
_FAR = 400.0  # Where a ray that meets nothing ends.
_RAYS_AT_ONCE = 1 << 14

Window = tuple[slice, slice | np.ndarray]  # The rows and columns of the rays that may meet an actor.


@dataclass(frozen=True)
class RaySensor:
    """This is a generated camera or LiDAR, which casts a grid of rays."""

    channel: str
    ego_from_sensor: np.ndarray  # (4, 4)
    lead: float  # Seconds before the keyframe.
    intrinsics: np.ndarray  # (3, 3); empty for the LiDAR
    size: tuple[int, int]  # The image's width and height; zero for the LiDAR.

    @cached_property
    def rays(self) -> np.ndarray:
        """The rays are (3, rows, columns) float32 unit vectors in the sensor's frame."""
        if self.channel == LIDAR:
            azimuth, elevation = np.meshgrid(
                np.arange(_FIRINGS) * 2 * np.pi / _FIRINGS, np.radians(np.linspace(*_ELEVATIONS, _BEAMS))
            )
            rays = np.stack([np.cos(azimuth), np.sin(azimuth), np.tan(elevation)])
        else:
            (across, _, left), (_, down, top), _ = np.linalg.inv(self.intrinsics)
            u, v = map(np.arange, self.size)
            rays = np.stack(np.broadcast_arrays(across * u + left, down * v[:, None] + top, 1.0))
        return (rays / np.linalg.norm(rays, axis=0)).astype(np.float32)

    def rays_towards(self, points: np.ndarray) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
        """Find which of the points (3, P) are in view, and the row and column of each one's ray."""
        x, y, z = points
        if self.channel == LIDAR:
            lowest, highest = _ELEVATIONS
            rows = (np.degrees(np.arctan2(z, np.hypot(x, y))) - lowest) * ((_BEAMS - 1) / (highest - lowest))
            columns = np.rint(np.arctan2(y, x) * (_FIRINGS / (2 * np.pi))) % _FIRINGS
        else:
            (focal, _, across), (_, _, down), _ = self.intrinsics.tolist()
            scale = focal / np.where(z > 0, z, np.nan)
            rows = y * scale + down
            columns = np.rint(x * scale + across)
        rows = np.rint(rows)
        _, height, width = self.rays.shape
        in_view = np.flatnonzero((rows >= 0) & (rows < height) & (columns >= 0) & (columns < width))
        return in_view, (rows[in_view].astype(int), columns[in_view].astype(int))


@dataclass(frozen=True)
class Hits:
    """Hits say where a sensor's rays end."""

    distance: np.ndarray  # (rows, columns)
    colour: np.ndarray  # (rows, columns, 3) float32
    owner: np.ndarray  # (rows, columns): the actor that a ray ends on, or -1
    visible: np.ndarray  # (actors,): how many rays end on each
    unoccluded: np.ndarray  # (actors,): how many would, were it alone


def random_rig(width: int, rng: np.random.Generator) -> list[RaySensor]:
    """Draw the LiDAR and six 16:9 cameras, each mounted slightly differently from one scene to the next."""
    rig = [RaySensor(LIDAR, affine(yaw_matrices(-np.pi / 2), (0.94, 0, 1.84)), 0, np.empty(0), (0, 0))]
    for channel, (*position, yaw, focal, lead) in zip(CAMERAS, _CAMERA_MOUNTS, strict=True):
        rotation = yaw_matrices(np.radians(yaw + rng.normal(0, 0.5))) @ _AHEAD_FROM_OPTICAL
        focal_length = focal * rng.normal(1, 0.004)
        intrinsics = affine(np.eye(2) * focal_length * width / 1600, rng.normal((816, 491), 5) * width / 1600)
        mount = affine(rotation, rng.normal(position, 0.01))
        rig.append(RaySensor(channel, mount, lead, intrinsics, (width, round(width * 9 / 16))))
    return rig


def photograph(scene: GeneratedScene, camera: RaySensor, time: float) -> tuple[np.ndarray, Hits]:
    """Render an image (H, W, 3) in uint8 RGB."""
    hits = _cast(scene, camera, time)
    sky = scene.sky.astype(np.float32)
    image = np.empty(hits.colour.shape, np.uint8)
    for rows in _bands(0, len(image), len(image[0])):
        clear = np.exp(-np.square(hits.distance[rows] / 170))  # Haze turns into the sky.
        for channel in range(3):  # NumPy is slow along so short an axis.
            hazy = sky[channel] + (hits.colour[rows, :, channel] - sky[channel]) * clear
            image[rows, :, channel] = (hazy * scene.exposure).clip(0, 255)
    return image, hits


def scan(scene: GeneratedScene, lidar: RaySensor, time: float) -> tuple[np.ndarray, Hits]:
    """Render a scan (P, 5) in float32 of x, y, z, intensity and beam, in the LiDAR's frame."""
    hits = _cast(scene, lidar, time)
    beam = np.indices(hits.distance.shape)[0]
    points = np.stack([*lidar.rays * hits.distance, (hits.colour.mean(-1) / 3).round(), beam], axis=-1)
    return points[hits.distance < _LIDAR_RANGE].astype(np.float32), hits


def _cast(scene: GeneratedScene, sensor: RaySensor, time: float) -> Hits:
    global_from_sensor = scene.global_from_ego(time) @ sensor.ego_from_sensor
    x, y, height = global_from_sensor[:3, 3].tolist()
    turn = global_from_sensor[:3, :3].astype(np.float32)
    distance = np.empty(sensor.rays.shape[1:], np.float32)
    colour = np.empty((*distance.shape, 3), np.float32)
    for rows in _bands(0, len(distance), len(distance[0])):
        east, north, up = np.einsum("ij,jhw->ihw", turn, sensor.rays[:, rows])
        distance[rows] = height / np.maximum(-up, height / _FAR)
        colour[rows] = scene.ground.colours(x + east * distance[rows], y + north * distance[rows])
    owner = np.full(distance.shape, -1, np.int32)

    boxes = scene.boxes(time)
    local = boxes.moved(np.linalg.inv(global_from_sensor))
    unoccluded = np.zeros(len(boxes), int)
    for actor, window in _lidar_windows(local) if sensor.channel == LIDAR else _camera_windows(local, sensor):
        shape = scene.actors[actor].shape
        axes = local.axes[actor]
        origin = transform(np.linalg.inv(affine(axes, local.centre[actor])), np.zeros(3))
        rays = np.einsum("ji,jhw->ihw", axes.astype(np.float32), sensor.rays[:, window[0], window[1]])
        depth, block, face = _meet_blocks(shape.low - origin, shape.high - origin, rays)
        unoccluded[actor] += np.isfinite(depth).sum()
        nearer = depth < distance[window]
        facing = -np.sign(np.take_along_axis(rays, face[None], 0)[0])
        light = 0.62 + 0.45 * np.maximum(facing * (scene.sun @ boxes.axes[actor])[face], 0)
        colour[window] = np.where(nearer[..., None], shape.colours[block] * light[..., None], colour[window])
        distance[window] = np.where(nearer, depth, distance[window])
        owner[window] = np.where(nearer, actor, owner[window])

    counted = (owner >= 0) & (distance < (_LIDAR_RANGE if sensor.channel == LIDAR else _FAR))
    return Hits(distance, colour, owner, np.bincount(owner[counted], minlength=len(boxes)), unoccluded)


def _meet_blocks(
    low: np.ndarray, high: np.ndarray, rays: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find where rays (3, h, w) from the origin first meet blocks (P, 3): distance or inf, block, axis."""
    slowness = 1 / np.where(rays == 0, np.float32(1e-9), rays)
    to_low, to_high = (side.astype(np.float32)[..., None, None] * slowness for side in (low, high))
    entries = np.minimum(to_low, to_high)
    enter = entries.max(1)
    leave = np.maximum(to_low, to_high).min(1)
    enter[(enter > leave) | (enter <= 0)] = np.inf
    block = enter.argmin(0)
    return enter.min(0), block, np.take_along_axis(entries, block[None, None], 0)[0].argmax(0)


def _camera_windows(boxes: Cuboids, camera: RaySensor) -> Iterable[tuple[int, Window]]:
    projection = np.pad(camera.intrinsics, [(0, 0), (0, 1)])
    rectangles = image_rectangles(boxes.corners(), projection, camera.size)
    for actor, (left, top, right, bottom) in enumerate(rectangles.tolist()):
        if left < right and top < bottom:
            columns = slice(math.floor(left), math.ceil(right) + 1)
            for rows in _bands(math.floor(top), math.ceil(bottom) + 1, columns.stop - columns.start):
                yield actor, (rows, columns)


def _bands(top: int, end: int, width: int) -> list[slice]:
    """Split rows of rays into bands, whose temporary arrays stay in the cache."""
    step = math.ceil(_RAYS_AT_ONCE / width)
    return [slice(row, min(row + step, end)) for row in range(top, end, step)]


def _lidar_windows(boxes: Cuboids) -> Iterable[tuple[int, Window]]:
    corners, centre = (
        points[..., 0] + 1j * points[..., 1] for points in (boxes.corners(), boxes.centre[:, None])
    )
    firing = (np.angle(centre) + np.angle(corners / centre)) * _FIRINGS / (2 * np.pi)
    for actor, (first, last) in enumerate(zip(firing.min(1), firing.max(1), strict=True)):
        yield actor, (slice(None), np.arange(int(first) - 1, int(last) + 2) % _FIRINGS)
