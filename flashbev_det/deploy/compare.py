"""How far two runs of one model are apart."""

from dataclasses import dataclass

import torch

from flashbev_det.geometry.batch import Prediction

_SAME_PLACE = 0.05  # Metres.


@dataclass(frozen=True)
class Difference:
    """A score within rounding of a threshold, or of another score, can leave a box without a twin."""

    largest: float = 0.0  # Of any vehicle logit, and of any number of two boxes that are twins.
    boxes: int = 0  # Of both runs together.
    unmatched: int = 0

    def __or__(self, other: "Difference") -> "Difference":
        return Difference(
            max(self.largest, other.largest), self.boxes + other.boxes, self.unmatched + other.unmatched
        )


def compare(a: Prediction, b: Prediction) -> Difference:
    """Twins are boxes of one class in one place. NaN counts as infinitely far."""
    total = Difference()
    if a.vehicle_logits is not None and b.vehicle_logits is not None:
        total |= Difference((a.vehicle_logits - b.vehicle_logits).abs().nan_to_num(torch.inf).max().item())
    if a.detections is None or b.detections is None:
        return total
    for sample in range(len(a.detections.boxes)):
        first, second = [
            torch.cat([d.boxes[sample], d.scores[sample, :, None], d.classes[sample, :, None]], dim=1)[
                d.classes[sample] >= 0
            ]
            for d in (a.detections, b.detections)
        ]
        gaps = (first[:, None] - second).abs().nan_to_num(torch.inf)
        gaps[..., 6] = gaps[..., 6].minimum(2 * torch.pi - gaps[..., 6]).abs()  # Yaws of pi and -pi are one.
        twins = gaps[..., [0, 1, -1]].amax(-1) < _SAME_PLACE
        unmatched = int((~twins.any(0)).sum() + (~twins.any(1)).sum())
        largest = (
            gaps.amax(-1).where(twins, torch.inf).amin(1)[twins.any(1)].max().item() if twins.any() else 0.0
        )
        total |= Difference(largest, len(first) + len(second), unmatched)
    return total
