"""A training sample becomes a scene to draw, as the model gets it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from flashbev_det.core.batch import Batch, Cameras
from flashbev_det.core.errors import require
from flashbev_det.core.geometry import radar
from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.core.geometry.frames import affine, transform
from flashbev_det.core.geometry.lens import view_names
from flashbev_det.data.augment.geometric import mirror
from flashbev_det.data.dataset import FrameDataset, Needs
from flashbev_det.data.epochs import seed_generators, training_epochs
from flashbev_det.data.tables.labels import Labels
from flashbev_det.data.tables.splits import Split
from flashbev_det.settings.data import SampleChoice
from flashbev_det.viz.frames import grid_radius
from flashbev_det.viz.recorded import sample_title
from flashbev_det.viz.scene import Objects, Scene, View

_UPRIGHT_FROM_CAMERA_GRID = np.diag([1.0, -1, -1])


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
