"""Transforms between frames are named `a_from_b`, and quaternions are w, x, y, z."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

# A grid that follows a camera has x along the optical axis, y right and z down.
CAMERA_FROM_GRID = np.eye(4)[[1, 2, 0, 3]]


def rotation_matrices(quaternions: ArrayLike) -> np.ndarray:
    """Turn quaternions (..., 4) of any non-zero length into matrices (..., 3, 3)."""
    xyzw = np.roll(np.asarray(quaternions, dtype=float), -1, axis=-1)
    flat = Rotation.from_quat(xyzw.reshape(-1, 4)).as_matrix() if xyzw.size else np.empty(0)
    return flat.reshape(*xyzw.shape[:-1], 3, 3)


def quaternions(rotations: np.ndarray) -> np.ndarray:
    """Turn rotation matrices (..., 3, 3) into quaternions (..., 4)."""
    flat = Rotation.from_matrix(rotations.reshape(-1, 3, 3)).as_quat() if rotations.size else np.empty(0)
    return np.roll(flat.reshape(*rotations.shape[:-2], 4), 1, axis=-1)


def yaw_matrices(yaw: ArrayLike) -> np.ndarray:
    """Turn angles (...), anticlockwise about z, into matrices (..., 3, 3)."""
    angles = np.asarray(yaw)
    cos, sin = np.cos(angles), np.sin(angles)
    matrices = np.zeros((*angles.shape, 3, 3))
    matrices[..., 0, 0], matrices[..., 0, 1] = cos, -sin
    matrices[..., 1, 0], matrices[..., 1, 1] = sin, cos
    matrices[..., 2, 2] = 1
    return matrices


def headings(rotations: np.ndarray) -> np.ndarray:
    """Give the yaw of each (..., 3, 3) matrix's first column, seen from above."""
    # With strided arguments, the last bit can depend on where NumPy happens to allocate the result.
    return np.arctan2(rotations[..., 1, 0].copy(), rotations[..., 0, 0].copy())


def affine(linear: np.ndarray, translation: ArrayLike) -> np.ndarray:
    """Join (..., D, D) and (..., D) into the homogeneous (..., D + 1, D + 1)."""
    matrices = np.zeros((*linear.shape[:-2], linear.shape[-1] + 1, linear.shape[-1] + 1))
    matrices[..., :-1, :-1] = linear
    matrices[..., :-1, -1] = translation
    matrices[..., -1, -1] = 1
    return matrices


def from_indices(low: ArrayLike, cell: ArrayLike) -> np.ndarray:
    """Give the matrix that takes a cell's indices to its centre, given a grid's corner and its cell."""
    return affine(np.diag(cell), np.add(low, np.divide(cell, 2)))


def resizing(scale: ArrayLike) -> np.ndarray:
    """Give the (3, 3) from an image's pixels to those of its copy, `scale` (2,) times as wide and as high."""
    return affine(np.diag(scale), (np.asarray(scale) - 1) / 2)


def transform(a_from_b: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply transforms (..., 4, 4) to points (..., 3)."""
    return rotate(a_from_b, points) + a_from_b[..., :3, 3]


def move_points(a_from_b: np.ndarray, cloud: np.ndarray) -> None:
    """Transform a cloud (P, 3+) in place. By columns, NumPy does it three times as fast as by points."""
    turned = a_from_b[:3, :3] @ cloud.T[:3].astype(float, order="C")
    for axis, column in enumerate(turned):
        cloud[:, axis] = column + a_from_b[axis, 3]


def rotate(a_from_b: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Apply (..., 4, 4) or (..., 3, 3) to the directions (..., 3)."""
    if a_from_b.ndim == 2:  # For a cloud, one product is many times as fast as one for each point.
        return vectors @ a_from_b[:3, :3].T
    return (a_from_b[..., :3, :3] @ vectors[..., None])[..., 0]
