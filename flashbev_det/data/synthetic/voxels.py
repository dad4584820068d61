"""A generated scene is labelled with occupancy, in Occ3D's voxels and classes."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import shapely

from flashbev_det.core.geometry.frames import affine, transform
from flashbev_det.data.occupancy import CLASSES, EGO_FROM_VOXEL, FREE, SHAPE, VOXEL, encode_labels
from flashbev_det.data.synthetic.scene import GeneratedScene
from flashbev_det.data.synthetic.sensors import Hits, RaySensor

_SCENERY = {"building": "manmade", "pole": "manmade", "tree": "vegetation", "hedge": "vegetation"}
_SURFACES = {"walkway": "sidewalk", "drivable_area": "driveable_surface"}  # By the map's layer.
_GROUND = round(-EGO_FROM_VOXEL[2, 3] / VOXEL)  # The layer of voxels that the ground lies in.
_DEPTH = 0.5  # Metres: a voxel is seen if its centre is at most so far behind what a ray meets.


def occupancy_labels(
    scene: GeneratedScene, time: float, rig: Sequence[RaySensor], hits: Sequence[Hits]
) -> bytes:
    """Give the labels' file of a keyframe, from what the LiDAR and then the cameras of its `rig` have met."""
    global_from_ego = scene.global_from_ego(time)
    seen = []
    for sensor, own in zip(rig, hits, strict=True):
        global_from_sensor = scene.global_from_ego(time - sensor.lead) @ sensor.ego_from_sensor
        seen.append(_seen(sensor, own, np.linalg.inv(global_from_sensor) @ global_from_ego))
    return encode_labels(_classes(scene, time), np.any(seen[1:], axis=0), seen[0])


@cache
def _centres() -> np.ndarray:
    """Give the voxels' centres (X, Y, Z, 3), whose coordinates each lie together in memory."""
    centres = VOXEL * np.indices(SHAPE) + EGO_FROM_VOXEL[:3, 3, None, None, None]
    return np.moveaxis(centres.astype(np.float32), 0, -1)


def _classes(scene: GeneratedScene, time: float) -> np.ndarray:
    """Give each voxel the class of an actor's block within half a voxel of its centre, or the ground's."""
    global_from_ego = scene.global_from_ego(time)
    classes = np.full(SHAPE, FREE, np.uint8)
    ground = classes[:, :, _GROUND]
    ground[:] = CLASSES.index("terrain")
    places = transform(global_from_ego, _centres()[:, :, _GROUND])
    for layer, name in _SURFACES.items():
        for polygon in scene.ground.layers[layer]:
            shapely.prepare(polygon)
            ground[shapely.contains_xy(polygon, places[..., 0], places[..., 1])] = CLASSES.index(name)

    boxes = scene.boxes(time).moved(np.linalg.inv(global_from_ego))
    corners = transform(np.linalg.inv(EGO_FROM_VOXEL), boxes.corners())
    lows = np.floor(corners.min(1) - 0.5).astype(int).clip(0)
    highs = np.ceil(corners.max(1) + 1.5).astype(int).clip(0)
    half = VOXEL / 2
    for actor, axes, centre, low, high in zip(
        scene.actors, boxes.axes, boxes.centre, lows, highs, strict=True
    ):
        window = tuple(map(slice, low, high))
        local = transform(np.linalg.inv(affine(axes, centre)), _centres()[window])[..., None, :]
        is_inside = ((local > actor.shape.low - half) & (local < actor.shape.high + half)).all(-1).any(-1)
        classes[window][is_inside] = CLASSES.index(_SCENERY.get(actor.kind, actor.kind))
    return classes


def _seen(sensor: RaySensor, hits: Hits, sensor_from_ego: np.ndarray) -> np.ndarray:
    """Find the voxels (X, Y, Z) that are in a sensor's view, and neither behind an actor nor underground."""
    pose = sensor_from_ego.astype(np.float32)
    points = pose[:3, :3] @ _centres().reshape(-1, 3).T + pose[:3, 3:]
    in_view, rays = sensor.rays_towards(points)
    seen = np.zeros(SHAPE, bool)
    is_clear = (hits.owner[rays] < 0) | (
        np.linalg.norm(points.take(in_view, 1), axis=0) < hits.distance[rays] + _DEPTH
    )
    seen.ravel()[in_view] = is_clear
    seen[:, :, :_GROUND] = False
    return seen
