"""A stream runs a predictor on successive frames, with a tracker and a temporal model's memory."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from flashbev_det.core.batch import Frame, Memory, map_tensors, motion_between
from flashbev_det.core.errors import require
from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.core.result import Box, Result
from flashbev_det.evaluation.tracking.tracker import Tracker
from flashbev_det.inference.inputs import Camera, RadarInput

if TYPE_CHECKING:
    from flashbev_det.inference.predictor import Predictor

log = logging.getLogger(__name__)

_MAX_SECONDS = 1e11  # Today's Unix time is under this in seconds, and over it in any smaller unit.


class Stream:
    """A stream is called like its `Predictor`, with one rig's frames in order.

    Each box then has a `track`, and a temporal model remembers the frames before. Streams share nothing but
    the model. A stream starts afresh after a gap in time, and when time runs backwards. Even then it never
    reuses an identity.
    """

    def __init__(self, predictor: "Predictor", stationary: bool) -> None:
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
        result = Result.of(prediction, predictor.classes, predictor.model.grid, ego_from_grid)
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
