"""An export is traced and checked on example batches.

Their rig comes from a frame file or a dataset. What those do not give comes from the generated world.
"""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.lib.recfunctions import structured_to_unstructured

from flashbev_det.core.batch import Cameras, Frame, Motion, map_tensors, motion_between
from flashbev_det.core.errors import UserError, require
from flashbev_det.core.geometry.frames import affine, move_points, quaternions, yaw_matrices
from flashbev_det.core.geometry.lens import view_count, view_names
from flashbev_det.data.building import build_dataset
from flashbev_det.data.dataset import FrameDataset
from flashbev_det.data.readers import CameraReader
from flashbev_det.data.synthetic import radar
from flashbev_det.data.synthetic.scene import random_scene
from flashbev_det.data.synthetic.sensors import photograph, random_rig, scan
from flashbev_det.data.tables.root import open_stored
from flashbev_det.inference import Camera, Predictor, Radar
from flashbev_det.inference.export.raw_images import RawCamera, RawImages
from flashbev_det.inference.frame_file import read_frame
from flashbev_det.settings.data import StoredSamples
from flashbev_det.settings.verbs import Export
from flashbev_det.viz.frame_writer import chosen_samples, chosen_scenes
from flashbev_ops.lowlevel import visible_voxels

log = logging.getLogger(__name__)

USUAL_CAMERAS = 6  # The default of the key `cameras`, which a fixed rig overrides.
_NAMING_A_RIG = {"root", "version", "sample", "scene", "cameras"}
_SCAN_INTERVAL = 0.05  # Seconds, as in nuScenes.


@dataclass(frozen=True)
class FixedRig:
    """The calibration that an exported file holds, with one frame of its images."""

    source: str  # For messages.
    names: list[str]  # Of the images that the model gets.
    cameras: Cameras  # One preprocessed frame, without a batch axis.
    raw: RawImages | None  # What the file preprocesses its images with, if it does.


def chosen_rig(predictor: Predictor, settings: Export) -> FixedRig | None:
    """Return the rig that `frame` or `data` names, or None if no calibration is to be fixed."""
    choice = settings.data.as_samples()
    is_named = settings.frame or set(choice.given()) & _NAMING_A_RIG
    if not (settings.fixed_rig and "cameras" in predictor.model.sensors and is_named):
        return None
    source, cameras, prepared = (
        _of_file(predictor, settings.frame) if settings.frame else _of_dataset(predictor, choice)
    )
    names = [camera.name for camera in cameras]
    raw = None
    if settings.raw_images:
        require(len(set(names)) == len(names), f"{source} must give each camera a name of its own")
        raw = RawImages(cameras, predictor.settings).to(predictor.device)
    elif distorted := ", ".join(camera.name for camera in cameras if camera.lens):
        log.warning("The exported model does not undistort: give it the pinhole views of %s.", distorted)
    rig = FixedRig(source, view_names(names, [camera.lens for camera in cameras]), prepared, raw)
    require(
        settings.cameras in (USUAL_CAMERAS, len(rig.names)),
        f"cameras is {settings.cameras}, but {rig.source} has {len(rig.names)}: leave that key out",
    )
    height, width = rig.cameras.images.shape[-2:]
    seen = visible_voxels(rig.cameras.image_from_grid, predictor.model.grid, height, width, margin=0.5)
    require(seen.any(), f"no camera of {rig.source} sees the model's grid: check the calibration")
    return rig


def example_batch(
    predictor: Predictor, settings: Export, rig: FixedRig | None, points: Frame, seed: int
) -> Frame:
    """Complete a batch of `points` with the cameras and the memory that the model takes, on its device."""
    rng = np.random.default_rng(seed)
    frame = points
    if "cameras" in predictor.model.sensors:
        frame = frame._replace(cameras=_cameras(predictor, settings, rig, rng))
    frame = map_tensors(lambda tensor: tensor.to(predictor.device), frame)
    if predictor.model.temporal:
        frame = _with_a_past(predictor, frame, rng)
    return map_tensors(torch.Tensor.contiguous, frame)  # A package takes only the strides of its trace.


def chosen_dataset(predictor: Predictor, choice: StoredSamples, static: bool = False) -> FrameDataset:
    """Open the scene that `choice` names, or else all scenes. `static` sets `data.static_calibration`."""
    index, data = open_stored(choice, predictor.settings)
    scenes = chosen_scenes(choice, index) or np.unique(index.keyframes.scene).tolist()
    needs = predictor.model.needs().inputs_only().streamed()
    return build_dataset(index, replace(data, static_calibration=True) if static else data, needs, scenes)


def generated_cameras(count: int, rng: np.random.Generator) -> list[Camera]:
    """Photograph a random scene with a random rig."""
    scene = random_scene(0, rng)
    cameras = []
    sensors = [sensor for _ in range(0, count, 6) for sensor in random_rig(640, rng)[1:]]
    for sensor in sensors[:count]:
        image = photograph(scene, sensor, 0)[0]
        cameras.append(Camera(sensor.channel, image, sensor.intrinsics, *_pose(sensor.ego_from_sensor)))
    return cameras


