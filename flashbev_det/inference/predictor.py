"""A predictor holds a checkpoint's model with its preprocessing, and turns recordings into results."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike

from flashbev_det.checkpoints.files import read_checkpoint
from flashbev_det.core.batch import Frame, Prediction, map_tensors
from flashbev_det.core.classes import parse_classes
from flashbev_det.core.device import choose_device
from flashbev_det.core.errors import require
from flashbev_det.core.geometry.frames import CAMERA_FROM_GRID
from flashbev_det.core.result import Result
from flashbev_det.data.readers import READERS, CameraImage, RadarSweeps
from flashbev_det.data.sensors.lidar import Cloud
from flashbev_det.data.sensors.plausibility import check_count, check_ranges
from flashbev_det.inference.inputs import (
    Camera,
    RadarInput,
    as_sweeps,
    check_total,
    require_ground_velocities,
)
from flashbev_det.inference.stream import Stream
from flashbev_det.inference.tuned.graphs import TunedRunner, check_tuned
from flashbev_det.parts.runner import Predict, Runner
from flashbev_det.settings.ops import TENSORIZED, Ops, tuned_mode
from flashbev_det.settings.schema import parse
from flashbev_det.settings.verbs import Thresholds

log = logging.getLogger(__name__)

_MAX_POINTS = 2**24
_ARGUMENTS = {"cameras": "cameras", "lidar": "points", "radar": "radar"}  # By the fields of `Frame`.


class Predictor:
    """A predictor takes the cameras, points or radar that its model reads. Bad input raises `UserError`.

    Args:
        checkpoint: A file from `flashbev train` or `flashbev convert`.
        device: By default a GPU, if there is one.
        ops: "fused", "tensorized", or single switches such as `{"nms": "tensorized"}`.
        tuned: Whether a frame runs as one CUDA graph in bfloat16. With True, a camera model is compiled too,
            which takes about a minute the first time. "graph" leaves that out, and starts in seconds.
        trusted_targets: Your own classes that the checkpoint may name.
        score_threshold: What a box's score must exceed. By default it is the checkpoint's.
        nms_threshold: The IoU above which NMS drops the weaker box. By default it is the checkpoint's.
        peak_window: The cells across within which only a class's best one counts; likewise.
        min_distance: By class, the metres that two boxes must be apart; likewise.
    """

    def __init__(
        self,
        checkpoint: str | Path,
        *,
        device: str | torch.device | None = None,
        ops: str | dict[str, str | bool] = "fused",
        tuned: bool | str = False,
        trusted_targets: Sequence[str] = (),
        score_threshold: float | None = None,
        nms_threshold: float | None = None,
        peak_window: int | None = None,
        min_distance: dict[str, float] | None = None,
    ) -> None:
        if isinstance(ops, dict):
            self.ops = parse(Ops, ops, "ops.")
        else:
            require(ops in ("fused", "tensorized"), f"ops must be fused or tensorized, not {ops}")
            self.ops = Ops() if ops == "fused" else TENSORIZED
        given = {"score_threshold": score_threshold, "nms_threshold": nms_threshold}
        thresholds = parse(Thresholds, {**given, "peak_window": peak_window, "min_distance": min_distance})
        self.device = choose_device(device)
        stored = read_checkpoint(checkpoint)
        self.settings = stored.data
        self.classes = parse_classes(stored.data.classes)
        self.model = stored.model(trusted_targets, thresholds).to(self.device).eval()
        self.settings.check_for(self.model.sensors, self.model.frame)
        runner = Runner(self.model, self.ops)
        if tuned := tuned_mode(tuned):
            check_tuned(self.model, self.device, self.ops)
        self._runner: Predict = TunedRunner(runner, tuned) if tuned else runner
        self._missed: set[str] = set()

    def __call__(
        self,
        cameras: Sequence[Camera] | None = None,
        *,
        points: ArrayLike | None = None,
        radar: RadarInput | None = None,
    ) -> Result:
        """Predict one frame.

        A model of several sensors takes them all in the ego frame, and does without those that are None.

        Args:
            points: (P, 5): x, y, z, intensity from 0 to 255, and seconds of age; or the first four.
            radar: One `Radar` for each sweep; or one array like a `Radar`'s, but in the ego frame, whose
                rows may end in an age.
        """
        return self.run(*self.prepare(cameras, points, radar))

    def stream(self, *, stationary: bool = False) -> Stream:
        """Start a stream of successive frames: boxes get identities, and a temporal model its memory.

        Args:
            stationary: Whether the rig is fixed in place, so that its frames need no poses.
        """
        return Stream(self, stationary)

    def prepare(
        self, cameras: Sequence[Camera] | None, points: ArrayLike | None, radar: RadarInput | None = None
    ) -> tuple[Frame, np.ndarray]:
        """Internal: return the model's input without a batch axis, and `Result.ego_from_grid`."""
        sensors = self.model.sensors
        cameras = cameras or []
        recordings: dict[str, list[CameraImage] | Cloud | RadarSweeps] = {}
        if (cameras and "cameras" in sensors) or sensors == ("cameras",) or self.model.frame == "camera":
            require(
                cameras and all(isinstance(each, Camera) for each in cameras),
                "this is a camera model, so it needs a list of cameras",
            )
            check_count(len(cameras))
            check_total([camera.image.size for camera in cameras])
            recordings["cameras"] = [
                CameraImage(partial(nullcontext, c.image), c.intrinsic, c.ego_from_camera, c.lens)
                for c in cameras
            ]
        if "lidar" in sensors and points is not None:
            recordings["lidar"] = Cloud(_cloud(points), np.eye(4))
        if "radar" in sensors and radar is not None and (sweeps := as_sweeps(radar)):
            if self.settings.radar_span is None:  # With it, the sweeps themselves tell the radar's motion.
                require_ground_velocities(radar)
            recordings["radar"] = RadarSweeps(sweeps, np.eye(4))
        self._check_missing([sensor for sensor in sensors if sensor not in recordings])

        ego_from_grid = np.eye(4)
        if self.model.frame == "camera":
            ego_from_grid = cameras[0].ego_from_camera @ CAMERA_FROM_GRID
        readers = {sensor: READERS[sensor](self.settings) for sensor in sensors}
        fields = {
            sensor: reader.prepare(recordings[sensor], np.linalg.inv(ego_from_grid))
            if sensor in recordings
            else reader.nothing()
            for sensor, reader in readers.items()
        }
        return Frame(**fields), ego_from_grid

    def _check_missing(self, missing: list[str]) -> None:
        """Refuse a frame without any sensor. Mention each missing one once, since it may be a slip."""
        names = [_ARGUMENTS[sensor] for sensor in missing]
        kind = "this is a LiDAR model, so it" if missing == ["lidar"] else "this model"
        require(len(missing) < len(self.model.sensors), f"{kind} needs {' or '.join(names)}")
        for sensor, name in zip(missing, names, strict=True):
            if sensor not in self._missed:
                self._missed.add(sensor)
                is_ready = self.settings.augment and self.settings.augmentation.dropout(sensor)
                doubt = "" if is_ready else ", though it was not trained to"
                log.warning("A frame has no %s, so the model does without%s.", name, doubt)

    def batched(self, frame: Frame) -> Frame:
        """Internal: return a batch of this one frame, on the model's device."""
        return map_tensors(lambda tensor: tensor[None].to(self.device), frame)

    def run(self, frame: Frame, ego_from_grid: np.ndarray) -> Result:
        """Internal: predict a frame that `prepare` gave."""
        return Result.of(self.predict(frame), self.classes, self.model.grid, ego_from_grid)

    @torch.inference_mode()
    def predict(self, frame: Frame) -> Prediction:
        """Internal: return the model's output for a batch of this one frame."""
        return self._runner(self.batched(frame))


def _cloud(points: ArrayLike) -> np.ndarray:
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
