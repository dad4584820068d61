"""A predictor over successive frames."""

import logging
from collections.abc import Sequence
from dataclasses import replace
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

_USUAL_INTERVAL = 0.5  # Seconds between nuScenes' keyframes.
_MAX_SECONDS = 1e11  # Today's Unix time is under this in seconds, and over it in any smaller unit.


class Stream:
    """Call it like its `Predictor`, with one rig's frames in order. Each box then has a `track`, and a
    temporal model remembers the frames before. Streams share nothing but the model.

    It starts afresh after a gap in time, when time runs backwards, and when `pose` or `timestamp` comes or
    goes. Even then it never reuses an identity.
    """

    def __init__(self, predictor: "Predictor", stationary: bool) -> None:
        self._predictor = predictor
        self._stationary = stationary
        self._tracker = Tracker()
        self._timestamp: float | None = None
        self._had_pose, self._restarts = False, 0
        self._memory: Memory | None = None
        self._global_from_grid = np.eye(4)

    def __call__(
        self,
        cameras: Sequence[Camera] | None = None,
        *,
        points: ArrayLike | None = None,
        radar: RadarInput | None = None,
        pose: ArrayLike | None = None,
        timestamp: float | None = None,
    ) -> Result:
        """The result is in this frame's ego frame. A call that is refused leaves the stream as it was.

        Args:
            pose: (4, 4) from the ego frame to any frame that is fixed to the ground and has z up, in metres.
                A temporal model needs it, unless the stream is `stationary`.
            timestamp: Seconds, on any clock. A temporal model needs it. Without it, any other model's
                boxes are tracked as if frames were half a second apart.
        """
        if self._predictor.model.temporal:
            require(
                pose is not None or self._stationary,
                "a temporal model moves its memory with the rig, so give each frame its pose=. "
                "If the rig is fixed in place, say so with stream(stationary=True)",
            )
            require(
                timestamp is not None,
                "a temporal model needs the time between frames, so give each its timestamp=, in seconds",
            )
        checked = None if pose is None else _pose(pose), None if timestamp is None else _seconds(timestamp)
        return self.run(*self._predictor.prepare(cameras, points, radar), *checked)

    def run(
        self, frame: Frame, ego_from_grid: np.ndarray, pose: np.ndarray | None, timestamp: float | None
    ) -> Result:
        """Internal: takes what `Predictor.prepare` gives, `global_from_ego`, and seconds."""
        predictor, elapsed = self._predictor, self._elapsed(pose, timestamp)
        prediction = predictor.predict(self.continued(frame, ego_from_grid, pose, timestamp))
        result = Result.of(prediction, predictor.classes, predictor.model.grid, ego_from_grid)
        self._memory = map_tensors(lambda each: each[0], prediction.memory)
        self._global_from_grid = ego_from_grid if pose is None else pose @ ego_from_grid
        self._timestamp, self._had_pose = timestamp, pose is not None
        return replace(result, boxes=self._tracked(result.boxes, pose, elapsed))

    def continued(
        self, frame: Frame, ego_from_grid: np.ndarray, pose: np.ndarray | None, timestamp: float | None
    ) -> Frame:
        """Internal: what `run` would give the model, which is `frame` with any motion and memory."""
        elapsed = self._elapsed(pose, timestamp)
        if self._memory is None or elapsed is None:
            return frame
        global_from_grid = ego_from_grid if pose is None else pose @ ego_from_grid
        motion = motion_between(np.linalg.inv(self._global_from_grid) @ global_from_grid, elapsed)
        return frame._replace(motion=motion, memory=self._memory)

    def _tracked(self, boxes: list[Box], pose: np.ndarray | None, elapsed: float | None) -> list[Box]:
        if elapsed is not None and not 0 <= elapsed <= self._tracker.max_gap:
            elapsed = None
        self._restarts = self._restarts + 1 if elapsed is None else 0
        if self._restarts == 3:
            log.warning(
                "Three frames in a row have started afresh. Are the timestamps in seconds, and rising?"
            )
        if elapsed is None:
            self._tracker.reset()

        names = self._predictor.classes.names
        flat = np.array([[*box.centre, *box.size, box.yaw, *box.velocity] for box in boxes]).reshape(-1, 9)
        identities, _ = self._tracker.update(
            flat if pose is None else Cuboids.from_flat(flat).moved(pose).flat(),
            np.array([names.index(box.name) for box in boxes], dtype=int),
            np.array([box.score for box in boxes]),
            elapsed or 0.0,
        )
        return [replace(box, track=track) for box, track in zip(boxes, identities.tolist(), strict=True)]

    def _elapsed(self, pose: np.ndarray | None, timestamp: float | None) -> float | None:
        """Seconds since the frame before, or None if the two cannot be related."""
        if (pose is not None) != self._had_pose or (timestamp is None) != (self._timestamp is None):
            return None
        if timestamp is None or self._timestamp is None:
            return _USUAL_INTERVAL
        return timestamp - self._timestamp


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


def _seconds(timestamp: float) -> float:
    value = np.asarray(timestamp)
    require(
        value.ndim == 0 and value.dtype.kind in "fiu" and abs(float(value)) < _MAX_SECONDS,
        f"timestamp must be a number of seconds, not {timestamp!r}. Divide nuScenes' microseconds by 1e6",
    )
    return float(value)
