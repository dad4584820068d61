"""A checkpoint's model, with its preprocessing."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from flashbev_det.checkpoints.files import read_checkpoint
from flashbev_det.classes import parse_classes
from flashbev_det.data.plausible import check_count, check_ranges
from flashbev_det.data.readers import CameraReader, Cloud, LidarReader, Shot
from flashbev_det.deploy.device import choose_device
from flashbev_det.deploy.frame import check_tuned
from flashbev_det.deploy.tuned import Tuned
from flashbev_det.errors import require
from flashbev_det.geometry.batch import Frame, Prediction, map_tensors
from flashbev_det.geometry.frames import CAMERA_FROM_GRID
from flashbev_det.inference.camera import Camera, check_total
from flashbev_det.inference.result import Result
from flashbev_det.inference.stream import Stream
from flashbev_det.settings.ops import TENSORIZED, Ops
from flashbev_det.settings.schema import parse
from flashbev_det.settings.verbs import Thresholds

_MAX_POINTS = 2**24


class Predictor:
    """Call it with the cameras or the points that its model reads. Bad input raises `UserError`.

    Args:
        checkpoint: A file from `flashbev train` or `flashbev convert`.
        device: By default a GPU, if there is one.
        ops: "fused", "tensorized", or single switches such as `{"nms": "tensorized"}`.
        tuned: Whether a frame runs as one CUDA graph in bfloat16. A camera model is compiled too, so its
            first call with each number of cameras takes a minute or two.
        trusted_targets: Your own classes that the checkpoint may name.
        score_threshold: What a box's score must exceed. By default it is the checkpoint's.
        nms_threshold: The IoU above which NMS drops the weaker box. By default it is the checkpoint's.
    """

    def __init__(
        self,
        checkpoint: str | Path,
        *,
        device: str | torch.device | None = None,
        ops: str | dict[str, Any] = "fused",
        tuned: bool = False,
        trusted_targets: Sequence[str] = (),
        score_threshold: float | None = None,
        nms_threshold: float | None = None,
    ) -> None:
        if isinstance(ops, dict):
            self.ops = parse(Ops, ops, "ops.")
        else:
            require(ops in ("fused", "tensorized"), f"ops must be fused or tensorized, not {ops}")
            self.ops = Ops() if ops == "fused" else TENSORIZED
        thresholds = parse(Thresholds, {"score_threshold": score_threshold, "nms_threshold": nms_threshold})
        self.device, stored = choose_device(device), read_checkpoint(checkpoint)
        self.settings, self.classes = stored.data, parse_classes(stored.data.classes)
        self.model = stored.model(trusted_targets, thresholds).to(self.device).eval()
        self.settings.check_for(self.model.sensors, self.model.frame)
        if tuned:
            check_tuned(self.model, self.device, self.ops)
        self._tuned = Tuned(self.model, self.ops) if tuned else None

    def __call__(self, cameras: Sequence[Camera] | None = None, *, points: ArrayLike | None = None) -> Result:
        """`points` is (P, 5): x, y, z, intensity from 0 to 255, and seconds of age; or the first four."""
        return self.run(*self.prepare(cameras, points))

    def stream(self) -> Stream:
        """For successive frames: boxes get identities, and a temporal model its memory."""
        return Stream(self)

    def prepare(self, cameras: Sequence[Camera] | None, points: ArrayLike | None) -> tuple[Frame, np.ndarray]:
        """Internal: the model's input without a batch axis, and `Result.ego_from_grid`."""
        frame, sensors, cameras, ego_from_grid = Frame(), self.model.sensors, cameras or [], np.eye(4)
        if "cameras" in sensors or self.model.frame == "camera":
            require(
                cameras and all(isinstance(each, Camera) for each in cameras),
                "this is a camera model, so it needs a list of cameras",
            )
            check_count(len(cameras))
            check_total([camera.image.size for camera in cameras])
        if self.model.frame == "camera":
            ego_from_grid = cameras[0].ego_from_camera @ CAMERA_FROM_GRID
        grid_from_ego = np.linalg.inv(ego_from_grid)
        if "cameras" in sensors:
            shots = [
                Shot(partial(nullcontext, c.image), c.intrinsic, c.ego_from_camera, c.lens) for c in cameras
            ]
            frame = frame._replace(cameras=CameraReader(self.settings).prepare(shots, grid_from_ego))
        if "lidar" in sensors:
            require(points is not None, "this is a LiDAR model, so it needs points")
            cloud = Cloud(_cloud(points), np.eye(4))
            frame = frame._replace(lidar=LidarReader(self.settings).prepare(cloud, grid_from_ego))
        return frame, ego_from_grid

    def batched(self, frame: Frame) -> Frame:
        """Internal: a batch of this one frame, on the model's device."""
        return map_tensors(lambda tensor: tensor[None].to(self.device), frame)

    def run(self, frame: Frame, ego_from_grid: np.ndarray) -> Result:
        """Internal: takes what `prepare` gives."""
        return Result.of(self.predict(frame), self.classes, self.model.grid, ego_from_grid)

    @torch.inference_mode()
    def predict(self, frame: Frame) -> Prediction:
        """Internal: the model's output for a batch of this one frame."""
        frame = self.batched(frame)
        return self._tuned(frame) if self._tuned else self.model(frame, self.ops)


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
    cloud = np.pad(cloud.astype(np.float32), [(0, 0), (0, 5 - cloud.shape[1])])
    check_ranges(cloud)
    return cloud
