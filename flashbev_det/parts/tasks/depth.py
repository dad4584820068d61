"""These tasks teach the cameras' depth, from LiDAR points or from the labels."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flashbev_det.core.batch import DEPTH_OUTPUT, Prediction, Tensors
from flashbev_det.core.geometry.mirror import Mirrored
from flashbev_det.data.sample import Sample
from flashbev_det.data.tables.root import Index
from flashbev_det.models.camera.depth import mean_depth, pixel_rays, resized
from flashbev_det.models.losses import check_weights
from flashbev_det.parts.base import Arrays, Report, Task
from flashbev_det.settings.arguments import Weight
from flashbev_det.settings.ops import Ops

log = logging.getLogger(__name__)

_STRIDE = 8  # The side of a target's cell, in pixels. It is that of the usual encoders' features.
_NEAREST = 1.0  # Metres. Nearer points are of the vehicle itself.


class DepthLogits(NamedTuple):
    """The camera branch gives this as its extra "depth"."""

    logits: Tensor  # (B, N, D, h, w)
    range: tuple[float, float]  # The depths of the first and the last bin.
    image_from_grid: Tensor  # (B, N, 3, 4)
    image_size: Sequence[int]


class _DepthTerm(Task):
    """Both ways to teach depth read the camera branch's logits, and give one weighted loss."""

    reads = "depth"

    def __init__(self, weight: Weight) -> None:
        super().__init__()
        check_weights(weight=weight)
        self.weight = weight


