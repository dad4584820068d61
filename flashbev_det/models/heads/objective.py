"""Our own heads learn boxes by their axis and direction, by their overlap, and from several cells.

CenterPoint's objective, which the published models keep, is in `CenterHead.branch_losses`.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from flashbev_det.models.heads.targets import Targets
from flashbev_det.models.losses import check_weights, focal_terms
from flashbev_det.settings.arguments import IouPower, IouWeight
from flashbev_ops import BEVGrid
from flashbev_ops.lowlevel import MAX_LOG_SIZE, Candidates

EXTRA_WIDTHS = (2, 1)  # The branches that follow a box's usual five: its axis, and the logit of its IoU.

_DIRECTION_WEIGHT = 0.5


@dataclass(frozen=True)
class IoUObjective:
    """This objective trains a head for its boxes' overlap, and ranks them by the overlap that it predicts."""

    iou_weight: IouWeight = 2.0
    iou_power: IouPower = 2.0

    def __post_init__(self) -> None:
        check_weights(iou_weight=self.iou_weight, iou_power=self.iou_power)

    def ranked(self, candidates: Candidates, codes: Tensor) -> tuple[Candidates, Tensor]:
        """Blend each candidate's score with its predicted IoU, and sort them and their codes again."""
        scores = (candidates.scores * codes[..., -1].sigmoid() ** self.iou_power).sqrt()
        scores, order = scores.where(candidates.rows >= 0, 0.0).nan_to_num().sort(dim=-1, descending=True)
        rows = candidates.rows.gather(2, order)
        labels = candidates.labels.gather(2, order)
        return Candidates(rows, labels, scores), codes.take_along_dim(order[..., None], 2)

    def losses(
        self,
        logits: Tensor,
        codes: Tensor,
        targets: Targets,
        group_of: Tensor,
        grid: BEVGrid,
        velocity: tuple[float, float],
    ) -> tuple[Tensor, Tensor]:
        """Return the heat-map loss and the box loss.

        Args:
            logits: (B, R, classes) of the heat maps.
            codes: (B, G, M, 13): what each class group predicts in the targets' cells.
            targets: Those of `around_centres`, or plain ones with one cell for each box.
            group_of: (classes,) each class's group.
            velocity: The weight of the velocity's loss, and the error below which it is quadratic.
        """
        used = targets.classes >= 0
        groups = group_of[targets.classes.clamp(min=0)]
        shares = used.float() if targets.shares is None else targets.shares.where(used, 0.0)
        counts = shares.new_zeros(codes.shape[1]).index_add(0, groups.flatten(), shares.flatten())
        # Dividing by a group's own count would give three rare objects the weight of 300 common ones.
        by_group = (counts.clamp(min=1) * counts.sum().clamp(min=1)).rsqrt()
        heat = (focal_terms(logits, targets.heat, targets.labelled).sum((0, 1)) * by_group[group_of]).sum()

        found = codes.take_along_dim(groups[:, None, :, None], 1)[:, 0].float()
        wanted = targets.codes.where(used[..., None], 0.0)
        iou = estimated_iou(found, wanted, grid)
        box = _code_errors(found, wanted, *velocity) + self.iou_weight * (1 - iou)
        rank = F.binary_cross_entropy_with_logits(found[..., -1], iou.detach(), reduction="none")
        return heat, (shares * by_group[groups] * (box + rank)).sum()


def _axis(codes: Tensor) -> Tensor:
    """Return the cosine and sine (..., 2) of twice the yaw, which turning a box around does not change."""
    cos, sin = codes[..., 6], codes[..., 7]
    return torch.stack([cos * cos - sin * sin, 2 * cos * sin], -1)


def _code_errors(found: Tensor, wanted: Tensor, velocity_weight: float, velocity_beta: float) -> Tensor:
    """Compute the L1 loss (B, M) of each box's codes, but a logistic loss for its direction.

    Where front and back look alike, the L1 loss of a heading vector is the same all the way between the two,
    so it teaches not even the axis.
    """
    place = (found[..., :6] - wanted[..., :6]).abs().sum(-1)
    axis = (found[..., 10:12] - _axis(wanted)).abs().sum(-1)
    direction = F.softplus(-(found[..., 6:8] * wanted[..., 6:8]).sum(-1))
    speeds = F.smooth_l1_loss(
        found[..., 8:10], wanted[..., 8:10].nan_to_num(), reduction="none", beta=velocity_beta
    )
    velocity = speeds.where(~wanted[..., 8:10].isnan(), 0.0).sum(-1)
    return place + axis + _DIRECTION_WEIGHT * direction + velocity_weight * velocity


def estimated_iou(found: Tensor, wanted: Tensor, grid: BEVGrid) -> Tensor:
    """Estimate the 3D IoU (B, M) of two boxes' codes, with a gradient, and far more cheaply than clipping.

    The boxes are overlapped as if they were parallel. The sine of the angle between them then shrinks the
    overlap, down to the square that two crossed boxes share.
    """
    dx, dy, dz = (found[..., :3] - wanted[..., :3]).unbind(-1)
    dx, dy = dx * grid.cell[0], dy * grid.cell[1]
    cos, sin = wanted[..., 6], wanted[..., 7]
    apart = torch.stack([cos * dx + sin * dy, cos * dy - sin * dx, dz], -1).abs()
    own = found[..., 3:6].clamp(-MAX_LOG_SIZE, MAX_LOG_SIZE).exp()
    true = wanted[..., 3:6].exp()
    parallel = _volume(((own + true) / 2 - apart).minimum(own.minimum(true)).clamp(min=0))

    double_cos = (F.normalize(found[..., 10:12], dim=-1, eps=1e-3) * _axis(wanted)).sum(-1)
    sine = ((1 - double_cos) / 2).clamp(min=1e-4).sqrt()
    squareness = (-(wanted[..., 3] - wanted[..., 4]).abs()).exp()
    common = parallel * (1 - sine * (1 - squareness))
    return common / (_volume(own) + _volume(true) - common)


def _volume(sizes: Tensor) -> Tensor:
    """The gradient of `prod` would ask the device whether any size is zero, and wait for the answer."""
    length, width, height = sizes.unbind(-1)
    return length * width * height
