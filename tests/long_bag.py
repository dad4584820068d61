"""Write a bag of a real vehicle's size, to time its import: python tests/long_bag.py FRAMES FILE.mcap

At 10 Hz it has a LiDAR of 64 x 1,024 points of 32 bytes, and two cameras with JPEGs of 1920 x 1080.
"""

import io
import sys

import bags
import numpy as np
import turning
from PIL import Image

SIZE = (1920, 1080)
K = np.array([[1400.0, 0, 960], [0, 1400, 540], [0, 0, 1]])
CAMERAS = {"front": 0, "back": np.pi}  # Their yaws.
POINT = np.dtype({"names": ["x", "y", "z", "intensity"], "formats": ["<f4"] * 4, "itemsize": 32})


def scan():
    """The rays end on the ground, or on a wall 40 m away."""
    pitch, bearing = np.meshgrid(np.linspace(-0.4, 0.1, 64), np.linspace(-np.pi, np.pi, 1024), indexing="ij")
    distance = 1.9 / np.maximum(-np.tan(pitch), 1.9 / 40)
    points = np.zeros(pitch.shape, POINT)
    points["x"] = distance * np.cos(bearing)
    points["y"] = distance * np.sin(bearing)
    points["z"] = distance * np.tan(pitch)
    points["intensity"] = 30
    return points


def entries(frames):
    points = scan()
    Image.effect_noise(SIZE, 8).convert("RGB").save(jpeg := io.BytesIO(), "JPEG")
    mounts = {
        ("base_link", name): turning.placed(1, 0, 1.5, yaw) @ turning.OPTICAL for name, yaw in CAMERAS.items()
    }
    mounts["base_link", "roof"] = turning.placed(1, 0, 1.9, 0)
    yield bags.transforms("/tf_static", bags.START, mounts)
    for step in range(5 * frames):  # The poses come at 50 Hz.
        time = turning.nanoseconds(step / 50)
        yield bags.transforms("/tf", time, {("odom", "base_link"): turning.vehicle(step / 50)})
        if step % 5 == 0:
            yield bags.cloud("/roof/points", time, "roof", points)
        for name in CAMERAS if step % 5 == 1 else ():
            yield bags.camera_info(f"/{name}/camera_info", time, name, SIZE, K)
            yield bags.compressed(f"/{name}/image_raw/compressed", time, name, jpeg.getvalue())


if __name__ == "__main__":
    bags.write_bag(sys.argv[2], entries(int(sys.argv[1])), chunk_size=2**20)
