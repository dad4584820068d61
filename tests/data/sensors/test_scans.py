"""A scan is read in its stated layout, and refused in any other."""

import numpy as np
import pytest
from nuscenes.utils.data_classes import LidarPointCloud

from flashbev_det.core.errors import UserError
from flashbev_det.data.sensors.lidar import NUSCENES_LAYOUT, ScanLayout, read_scan
from flashbev_det.inference.frame_file import PointSensors
from flashbev_det.settings.data import SensorSource

COLUMNS = ["x,y,z", "x,y,z,intensity", "x,y,z,intensity,ring", "intensity,x,y,z", "x,y,z,time,ring,intensity"]
LAYOUTS = [
    ScanLayout(tuple(columns.split(",")), dtype)
    for columns in COLUMNS
    for dtype in ("float16", "float32", "float64")
]


@pytest.fixture(params=["generated", "boston", "singapore"])
def scan(request, world):
    if request.param == "generated":
        return min(world.glob("samples/LIDAR_TOP/*"))
    files = sorted(request.getfixturevalue("shared").glob("nuscenes/keyframes/samples/LIDAR_TOP/*"))
    return files[request.param == "singapore"]


def columns_of(scan):
    """So many points that the file's size fits every layout."""
    points = np.fromfile(scan, np.float32).reshape(-1, 5)[:24_000]
    return dict(zip(NUSCENES_LAYOUT.columns, points.T, strict=True), time=np.linspace(0, 0.05, 24_000))


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: f"{len(layout.columns)}-{layout.dtype}")
def test_only_the_right_layout_is_read(scan, tmp_path, layout):
    columns, file = columns_of(scan), tmp_path / "scan.bin"
    np.column_stack([columns[name] for name in layout.columns]).astype(layout.dtype).tofile(file)
    want = LidarPointCloud.from_file(str(scan)).points.T[:24_000].astype(layout.dtype)
    want[:, 3] *= "intensity" in layout.columns
    np.testing.assert_array_equal(read_scan(file, layout), np.pad(want, [(0, 0), (0, 1)]))

    for stated in [each for each in LAYOUTS[:9] if each != layout]:  # Those that begin with x, y and z.
        # Without an intensity to go by, half a row, or a row's bytes as one number, can pass for positions.
        halves = stated.dtype == layout.dtype and len(layout.columns) == 2 * len(stated.columns)
        if "intensity" in stated.columns or not (halves or (layout, stated) == (LAYOUTS[9], LAYOUTS[2])):
            with pytest.raises(UserError, match=r"scan\.bin cannot hold .* data\.scan_columns="):
                read_scan(file, stated)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda points: (points * np.float32(100)).tobytes(), "must be in metres"),
        (lambda points: (points + np.float32([600, 1600, 0, 0, 0])).tobytes(), "must be in metres"),
        (lambda points: points.astype(">f4").tobytes(), "cannot hold float32 points"),
        (lambda points: (1000 * points).astype(np.int32).tobytes(), "cannot hold float32 points"),
        (lambda points: (points * np.nan).tobytes(), "none of its points is finite"),
        (lambda points: b"# .PCD v0.7 - Point\n" + points.tobytes(), "the PCD scan .* is damaged"),
    ],
    ids=["centimetres", "global", "big_endian", "integers", "nan", "pcd"],
)
def test_another_kind_of_scan_is_refused(scan, tmp_path, change, message):
    (file := tmp_path / "scan.bin").write_bytes(change(np.fromfile(scan, np.float32).reshape(-1, 5)))
    with pytest.raises(UserError, match=message):
        read_scan(file)


def test_rays_without_a_return_are_no_fault(scan, tmp_path):
    points, file = np.fromfile(scan, np.float32).reshape(-1, 5), tmp_path / "scan.bin"
    np.stack([points * np.nan, points, points * np.nan], axis=1).tofile(file)
    np.testing.assert_array_equal(read_scan(file), read_scan(scan))
    np.stack([points * 0, points, points * 0], axis=1).tofile(file)
    np.testing.assert_array_equal(read_scan(file)[1::3], read_scan(scan))


def test_a_kitti_scan_is_brought_to_the_models_intensity(shared):
    file = shared / "kitti/training/velodyne/000001.bin"
    points = read_scan(file, ScanLayout(("x", "y", "z", "intensity")))
    scaled = PointSensors([(file, np.eye(4))]).read_cloud(ScanLayout(("x", "y", "z", "intensity")), 255)
    assert len(points) == 30_204 and 0.5 < points[:, 3].max() <= 1
    np.testing.assert_allclose(scaled, points * (1, 1, 1, 255, 1), rtol=1e-6)


@pytest.mark.parametrize("columns", [[], ["x", "y"], ["x", "y", "z", "x"], ["X", "Y", "Z"]])
def test_a_layout_needs_its_axes(columns):
    with pytest.raises(UserError, match="must name x, y, z"):
        SensorSource(scan_columns=columns)


def test_most_rays_may_lack_a_return(scan, tmp_path):
    """nuScenes stores those along the sensor's own motion, which is next to nothing in a standing car."""
    points = np.fromfile(scan, np.float32).reshape(-1, 5)
    points[np.random.default_rng(0).random(len(points)) < 0.8, :3] = 1e-6, -3e-5, -2e-6
    points.tofile(tmp_path / "still.bin")
    np.testing.assert_array_equal(read_scan(tmp_path / "still.bin")[:, :4], points[:, :4])
