"""Things are drawn where they are."""

import numpy as np

from flashbev_det.geometry.boxes import Cuboids
from flashbev_det.viz.above import draw_above
from flashbev_det.viz.cameras import draw_cameras
from flashbev_det.viz.scene import Objects, Raster, Scene, View

AHEAD = np.array([[320, -400, 0, 0], [180, 0, -400, 0], [1, 0, 0, 0.0]])  # A focal length of 400.


def cars(*boxes):
    return Objects(
        Cuboids.from_flat(np.array([[*box, 0, 0, 0] for box in boxes], float)), np.zeros(len(boxes), int)
    )


def extent(mask):
    rows, columns = np.nonzero(mask)
    return [columns.min(), columns.max(), rows.min(), rows.max()]


def is_blue(picture):
    return picture[..., 2].astype(int) - picture[..., 0] > 80


def test_a_box_covers_its_projection_and_one_behind_the_camera_nothing():
    view = View("", np.zeros((360, 640, 3), np.uint8), AHEAD)
    scene = Scene("", ("car",), views=[view], labelled=cars((12, 3, 0, 4, 2, 2), (-12, 3, 0, 4, 2, 2)))
    want = [320 + 320 - 400 * 4 / 10, 320 + 320 - 400 * 2 / 14, 180 - 40, 180 + 40]  # The tile is centred.
    np.testing.assert_allclose(extent(is_blue(draw_cameras(scene, 1280))), want, atol=1.5)


def test_a_box_that_passes_the_camera_stays_on_its_side():
    view = View("", np.zeros((360, 640, 3), np.uint8), AHEAD)
    picture = draw_cameras(Scene("", ("car",), views=[view], labelled=cars((0, 3, 0, 20, 2, 2))), 1280)
    np.testing.assert_allclose(extent(is_blue(picture))[:2], [320, 640 - 400 * 2 / 10], atol=1.5)


def test_from_above_ahead_is_up_and_left_is_left():
    mask = np.zeros((100, 50))
    mask[68:72, 34:36] = 1
    raster = Raster(mask, np.array([[1, 0, -49.5], [0, 1, -24.5]]))
    scene = Scene("", ("car",), predicted=cars((20, 10, 0, 4, 2, 2)), predicted_masks={"car": raster})
    for panel in draw_above(scene, 500):
        np.testing.assert_allclose(extent(is_blue(panel)), [194.5, 204.5, 139.5, 159.5], atol=1.5)
