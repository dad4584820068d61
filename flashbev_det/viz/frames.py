"""A recorded frame, a prediction or a training sample becomes a scene to draw."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from PIL.Image import Image
from torch import Tensor

from flashbev_det.core.batch import DEPTH_OUTPUT, Batch, Cameras
from flashbev_det.core.classes import Classes
from flashbev_det.core.errors import UserError
from flashbev_det.core.geometry import radar
from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.core.geometry.frames import affine, transform
from flashbev_det.core.geometry.lens import Lens, view_names
from flashbev_det.data.augment.geometric import mirror
from flashbev_det.data.dataset import FrameDataset, Needs
from flashbev_det.data.masks import object_masks
from flashbev_det.data.sensors.camera import open_image
from flashbev_det.data.sensors.lidar import read_scan
from flashbev_det.data.sensors.readers import READERS, Sweep, gathered, recorded_sweeps
from flashbev_det.data.tables.labels import Labels
from flashbev_det.data.tables.splits import Split
from flashbev_det.inference.inputs import Camera
from flashbev_det.inference.result import Result
from flashbev_det.viz.scene import Objects, Raster, Scene, View
from flashbev_ops import BEVGrid

log = logging.getLogger(__name__)


def rig_scene(
    title: str,
    cameras: Sequence[Camera],
    points: np.ndarray | None,
    radar: Sequence[Sweep] | None,
    classes: Classes,
) -> Scene:
    views = [_view(c.name, c.image, c.intrinsic, c.lens, c.ego_from_camera) for c in cameras]
    echoes = None if radar is None else gathered(radar, np.eye(4))
    return Scene(title, classes.names, views=views, points=points, radar=echoes)


def sample_scene(
    split: Split, sample: int, needs: Collection[str] = tuple(READERS), *, identities: bool = False
) -> Scene:
    """A keyframe in its ego frame, with those of its images and its scan that are there.

    A damaged file of a sensor that is not among the `needs` is left out, since it must not stop a run.
    So is an image that its calibration does not fit. Radar is drawn only if it is among the `needs`. With
    `identities`, the labels are tagged with their objects' numbers, which count from 1 within the split.
    """
    frames, views, points = split.keyframes, [], None
    ego_from_global = np.linalg.inv(frames.global_from_ego[sample])
    for camera, (name, lens) in enumerate(zip(split.cameras, frames.lenses(sample), strict=True)):
        path = split.root / frames.image_file[sample, camera].decode()
        if path.is_file() and not frames.lens_fault[sample, camera]:
            pose = ego_from_global @ frames.global_from_camera[sample, camera]
            size = frames.image_size[sample, camera].tolist()
            with _left_out_unless("cameras" in needs), open_image(path, tuple(size)) as image:
                views.append(_view(name, image, frames.intrinsics[sample, camera], lens, pose))
    if len(split.scans) and (path := split.root / split.scans.file[frames.scan[sample]].decode()).is_file():
        ego_from_lidar = ego_from_global @ split.scans.global_from_lidar[frames.scan[sample]]
        with _left_out_unless("lidar" in needs):
            points = transform(ego_from_lidar, read_scan(path, split.scan_layout)[:, :3])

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
    )


def sample_title(split: Split, sample: int) -> str:
    frames = split.keyframes
    return f"{'Synthetic ' if split.synthetic else ''}{frames.scene[sample]}, sample {frames.token[sample]}"


def grid_reach(grid: BEVGrid) -> float:
    """The `Scene.reach` that shows all of it."""
    return max(map(abs, (*grid.x[:2], *grid.y[:2])))


def predicted_scene(
    dataset: FrameDataset, sample: int, result: Result, heat: Tensor | None, threshold: float | None
) -> Scene:
    """`sample_scene` with a result, and with the labelled masks on that result's grid."""
    scene = with_result(sample_scene(dataset.split, sample, dataset.needs.sensors), result, heat, threshold)
    labels = dataset.split.labels(sample).moved(dataset.grid_from_global[sample])
    by_class = {name: labels.of_class(name) for name in result.masks if scene.labelled}
    masks = {name: object_masks(own.cuboids, own.is_hidden, result.grid)[0] for name, own in by_class.items()}
    return replace(scene, labelled_masks={name: _raster(mask, result) for name, mask in masks.items()})


