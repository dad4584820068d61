"""A checkpoint's model, with its preprocessing."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from flashbev_det.classes import parse_classes
from flashbev_det.data.datasets.simplebev import GRID_FROM_OPTICAL
from flashbev_det.data.images import cut_nearest, fit, warp_image
from flashbev_det.data.scans import shuffled
from flashbev_det.data.settings import CameraSettings, ImageSettings, parse_data
from flashbev_det.deploy.build import check_pipeline
from flashbev_det.deploy.checkpoint import read_checkpoint
from flashbev_det.deploy.device import choose_device
from flashbev_det.deploy.frame import FrameGraph, check_tuned
from flashbev_det.errors import parse_settings, require
from flashbev_det.inference.camera import Camera, check_count, check_total
from flashbev_det.inference.result import Result
from flashbev_det.models.ops import TENSORIZED, Ops

_MAX_POINTS = 2**24


class Predictor:
    """Call it with a frame's cameras, or for a LiDAR model with its points. Bad input raises `UserError`.

    Args:
        checkpoint: A file from `flashbev train` or `flashbev convert`.
        device: By default a GPU, if there is one.
        ops: "fused", "tensorized", or single switches such as `{"nms": "tensorized"}`.
        tuned: Whether a frame runs as one compiled CUDA graph in bfloat16. The first call with each
            number of cameras then takes a minute or two.
        trusted_targets: Your own classes that the checkpoint may name.
    """

    def __init__(
        self,
        checkpoint: str | Path,
        *,
        device: str | torch.device | None = None,
        ops: str | dict[str, Any] = "fused",
        tuned: bool = False,
        trusted_targets: Sequence[str] = (),
    ) -> None:
        if isinstance(ops, dict):
            self.ops = parse_settings(Ops, ops, "ops")
        else:
            require(ops in ("fused", "tensorized"), f"ops must be fused or tensorized, not {ops}")
            self.ops = Ops() if ops == "fused" else TENSORIZED
        self.device, stored = choose_device(device), read_checkpoint(checkpoint)
        self.stored_data = stored.config["data"]
        self.settings = parse_data({**self.stored_data, "root": ""})
        if tuned:
            check_tuned(self.settings.pipeline, self.device, self.ops)
        self.classes = parse_classes(self.settings.classes)
        self.model = stored.model(trusted_targets).to(self.device).eval()
        check_pipeline(self.model, self.settings.pipeline)
        self._graphs: dict[int, FrameGraph] | None = {} if tuned else None

    def __call__(self, cameras: Sequence[Camera] | None = None, *, points: ArrayLike | None = None) -> Result:
        """`points` is (P, 5): x, y, z, intensity from 0 to 255, and seconds of age; or the first four."""
        return self.run(*self.prepare(cameras, points))

    def prepare(
        self, cameras: Sequence[Camera] | None, points: ArrayLike | None
    ) -> tuple[list[Tensor], np.ndarray]:
        """Internal: the model's inputs as a batch of one, and `Result.ego_from_grid`."""
        if not isinstance(self.settings, ImageSettings):
            require(points is not None, "this is a LiDAR model, so it needs points")
            return [torch.from_numpy(shuffled(_cloud(points)))[None]], np.eye(4)
        require(
            cameras and all(isinstance(each, Camera) for each in cameras),
            "this is a camera model, so it needs a list of cameras",
        )
        assert cameras is not None
        check_count(len(cameras))
        check_total([camera.image.size for camera in cameras])
        size = self.settings.image_size[1], self.settings.image_size[0]
        if isinstance(self.settings, CameraSettings):
            ego_from_grid = np.eye(4)
            warps = [fit(camera.image.size, size, self.settings.crop_top) for camera in cameras]
            cuts = [
                (warp_image(c.image, size, warp), warp @ c.intrinsic)
                for c, warp in zip(cameras, warps, strict=True)
            ]
        else:
            ego_from_grid = cameras[0].ego_from_camera @ GRID_FROM_OPTICAL.T
            cuts = [
                cut_nearest(c.image, c.intrinsic, np.array(size), np.zeros(2, int), size) for c in cameras
            ]
        images, intrinsics = map(np.stack, zip(*cuts, strict=True))
        camera_from_grid = np.linalg.inv([camera.ego_from_camera for camera in cameras]) @ ego_from_grid
        projections = torch.from_numpy(intrinsics @ camera_from_grid[:, :3]).float()
        return [torch.from_numpy(images).permute(0, 3, 1, 2)[None], projections[None]], ego_from_grid

    @torch.inference_mode()
    def run(self, inputs: Sequence[Tensor], ego_from_grid: np.ndarray) -> Result:
        """Internal: takes what `prepare` gives."""
        inputs = [tensor.to(self.device) for tensor in inputs]
        if self._graphs is None:
            prediction = self.model(*inputs, self.ops)
        else:
            if (cameras := inputs[0].shape[1]) not in self._graphs:
                self._graphs[cameras] = FrameGraph(self.model, self.ops)
            prediction = self._graphs[cameras](*inputs)
        return Result.of(prediction, self.classes, self.model.grid, ego_from_grid)


def _cloud(points: ArrayLike | None) -> np.ndarray:
    cloud = np.asarray(points)
    require(
        cloud.ndim == 2
        and cloud.shape[1] in (4, 5)
        and cloud.dtype.kind in "fiu"
        and len(cloud) <= _MAX_POINTS,
        f"points must be up to {_MAX_POINTS:,} rows of 4 or 5 numbers, not {cloud.dtype} {cloud.shape}",
    )
    require(
        cloud.shape[1] == 4 or not (np.abs(cloud[:, 4]) > 5).any(),
        "the fifth column of points must be their age in seconds. A scan's is its ring: leave it out",
    )
    return np.pad(cloud.astype(np.float32), [(0, 0), (0, 5 - cloud.shape[1])])
