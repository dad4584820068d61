"""What to draw of a frame: its sensors, its labels, and a model's prediction."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from flashbev_det.classes import Classes
from flashbev_det.data.datasets import SplitDataset
from flashbev_det.data.images import open_image
from flashbev_det.data.masks import vehicle_masks
from flashbev_det.data.scans import read_scan
from flashbev_det.data.splits import Split
from flashbev_det.errors import UserError
from flashbev_det.geometry.boxes import Cuboids
from flashbev_det.geometry.frames import affine, transform
from flashbev_det.inference.camera import Camera
from flashbev_det.inference.result import Result
from flashbev_det.models.ops import Ops
from flashbev_det.viz.scene import Objects, Raster, Scene, View


def rig_scene(title: str, cameras: Sequence[Camera], points: np.ndarray | None, classes: Classes) -> Scene:
    views = [
        View(c.name, np.asarray(c.image), c.intrinsic @ np.linalg.inv(c.ego_from_camera)[:3]) for c in cameras
    ]
    return Scene(title, classes.names, views=views, points=points)


def sample_scene(split: Split, sample: int, needs: str | None = None) -> Scene:
    """A keyframe in its ego frame, with those of its images and its scan that are there.

    If a model `needs` one sensor, the other's damaged files are left out, since they must not stop it.
    """
    frames, views, points = split.keyframes, [], None
    ego_from_global = np.linalg.inv(frames.global_from_ego[sample])
    for place, name in enumerate(split.cameras):
        if (path := split.root / frames.image_file[sample, place].decode()).is_file():
            camera_from_ego = np.linalg.inv(ego_from_global @ frames.global_from_camera[sample, place])
            size = frames.image_size[sample, place].tolist()
            projection = frames.intrinsics[sample, place] @ camera_from_ego[:3]
            with (
                suppress(UserError) if needs == "lidar" else nullcontext(),
                open_image(path, tuple(size)) as image,
            ):
                views.append(View(name, np.asarray(image.convert("RGB")), projection))
    if len(split.scans) and (path := split.root / split.scans.file[frames.scan[sample]].decode()).is_file():
        with suppress(UserError) if needs == "camera" else nullcontext():
            points = transform(
                ego_from_global @ split.scans.global_from_lidar[frames.scan[sample]], read_scan(path)[:, :3]
            )

    boxes = split.annotations.boxes
    boxes = boxes[(boxes.sample == sample) & (boxes.label >= 0)]
    labelled = Objects(boxes.cuboids.moved(ego_from_global), boxes.label) if len(split.annotations) else None
    title = f"{'Synthetic ' if split.synthetic else ''}{frames.scene[sample]}, sample {frames.token[sample]}"
    return Scene(title, split.classes.names, views=views, points=points, labelled=labelled)


def predicted_scene(
    dataset: SplitDataset, sample: int, result: Result, heat: Tensor | None, threshold: float
) -> Scene:
    """`sample_scene` with a result, and the labelled mask on that result's grid."""
    split = dataset.split
    scene = with_result(
        sample_scene(split, sample, dataset.sensor), result, heat, threshold if dataset.has_boxes else None
    )
    if result.vehicle is None or not scene.labelled:
        return scene
    annotations = dataset.annotations(sample)
    vehicles = annotations[annotations.is_vehicle]
    grid_from_global = np.linalg.inv(dataset.global_from_grid[sample])
    mask, _ = vehicle_masks(vehicles.boxes.cuboids.moved(grid_from_global), vehicles.is_hidden, result.grid)
    return replace(scene, labelled_mask=_raster(mask, result))


def with_result(scene: Scene, result: Result, heat: Tensor | None, threshold: float | None) -> Scene:
    """Boxes that score under `threshold` are left out; it is None for a model that gives none."""
    predicted = None
    if threshold is not None:
        shown = [box for box in result.boxes if box.score >= threshold]
        flat = np.array([[*box.centre, *box.size, box.yaw, *box.velocity] for box in shown]).reshape(-1, 9)
        predicted = Objects(
            Cuboids.from_flat(flat), np.array([scene.classes.index(box.name) for box in shown], int)
        )
    return replace(
        scene,
        reach=max(map(abs, (*result.grid.x[:2], *result.grid.y[:2]))),
        predicted=predicted,
        predicted_mask=None if result.vehicle is None else _raster(result.vehicle, result),
        heat=None if heat is None else _raster(heat[0].float().cpu().numpy(), result),
    )


@torch.inference_mode()
def heat_map(model: nn.Module, inputs: Sequence[Tensor], ops: Ops) -> Tensor | None:
    """A user's own model or head need not have one."""
    if not hasattr(getattr(model, "head", model), "heat_map") or not hasattr(model, "heat_map"):
        return None
    device = next(model.parameters()).device
    return model.heat_map(*[tensor[:1].to(device) for tensor in inputs], ops)  # type: ignore[operator]


def _raster(values: np.ndarray, result: Result) -> Raster:
    """`values` (X, Y) span the result's grid, in cells of any size."""
    low, high, _ = np.transpose([result.grid.x, result.grid.y])
    cell = (high - low) / values.shape
    return Raster(values, result.ego_from_grid[:2, [0, 1, 3]] @ affine(np.diag(cell), low + cell / 2))
