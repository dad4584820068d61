"""`lidars:` in rig.yaml merges several LiDARs. The expected points are laid out in the world with SciPy."""

import shutil

import numpy as np
import pytest
import yaml
from helpers import read_json
from scipy.spatial.transform import Rotation

from flashbev_det.core.classes import NUSCENES
from flashbev_det.core.geometry.frames import transform
from flashbev_det.data.importers.dataset import index_in_place
from flashbev_det.data.importers.folder import read_folder
from flashbev_det.data.readers import LidarReader
from flashbev_det.data.sensors.lidar import ScanLayout
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.data.tables.splits import select_split
from flashbev_det.settings.data import DataSettings
from flashbev_det.viz.recorded import sample_scene

# The first in the rig is not the first by name. The second looks down from a corner.
MOUNTS = {
    "roof": (Rotation.from_euler("z", 90, degrees=True), [1, 0, 2]),
    "corner": (Rotation.from_euler("ZY", [-130, 25], degrees=True), [-2, -0.9, 1.1]),
}
# By frame: the vehicle's heading and position. It turns as it drives.
POSES = {str(n): (Rotation.from_euler("z", 0.3 * n), [100 + 3 * n, 50 + n, 0]) for n in range(3)}
CRATE = np.array([115, 58, 1.0])  # The centre of a cube of 2 m in the world.
IN_CRATE = {"roof": 30, "corner": 12}


def world_points(lidar):
    """Each LiDAR sees points of its own in the crate, and others on the ground."""
    rng = np.random.default_rng(len(lidar))
    ground = CRATE + rng.uniform((4, -20, -1), (30, 20, -1), (50, 3))
    return np.vstack([CRATE + rng.uniform(-0.6, 0.6, (IN_CRATE[lidar], 3)), ground])


def seen_from(points, *poses):
    for rotation, translation in poses:
        points = rotation.inv().apply(points - translation)
    return points


def wxyz(rotation):
    return np.roll(rotation.as_quat(), 1).tolist()


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "recordings"
    frames = ["frame,split,timestamp_s,x,y,z,qw,qx,qy,qz"]
    boxes = ["frame,class,x,y,z,length,width,height,yaw"]
    for frame, pose in POSES.items():
        for lidar, mount in MOUNTS.items():
            (folder / lidar).mkdir(parents=True, exist_ok=True)
            np.save(folder / lidar / f"{frame}.npy", seen_from(world_points(lidar), pose, mount))
        frames.append(",".join(map(str, [frame, "val", int(frame) / 2, *pose[1], *wxyz(pose[0])])))
        boxes.append(",".join(map(str, [frame, "crate", *seen_from(CRATE, pose), 2, 2, 2, 0])))
    (folder / "frames.csv").write_text("\n".join(frames))
    (folder / "boxes.csv").write_text("\n".join(boxes))
    write_rig(folder)
    return folder


def write_rig(folder, *, beside_lidar=False):
    first, second = ({"name": n, "translation": t, "rotation": wxyz(r)} for n, (r, t) in MOUNTS.items())
    rig = {"lidars": [first, second]}
    if beside_lidar:
        rig = {"lidars": [second], "lidar": {key: first[key] for key in ("translation", "rotation")}}
    (folder / "rig.yaml").write_text(yaml.safe_dump(rig))


def cloud_in_world(split, sample, sweeps):
    settings = DataSettings(root=None, sweeps=sweeps, batch_size=1, num_workers=0, augment=False)
    cloud = LidarReader(settings).read(split, sample)
    return transform(cloud.world_from_lidar, cloud.points[:, :3]), cloud.points[:, 4]


@pytest.mark.parametrize("beside_lidar", [False, True])
def test_the_lidars_form_one_cloud(imported, source, beside_lidar):
    write_rig(source, beside_lidar=beside_lidar)
    split = select_split(imported(source), "val")
    both = np.vstack([world_points(lidar) for lidar in MOUNTS])
    points, ages = cloud_in_world(split, 2, sweeps=3)
    np.testing.assert_allclose(points, np.tile(both, (3, 1)), atol=1e-4)
    np.testing.assert_array_equal(ages, np.repeat([0, 0.5, 1], len(both)))
    np.testing.assert_allclose(
        split.read_scan(2)[:, :3], seen_from(both, POSES["2"], MOUNTS["roof"]), atol=1e-4
    )
    np.testing.assert_allclose(sample_scene(split, 2).points, seen_from(both, POSES["2"]), atol=1e-4)
    assert split.annotations.lidar_points.tolist() == [42] * 3


def test_either_lidar_may_drop_a_frame(cli, imported, source):
    (source / "roof/1.npy").unlink()
    (source / "corner/2.npy").unlink()
    split = select_split(imported(source), "val", sweeps=1)
    assert split.annotations.lidar_points.tolist() == [42, 12, 30]
    for sample, lidar in ((1, "corner"), (2, "roof")):
        np.testing.assert_allclose(cloud_in_world(split, sample, sweeps=1)[0], world_points(lidar), atol=1e-4)
    cli("check", "data.root=out")


def test_intensities_on_different_scales_are_brought_to_one(imported, source, tmp_path):
    for lidar, top in (("roof", 65535), ("corner", 255)):
        for file in (source / lidar).iterdir():
            points = np.load(file)
            np.save(file, np.column_stack([points, np.full(len(points), 0.4 * top)]))
    recordings = read_folder(source, labels=False)
    as_predicted = index_in_place(source, recordings, NUSCENES, ScanLayout(), None, tmp_path / "scratch")
    for index in (imported(source), as_predicted):
        np.testing.assert_allclose(index.read_scan(1)[:, 3], 0.4 * 255, rtol=1e-5)


def test_a_change_of_any_lidars_scan_is_counted(imported, source, tmp_path):
    imported(source)
    np.save(source / "corner/1.npy", np.load(source / "corner/1.npy")[5:])
    assert open_dataset(tmp_path / "out", None).annotations.lidar_points.tolist() == [42, 37, 42]


def test_predict_gives_the_boxes_of_the_merged_cloud(cli, checkpoints, source, tmp_path):
    def boxes(name):
        keys = f"checkpoint={checkpoints['lidar']}", "model.head.score_threshold=0", "pictures=false"
        cli("predict", *keys, f"source={source}", f"output_dir={name}")
        frames = read_json(tmp_path / name / "detections.json")["frames"]
        return np.array([[*box["centre"], box["score"]] for box in frames[-1]["boxes"][:10]])

    of_two = boxes("two")
    shutil.rmtree(source / "corner")
    rig = yaml.safe_load((source / "rig.yaml").read_text())
    (source / "rig.yaml").write_text(yaml.safe_dump({"lidar": rig["lidars"][0]}))
    of_roof = boxes("roof")
    both = np.vstack([world_points(lidar) for lidar in MOUNTS])
    for frame, pose in POSES.items():
        np.save(source / f"roof/{frame}.npy", seen_from(both, pose, MOUNTS["roof"]))
    np.testing.assert_allclose(of_two, boxes("merged"), atol=1e-3)
    assert not np.allclose(of_two, of_roof, atol=1e-3)
