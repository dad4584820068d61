"""A radar point has the 18 fields of nuScenes' files, and then its age in seconds."""

import numpy as np

from flashbev_det.core.geometry.frames import move_points

FIELDS = (
    *("x", "y", "z", "dyn_prop", "id", "rcs", "vx", "vy", "vx_comp", "vy_comp"),
    *("is_quality_valid", "ambig_state", "x_rms", "y_rms", "invalid_state", "pdh0", "vx_rms", "vy_rms"),
)
COLUMNS = (*FIELDS, "age")
RCS = COLUMNS.index("rcs")
AGE = COLUMNS.index("age")
# A radar measures only the part of a velocity that lies along its ray. These are vectors along that ray.
RELATIVE_VELOCITY = slice(6, 8)
GROUND_VELOCITY = slice(8, 10)


def moved(points: np.ndarray, a_from_b: np.ndarray, *, velocities: bool = True) -> np.ndarray:
    """Move points (P, 19) into frame a. Like a label's, their `velocities` turn, mirror and scale along."""
    result = points.copy()
    move_points(a_from_b, result)
    for columns in (RELATIVE_VELOCITY, GROUND_VELOCITY) if velocities else ():
        result[:, columns] = points[:, columns] @ a_from_b[:2, :2].T
    return result
