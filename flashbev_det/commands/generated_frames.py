"""Recordings of the generated world, which stand in for those that `flashbev export` is not given."""

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from flashbev_det.geometry.batch import Cameras
from flashbev_det.geometry.frames import quaternions, transform
from flashbev_det.inference import Camera, Predictor, Radar
from flashbev_det.synthetic import radar
from flashbev_det.synthetic.scene import random_scene
from flashbev_det.synthetic.sensors import photograph, random_rig, scan

_SCAN_INTERVAL = 0.05  # Seconds, as in nuScenes.


def generated_cameras(count: int, rng: np.random.Generator) -> list[Camera]:
    """Each call has its own scene and calibration."""
    scene, cameras = random_scene(0, rng), []
    sensors = [sensor for _ in range(0, count, 6) for sensor in random_rig(640, rng)[1:]]
    for sensor in sensors[:count]:
        image = photograph(scene, sensor, 0)[0]
        cameras.append(Camera(sensor.channel, image, sensor.intrinsics, *_pose(sensor.ego_from_sensor)))
    return cameras


def generated_cloud(sweeps: int, frame: str, rng: np.random.Generator) -> np.ndarray:
    """(P, 5) as `Predictor` takes it for a model of this `frame`: in the LiDAR's frame, or the vehicle's."""
    now = sweeps * _SCAN_INTERVAL
    scene, lidar, clouds = random_scene(now, rng), random_rig(640, rng)[0], []
    mount = lidar.ego_from_sensor
    own_from_global = np.linalg.inv(scene.global_from_ego(now) @ (mount if frame == "lidar" else np.eye(4)))
    for age in np.arange(sweeps) * _SCAN_INTERVAL:
        points, _ = scan(scene, lidar, now - age)
        points[:, :3] = transform(own_from_global @ scene.global_from_ego(now - age) @ mount, points[:, :3])
        points[:, 4] = age
        clouds.append(points)
    return np.concatenate(clouds)


def generated_radars(sweeps: int, rng: np.random.Generator) -> list[Radar]:
    now = sweeps * radar.INTERVAL
    scene, radars = random_scene(now, rng), []
    for age in np.arange(sweeps) * radar.INTERVAL:
        ego_from_earlier = np.linalg.inv(scene.global_from_ego(now)) @ scene.global_from_ego(now - age)
        found = radar.sweep_all(scene, now - age, rng)
        for (name, mount), records in zip(radar.EGO_FROM_RADAR.items(), found, strict=True):
            points = structured_to_unstructured(records, np.float32)
            radars.append(Radar(name, points, *_pose(ego_from_earlier @ mount), age=age))
    return radars


def prepared_cameras(predictor: Predictor, cameras: list[Camera]) -> Cameras:
    """Without a batch axis. The other sensors are given as empty, or they would be reported as missing."""
    prepared = predictor.prepare(cameras, np.zeros((0, 5)), np.zeros((0, 6)))[0].cameras
    assert prepared is not None
    return prepared


def _pose(ego_from_sensor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return ego_from_sensor[:3, 3], quaternions(ego_from_sensor[:3, :3])
