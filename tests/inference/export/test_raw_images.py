"""A graph prepares raw images as the reader does for training and prediction."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from helpers import TINY, train_settings
from PIL import Image

from flashbev_det.core.geometry.frames import affine
from flashbev_det.core.geometry.lens import Lens, PinholeView
from flashbev_det.data.readers import CameraImage, CameraReader
from flashbev_det.inference.export.raw_images import RawCamera, RawImages

LENSES = [
    None,
    Lens((-0.3, 0.08, 0.01, -0.01)),
    Lens((0.05, 0, 0, 0), fisheye=True, views=(PinholeView(40, 5), PinholeView(-60, field=120))),
]


@pytest.fixture(scope="module")
def settings():
    return train_settings(*TINY).data


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("resize", [None, "nearest"])
def test_any_size_crop_and_lens(settings, resize, seed):
    rng = np.random.default_rng(seed)
    size = (16 * rng.integers(2, 6, 2)).tolist()
    settings = replace(settings, image_size=size, resize=resize, crop_top=None if resize else rng.random())
    cameras = []
    for number, lens in enumerate(LENSES):
        height, width = size if seed == 0 else rng.integers(20, 400, 2)
        noise = Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8))
        # OpenCV 4 samples at 32nds of a pixel, which would show in noise.
        image = noise.resize((width // 8, height // 8), 0).resize(noise.size) if lens else noise
        intrinsic = affine(np.eye(2) * 0.6 * max(width, height), (0.52 * width, 0.47 * height))
        cameras.append(RawCamera(str(number), np.asarray(image), intrinsic, lens))

    raw = RawImages(cameras, settings)
    got = raw(*raw.examples(2, torch.device("cpu")).values())
    recorded = [
        CameraImage(partial(nullcontext, Image.fromarray(each.pixels)), each.intrinsic, np.eye(4), each.lens)
        for each in cameras
    ]
    want = CameraReader(settings).prepare(recorded, np.eye(4)).images
    assert got.shape == (2, 4, 3, *size) and not torch.equal(got[0], got[1])
    error = (got[0] - want).abs()
    if resize == "nearest":
        assert error.max() < 0.02
    else:  # The reader rounds after each axis, and a view's black edge is a step.
        assert error[0].max() < 1.05 and error.max() < 6 and error.mean() < 0.4
