"""These are rotated IoU and greedy NMS in plain PyTorch.

Box a is moved into the frame of box b, where b is the rectangle |x| <= p, |y| <= q. Clamping a's outline to
that rectangle gives a closed curve around exactly the intersection, whose area is the integral of x dy along
the curve (Green's theorem). This needs no vertex lists and has no special case at shared edges.
"""

from collections.abc import Iterator
from itertools import compress

import torch
import torch.nn.functional as F
from torch import Tensor

from flashbev_ops.nms.nearby import Circles, Search

_BLOCK_PAIRS = 1 << 21  # The most pairs of boxes to hold in memory at once.
_BLOCK_CANDIDATES = 1 << 17  # The same on a CPU, where most of these pairs go on to be clipped.


def pairwise_iou(a: Tensor, b: Tensor) -> Tensor:
    """Return the IoU (..., M, K) of every pair of boxes from (..., M, 5) and (..., K, 5)."""
    iou = a.new_zeros(*a.shape[:-1], b.shape[-2])
    step = _block_rows(b)
    for start in range(0, a.shape[-2], step):
        first, second = a[..., start : start + step, None, :], b[..., None, :, :]
        radii = (first[..., 2].hypot(first[..., 3]) + second[..., 2].hypot(second[..., 3])) / 2
        near = (first[..., 0] - second[..., 0]).hypot(first[..., 1] - second[..., 1]) < radii
        pairs = near.nonzero(as_tuple=True)
        first, second = torch.broadcast_tensors(first, second)
        iou[..., start : start + step, :][pairs] = _iou(first[pairs], second[pairs])
    return iou


def suppress(boxes: Tensor, valid: Tensor, threshold: float, limit: int) -> Tensor:
    """Match the fused `suppress`. IoUs are computed on the device, and the greedy loop runs on the host."""
    # A GPU tests every pair in less time than it takes to launch the steps of a search.
    alive = (_survivors_by_search if boxes.is_cpu else _survivors_of_all_pairs)(boxes, valid, threshold)
    kept = [[*compress(range(len(flags)), flags), *[-1] * limit][:limit] for flags in alive]
    return torch.tensor(kept, dtype=torch.int32, device=boxes.device).view(len(boxes), limit)


def _survivors_of_all_pairs(boxes: Tensor, valid: Tensor, threshold: float) -> list[list[bool]]:
    boxes = boxes.masked_fill(~valid[..., None], torch.nan)
    alive = valid.tolist()
    step = _block_rows(boxes)
    for start in range(0, boxes.shape[1], step):
        if start:  # Removed boxes need no more overlaps.
            boxes = boxes.masked_fill(~valid.new_tensor(alive)[..., None], torch.nan)
        overlaps = pairwise_iou(boxes[:, start : start + step], boxes[:, start:]) > threshold
        for own, earlier, later in overlaps.triu(1).nonzero().tolist():
            if alive[own][start + earlier]:
                alive[own][start + later] = False
    return alive


def _survivors_by_search(boxes: Tensor, valid: Tensor, threshold: float) -> list[list[bool]]:
    """Look only at the pairs that are near each other."""
    circles = Circles.around(boxes)
    flat = boxes.flatten(0, 1)
    alive = valid.flatten().clone()

    def overlapping(search: Search) -> Iterator[Tensor]:
        for earlier, later in search.pairs(_BLOCK_CANDIDATES):
            yield torch.stack([earlier, later], 1)[_iou(flat[earlier], flat[later]) > threshold]

    def decide(index: Tensor) -> None:
        """Run NMS among the boxes of the ascending `index`."""
        if len(index) < 2:
            return
        if (search := Search(circles, index, index)).candidates <= _BLOCK_CANDIDATES:
            pairs = torch.cat(list(overlapping(search)))
            removed = set()
            for earlier, later in pairs[pairs[:, 0].argsort()].tolist():
                if earlier not in removed:
                    removed.add(later)
            alive[list(removed)] = False
            return
        # In a crowd most boxes are removed by a few, and the pairs among the removed are never needed.
        better, worse = index.tensor_split(2)
        decide(better)
        better = better[alive[better]]
        for sides in (better, worse), (worse, better):
            for pairs in overlapping(Search(circles, *sides)):
                alive[pairs[:, 1]] = False
        decide(worse[alive[worse]])

    # An empty, negative or non-finite box overlaps nothing, so it stays out of the search.
    is_box = flat.isfinite().all(1) & circles.diameter.isfinite() & (flat[:, 2:4] > 0).all(1)
    decide((alive & is_box).nonzero()[:, 0])
    return alive.view_as(valid).tolist()