def generated_cloud(sweeps: int, frame: str, rng: np.random.Generator) -> np.ndarray:
    """Scan a random scene into (P, 5), as `Predictor` takes it for a model whose grid has this `frame`."""
    now = sweeps * _SCAN_INTERVAL
    scene = random_scene(now, rng)
    lidar = random_rig(640, rng)[0]
    clouds = []
    mount = lidar.ego_from_sensor
    own_from_global = np.linalg.inv(scene.global_from_ego(now) @ (mount if frame == "lidar" else np.eye(4)))
    for age in np.arange(sweeps) * _SCAN_INTERVAL:
        points, _ = scan(scene, lidar, now - age)
        move_points(own_from_global @ scene.global_from_ego(now - age) @ mount, points)
        points[:, 4] = age
        clouds.append(points)
    return np.concatenate(clouds)


def generated_radars(sweeps: int, rng: np.random.Generator) -> list[Radar]:
    now = sweeps * radar.INTERVAL
    scene = random_scene(now, rng)
    radars = []
    for age in np.arange(sweeps) * radar.INTERVAL:
        ego_from_earlier = np.linalg.inv(scene.global_from_ego(now)) @ scene.global_from_ego(now - age)
        found = radar.sweep_all(scene, now - age, rng)
        for (name, mount), records in zip(radar.EGO_FROM_RADAR.items(), found, strict=True):
            points = structured_to_unstructured(records, np.float32)
            radars.append(Radar(name, points, *_pose(ego_from_earlier @ mount), age=age))
    return radars


def _cameras(
    predictor: Predictor, settings: Export, rig: FixedRig | None, rng: np.random.Generator
) -> Cameras:
    """Generate a batch of frames, each with its own scene and calibration.

    With a fixed rig all have its calibration, and the first has its images.
    """
    if rig and rig.raw:
        images = rig.raw(*rig.raw.examples(settings.batch_size, predictor.device).values())
        return Cameras(images, rig.cameras.image_from_grid.expand(len(images), -1, -1, -1))
    count = len(rig.names) if rig else settings.cameras
    frames = [_prepared(predictor, generated_cameras(count, rng))[:2] for _ in range(settings.batch_size)]
    if rig:
        frames = [rig.cameras[:2], *((images, rig.cameras.image_from_grid) for images, _ in frames[1:])]
    images, projections = map(torch.stack, zip(*frames, strict=True))
    return Cameras(images, projections)


@torch.no_grad()
def _with_a_past(predictor: Predictor, frame: Frame, rng: np.random.Generator) -> Frame:
    """Fill the memory as if the rig had seen the same before, while it drove along a curve."""
    model = predictor.model
    start = model.completed(frame)
    assert model.temporal and start.motion
    step = affine(yaw_matrices(rng.uniform(-0.2, 0.2)), np.array([rng.uniform(1, 4), 0, 0]))
    moved = motion_between(step, model.temporal.max_gap / 2)
    frame = frame._replace(motion=Motion(*map(torch.Tensor.copy_, start.motion, moved)))
    for _ in range(model.temporal.frames):
        frame = frame._replace(memory=model(frame, predictor.ops).memory)
    return frame


def _prepared(predictor: Predictor, cameras: list[Camera]) -> Cameras:
    """Preprocess one frame. The other sensors are given as empty, or they would be reported as missing."""
    prepared = predictor.prepare(cameras, np.zeros((0, 5)), np.zeros((0, 6)))[0].cameras
    assert prepared is not None
    return prepared


def _of_file(predictor: Predictor, file: str) -> tuple[str, list[RawCamera], Cameras]:
    """Give the rig's source for messages, its cameras, and their frame as the model gets it."""
    cameras, _ = read_frame(Path(file))
    require(cameras, f"{file} lists no cameras to fix: add them, or give fixed_rig=false")
    raw = [RawCamera(each.name, np.asarray(each.image), each.intrinsic, each.lens) for each in cameras]
    return file, raw, _prepared(predictor, cameras)


def _of_dataset(predictor: Predictor, choice: StoredSamples) -> tuple[str, list[RawCamera], Cameras]:
    # A sample's own projections would include the vehicle's motion between its cameras' exposures.
    dataset = chosen_dataset(predictor, choice, static=True)
    sample = chosen_samples(choice, dataset.split)[0]
    source = f"the sample {dataset.split.keyframes.token[sample]}"
    raw = []
    recorded = CameraReader(predictor.settings).read(dataset.split, sample)
    for name, camera in zip(dataset.split.cameras, recorded, strict=False):
        if camera.open is None:
            raise UserError(f"{source} has no image of {name}: name another with data.sample=")
        with camera.open() as image:
            raw.append(RawCamera(name, np.asarray(image.convert("RGB")), camera.intrinsics, camera.lens))
    prepared = dataset[sample].frame.cameras
    assert prepared is not None
    views = sum(view_count(camera.lens) for camera in raw)  # Joined datasets pad to their most.
    return source, raw, map_tensors(lambda tensor: tensor[:views], prepared)


def _pose(ego_from_sensor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return ego_from_sensor[:3, 3], quaternions(ego_from_sensor[:3, :3])
