"""A caller's frame, a prediction or a training sample becomes a scene to draw."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from flashbev_det.core.batch import DEPTH_OUTPUT, Batch, Cameras
from flashbev_det.core.classes import Classes
from flashbev_det.core.errors import require
from flashbev_det.core.geometry import radar
from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.core.geometry.frames import affine, transform
from flashbev_det.core.geometry.lens import view_names
from flashbev_det.core.result import Result
from flashbev_det.data.augment.geometric import mirror
from flashbev_det.data.dataset import FrameDataset, Needs
from flashbev_det.data.loader import seed_generators, training_epochs
from flashbev_det.data.masks import object_masks
from flashbev_det.data.sensors.radar_sweeps import Sweep, gathered
from flashbev_det.data.tables.labels import Labels
from flashbev_det.data.tables.splits import Split
from flashbev_det.settings.data import SampleChoice
from flashbev_det.viz.recorded import sample_scene, sample_title
from flashbev_det.viz.scene import Objects, Raster, Scene, View
from flashbev_ops import BEVGrid

_UPRIGHT_FROM_CAMERA_GRID = np.diag([1.0, -1, -1])


def rig_scene(
    title: str,
    views: list[View],
    points: np.ndarray | None,
    radar: Sequence[Sweep] | None,
    classes: Classes,
) -> Scene:
    """Return the scene of a caller's own frame, as yet without a result."""
    radar_points = None if radar is None else gathered(radar, np.eye(4))
    return Scene(title, classes.names, views=views, points=points, radar=radar_points)


def grid_radius(grid: BEVGrid) -> float:
    """Return the radius of a view from above that shows the whole grid."""
    return max(map(abs, (*grid.x[:2], *grid.y[:2])))


def predicted_scene(
    dataset: FrameDataset, sample: int, result: Result, heat: Tensor | None, threshold: float | None
) -> Scene:
    """Return `sample_scene` with a result, and with the labelled masks on that result's grid."""
    scene = with_result(sample_scene(dataset.split, sample, dataset.needs.sensors), result, heat, threshold)
    labels = dataset.split.labels(sample).moved(dataset.grid_from_global[sample])
    by_class = {name: labels.of_class(name) for name in result.masks if scene.labelled}
    masks = {name: object_masks(own.cuboids, own.is_hidden, result.grid)[0] for name, own in by_class.items()}
    return replace(scene, labelled_masks={name: _raster(mask, result) for name, mask in masks.items()})


def with_result(scene: Scene, result: Result, heat: Tensor | None, threshold: float | None) -> Scene:
    """Add a result's boxes from `threshold` up, which is None for a model that gives none, and its maps."""
    predicted = None
    if threshold is not None:
        shown = [box for box in result.boxes if box.score >= threshold]
        flat = np.array([[*box.centre, *box.size, box.yaw, *box.velocity] for box in shown]).reshape(-1, 9)
        labels = np.array([scene.classes.index(box.name) for box in shown], int)
        predicted = Objects(Cuboids.from_flat(flat), labels, [box.track for box in shown])
    return replace(
        scene,
        radius=grid_radius(result.grid),
        predicted=predicted,
        predicted_masks={name: _raster(mask, result) for name, mask in result.masks.items()},
        heat=None if heat is None else _raster(heat[0].float().cpu().numpy(), result),
        depth=result.outputs.get(DEPTH_OUTPUT),
    )


def _raster(values: np.ndarray, result: Result) -> Raster:
    """Place `values` (X, Y), which span the result's grid in cells of any size."""
    low, high, _ = np.transpose([result.grid.x, result.grid.y])
    cell = (high - low) / values.shape
    return Raster(values, result.ego_from_grid[:2, [0, 1, 3]] @ affine(np.diag(cell), low + cell / 2))


def keeping_labels(needs: Needs) -> Needs:
    """Return a model's needs, with the moved labels themselves as the only targets."""

    def whole(labels: Labels) -> dict[str, np.ndarray]:
        return {**vars(labels.cuboids), "classes": labels.classes}

    return replace(needs.inputs_only(), targets={"labels": whole})


def chosen_positions(data: SampleChoice, split: Split) -> list[int]:
    """Return the positions in the training split of the sample or the scene that was asked for, if any."""
    for name, value, column in (("sample", data.sample, "token"), ("scene", data.scene, "scene")):
        if value is not None:
            rows = np.flatnonzero(getattr(split.keyframes, column) == value).tolist()
            require(rows, f"data.{name}: the training split {split.name} has no {name} {value}")
            return rows
    return []


def training_scenes(dataset: FrameDataset, chosen: list[int], count: int, seed: int) -> Iterator[Scene]:
    """Yield `count` samples as they are augmented: the `chosen` ones in turn, or else a run's first."""
    epochs = training_epochs(dataset, seed)
    for position in range(count):
        if chosen:
            seed_generators("sample", seed, position)
        yield training_scene(dataset, dataset[chosen[position % len(chosen)]] if chosen else epochs[position])


def training_scene(dataset: FrameDataset, item: Batch) -> Scene:
    """Return the scene of an item of a dataset that was built on `keeping_labels`."""
    split = dataset.split
    sample = int(item.samples)
    frame = item.frame
    turn = (
        _UPRIGHT_FROM_CAMERA_GRID
        if dataset.needs.frame == "camera"
        else dataset.ego_from_grid(sample)[:3, :3]
    )
    shown_from_grid = affine(turn, 0)  # A picture has ahead up, whichever way the grid's axes point.

    arrays = {name: values.numpy() for name, values in item.targets["labels"].items()}
    classes = arrays.pop("classes")
    cuboids = Cuboids(**arrays)
    if frame.flipped is not None:  # The model undoes this flip, so only the sensors have had it.
        cuboids = cuboids.moved(mirror(dataset.needs.grid, frame.flipped.numpy()))
    rows = np.flatnonzero(classes >= 0)
    recorded = len(split.labels(sample))
    tags = ["pasted" if row >= recorded else None for row in rows]

    names = view_names(split.cameras, split.keyframes.lenses(sample))
    return Scene(
        f"{sample_title(split, sample)}, as in training",
        split.classes.names,
        radius=grid_radius(dataset.needs.grid),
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
