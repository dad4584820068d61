"""A result is one frame's prediction as plain Python and NumPy values, in the caller's frame."""

from dataclasses import dataclass, field

import numpy as np

from flashbev_det.core.batch import Prediction, as_array
from flashbev_det.core.classes import Classes
from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_ops import BEVGrid


@dataclass(frozen=True)
class Box:
    name: str  # Its class.
    score: float
    centre: tuple[float, float, float]  # Metres.
    size: tuple[float, float, float]  # Length, width and height.
    yaw: float  # Radians, anticlockwise from +x.
    velocity: tuple[float, float]  # Metres a second over the ground.
    track: int | None = None  # Its object's identity within a stream.


@dataclass(frozen=True)
class Result:
    """A result lies in the frame that the cameras' poses, or the points, were given in."""

    boxes: list[Box]  # Best first.
    vehicle: np.ndarray | None  # The same as `masks["vehicle"]`, if the model has that mask.
    grid: BEVGrid
    ego_from_grid: np.ndarray  # (4, 4): the identity, unless the grid follows the first camera.
    masks: dict[str, np.ndarray] = field(default_factory=dict)  # By class: (X, Y) probabilities on `grid`.
    outputs: dict[str, np.ndarray] = field(default_factory=dict)  # What your own tasks predict.

    @staticmethod
    def of(prediction: Prediction, classes: Classes, grid: BEVGrid, ego_from_grid: np.ndarray) -> "Result":
        """Convert the first sample of a model's output."""
        boxes = []
        if prediction.detections is not None:
            flat, scores, labels = [each[0].cpu().numpy() for each in prediction.detections]
            order = np.argsort(-scores, kind="stable")[: (labels >= 0).sum()]
            rows = Cuboids.from_flat(flat[order].astype(float)).moved(ego_from_grid).flat().tolist()
            boxes = [
                Box(classes.names[label], score, tuple(row[:3]), tuple(row[3:6]), row[6], tuple(row[7:]))
                for row, score, label in zip(rows, scores[order].tolist(), labels[order], strict=True)
            ]
        masks = {name: logits[0].float().sigmoid().cpu().numpy() for name, logits in prediction.masks.items()}
        outputs = {name: as_array(values[0]) for name, values in prediction.outputs.items()}
        return Result(boxes, masks.get("vehicle"), grid, ego_from_grid, masks, outputs)
