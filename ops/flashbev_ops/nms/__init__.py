"""These ops overlap and suppress rotated boxes in the ground plane."""

import torch
from torch import Tensor

from flashbev_ops.backend import HAS_TRITON, Backend, as_share, uses_kernels
from flashbev_ops.nms import tensorized

if HAS_TRITON:
    from flashbev_ops.nms import fused

MAX_BOXES = 32_768  # The pairwise overlap bit mask of this many boxes takes 128 MiB.


def rotated_iou(a: Tensor, b: Tensor, backend: Backend = "fused") -> Tensor:
    """Intersection over union of every pair of boxes, by exact clipping in float32.

    Args:
        a: (M, 5) of x, y, length, width, yaw. Length lies along the yaw, anticlockwise from +x.
        b: (K, 5), likewise.
        backend: "fused", or "tensorized" for the plain PyTorch form.

    Returns:
        (M, K) float32 in [0, 1], without a gradient. An empty, negative or non-finite box overlaps nothing.
    """
    _check_boxes("a", a)
    _check_boxes("b", b)
    if a.device != b.device:
        raise ValueError(f"a is on {a.device} but b is on {b.device}")
    form = fused if uses_kernels(backend, a.device) else tensorized
    return form.pairwise_iou(*_in_float32(a, b))


def rotated_nms(boxes: Tensor, scores: Tensor, threshold: float, backend: Backend = "fused") -> Tensor:
    """Greedy NMS: in order of score, each kept box removes those whose IoU with it exceeds `threshold`.

    Args:
        boxes: (M, 5), as for `rotated_iou`.
        scores: (M,). Ties go to the lower index; a box whose score is NaN is dropped.
        threshold: From 0 to 1.
        backend: "fused", or "tensorized" for the plain PyTorch form.

    Returns:
        The kept boxes' indices, int64, best first.
    """
    _check_boxes("boxes", boxes)
    if not isinstance(scores, Tensor):
        raise TypeError(f"scores must be a tensor, not {type(scores).__name__}")
    if scores.shape != boxes.shape[:1]:
        raise ValueError(f"scores must be ({len(boxes)},), one for each box, not {tuple(scores.shape)}")
    if scores.device != boxes.device:
        raise ValueError(f"scores is on {scores.device} but boxes is on {boxes.device}")
    threshold = as_share("threshold", threshold)
    form = fused if uses_kernels(backend, boxes.device) else tensorized
    scores, order = scores.sort(descending=True, stable=True)
    ranked = _in_float32(boxes)[0][order]
    kept = form.suppress(ranked[None], ~scores.isnan()[None], threshold, len(boxes))[0]
    return order[kept[kept >= 0]]


def keep_best(
    boxes: Tensor,
    valid: Tensor,
    scores: Tensor,
    labels: Tensor,
    threshold: float,
    limit: int,
    backend: Backend,
) -> tuple[Tensor, Tensor, Tensor]:
    """Run greedy NMS within each of a sample's G groups of detections, with static shapes.

    Args:
        boxes: (B, G, K, 9) float32 of x, y, z, length, width, height, yaw, vx, vy, best first.
        valid: (B, G, K) bool. Boxes that are not valid are ignored.
        scores: (B, G, K).
        labels: (B, G, K).
        threshold: The IoU above which the later box of a pair is removed.
        limit: The most boxes to keep in a group.

    Returns:
        The kept boxes (B, G * limit, 9), scores and labels. Each group is in order, padded with 0, 0 and -1.
    """
    form = fused if uses_kernels(backend, boxes.device) else tensorized
    return form.keep_best(boxes, valid, scores, labels, threshold, limit)


def _in_float32(*sets: Tensor) -> list[Tensor]:
    """Convert the boxes to float32.

    Boxes in float64 are first centred on their median, because float32 would round map coordinates by half a
    metre.
    """
    if any(boxes.dtype == torch.float64 for boxes in sets):
        joined = torch.cat(sets)
        origin = joined.new_zeros(5)
        for axis in (0, 1):
            origin[axis] = joined[:, axis].nanmedian().nan_to_num(0, 0, 0)
        sets = tuple(boxes - origin for boxes in sets)
    return [boxes.detach().float() for boxes in sets]


def _check_boxes(name: str, boxes: Tensor) -> None:
    if not isinstance(boxes, Tensor) or not boxes.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor")
    if boxes.ndim != 2 or boxes.shape[1] != 5:
        raise ValueError(f"{name} must be (M, 5) of x, y, length, width, yaw, not {tuple(boxes.shape)}")
    if len(boxes) > MAX_BOXES:
        raise ValueError(f"{name} has {len(boxes):,} boxes; the limit is {MAX_BOXES:,}")
