"""A predictor holds a checkpoint's model with its preprocessing, and turns recordings into results.

Its stream runs it on successive frames, with a tracker and a temporal model's memory.
"""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike

from flashbev_det.checkpoints.files import read_checkpoint
from flashbev_det.core.batch import Frame, Memory, Prediction, map_tensors, motion_between
from flashbev_det.core.classes import parse_classes
from flashbev_det.core.device import choose_device
from flashbev_det.core.errors import require
from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.core.geometry.frames import CAMERA_FROM_GRID
from flashbev_det.core.result import Box, Result
from flashbev_det.data.readers import READERS, CameraImage, RadarSweeps
from flashbev_det.data.sensors.lidar import Cloud
from flashbev_det.data.sensors.plausibility import check_count, check_ranges
from flashbev_det.evaluation.tracking.tracker import Tracker
from flashbev_det.inference.inputs import (
    Camera,
    RadarInput,
    as_sweeps,
    check_total,
    require_ground_velocities,
)
from flashbev_det.inference.tuned.graphs import TunedRunner, check_tuned
from flashbev_det.parts.mirroring import MirroredRunner
from flashbev_det.parts.runner import Predict, Runner, result_of
from flashbev_det.settings.ops import TENSORIZED, Ops, tuned_mode
from flashbev_det.settings.schema import parse
from flashbev_det.settings.verbs import Thresholds

log = logging.getLogger(__name__)

_MAX_POINTS = 2**24
_MAX_SECONDS = 1e11  # Today's Unix time is under this in seconds, and over it in any smaller unit.
_ARGUMENTS = {"cameras": "cameras", "lidar": "points", "radar": "radar"}  # By the fields of `Frame`.


class Predictor:
    """A predictor takes the cameras, points or radar that its model reads. Bad input raises `UserError`.

    Args:
        checkpoint: A file from `flashbev train` or `flashbev convert`.
        device: By default a GPU, if there is one.
        ops: "fused", "tensorized", or single switches such as `{"nms": "tensorized"}`.
        tuned: Whether a frame runs as one CUDA graph in bfloat16. With True, a camera model is compiled too,
            which takes about a minute the first time. "graph" leaves that out, and starts in seconds.
        tta: Whether each frame also runs mirrored, and the predictions are merged.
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
        tta: bool = False,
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
        require(isinstance(tta, bool), f"tta must be True or False, not {tta!r}")
        if tta:
            self._runner = MirroredRunner(self._runner, self.model, self.ops, self.settings, together=True)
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

    def stream(self, *, stationary: bool = False) -> "Stream":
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
                was_dropped = self.settings.augment and self.settings.augmentation.dropout(sensor)
                is_ready = was_dropped or sensor in self.model.also_without
                doubt = "" if is_ready else ", though it was not trained to"
                log.warning("A frame has no %s, so the model does without%s.", name, doubt)

    def batched(self, frame: Frame) -> Frame:
        """Internal: return a batch of this one frame, on the model's device."""
        return map_tensors(lambda tensor: tensor[None].to(self.device), frame)

    def run(self, frame: Frame, ego_from_grid: np.ndarray) -> Result:
        """Internal: predict a frame that `prepare` gave."""
        return result_of(self.model, self.predict(frame), self.classes, ego_from_grid)

    @torch.inference_mode()
    def predict(self, frame: Frame) -> Prediction:
        """Internal: return the model's output for a batch of this one frame."""
        return self._runner(self.batched(frame))

    @torch.inference_mode()
    def heat_map(self, frame: Frame) -> torch.Tensor | None:
        """Internal: return the model's heat map for a batch of this one frame."""
        if isinstance(self._runner, MirroredRunner):
            return self._runner.heat_map(self.batched(frame))
        return self.model.heat_map(self.batched(frame), self.ops)


