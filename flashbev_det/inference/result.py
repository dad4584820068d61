"""What a prediction gives."""

from dataclasses import dataclass

import numpy as np

from flashbev_det.classes import Classes
from flashbev_det.geometry.batch import Prediction
from flashbev_det.geometry.boxes import Cuboids
from flashbev_ops import BEVGrid


@dataclass(frozen=True)
class Box:
    name: str  # Its class.
    score: float
    centre: tuple[float, float, float]  # Metres.
    size: tuple[float, float, float]  # Length, width and height.
    yaw: float  # Radians, anticlockwise from +x.
    velocity: tuple[float, float]  # Metres a second over the ground.


@dataclass(frozen=True)
class Result:
    """In the frame that the cameras' poses, or the points, were given in."""

    boxes: list[Box]  # Best first.
    vehicle: np.ndarray | None  # (X, Y) probabilities on `grid`; a cell above 0.5 is in the mask.
    grid: BEVGrid
    ego_from_grid: np.ndarray  # (4, 4): the identity, unless the grid follows the first camera.

    @staticmethod
    def of(prediction: Prediction, classes: Classes, grid: BEVGrid, ego_from_grid: np.ndarray) -> "Result":
        """From the first sample of a model's output."""
        boxes, logits = [], prediction.vehicle_logits
        if prediction.detections is not None:
            flat, scores, labels = [field[0].cpu().numpy() for field in prediction.detections]
            order = np.argsort(-scores, kind="stable")[: (labels >= 0).sum()]
            rows = Cuboids.from_flat(flat[order].astype(float)).moved(ego_from_grid).flat().tolist()
            boxes = [
                Box(classes.names[label], score, tuple(row[:3]), tuple(row[3:6]), row[6], tuple(row[7:]))
                for row, score, label in zip(rows, scores[order].tolist(), labels[order], strict=True)
            ]
        vehicle = None if logits is None else logits[0].float().sigmoid().cpu().numpy()
        return Result(boxes, vehicle, grid, ego_from_grid)
