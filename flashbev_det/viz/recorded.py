"""A dataset's sample becomes a scene to draw, as it was recorded. That takes no model, and so no torch."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from PIL.Image import Image

from flashbev_det.core.errors import UserError
from flashbev_det.core.geometry.frames import transform
from flashbev_det.core.geometry.lens import Lens
from flashbev_det.data.sensors.image_files import open_image
from flashbev_det.data.sensors.radar_sweeps import gathered
from flashbev_det.data.tables.splits import Split
from flashbev_det.viz.scene import Moment, Objects, Scene, View

log = logging.getLogger(__name__)

_SENSORS = ("cameras", "lidar", "radar")


def sample_scene(
    split: Split, sample: int, needs: Collection[str] = _SENSORS, *, identities: bool = False
) -> Scene:
    """Return a keyframe in its ego frame, with those of its images and scans that are there.

    A damaged file of a sensor that is not among the `needs` is left out, since it must not stop a run.
    So is an image that its calibration does not fit. Radar is drawn only if it is among the `needs`. With
    `identities`, the labels are tagged with their objects' numbers, which count from 1 within the split.
    """
    frames = split.keyframes
    views = []
    points = None
    ego_from_global = np.linalg.inv(frames.global_from_ego[sample])
    for camera, (name, lens) in enumerate(zip(split.cameras, frames.lenses(sample), strict=True)):
        path = split.root / frames.image_file[sample, camera].decode()
        if path.is_file() and not frames.lens_fault[sample, camera]:
            pose = ego_from_global @ frames.global_from_camera[sample, camera]
            size = frames.image_size[sample, camera].tolist()
            with _left_out_unless("cameras" in needs), open_image(path, tuple(size)) as image:
                views.append(camera_view(name, image, frames.intrinsics[sample, camera], lens, pose))
    if split.has_scan[sample]:
        ego_from_lidar = ego_from_global @ split.scans.global_from_lidar[frames.scan[sample]]
        with _left_out_unless("lidar" in needs):
            points = transform(ego_from_lidar, split.read_scan(sample)[:, :3])

    labels = split.labels(sample).moved(ego_from_global)
    shown = labels.classes >= 0
    tags = _object_numbers(split, sample)[shown].tolist() if identities else []
    labelled = Objects(labels.cuboids[shown], labels.classes[shown], tags) if len(split.annotations) else None
    return Scene(
        sample_title(split, sample),
        split.classes.names,
        views=views,
        points=points,
        labelled=labelled,
        coverage=labels.coverage,
        radar=_radar(split, sample, ego_from_global) if "radar" in needs else None,
        moment=Moment(
            str(frames.scene[sample]), frames.timestamp[sample] / 1e6, frames.global_from_ego[sample]
        ),
    )


def recorded_scenes(split: Split, samples: list[int], *, identities: bool) -> Iterator[Scene]:
    """Yield the samples, which on imported data are all at a scale that shows every label."""
    radius = _labels_radius(split, samples) if split.imported else None
    for sample in samples:
        scene = sample_scene(split, sample, identities=identities)
        cameras = split.keyframes.image_size[sample].any(-1).sum()  # A joined dataset's rig may have fewer.
        if len(scene.views) < cameras:
            log.warning("%s: only %d of %d images are there.", scene.title, len(scene.views), cameras)
        yield replace(scene, radius=radius) if radius else scene


def _labels_radius(split: Split, samples: list[int]) -> float | None:
    """Return a round radius that holds the samples' labels, since a yard needs a closer view than a road."""
    labels = split.annotations.boxes[np.isin(split.annotations.boxes.sample, samples)]
    offsets = labels.cuboids.centre[:, :2] - split.keyframes.global_from_ego[labels.sample, :2, 3]
    return 10 * np.ceil(np.linalg.norm(offsets, axis=1).max() / 10 + 0.2) if len(labels) else None


def sample_title(split: Split, sample: int) -> str:
    frames = split.keyframes
    return f"{'Synthetic ' if split.synthetic else ''}{frames.scene[sample]}, sample {frames.token[sample]}"


def camera_view(
    name: str, image: Image, intrinsic: np.ndarray, lens: Lens | None, ego_from_camera: np.ndarray
) -> View:
    """Pair an image with the projection of the ego frame into it."""
    projection = intrinsic @ np.linalg.inv(ego_from_camera)[:3]
    return View(name, np.asarray(image.convert("RGB")), projection, lens, intrinsic)


def _radar(split: Split, sample: int, ego_from_global: np.ndarray) -> np.ndarray | None:
    """Return the trusted points of each radar's newest sweep, or None if the files are not there."""
    files = split.radars.sweeps.file[split.radars.history(split.keyframes.token[sample], 1)].ravel().tolist()
    if not any(files) or not all((split.root / file.decode()).is_file() for file in files if file):
        return None
    return gathered(
        split.read_sweeps(sample, 1, split.keyframes.timestamp[sample], ego_from_global), np.eye(4)
    )


def _object_numbers(split: Split, sample: int) -> np.ndarray:
    """Number the sample's labels by object. The dataset's own numbers would be too long to read."""
    annotations = split.annotations
    return 1 + np.unique(annotations.instance, return_inverse=True)[1][annotations.boxes.sample == sample]


@contextmanager
def _left_out_unless(needed: bool) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if needed:
            raise
        log.warning("The picture lacks a sensor, because %s", error)
