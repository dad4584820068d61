"""Lenses project as OpenCV's do, and are read in every spelling."""

import numpy as np
import pytest
from lens_oracle import INTRINSIC, project

from flashbev_det.core.errors import UserError
from flashbev_det.core.geometry.lens import Lens, PinholeView
from flashbev_det.data.sensors.calibration import parse_rig_file, warn_of_unused
from flashbev_det.data.sensors.lenses import lens_fields, read_lens

BARREL, FISHEYE = Lens((-0.3, 0.1, 0.001, 0.0, 0.02)), Lens((0.1, -0.02, 0.0, 0.003), fisheye=True)


def ray(degrees):
    return np.array([np.sin(np.radians(degrees)), 0, np.cos(np.radians(degrees))])


@pytest.mark.parametrize(("count", "model"), [*((n, "pinhole") for n in (4, 5, 8, 12, 14)), (4, "fisheye")])
def test_a_projection_is_opencvs(count, model):
    rng = np.random.default_rng(count)
    for _ in range(10):
        coefficients, points = rng.normal(0, 0.03, count), rng.uniform((-5, -5, 9), (5, 5, 30), (100, 3))
        got = Lens(tuple(coefficients), model == "fisheye").project(points, INTRINSIC)
        np.testing.assert_allclose(got, project(points, INTRINSIC, coefficients, model), atol=1e-8, rtol=0)


@pytest.mark.parametrize(
    ("lens", "fold", "beyond"),
    [
        (Lens((-0.3, 0, 0, 0)), np.arctan(0.9**-0.5), 60),  # Where the slope 1 - 0.9 r^2 is zero.
        (Lens((0, 0, 0, 0, 0, -0.25, 0, 0)), np.arctan(2), 85),  # The pole of 1 / (1 - r^2 / 4).
        (Lens((-0.3, 0, 0, 0), fisheye=True), 0.9**-0.5, 88),
    ],
)
def test_a_polynomial_is_not_followed_back_into_the_image(lens, fold, beyond):
    assert lens.max_angle == pytest.approx(fold, abs=np.radians(1))
    ghost = project(ray(beyond), INTRINSIC, lens.coefficients, "fisheye" if lens.fisheye else "pinhole")
    assert 0 < ghost[0, 0] < 640 and np.isnan(lens.project(ray(beyond), INTRINSIC)).all()


def test_a_pole_that_a_zero_cancels_is_no_fold():
    for root in np.random.default_rng(0).uniform(1, 9, 20):
        assert Lens((-root, 0, 0, 0, 0, -root * (1 + 1e-4), 0, 0)).max_angle > np.radians(89)


def test_only_a_fisheye_sees_behind_itself():
    pixel = Lens((0, 0, 0, 0), fisheye=True).project(ray(100), INTRINSIC)
    np.testing.assert_allclose(pixel, [324 + 400 * np.radians(100), 175])
    assert np.isnan(BARREL.project(np.array([ray(100), ray(180)]), INTRINSIC)).all()


def test_a_view_is_tilted_up_and_then_turned_left():
    axes = PinholeView(yaw=90, pitch=30).camera_from_view()
    np.testing.assert_allclose(axes[:, 2], [-1, 0, 0], atol=1e-12)
    np.testing.assert_allclose(axes[:, 0], [0, -0.5, 0.75**0.5], atol=1e-12)  # Its right is ahead and up.


