import numpy as np
import pytest
from PIL import Image

from flashbev_det.data.tables.root import open_data
from flashbev_det.settings.data import SensorSource

RIG = """\
cameras:
  - name: bow
    intrinsic: [[100, 0, 64], [0, 100, 36], [0, 0, 1]]
    translation: [1.7, 0, 1.5]
    rotation: [0.5, -0.5, 0.5, -0.5]
lidar:
  name: roof
  translation: [1, 0, 2]
  rotation: [0, 0, 0, 1]
"""
BOXES = """\
frame,class,x,y,z,length,width,height,yaw,vx,vy,track
0008,forklift,12.5,-3.25,1.1,3.2,1.25,2.2,0.35,,,7
0008,vélo cargo,-4.125,6.5,0.6,1.6,0.7,1.2,-1.571,2,0.5,
0009,forklift,13.5,-3.25,1.1,3.2,1.25,2.2,0.35,,,7
0010,forklift,8,2,0.875,3,1.5,1.75,3.1,0,0,7
"""
# The vehicle heads along the map's y, at 2 m/s.
FRAMES = """\
frame,scene,timestamp,x,y,z,qw,qx,qy,qz
0008,yard 9,1700000000.25,1204.5,-2310.75,0,0.70710678,0,0,0.70710678
0009,yard 9,1700000000.75,1204.5,-2309.75,0,0.70710678,0,0,0.70710678
0010,yard 10,1700003600,15.125,4,0.5,1,0,0,0
"""


@pytest.fixture
def source(tmp_path):
    """Three frames of one camera and a LiDAR that faces backwards, with points all around."""
    folder, rng = tmp_path / "my recordings", np.random.default_rng(0)
    for sensor in ("bow", "roof"):
        (folder / sensor).mkdir(parents=True)
    for frame in ("0008", "0009", "0010"):
        Image.fromarray(rng.integers(256, size=(72, 128, 3), dtype=np.uint8)).save(
            folder / f"bow/{frame}.png"
        )
        np.save(folder / f"roof/{frame}.npy", rng.uniform((-15, -8, -2, 0), (15, 8, 1, 255), (9000, 4)))
    for name, text in (("rig.yaml", RIG), ("boxes.csv", BOXES), ("frames.csv", FRAMES)):
        (folder / name).write_text(text, "utf-8")
    return folder


@pytest.fixture
def imported(cli, tmp_path):
    """Imports a folder into `out`, and gives the dataset's index as a verb would open it."""

    def run(source, *overrides, to="out"):
        cli("import", f"source={source}", f"output_dir={to}", *overrides)
        return open_data(SensorSource(root=str(tmp_path / to)))

    return run
