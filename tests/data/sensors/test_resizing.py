"""The fast paths from an image to a network's input, against the filter written out in float64."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image

from flashbev_det.core.errors import UserError
from flashbev_det.core.geometry.frames import affine
from flashbev_det.data.sensors import camera as resizing
from flashbev_det.data.sensors.camera import fit, planes, resized, warp_image
from flashbev_det.data.sensors.image_files import open_image

SIZES = [
    ((200, 100), (88, 44)),
    ((100, 55), (80, 44)),  # Many values lie halfway between two levels.
    ((97, 61), (40, 23)),  # No rows can be left out.
    ((640, 360), (32, 18)),
    ((40, 20), (160, 80)),  # The filter reaches over several rows of the result.
    ((64, 36), (64, 36)),
    ((64, 36), (100, 12)),
]


@pytest.fixture(autouse=True, params=["torch", "pillow"])
def either_filter(request, monkeypatch):
    monkeypatch.setattr(resizing, "_TORCH_IS_FASTER", request.param == "torch")


def noise(size):
    return np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8)


def triangle_weights(before, after, extent):
    """(after, before), for a picture that covers `extent` of the `before` pixels."""
    step = extent / after
    distance = np.arange(before) + 0.5 - (np.arange(after)[:, None] + 0.5) * step
    weights = np.maximum(1 - np.abs(distance) / max(step, 1), 0)
    return weights / weights.sum(1, keepdims=True)


def assert_is_filtered(got, pixels, size, extent=None, rows=slice(None)):
    """Each of the two passes rounds by half a level, and its weights are rounded too."""
    source = pixels.shape[1::-1]
    across, down = map(triangle_weights, source, size, extent or source)
    error = got - (down @ pixels.transpose(2, 0, 1) @ across.T).transpose(1, 2, 0)[rows]
    assert got.dtype == np.uint8 and np.abs(error).max() < 1.05


@pytest.mark.parametrize(("source", "size"), SIZES)
def test_resizing_is_within_rounding_of_the_filter(source, size):
    assert_is_filtered(resized(Image.fromarray(noise(source)), size), noise(source), size)


@pytest.mark.parametrize(("source", "size"), SIZES)
def test_some_rows_are_those_of_the_whole(source, size):
    image = Image.fromarray(noise(source))
    whole = resized(image, size)
    for start in range(size[1]):
        for stop in (start + 1, min(start + 7, size[1]), size[1]):
            np.testing.assert_array_equal(resized(image, size, range(start, stop)), whole[start:stop])


def test_a_jpeg_whose_half_ends_within_a_pixel_keeps_its_extent():
    Image.fromarray(noise((201, 101))).save(file := io.BytesIO(), "JPEG", quality=95)
    half = Image.open(file)
    half.draft("RGB", (88, 44))
    got = resized(Image.open(file), (88, 44), range(10, 40))
    assert_is_filtered(got, np.asarray(half), (88, 44), (100.5, 50.5), slice(10, 40))


def test_real_images_stay_within_a_level_of_pillows(shared):
    files = sorted(shared.glob("nuscenes/keyframes/samples/CAM_FRONT/*.jpg"))
    for file in files:
        with Image.open(file) as image, Image.open(file) as half:
            got = warp_image(image, (704, 256), fit(image.size, (704, 256), 1))
            half.draft("RGB", (704, 396))
            want = np.asarray(half.resize((704, 396), Image.Resampling.BILINEAR))[140:]
        assert np.abs(got.astype(int) - want).max() <= 1 and (got != want).mean() < 0.005
    assert files


@pytest.mark.parametrize("corner", [(0, 0), (8, 20), (24, 28), (25, 0), (0, 29), (-1, 3), (3, -1), (2.5, 4)])
def test_a_cut_is_what_a_warp_gives_also_beyond_the_image(corner):
    image, shift = Image.fromarray(noise((200, 100))), affine(np.eye(2), np.negative(corner))
    got = warp_image(image, (64, 16), shift @ fit(image.size, (88, 44), 0))
    want = cv2.warpAffine(resized(image, (88, 44)), shift[:2], (64, 16))
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("kind", ["L.jpg", "CMYK.jpg", "RGB.jpg", "RGBA.png", "P.png", "1.png"])
def test_any_mode_is_converted_and_no_image_is_turned(tmp_path, kind):
    exif = Image.Exif()
    exif[0x0112] = 6  # Viewers turn such an image by 90 degrees, but its calibration is of the stored pixels.
    Image.fromarray(noise((100, 50))).convert(kind.split(".")[0]).save(tmp_path / kind, exif=exif)
    with open_image(tmp_path / kind, (100, 50)) as image, Image.open(tmp_path / kind) as stored:
        got = warp_image(image, (88, 20), fit(image.size, (88, 20), 1))
        assert_is_filtered(got, np.asarray(stored.convert("RGB")), (88, 44), rows=slice(24, 44))


def test_a_jpeg_is_refused_also_if_it_is_cut_below_the_rows_that_are_kept(tmp_path):
    Image.fromarray(noise((200, 100))).save(path := tmp_path / "front.jpg")
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(UserError, match=r"front\.jpg cannot be read"), open_image(path, (200, 100)) as image:
        warp_image(image, (88, 8), fit(image.size, (88, 8), 0))


def test_planes_take_images_of_any_strides():
    pixels = noise((30, 20))
    images = [pixels[:10, :12].copy(), pixels[5:15, 3:15], pixels[::2, 24:0:-2, ::-1]]
    np.testing.assert_array_equal(planes(images), np.stack(images).transpose(0, 3, 1, 2))