def lens_of(text, folder):
    (folder / "rig.yaml").write_text(text)
    return read_lens(parse_rig_file(folder / "rig.yaml"))


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("distortion: [-0.3, 0.1, 1e-3, 0, .02]", BARREL),
        ("distCoeffs: [[-0.3], [0.1], [0.001], [0], [0.02]]", BARREL),
        ("dist: [[-0.3, 0.1, 0.001, 0, 0.02]]\ncamera_model: AR0231", BARREL),
        ("dist_coeffs: -0.3 0.1 0.001 0 0.02", BARREL),
        ("D: !!opencv-matrix {rows: 1, cols: 5, dt: d, data: [-0.3, 0.1, 1.e-03, 0., 0.02]}", BARREL),
        ("distortion_model: plumb_bob\nd: [-0.3, 0.1, 0.001, 0, 0.02]", BARREL),
        ("{k1: -0.3, k2: 0.1, k3: 0.02, p1: 0.001, p2: 0}", BARREL),
        ("distortion: {k3: 0.02, k2: 0.1, k1: -0.3, p1: 0.001}", BARREL),
        ("RadialDistortion: [-0.3, 0.1, 0.02]\nTangentialDistortion: [0.001, 0]", BARREL),
        ("distortion_model: fisheye\ncamera_distortion: [0.1, -0.02, 0, 0.003, 0]", FISHEYE),
        (
            "{camera_model: pinhole, distortion_model: equi, distortion_coeffs: [0.1, -0.02, 0, 0.003]}",
            FISHEYE,
        ),
        ("{camera_model: OPENCV_FISHEYE, k1: 0.1, k2: -0.02, k3: 0, k4: 0.003}", FISHEYE),
        ("distortion: {type: Kannala-Brandt, coefficients: [0.1, -0.02, 0, 0.003]}", FISHEYE),
        ("{lens_model: fisheye, D: [0.1, -0.02, 0, 0.003]}", FISHEYE),
        ("{type: fisheye, D: [0.1, -0.02, 0, 0.003]}", FISHEYE),
        ("{fisheye: true, D: [0.1, -0.02, 0, 0.003]}", FISHEYE),
        ("{fisheye_model: 1, distortion_coefficients: [0.1, -0.02, 0, 0.003]}", FISHEYE),
        ("{is_fisheye: no, D: [-0.3, 0.1, 0.001, 0, 0.02]}", BARREL),
        ("{model_type: PINHOLE, type: rgb, model: Blackfly, lens: wide, xi: 0}", None),
        ("distortion: fisheye", Lens((0, 0, 0, 0), fisheye=True)),
        ("pinhole_views: [{yaw: 5}]", Lens((0, 0, 0, 0), views=(PinholeView(5, 0, 90),))),
        ("{distortion: [0, -0.0, 0], distortion_model: radial3, has_distortion: false}", None),
        ("{distortion: null, distortion_model: null, pinhole_views: null, d: 5}", None),
        ("distortion:\ndistortion_model:\npinhole_views:", None),
    ],
)
def test_spellings(tmp_path, text, want):
    assert lens_of(text, tmp_path) == want == read_lens(lens_fields(want))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("distortion: [0.1, 0, 0, 0, 0, 0]", "4, 5, 8, 12 or 14 coefficients .* not 6"),
        ("distortion: [-0,3, 0,1, 0, 0]", "not 6"),
        ("distortion: [0.1, x, 0, 0]", "distortion must be 4 finite numbers"),
        ("distortion: [.nan, 0, 0, 0]", "distortion must be 4 finite numbers"),
        ("distortion: {a: {b: 1}}", "distortion.a must be"),
        ("{distortion: [0.1, 0, 0, 0, 0.1], distortion_model: fisheye}", "a fisheye's 4 coefficients"),
        ("{k1: 0.1, p1: 0.1, distortion_model: fisheye}", "a fisheye has only k1 to k4"),
        ("{k1: 0.1, k2: 0.1, k3: 0.1, k4: 0.1}", "add distortion_model"),
        ("{distortion: [0.1, 0, 0, 0], distortion_model: fov}", "must be pinhole or fisheye.* not fov"),
        ("{distortion: [0.1, 0, 0, 0], camera_model: omni}", "must be pinhole or fisheye.* not omni"),
        ("{distortion: [0.1, 0, 0, 0], D: [0.2, 0, 0, 0]}", "distortion and D give different"),
        ("{model_type: MEI, distortion_parameters: {k1: 0.1}}", "model_type must be .* not MEI"),
        ("{xi: 1.9, distortion: [0.1, 0, 0, 0]}", "xi belongs to a lens model that is not supported"),
        ("{model_type: KANNALA_BRANDT, projection_parameters: {k2: 0.1}}", "k2 belongs to a lens model"),
        ("distortion_model: division", "must be pinhole or fisheye.* not division"),
        ("camera_model: homemade", "must be pinhole or fisheye.* not homemade"),
        ("projection: equirectangular", "must be pinhole or fisheye"),
        ("model: f-theta", "must be pinhole or fisheye"),
        ("a0: &0 [1]\n" + "".join(f"a{n + 1}: &{n + 1} [*{n}, *{n}]\n" for n in range(40)), "its aliases"),
        ("D: &own [*own]", "cannot be parsed"),
        ("inverse_distortion: [0.1, 0, 0, 0]", "not OpenCV's"),
        ("pinhole_views: [{roll: 3}]", "each with any of yaw, pitch and field"),
        ("pinhole_views: 2", "must list up to 8 views"),
        ("pinhole_views: [{yaw: left}]", "yaw in pinhole_views must be a finite number"),
        ("pinhole_views: [{field: 190}]", "needs several views"),
    ],
)
def test_what_is_not_understood_is_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        lens_of(text, tmp_path)


@pytest.mark.parametrize(("key", "meant"), [("distorsion", "distortion"), ("pinhole_view", "pinhole_views")])
def test_a_misspelt_key_does_not_pass_for_an_ideal_camera(key, meant):
    with pytest.raises(UserError, match=f"no key {key}; is that meant to be {meant}"):
        warn_of_unused("front", {key: [0.1, 0, 0, 0]})


def test_a_rig_file_is_unicode(tmp_path):
    rig = tmp_path / "rig.yaml"
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        rig.write_text("# A camera.\nname: arrière", encoding)
        assert parse_rig_file(rig) == {"name": "arrière"}
    rig.write_text("# A camera.\nname: arrière", "cp1252")
    with pytest.raises(UserError, match=r"rig\.yaml, line 2: .* save it as UTF-8"):
        parse_rig_file(rig)
