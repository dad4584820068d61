"""How much pairs of upright boxes overlap, from above and in three dimensions."""

import numpy as np
import torch

from flashbev_ops.nms.tensorized import pairwise_iou

_FOOTPRINT = [0, 1, 3, 4, 6]
_BLOCK = 1 << 15  # The pairs that are clipped at once, whose temporary arrays then stay in the cache.


def box_ious(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the IoU (P,) from above and the IoU (P,) in 3D of each row of `a` with the same row of `b`.

    The work is in float64, so map coordinates lose nothing. A box without a volume overlaps nothing in 3D.

    Args:
        a: (P, 7 or more) of x, y, z, length, width, height and yaw, where z is the centre's.
        b: Likewise.
    """
    bev = np.zeros(len(a))
    for start in range(0, len(a), _BLOCK):
        rows = slice(start, start + _BLOCK)
        sets_of_one = [torch.from_numpy(boxes[rows, None, _FOOTPRINT]).double() for boxes in (a, b)]
        bev[rows] = pairwise_iou(*sets_of_one).flatten().numpy()

    area_a = a[:, 3] * a[:, 4]
    area_b = b[:, 3] * b[:, 4]
    stacked = (a[:, 5] + b[:, 5]) / 2 - np.abs(a[:, 2] - b[:, 2])
    height = np.minimum(stacked, np.minimum(a[:, 5], b[:, 5]))
    common = bev / (1 + bev) * (area_a + area_b) * height
    union = area_a * a[:, 5] + area_b * b[:, 5] - common
    return bev, np.divide(common, union, out=np.zeros(len(a)), where=(bev > 0) & (height > 0))