def with_result(scene: Scene, result: Result, heat: Tensor | None, threshold: float | None) -> Scene:
    """Boxes that score under `threshold` are left out; it is None for a model that gives none."""
    predicted = None
    if threshold is not None:
        shown = [box for box in result.boxes if box.score >= threshold]
        flat = np.array([[*box.centre, *box.size, box.yaw, *box.velocity] for box in shown]).reshape(-1, 9)
        labels = np.array([scene.classes.index(box.name) for box in shown], int)
        predicted = Objects(Cuboids.from_flat(flat), labels, [box.track for box in shown])
    return replace(
        scene,
        reach=grid_reach(result.grid),
        predicted=predicted,
        predicted_masks={name: _raster(mask, result) for name, mask in result.masks.items()},
        heat=None if heat is None else _raster(heat[0].float().cpu().numpy(), result),
        depth=result.outputs.get(DEPTH_OUTPUT),
    )


def _view(
    name: str, image: Image, intrinsic: np.ndarray, lens: Lens | None, ego_from_camera: np.ndarray
) -> View:
    projection = intrinsic @ np.linalg.inv(ego_from_camera)[:3]
    return View(name, np.asarray(image.convert("RGB")), projection, lens, intrinsic)


def _radar(split: Split, sample: int, ego_from_global: np.ndarray) -> np.ndarray | None:
    """The trusted points of each radar's newest sweep, or None if the files are not there."""
    files = split.radars.sweeps.file[split.radars.history(split.keyframes.token[sample], 1)].ravel().tolist()
    if not any(files) or not all((split.root / file.decode()).is_file() for file in files if file):
        return None
    return gathered(
        recorded_sweeps(split, sample, 1, split.keyframes.timestamp[sample], ego_from_global), np.eye(4)
    )


def _object_numbers(split: Split, sample: int) -> np.ndarray:
    """One for each of the sample's labels. The dataset's own numbers would be too long to read in a film."""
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


def _raster(values: np.ndarray, result: Result) -> Raster:
    """`values` (X, Y) span the result's grid, in cells of any size."""
    low, high, _ = np.transpose([result.grid.x, result.grid.y])
    cell = (high - low) / values.shape
    return Raster(values, result.ego_from_grid[:2, [0, 1, 3]] @ affine(np.diag(cell), low + cell / 2))


_UPRIGHT_FROM_CAMERA_GRID = np.diag([1.0, -1, -1])


def keeping_labels(needs: Needs) -> Needs:
    """A model's needs, with the moved labels themselves as the only targets."""

    def whole(labels: Labels) -> dict[str, np.ndarray]:
        return {**vars(labels.cuboids), "classes": labels.classes}

    return replace(needs.inputs_only(), targets={"labels": whole})


def training_scene(dataset: FrameDataset, item: Batch) -> Scene:
    """Takes an item of a dataset that was built on `keeping_labels`."""
    split, sample, frame = dataset.split, int(item.samples), item.frame
    turn = (
        _UPRIGHT_FROM_CAMERA_GRID
        if dataset.needs.frame == "camera"
        else dataset.ego_from_grid(sample)[:3, :3]
    )
    shown_from_grid = affine(turn, 0)  # A picture has ahead up, whichever way the grid's axes point.

    arrays = {name: values.numpy() for name, values in item.targets["labels"].items()}
    classes, cuboids = arrays.pop("classes"), Cuboids(**arrays)
    if frame.flipped is not None:  # The model undoes this flip, so only the sensors have had it.
        cuboids = cuboids.moved(mirror(dataset.needs.grid, frame.flipped.numpy()))
    rows, recorded = np.flatnonzero(classes >= 0), len(split.labels(sample))
    tags = ["pasted" if row >= recorded else None for row in rows]

    names = view_names(split.cameras, split.keyframes.lenses(sample))
    return Scene(
        f"{sample_title(split, sample)}, as in training",
        split.classes.names,
        reach=grid_reach(dataset.needs.grid),
        views=_views(frame.cameras, names, shown_from_grid) if frame.cameras else [],
        points=None if frame.lidar is None else transform(shown_from_grid, frame.lidar[:, :3].numpy()),
        radar=None if frame.radar is None else radar.moved(frame.radar.numpy(), shown_from_grid),
        labelled=Objects(cuboids[rows].moved(shown_from_grid), classes[rows], tags),
    )


def _views(cameras: Cameras, names: list[str], shown_from_grid: np.ndarray) -> list[View]:
    views = []
    for number, name in enumerate(names):
        image = cameras.images[number].permute(1, 2, 0).numpy()
        projection = cameras.image_from_grid[number].numpy() @ np.linalg.inv(shown_from_grid)
        if cameras.mirrored is not None and cameras.mirrored[number]:
            image = image[:, ::-1].copy()
            projection = affine(np.diag([-1, 1]), (image.shape[1] - 1, 0)) @ projection
        if projection.any():  # A dropped frame has a matrix of zeros.
            views.append(View(name, image, projection))
    return views
