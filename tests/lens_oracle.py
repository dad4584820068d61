"""OpenCV's own projections, and a world whose colour tells the direction of a ray."""

import cv2
import numpy as np

SIZE = (640, 360)
INTRINSIC = np.array([[400, 0, 324.0], [0, 410, 175], [0, 0, 1]])
FISHEYE_INTRINSIC = np.array([[190, 0, 324.0], [0, 192, 175], [0, 0, 1]])  # It sees about 190 degrees.
AHEAD = {"translation": [0, 0, 0], "rotation": [0.5, -0.5, 0.5, -0.5]}
CAMERA_FROM_EGO = np.array([[0, -1, 0], [0, 0, -1], [1, 0, 0.0]])
_ALL = [-0.25, 0.08, 0.004, -0.003, 0.01, 0.05, -0.01, 0.004, 0.005, -0.002, -0.004, 0.001, 0.02, -0.03]
LENSES = {
    **{f"pinhole{count}": (INTRINSIC, _ALL[:count], "pinhole") for count in (4, 5, 8, 12, 14)},
    "fisheye": (FISHEYE_INTRINSIC, [0.03, -0.01, 0.002, -0.0002], "fisheye"),
}


def project(points, intrinsic, coefficients, model):
    """(P, 3) in front of the camera, to (P, 2)."""
    function = cv2.fisheye.projectPoints if model == "fisheye" else cv2.projectPoints
    points, still = np.array(points, float).reshape(-1, 1, 3), np.zeros(3)
    return function(points, still, still, intrinsic, np.array(coefficients, float))[0].reshape(-1, 2)


def rays_of(size, intrinsic, coefficients=(0, 0, 0, 0), model="pinhole"):
    """(H, W, 3) in the camera's frame. OpenCV stops at 90 degrees, so a fisheye is inverted by a table."""
    pixels = np.dstack(np.meshgrid(*map(np.arange, size))).astype(float)
    if model == "fisheye":
        plane = (pixels - intrinsic[:2, 2]) / intrinsic.diagonal()[:2]
        radius, angles = np.linalg.norm(plane, axis=2), np.linspace(0, 2, 2000)
        radii = angles + sum(k * angles ** (2 * n + 3) for n, k in enumerate(coefficients))
        angle = np.interp(radius, radii, angles)
        return np.dstack([plane * (np.sin(angle) / radius.clip(1e-9))[..., None], np.cos(angle)])
    until = (cv2.TERM_CRITERIA_COUNT, 20, 0)
    undistort = getattr(cv2, "undistortPointsIter", cv2.undistortPoints)  # OpenCV 5 has joined the two.
    plane = undistort(
        pixels.reshape(-1, 1, 2), intrinsic, np.array(coefficients, float), R=None, P=None, criteria=until
    )
    return np.dstack([plane.reshape(pixels.shape), np.ones(pixels.shape[:2])])


def colours(rays):
    """Stripes that change by up to 14 levels in a degree, and are never black."""
    return 140 + 100 * np.sin(8 * rays / np.linalg.norm(rays, axis=-1, keepdims=True))


def photograph(size, *lens):
    return colours(rays_of(size, *lens)).round().astype(np.uint8)
