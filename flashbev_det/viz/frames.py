"""A caller's frame or a prediction becomes a scene to draw."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from flashbev_det.core.batch import DEPTH_OUTPUT
from flashbev_det.core.classes import Classes
from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.core.geometry.frames import affine
from flashbev_det.core.result import Result
from flashbev_det.data.dataset import FrameDataset
from flashbev_det.data.masks import object_masks
from flashbev_det.data.sensors.radar_sweeps import Sweep, gathered
from flashbev_det.viz.recorded import sample_scene
from flashbev_det.viz.scene import Objects, Raster, Scene, View
from flashbev_ops import BEVGrid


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
        tracks = [box.track for box in shown]
        predicted = Objects(Cuboids.from_flat(flat), labels, tracks, [box.score for box in shown])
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
