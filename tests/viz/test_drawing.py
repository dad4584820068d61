"""Things are drawn where they are."""

from dataclasses import replace

import numpy as np
import pytest
from lens_oracle import CAMERA_FROM_EGO, INTRINSIC, LENSES, project
from scipy.spatial import KDTree

from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.core.geometry.frames import resizing
from flashbev_det.core.geometry.lens import Lens
from flashbev_det.inference import Box, Result
from flashbev_det.viz.above import draw_above
from flashbev_det.viz.cameras import draw_cameras
from flashbev_det.viz.frames import with_result
from flashbev_det.viz.scene import Objects, Raster, Scene, View
from flashbev_det.viz.style import tag_colour
from flashbev_ops import BEVGrid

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


def through(intrinsic, coefficients, model, boxes=None, points=None):
    """The camera's tile, which is as large as its image."""
    lens = Lens(tuple(coefficients), model == "fisheye")
    projection = intrinsic @ np.c_[CAMERA_FROM_EGO, [0] * 3]
    view = View(
        "",
        np.zeros((720, 1280, 3), np.uint8),
        resizing((2, 2)) @ projection,
        lens,
        resizing((2, 2)) @ intrinsic,
    )
    return draw_cameras(Scene("", ("car",), views=[view], labelled=boxes, points=points), 1280)[:, 320:960]


def lit(mask):
    return np.argwhere(mask)[:, ::-1]


@pytest.mark.parametrize("name", LENSES)
def test_edges_through_a_lens_are_within_a_pixel_of_opencvs(name):
    rng = np.random.default_rng(0)
    for _ in range(5):
        flat = rng.uniform((5, -4, -1.5, 2, 2, 1, -3, 0, 0), (8, 4, 1.5, 5, 4, 3, 3, 0, 0), (1, 9))
        box = Objects(Cuboids.from_flat(flat), np.zeros(1, int))
        corners = box.cuboids.corners()[0] @ CAMERA_FROM_EGO.T
        sides = [(a, a // 4 * 4 + (a + 1) % 4) for a in range(8)] + [(a, a + 4) for a in range(4)]
        edges, cross = [
            project([np.linspace(*corners[[a, b]], 2000) for a, b in pairs], *LENSES[name])
            for pairs in (sides, [(0, 7), (3, 4)])
        ]
        drawn = lit(through(*LENSES[name], box)[..., 2] > 160)  # The core of a smoothed line.
        inside = edges[((edges > 1) & (edges < (638, 358))).all(1) & (edges > (14, 22)).any(1)]
        assert KDTree(drawn).query(inside)[0].max() < 1
        assert KDTree(np.vstack([edges, cross])).query(drawn)[0].max() < 1


@pytest.mark.parametrize("name", ["pinhole14", "fisheye"])
def test_points_through_a_lens_are_opencvs(name):
    points = np.random.default_rng(0).uniform((10, -7, -2), (20, 7, 2), (50, 3))
    want = project(points @ CAMERA_FROM_EGO.T, *LENSES[name]).round().astype(int)
    got = lit(through(*LENSES[name], points=points).max(-1) > 40)
    assert set(map(tuple, got)) == set(map(tuple, want))


def test_no_ghost_comes_back_from_beyond_a_fold():
    lens = (INTRINSIC, [-0.3, 0, 0, 0], "pinhole")
    box = cars((10, 17, 0, 1, 1, 1))
    assert 100 < project(box.cuboids.centre @ CAMERA_FROM_EGO.T, *lens)[0, 0] < 320
    assert (through(*lens, box, box.cuboids.centre) == through(*lens)).all()


def test_a_fisheye_shows_a_box_behind_its_image_plane_on_the_right_side():
    lens = (np.array([[170, 0, 320], [0, 170, 180], [0, 0, 1.0]]), [0] * 4, "fisheye")
    picture = through(*lens, cars((-1.5, 10, 0, 1, 0.01, 0.01), (-10, 0, 0, 2, 2, 2)))
    want = 320 - 170 * np.arctan2(10, [-2, -1])
    np.testing.assert_allclose(extent(is_blue(picture)), [*want, 180, 180], atol=1.5)


def tag_at(picture, identity):
    return lit((picture == tag_colour(identity)).all(-1))


def test_a_track_keeps_its_tag_beside_its_box_in_the_camera_and_from_above():
    view = View("", np.zeros((360, 640, 3), np.uint8), AHEAD)
    grid = BEVGrid((-50, 50, 1), (-50, 50, 1), (0, 1, 1))
    for sides in ({7: 5, 8: -5, None: 0}, {8: 6, 7: -2}):
        boxes = [Box("car", 1, (20, y, 0), (0.5, 2, 2), 0, (0, 0), track) for track, y in sides.items()]
        result = Result(boxes, None, grid, np.eye(4))
        scene = with_result(Scene("", ("car",), views=[view]), result, None, 0.5)
        camera = draw_cameras(scene, 1280)
        [above] = draw_above(scene, 500)
        for track in (7, 8):
            np.testing.assert_allclose(tag_at(camera, track).mean(0), [640 - 20 * sides[track], 152], atol=3)
            np.testing.assert_allclose(tag_at(above, track).mean(0), [249.5 - 5 * sides[track], 141], atol=3)


def test_in_a_crowd_no_tag_covers_another_and_the_nearest_has_one():
    def picture(count):
        boxes = replace(cars(*[(20 + n / 100, 0, 0, 4, 2, 2) for n in range(count)]), tags=range(count))
        return draw_above(Scene("", ("car",), labelled=boxes), 500)[0]

    assert np.array_equal(tag_at(picture(30), 0), tag_at(picture(1), 0))
    assert [len(tag_at(picture(30), n)) > 30 for n in (0, 1, 29)] == [True, True, False]