def keep_best(
    boxes: Tensor, valid: Tensor, scores: Tensor, labels: Tensor, threshold: float, limit: int
) -> tuple[Tensor, Tensor, Tensor]:
    """See `flashbev_ops.nms.keep_best`."""
    in_a_graph = torch.compiler.is_exporting() or (
        boxes.is_cuda and (torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing())
    )
    form = _suppress_in_a_graph if in_a_graph else suppress
    flat = torch.cat([boxes[..., :2], boxes[..., 3:5], boxes[..., 6:7]], -1)
    kept = form(flat.flatten(0, 1), valid.flatten(0, 1), threshold, limit).unflatten(0, valid.shape[:2])
    used = kept >= 0
    index = kept.long().clamp(min=0)
    return (
        boxes.take_along_dim(index[..., None], 2).where(used[..., None], 0.0).flatten(1, 2),
        scores.gather(2, index).where(used, 0.0).flatten(1),
        labels.gather(2, index).where(used, -1).flatten(1),
    )


def _suppress_in_a_graph(boxes: Tensor, valid: Tensor, threshold: float, limit: int) -> Tensor:
    """Do `suppress` with static shapes and without the host: every IoU, then one step per output slot."""
    sets, count, _ = boxes.shape
    pairs = torch.broadcast_tensors(boxes[:, :, None], boxes[:, None])
    first, second = [side.reshape(-1, 5) for side in pairs]
    total = sets * count
    index = torch.arange(total, device=boxes.device, dtype=torch.int32).view(sets, count)
    removes = (_iou(first, second).view(sets, count, count) > threshold) | (
        index[..., None] == index[:, None]
    )
    # An undecided box holds its own index and any other holds `total`, so the minimum is the next to keep.
    # That box's row raises those it removes to `total`. The extra row is read once a set has none left.
    rows = F.pad(removes.int().flatten(0, 1) * total, (0, 0, 0, 1))
    waiting = index.where(valid, total)[:, None]
    kept = []
    # A graph holds every step, so each is only three operators. An ONNX Loop would be smaller, but may keep
    # a runtime from capturing a CUDA graph.
    for _ in range(limit):
        kept.append(waiting.amin(2))
        waiting = waiting.maximum(F.embedding(kept[-1], rows))
    survivors = torch.cat(kept, dim=1)
    return (survivors - index[:, :1]).where(survivors < total, -1)


def _block_rows(boxes: Tensor) -> int:
    return max(1, _BLOCK_PAIRS // max(1, boxes[..., 0].numel()))


def _iou(a: Tensor, b: Tensor) -> Tensor:
    """Return the IoU (P,) of corresponding boxes in (P, 5) and (P, 5)."""
    dx, dy = a[:, 0] - b[:, 0], a[:, 1] - b[:, 1]
    x = b[:, 4].cos() * dx + b[:, 4].sin() * dy
    y = b[:, 4].cos() * dy - b[:, 4].sin() * dx
    # Subtract the yaws first, so that equal yaws give a sine of exactly 0, which matters for very thin boxes.
    cos, sin = (a[:, 4] - b[:, 4]).cos(), (a[:, 4] - b[:, 4]).sin()
    length = a[:, 2] / 2
    width = a[:, 3] / 2
    p = b[:, 2] / 2
    q = b[:, 3] / 2

    along = torch.stack([length, -length, -length, length])
    across = torch.stack([width, width, -width, -width])
    xs, ys = x + (cos * along - sin * across), y + (sin * along + cos * across)
    area = _edge_integral(xs, ys, xs.roll(-1, 0), ys.roll(-1, 0), p, q).sum(0)

    # A separating-axis test gives disjoint boxes exactly 0, rather than the integral's rounding error.
    meet = (x.abs() < p + cos.abs() * length + sin.abs() * width) & (
        y.abs() < q + sin.abs() * length + cos.abs() * width
    )
    meet &= ((cos * x + sin * y).abs() < length + cos.abs() * p + sin.abs() * q) & (
        (cos * y - sin * x).abs() < width + sin.abs() * p + cos.abs() * q
    )
    meet &= (length > 0) & (width > 0) & (p > 0) & (q > 0)
    area_a, area_b = a[:, 2] * a[:, 3], b[:, 2] * b[:, 3]
    area = area.minimum(area_a.minimum(area_b))
    iou = area / (area_a + area_b - area)
    return torch.where(meet & (iou > 0), iou.clamp(max=1), 0.0)


def _edge_integral(x0: Tensor, y0: Tensor, x1: Tensor, y1: Tensor, p: Tensor, q: Tensor) -> Tensor:
    """Integrate clamp(x) d clamp(y) from (x0, y0) to (x1, y1)."""
    bottom, top = y0.clamp(-q, q), y1.clamp(-q, q)
    enter = x0 + _fraction(bottom, y0, y1) * (x1 - x0)
    leave = x0 + _fraction(top, y0, y1) * (x1 - x0)
    left, right = enter.clamp(-p, p), leave.clamp(-p, p)
    # Clamped x is constant, then linear from `start` to `stop`, then constant again.
    start, stop = _fraction(left, enter, leave), _fraction(right, enter, leave)
    return (top - bottom) * (right + (left - right) * (start + stop) / 2)


def _fraction(value: Tensor, start: Tensor, stop: Tensor) -> Tensor:
    """Return where `value` lies from `start` (0) to `stop` (1), clamped."""
    return ((value - start) / torch.where(stop == start, 1.0, stop - start)).clamp(0, 1)
