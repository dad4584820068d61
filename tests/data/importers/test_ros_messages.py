"""Clouds of any layout and images of any encoding come out as the points and colours that went in."""

import io

import bags
import numpy as np
import pytest
from PIL import Image

from flashbev_det.core.errors import UserError
from flashbev_det.data.importers.rosbag.messages import image_file, lidar_points
from flashbev_det.data.importers.rosbag.storage import Bag, decode

COLOUR = np.array([200, 90, 30])
YUV = (114, 87, 181)  # The same, by ITU-R BT.601.


@pytest.fixture
def message(tmp_path):
    def through_a_bag(entry):
        [raw] = Bag(bags.write_bag(tmp_path / "a.mcap", [entry]), None).messages("")
        return decode(raw)

    return through_a_bag


@pytest.mark.parametrize("seed", range(8))
def test_a_cloud_of_any_layout(message, seed):
    rng = np.random.default_rng(seed)
    order = rng.choice(["<", ">"])
    kinds = dict.fromkeys("xyz", rng.choice(["f4", "f8"])) | {"Intensity": rng.choice(["u1", "u2", "f4"])}
    kinds |= {"ring": "u2", "normal": "3f4"}
    names = rng.permutation(list(kinds)).tolist()
    formats = [np.dtype(kinds[name]).newbyteorder(order) for name in names]
    ends = np.cumsum([each.itemsize + rng.integers(4) for each in formats])
    layout = {"names": names, "formats": formats, "offsets": [0, *ends[:-1]], "itemsize": ends[-1]}
    records = np.zeros((rng.integers(1, 5), 9), layout)
    want = rng.integers(1, 100, (*records.shape, 4)).astype(float)
    want[0, 2, :3] = np.nan
    want[0, 5, :3] = 0
    for column, name in enumerate(("x", "y", "z", "Intensity")):
        records[name] = want[..., column]
    got = lidar_points(message(bags.cloud("/a", 0, "a", records, row_padding=int(rng.integers(7)))))
    np.testing.assert_array_equal(got, np.delete(want.reshape(-1, 4), [2, 5], axis=0))


def test_a_cloud_with_too_few_bytes_is_refused(message):
    entry = bags.cloud("/a", 0, "a", np.ones((5, 4)))
    entry[2]["width"] = 2**31
    with pytest.raises(UserError, match="has only 80 bytes"):
        lidar_points(message(entry))


def filled(values, dtype="u1"):
    return np.tile(values, (16, 24, 1)).astype(dtype)


def mosaic(pattern):
    return np.tile(COLOUR[["rgb".index(each) for each in pattern]].reshape(2, 2), (8, 12)).astype("u1")


def planar(first, second):
    return np.vstack([np.full((16, 24), YUV[0]), np.tile([first, second], (8, 12))]).astype("u1")


def assert_colour(content, colour=COLOUR):
    pixels = np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))
    assert pixels.shape == (16, 24, 3) and np.abs(pixels - colour).max() <= 3


RAW = {
    "rgb8": filled(COLOUR),
    "bgr8": filled(COLOUR[::-1]),
    "rgba8": filled([*COLOUR, 255]),
    "bgra8": filled([*COLOUR[::-1], 255]),
    "rgb16": filled(256 * COLOUR, ">u2"),
    "bgr16": filled(256 * COLOUR[::-1], "<u2"),
    **{f"bayer_{each}8": mosaic(each) for each in ("rggb", "bggr", "gbrg", "grbg")},
    "bayer_rggb16": 256 * mosaic("rggb").astype("<u2"),
    "yuv422": np.tile([[YUV[1], YUV[0]], [YUV[2], YUV[0]]], (16, 12, 1)).astype("u1"),
    "yuv422_yuy2": np.tile([YUV[:2], YUV[::2]], (16, 12, 1)).astype("u1"),
    "nv12": planar(YUV[1], YUV[2]),
    "nv21": planar(YUV[2], YUV[1]),
    "mono8": filled([77]),
    "mono16": filled([77 * 256], "<u2"),
}


@pytest.mark.parametrize("encoding", RAW)
def test_a_raw_image_with_padded_rows(message, encoding):
    entry = bags.image("/a", 0, "a", RAW[encoding], encoding, padding=5, height=16)
    assert_colour(image_file(message(entry)), 77 if "mono" in encoding else COLOUR)


@pytest.mark.parametrize(
    ("stated", "pixels"),
    [
        ("rgb8; png compressed bgr8", filled(COLOUR)),
        ("rgb8; png compressed rgb8", filled(COLOUR[::-1])),
        ("bayer_grbg8; png compressed ", mosaic("grbg")),
    ],
)
def test_a_compressed_image_keeps_its_bytes_unless_its_colours_are_not_true(message, stated, pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    content = image_file(message(bags.compressed("/a", 0, "a", file.getvalue(), stated)))
    assert_colour(content)
    assert (content == file.getvalue()) == stated.endswith("bgr8")
