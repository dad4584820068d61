"""A radar's own motion, estimated from the radial velocities of one sweep.

Most of what a radar sees stands still, and approaches at the vehicle's speed times the cosine of its bearing
(Kellner et al., 2013). What is left after that curve is taken away tells a moving object from a parked one.
It needs no poses, and works for a radar whose velocities wrap around.
"""

import numpy as np

from flashbev_det.geometry.radar import GROUND_VELOCITY, RELATIVE_VELOCITY

TOLERANCE = 0.5  # A point counts as static within this many m/s of the curve.

# The vehicle's speeds that are tried, in m/s. Some radars count an approach as positive.
_SPEEDS = np.arange(-45, 45, 0.25, dtype=np.float32)
_VOTERS = 100  # The points that choose among them.
_FEWEST = 8


def radial_velocities(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For points (P, 19) in the radar's frame, x and y (P, 2) of their unit rays, and the velocities (P,)."""
    rays = points[:, :2] / np.linalg.norm(points[:, :3], axis=1, keepdims=True).clip(min=1e-6)
    return rays, (points[:, RELATIVE_VELOCITY] * rays).sum(1) / (rays * rays).sum(1).clip(min=1e-6)


def without_own_motion(points: np.ndarray, forward: np.ndarray, span: float) -> np.ndarray:
    """A sweep's points (P, 19) with their velocities over the ground, as the sweep itself gives them.

    Args:
        points: In the radar's frame.
        forward: (2,) the vehicle's x axis in that frame.
        span: The m/s from the lowest velocity that the radar reports to the highest. Others wrap around.
    """
    rays, radial = radial_velocities(points)
    if len(points) < _FEWEST or not radial.any():  # A caller may give velocities only over the ground.
        return points

    def wrapped(velocities: np.ndarray) -> np.ndarray:
        return velocities - span * np.rint(velocities / span)

    voters = slice(None, None, -(-len(points) // _VOTERS))
    cosines = (rays[voters] @ forward).astype(np.float32)
    errors = wrapped(radial[voters].astype(np.float32) + _SPEEDS[:, None] * cosines)
    own = _SPEEDS[(1 - np.abs(errors) / TOLERANCE).clip(min=0).sum(1).argmax()] * forward
    for _ in range(2):  # In a bend, the radar moves sideways too.
        left = wrapped(radial + rays @ own)
        static = np.abs(left) < TOLERANCE
        own = own - np.linalg.solve(rays[static].T @ rays[static] + np.eye(2), left[static] @ rays[static])
    result = points.copy()
    result[:, GROUND_VELOCITY] = wrapped(radial + rays @ own)[:, None] * rays
    return result
