"""Samples are written as scenes for SUSTechPOINTS. `importers.sustechpoints` describes the layout.

A scene's cloud has the first LiDAR's position and heading, but is level, so that its boxes stand upright.
"""

import io
import logging
from itertools import groupby
from pathlib import Path

import msgspec
import numpy as np
from pypcd4 import Encoding, PointCloud
from tqdm import tqdm

from flashbev_det.core.geometry.frames import affine, headings, yaw_matrices
from flashbev_det.data.exporters.shared import LabelledSamples, add_file, file_names, rounded
from flashbev_det.data.importers.recordings import LabelledBoxes
from flashbev_det.data.importers.sustechpoints import (
    ORIGIN,
    CameraFile,
    FrameOrigin,
    Label,
    Placement,
    SceneOrigin,
    Vector,
)

log = logging.getLogger(__name__)

_TOP_INTENSITY = 255  # What the tool shows as white.


def write_sustechpoints(folder: Path, labelled: LabelledSamples) -> None:
    """Write a folder for each scene. The tool lists a scene's frames by their scans, so each needs one."""
    split = labelled.split
    scanned = [sample for sample in labelled.samples if split.has_scan[sample]]
    if left_out := len(labelled.samples) - len(scanned):
        log.warning("%d frames have no scan, which SUSTechPOINTS needs, and are left out.", left_out)
    scenes = {str(name): list(own) for name, own in groupby(scanned, lambda row: split.keyframes.scene[row])}
    for (name, samples), own_folder in zip(scenes.items(), file_names(list(scenes)), strict=True):
        _write_scene(folder / own_folder, name, labelled, samples)


def _write_scene(folder: Path, name: str, labelled: LabelledSamples, samples: list[int]) -> None:
    split = labelled.split
    mount = labelled.ego_from_lidar(samples[0])
    ego_from_cloud = affine(yaw_matrices(headings(mount[:3, :3])), mount[:3, 3])
    origin = SceneOrigin(name, rounded(ego_from_cloud, 9), {}, split.is_stationary, list(split.classes.names))
    stems = file_names(list(map(labelled.name, samples)), ordered=True)
    cameras = _Cameras(folder, file_names(split.cameras), ego_from_cloud)
    for sample, stem in zip(tqdm(samples, "Writing labels", unit="frame", disable=None), stems, strict=True):
        cloud = PointCloud.from_xyzi_points(labelled.cloud(sample, ego_from_cloud, _TOP_INTENSITY))
        cloud.save(content := io.BytesIO(), Encoding.BINARY)  # The tool reads no compressed file.
        add_file(folder / f"lidar/{stem}.pcd", content.getvalue())
        add_file(folder / f"label/{stem}.json", _json(_labels(labelled.boxes_of(sample), ego_from_cloud)))
        cameras.add(labelled, sample, stem)
        origin.frames[stem] = FrameOrigin(labelled.name(sample))
        if split.has_motion:
            origin.frames[stem].microseconds = int(split.keyframes.timestamp[sample])
            origin.frames[stem].global_from_ego = rounded(split.keyframes.global_from_ego[sample], 9)
    add_file(folder / ORIGIN, _json(origin))


class _Cameras:
    """A camera's calibration is written for its scene, and again for each frame in which it differs.

    It differs when the vehicle moves between the scan and the image.
    """

    def __init__(self, folder: Path, names: list[str], ego_from_cloud: np.ndarray) -> None:
        self._folder = folder
        self._names = names
        self._ego_from_cloud = ego_from_cloud
        self._firsts: dict[str, CameraFile] = {}

    def add(self, labelled: LabelledSamples, sample: int, stem: str) -> None:
        for camera, camera_name in enumerate(self._names):
            for image in labelled.images(sample, camera, "JPEG"):
                name = camera_name + image.name.removeprefix(labelled.split.cameras[camera])
                add_file(self._folder / f"camera/{name}/{stem}.jpg", image.content)
                camera_from_cloud = np.linalg.inv(image.ego_from_camera) @ self._ego_from_cloud
                calibration = CameraFile(rounded(camera_from_cloud, 7), rounded(image.intrinsic))
                if name not in self._firsts:
                    self._firsts[name] = calibration
                    add_file(self._folder / f"calib/camera/{name}.json", _json(calibration))
                elif calibration != self._firsts[name]:
                    add_file(self._folder / f"calib/camera/{name}/{stem}.json", _json(calibration))


def _labels(boxes: LabelledBoxes, ego_from_cloud: np.ndarray) -> list[Label]:
    flat = boxes.cuboids.moved(np.linalg.inv(ego_from_cloud)).flat()
    return [
        Label(Placement(Vector(*row[:3]), Vector(*row[3:6]), Vector(0, 0, row[6])), category, track)
        for row, category, track in zip(
            map(rounded, flat), boxes.category.tolist(), boxes.track.tolist(), strict=True
        )
    ]


def _json(content: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(content))
