"""A caller's frame or a prediction becomes a scene to draw."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
from torch import Tensor

from flashbev_det.core.batch import DEPTH_OUTPUT
from flashbev_det.core.classes import Classes
from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.core.geometry.frames import from_indices
from flashbev_det.core.result import Result
from flashbev_det.data.dataset import FrameDataset
from flashbev_det.data.sample import Sample
from flashbev_det.data.sensors.radar_sweeps import Sweep, gathered
from flashbev_det.viz.recorded import sample_scene
from flashbev_det.viz.scene import Objects, Raster, Scene, View
from flashbev_ops import BEVGrid


class Drawing(Protocol):
    """A task adds what is its own to a scene."""

    def draw(self, scene: Scene, result: Result, sample: Sample | None) -> Scene: ...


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
    dataset: FrameDataset,
    sample: int,
    result: Result,
    heat: Tensor | None,
    threshold: float | None,
    tasks: Iterable[Drawing] = (),
) -> Scene:
    """Return `sample_scene` with a result, beside which the tasks may show their labels."""
    scene = sample_scene(dataset.split, sample, dataset.needs.sensors)
    return with_result(scene, result, heat, threshold, tasks, dataset.without_sensors(sample))


def with_result(
    scene: Scene,
    result: Result,
    heat: Tensor | None,
    threshold: float | None,
    tasks: Iterable[Drawing] = (),
    sample: Sample | None = None,
) -> Scene:
    """Add a result's boxes from `threshold` up, its maps, and what the tasks draw.

    A model that gives no boxes has no `threshold`.
    """
    predicted = None
    if threshold is not None:
        shown = [box for box in result.boxes if box.score >= threshold]
        flat = np.array([[*box.centre, *box.size, box.yaw, *box.velocity] for box in shown]).reshape(-1, 9)
        labels = np.array([scene.classes.index(box.name) for box in shown], int)
        tracks = [box.track for box in shown]
        predicted = Objects(Cuboids.from_flat(flat), labels, tracks, [box.score for box in shown])
    scene = replace(
        scene,
        radius=grid_radius(result.grid),
        predicted=predicted,
        predicted_masks={name: raster(mask, result) for name, mask in result.masks.items()},
        heat=None if heat is None else raster(heat[0].float().cpu().numpy(), result),
        depth=result.outputs.get(DEPTH_OUTPUT),
    )
    for task in tasks:
        scene = task.draw(scene, result, sample)
    return scene


def raster(values: np.ndarray, result: Result) -> Raster:
    """Place `values` (X, Y), which span the result's grid in cells of any size."""
    low, high, _ = np.transpose([result.grid.x, result.grid.y])
    cell = (high - low) / values.shape
    return Raster(values, result.ego_from_grid[:2, [0, 1, 3]] @ from_indices(low, cell))


def ego_from_voxel(result: Result, voxels: BEVGrid) -> np.ndarray:
    """Place voxels that lie in the frame of the result's grid."""
    return result.ego_from_grid @ from_indices(voxels.low, voxels.cell)
