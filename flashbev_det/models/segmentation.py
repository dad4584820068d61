"""These losses are of maps and of voxels. They take logits, and are computed in float32."""

import torch
import torch.nn.functional as F
from torch import Tensor


def layer_losses(logits: Tensor, masks: Tensor, dice_weight: float) -> Tensor:
    """Compute a focal loss (K,) for each of the masks (B, K, X, Y), as in BEVFusion, and add Dice's."""
    logits = logits.float()
    truth = masks.float()
    chances = logits.sigmoid()
    errors = F.binary_cross_entropy_with_logits(logits, truth, reduction="none")
    losses = ((chances - truth).square() * errors).mean((0, 2, 3))
    if dice_weight:
        both, found, labelled = [each.sum((0, 2, 3)) for each in (chances * truth, chances, truth)]
        losses = losses + dice_weight * _dice(both, found, labelled)
    return losses


def voxel_loss(
    logits: Tensor, classes: Tensor, counted: Tensor, balance: float, dice_weight: float
) -> Tensor:
    """Average the cross-entropy of logits (..., K) over the `counted` voxels, and add the mean Dice loss.

    A voxel weighs as much as its class's count in the batch to the power of `-balance`.
    """
    counted = counted.flatten()
    classes = classes.flatten().long().where(counted, 0)
    logs = logits.flatten(0, -2).log_softmax(1, dtype=torch.float32)
    own = logs.gather(1, classes[:, None])[:, 0]
    is_of = (classes[:, None] == torch.arange(logs.shape[1], device=logs.device)) & counted[:, None]
    labelled = is_of.sum(0)
    weights = labelled.clamp(min=1).float().pow(-balance)[classes] * counted
    loss = -(weights * own).sum() / weights.sum().clamp(min=1)
    if dice_weight:
        chances = logs.exp() * counted[:, None]
        terms = _dice(chances.where(is_of, 0.0).sum(0), chances.sum(0), labelled)
        loss = loss + dice_weight * terms.sum() / (labelled > 0).sum().clamp(min=1)
    return loss


def _dice(both: Tensor, found: Tensor, labelled: Tensor) -> Tensor:
    """Compute each class's Dice loss, by which a rare class counts like a common one, or 0 if absent."""
    return (1 - 2 * both / (found + labelled).clamp(min=1)).where(labelled > 0, 0.0)