class DepthTask(_DepthTerm):
    """This task trains and scores the camera branch's depth wherever a LiDAR point falls into an image.

    Args:
        weight: The weight of its loss against the heat maps' loss.
    """

    needs_annotations = False

    def targets(self, sample: Sample) -> dict[str, np.ndarray]:
        """Give the depth (N, H / 8, W / 8) of each cell's nearest point, or infinity.

        The LiDAR sits above the cameras and sees behind what they see, so only the nearest point counts.
        """
        cameras = sample.frame.cameras
        assert cameras is not None
        points = sample.as_sensed().scan()
        projections = cameras.image_from_grid.numpy()
        height, width = cameras.images.shape[-2:]
        nearest = np.full((len(projections), height // _STRIDE, width // _STRIDE), np.inf, np.float32)
        for cells, projection in zip(nearest, projections, strict=True):
            scaled = projection[:, :3] @ points.T + projection[:, 3:]
            u, v, depth = scaled.compress(scaled[2] >= _NEAREST, axis=1)
            column, row = u / depth + 0.5, v / depth + 0.5
            seen = (column >= 0) & (column < width) & (row >= 0) & (row < height)
            places = row[seen].astype(int) // _STRIDE, column[seen].astype(int) // _STRIDE
            # `at` is many times as fast with one index and one dtype.
            numbers = np.ravel_multi_index(places, cells.shape)
            np.minimum.at(cells.ravel(), numbers, depth[seen].astype(cells.dtype))
        return {"depth": nearest}

    def forward(self, depth: DepthLogits, ops: Ops) -> Prediction:
        return Prediction(outputs={DEPTH_OUTPUT: mean_depth(depth.logits, depth.range)})

    def losses(self, depth: DepthLogits, targets: Tensors, ops: Ops) -> Tensors:
        return {"depth": self.weight * _depth_loss(depth, targets["depth"])}

    def merge(self, mirrored: Mirrored, ops: Ops) -> Prediction:
        depths = [mirror.pixels(prediction.outputs[DEPTH_OUTPUT]) for mirror, prediction in mirrored]
        return Prediction(outputs={DEPTH_OUTPUT: torch.stack(depths).mean(0)})

    def describe_outputs(self) -> dict[str, Report]:
        return {
            DEPTH_OUTPUT: {"layout": "batch, prepared image, row, column; metres along the camera's axis"}
        }

    def measure(self, prediction: Prediction, targets: Tensors) -> Tensors:
        truth = targets["depth"]
        found = resized(prediction.outputs[DEPTH_OUTPUT][:, :, None], truth.shape[-2:])[:, :, 0]
        known = truth.isfinite()
        error = (found - truth).abs().where(known, 0.0)
        sums = {"cells": known, "depth_error": error, "depth_relative_error": error / truth.where(known, 1.0)}
        return {name: values.flatten(1).sum(1) for name, values in sums.items()}

    def score(self, measured: Arrays) -> dict[str, float]:
        sums = {name: float(values.sum(dtype=float)) for name, values in measured.items()}
        cells = sums.pop("cells")
        return {name: total / cells for name, total in sums.items() if cells}

    def check_dataset(self, index: Index) -> None:
        there = int(index.has_scan.sum())
        if there < len(index.keyframes):
            log.warning(
                "%d of the dataset's %d samples have a LiDAR scan. In the others, depth is learned only "
                "through the other losses.",
                there,
                len(index.keyframes),
            )


class ObjectDepthTask(_DepthTerm):
    """This task teaches the camera branch that an object's pixels have the depth of its centre.

    The view transform then puts an object's features where the head looks for it. This needs no LiDAR.

    Args:
        weight: The weight of its loss against the heat maps' loss.
    """

    def targets(self, sample: Sample) -> dict[str, np.ndarray]:
        """Give the boxes (M, 7) of all objects, and one more of NaN, so that there is always one."""
        boxes = sample.as_sensed().cuboids.flat()[:, :7]
        return {"boxes": np.concatenate([boxes, np.full((1, 7), np.nan)])}

    def losses(self, depth: DepthLogits, targets: Tensors, ops: Ops) -> Tensors:
        truth = centre_depths(depth, targets["boxes"])
        hit = truth.isfinite()
        loss = _depth_loss(depth, truth, truth.where(hit, 0.0).clamp(max=depth.range[1]))
        return {"depth": self.weight * loss}


def centre_depths(depth: DepthLogits, boxes: Tensor) -> Tensor:
    """Find the first of `boxes` (B, M, 7) on each pixel's ray, and give its centre's depth (B, N, h, w).

    The depth is infinite where a ray hits no box.
    """
    rays = pixel_rays(depth.image_from_grid, depth.image_size, depth.logits.shape[-2:])
    cos, sin = [each[:, None, :, None] for each in (boxes[..., 6].cos(), boxes[..., 6].sin())]

    def in_boxes(vectors: Tensor) -> Tensor:
        """Express vectors (B, N, 1 or M, P, 3) along each box's own axes."""
        x, y, z = vectors.unbind(-1)
        return torch.stack(torch.broadcast_tensors(cos * x + sin * y, cos * y - sin * x, z), -1)

    origins = in_boxes(rays.origins[:, :, None, None] - boxes[:, None, :, None, :3])
    per_metre = in_boxes(rays.directions.flatten(3).mT[:, :, None]).reciprocal()
    middle = -origins * per_metre
    half = boxes[:, None, :, None, 3:6] / 2 * per_metre.abs()
    enters = (middle - half).amax(-1)
    leaves = (middle + half).amin(-1)
    first, box = enters.where((enters > 0) & (enters <= leaves), torch.inf).min(2)
    forward = depth.image_from_grid[:, :, None, 2]
    centres = (forward[..., :3] * boxes[:, None, :, :3]).sum(-1) + forward[..., 3]
    is_hit = first.isfinite() & rays.works[..., None]
    return centres.gather(2, box).where(is_hit, torch.inf).unflatten(2, depth.logits.shape[-2:])


def _depth_loss(depth: DepthLogits, truth: Tensor, weights: Tensor | None = None) -> Tensor:
    """Compute the cross-entropy against the two bins around each finite `truth`, as the op blends them.

    A depth beyond the range is taught as its end, so that distant things do not land on the grid.
    """
    near, far = depth.range
    bins = depth.logits.shape[2]
    known = truth.isfinite()
    weights = known if weights is None else weights
    place = ((truth.where(known, near) - near) * ((bins - 1) / (far - near))).clamp(0, bins - 1)
    centres = torch.arange(bins, device=truth.device)[:, None, None]
    shares = (1 - (place[:, :, None] - centres).abs()).relu()
    entropy = -(shares * resized(depth.logits, truth.shape[-2:]).float().log_softmax(2)).sum(2)
    return (entropy * weights).sum() / weights.sum().clamp(min=1)