class Stream:
    """A stream is called like its `Predictor`, with one rig's frames in order.

    Each box then has a `track`, and a temporal model remembers the frames before. Streams share nothing but
    the model. A stream starts afresh after a gap in time, and when time runs backwards. Even then it never
    reuses an identity.
    """

    def __init__(self, predictor: Predictor, stationary: bool) -> None:
        self._predictor = predictor
        self._stationary = stationary
        self._tracker = Tracker()
        self._restarts = 0  # How many frames in a row have started afresh.
        self._previous: _Previous | None = None

    def __call__(
        self,
        cameras: Sequence[Camera] | None = None,
        *,
        points: ArrayLike | None = None,
        radar: RadarInput | None = None,
        pose: ArrayLike | None = None,
        timestamp: float | None = None,
    ) -> Result:
        """Predict the next frame, in its own ego frame. A call that is refused leaves the stream as it was.

        Args:
            pose: (4, 4) from the ego frame to any frame that is fixed to the ground and has z up, in metres.
                It is needed unless the stream is `stationary`.
            timestamp: Seconds, on any clock. It is needed.
        """
        model = self._predictor.model
        if model.box_head is None and not model.temporal:  # Then no frame depends on another.
            return self._predictor(cameras, points=points, radar=radar)
        require(
            pose is not None or self._stationary,
            "a stream follows objects over the ground, so give each frame its pose=. "
            "If the rig is fixed in place, say so with stream(stationary=True)",
        )
        require(pose is None or not self._stationary, "a stream with stationary=True takes no pose=")
        require(
            timestamp is not None,
            "a stream needs the time between frames, so give each its timestamp=, in seconds",
        )
        global_from_ego = np.eye(4) if pose is None else _pose(pose)
        seconds = _seconds(timestamp)
        return self.run(*self._predictor.prepare(cameras, points, radar), global_from_ego, seconds)

    def run(
        self, frame: Frame, ego_from_grid: np.ndarray, global_from_ego: np.ndarray, seconds: float
    ) -> Result:
        """Internal: predict and track a frame that `Predictor.prepare` gave."""
        predictor = self._predictor
        prediction = predictor.predict(self.continued(frame, ego_from_grid, global_from_ego, seconds))
        result = result_of(predictor.model, prediction, predictor.classes, ego_from_grid)
        boxes = self._tracked(result.boxes, global_from_ego, self._continue_tracks(seconds))
        memory = map_tensors(lambda each: each[0], prediction.memory)
        self._previous = _Previous(seconds, global_from_ego @ ego_from_grid, memory)
        return replace(result, boxes=boxes)

    def continued(
        self, frame: Frame, ego_from_grid: np.ndarray, global_from_ego: np.ndarray, seconds: float
    ) -> Frame:
        """Internal: return what `run` would give the model, which is `frame` with any motion and memory."""
        previous = self._previous
        if previous is None or previous.memory is None:
            return frame
        previous_from_grid = np.linalg.inv(previous.global_from_grid) @ (global_from_ego @ ego_from_grid)
        motion = motion_between(previous_from_grid, seconds - previous.seconds)
        return frame._replace(motion=motion, memory=previous.memory)

    def _continue_tracks(self, seconds: float) -> float:
        """Return the time since the frame before. If no track can bridge it, end them all and return 0."""
        if self._previous and 0 <= (elapsed := seconds - self._previous.seconds) <= self._tracker.max_gap:
            self._restarts = 0
            return elapsed
        self._tracker.reset()
        self._restarts += 1
        if self._restarts == 3:
            log.warning(
                "Three frames in a row have started afresh. Are the timestamps in seconds, and rising?"
            )
        return 0.0

    def _tracked(self, boxes: list[Box], global_from_ego: np.ndarray, elapsed: float) -> list[Box]:
        names = self._predictor.classes.names
        flat = np.array([[*box.centre, *box.size, box.yaw, *box.velocity] for box in boxes]).reshape(-1, 9)
        identities, _ = self._tracker.update(
            Cuboids.from_flat(flat).moved(global_from_ego).flat(),
            np.array([names.index(box.name) for box in boxes], dtype=int),
            np.array([box.score for box in boxes]),
            elapsed,
        )
        return [replace(box, track=track) for box, track in zip(boxes, identities.tolist(), strict=True)]


@dataclass(frozen=True)
class _Previous:
    """A stream keeps this of the frame before."""

    seconds: float
    global_from_grid: np.ndarray  # (4, 4)
    memory: Memory | None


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


def _pose(pose: ArrayLike) -> np.ndarray:
    try:
        matrix = np.array(pose, dtype=float)
    except (TypeError, ValueError):
        matrix = np.empty(0)
    require(
        matrix.shape == (4, 4) and np.isfinite(matrix).all(),
        "pose must be 4 rows of 4 finite numbers: the matrix from the ego frame to the world",
    )
    require(
        np.allclose(matrix[3], [0, 0, 0, 1]), "pose must have the last row [0, 0, 0, 1]. Is it transposed?"
    )
    rotation = matrix[:3, :3]
    require(
        np.allclose(rotation.T @ rotation, np.eye(3), atol=0.02) and np.linalg.det(rotation) > 0,
        "pose must only turn and move, but its first three rows and columns are no rotation",
    )
    require(rotation[2, 2] > 0.5, "pose tips the rig over: the ego frame and the world must both have z up")
    return matrix


def _seconds(timestamp: float | None) -> float:
    value = np.asarray(timestamp)
    require(
        value.ndim == 0 and value.dtype.kind in "fiu" and abs(float(value)) < _MAX_SECONDS,
        f"timestamp must be a number of seconds, not {timestamp!r}. Divide nuScenes' microseconds by 1e6",
    )
    return float(value)
