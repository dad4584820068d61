"""The IoU of turned boxes is computed here as the scores count it.

`flashbev_ops.rotated_iou` gives the same from above, but importing torch for it would take several times as
long as scoring a file. The tests hold both to the same oracle.
"""

import numpy as np

_BLOCK = 1 << 11  # The pairs that are clipped at once, whose temporary arrays then stay in the cache.
_CORNERS = np.array([1 + 1j, -1 + 1j, -1 - 1j, 1 - 1j])  # Anticlockwise, as x + iy.
_ROUNDING = 1e-12  # Boxes that are apart share no more than this part of their areas by rounding errors.


def box_ious(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the IoU (P,) from above and the IoU (P,) in 3D of each row of `a` with the same row of `b`.

    The work is in float64, so map coordinates lose nothing. A box without a volume overlaps nothing in 3D.

    Args:
        a: (P, 7 or more) of x, y, z, length, width, height and yaw, where z is the centre's.
        b: Likewise.
    """
    a, b = (np.asarray(boxes, float) for boxes in (a, b))
    radii = (np.hypot(a[:, 3], a[:, 4]) + np.hypot(b[:, 3], b[:, 4])) / 2
    are_near = np.hypot(a[:, 0] - b[:, 0], a[:, 1] - b[:, 1]) < radii
    near = np.flatnonzero(are_near & (np.minimum(a[:, 3:5], b[:, 3:5]) > 0).all(1))
    area = np.zeros(len(a))
    for start in range(0, len(near), _BLOCK):
        rows = near[start : start + _BLOCK]
        area[rows] = _shared_area(a[rows], b[rows])

    area_a = a[:, 3] * a[:, 4]
    area_b = b[:, 3] * b[:, 4]
    area = np.minimum(area, np.minimum(area_a, area_b))
    meet = area > _ROUNDING * np.abs(area_b)
    bev = np.divide(area, area_a + area_b - area, out=np.zeros(len(a)), where=meet)

    stacked = (a[:, 5] + b[:, 5]) / 2 - np.abs(a[:, 2] - b[:, 2])
    height = np.minimum(stacked, np.minimum(a[:, 5], b[:, 5]))
    union = area_a * a[:, 5] + area_b * b[:, 5] - area * height
    return bev, np.divide(area * height, union, out=np.zeros(len(a)), where=meet & (height > 0))


def _shared_area(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Clamp the outline of each `a` into its `b`, and return the area (P,) that the outline then encloses.

    The clamped outline is straight between the points at which an edge crosses the line of a side of `b`.
    """
    centre = (a[:, 0] - b[:, 0] + 1j * (a[:, 1] - b[:, 1])) * np.exp(-1j * b[:, 6])
    offsets = (_CORNERS.real[:, None] * a[:, 3] + 1j * _CORNERS.imag[:, None] * a[:, 4]) / 2
    corners = centre + offsets * np.exp(1j * (a[:, 6] - b[:, 6]))  # (4, P), in the frame of b.
    edges = np.roll(corners, -1, axis=0) - corners

    half_length = b[:, 3] / 2
    half_width = b[:, 4] / 2
    crossings = [np.zeros(corners.shape)]
    for half, along in ((half_length, np.real), (half_width, np.imag)):
        step = np.where(along(edges) == 0, np.inf, along(edges))
        crossings += [(side - along(corners)) / step for side in (-half, half)]
    shares = np.sort(np.stack(crossings, axis=1).clip(0, 1), axis=1)  # (4, 5, P), along each edge.
    outline = (corners[:, None] + shares * edges[:, None]).reshape(-1, len(a))

    x = outline.real.clip(-half_length, half_length)
    y = outline.imag.clip(-half_width, half_width)
    return ((x + np.roll(x, 1, axis=0)) * (y - np.roll(y, 1, axis=0))).sum(0) / 2
