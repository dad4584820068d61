"""Two predictions of the same frames are compared, to tell how far a faster form of a model moves them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from flashbev_det.core.batch import Detections, Prediction

_SAME_BOX = 0.05  # Two boxes of one class match if their centres are within this many metres.


@dataclass(frozen=True)
class Deviation:
    """A score within rounding of a threshold, or of another score, can leave a box without a match."""

    largest: float = 0.0  # Over all masks and other outputs, and over all numbers of matching boxes.
    boxes: int = 0  # Of both runs together.
    unmatched: int = 0

    def __or__(self, other: "Deviation") -> "Deviation":
        return Deviation(
            max(self.largest, other.largest), self.boxes + other.boxes, self.unmatched + other.unmatched
        )


def errors(a: Prediction, b: Prediction) -> list[Tensor]:
    """Return the difference of each mask's logits, of each other output, and of any memory."""
    pairs = [(a.masks, b.masks), (a.outputs, b.outputs)]
    if a.memory and b.memory:
        pairs.append((a.memory._asdict(), b.memory._asdict()))
    return [first[name].float() - second[name].float() for first, second in pairs for name in second]


def compare(a: Prediction, b: Prediction) -> Deviation:
    """Match the boxes of the two predictions, and measure all differences. NaN counts as infinitely far."""
    total = Deviation()
    for error in errors(a, b):
        total |= Deviation(error.abs().nan_to_num(torch.inf).max().item())
    if a.detections is None or b.detections is None:
        return total
    for sample in range(len(a.detections.boxes)):
        first = _rows(a.detections, sample)
        second = _rows(b.detections, sample)
        gaps = (first[:, None] - second).abs().nan_to_num(torch.inf)
        gaps[..., 6] = gaps[..., 6].minimum(2 * torch.pi - gaps[..., 6]).abs()  # Yaws of pi and -pi are one.
        matches = gaps[..., [0, 1, -1]].amax(-1) < _SAME_BOX
        unmatched = int((~matches.any(0)).sum() + (~matches.any(1)).sum())
        apart = gaps.amax(-1).where(matches, torch.inf)[matches.any(1)]
        largest = apart.amin(1).max().item() if len(apart) else 0.0
        total |= Deviation(largest, len(first) + len(second), unmatched)
    return total


def _rows(detections: Detections, sample: int) -> Tensor:
    """Return one sample's boxes (K, 11), each followed by its score and class, without the unused slots."""
    boxes, scores, classes = (field[sample] for field in detections)
    return torch.cat([boxes, scores[:, None], classes[:, None]], dim=1)[classes >= 0]
