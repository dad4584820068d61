"""Bags that other libraries wrote are imported, and compared with a drive that is known in closed form."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing
from dataclasses import replace

import bags
import numpy as np
import pytest
import turning
import yaml
from backports import zstd
from scipy.spatial.transform import Rotation
from turning import SIZE, K, check_geometry, entries, nanoseconds

from flashbev_det.core.geometry.radar import GROUND_VELOCITY, RELATIVE_VELOCITY
from flashbev_det.data.importers.rosbag.storage import Bag
from flashbev_det.data.tables.clouds import read_cloud


def names(frames):
    return [str(nanoseconds(frame / 10) // 1000) for frame in frames]


def without(log, *topics):
    return [entry for entry in log if entry[0] not in topics]


@pytest.fixture
def printed(capsys):
    return lambda: "".join(capsys.readouterr())


@pytest.fixture
def from_bag(imported, tmp_path):
    return lambda log, *keys, name="drive.mcap": imported(bags.write_bag(tmp_path / name, log), *keys)


@pytest.mark.parametrize("container", bags.CONTAINERS)
def test_every_sensor_of_a_turning_vehicle_sees_the_post_in_its_place(from_bag, container, printed):
    index = from_bag(entries(), "format=rosbag", name=container)
    assert index.keyframes.token.tolist() == names(range(6))
    assert (index.cameras, index.scans.lidar_count, index.has_motion) == (("front",), 2, True)
    np.testing.assert_allclose(index.keyframes.global_from_ego[4], turning.vehicle(0.4), atol=1e-6)
    check_geometry(index)
    [sweep] = index.read_sweeps(3, 1, 0, np.eye(4))
    assert np.linalg.norm(sweep.points[:, RELATIVE_VELOCITY]) > 15
    assert np.abs(sweep.points[:, GROUND_VELOCITY]).max() < 0.01
    said = printed()
    assert "camera front: /front/image_raw/compressed" in said and "cut off" not in said
    assert not [path for path in index.root.rglob("*") if path.is_symlink() or path.name.startswith(".")]


def test_poses_from_odometry_and_a_lower_rate(from_bag):
    index = from_bag(entries(11, poses="/wheel/odom"), "rate=2")
    assert index.keyframes.token.tolist() == names([0, 5, 10])
    check_geometry(index)
    # The scans in between are sweeps, each with the pose of its own time. The images are not kept.
    scans = index.scans[index.scans.history(index.keyframes.scan[2], 10)]
    points = read_cloud(index.root, scans)
    post = points[points[:, 3] == 200]
    assert len(post) == 400 and np.abs(post[:, :3] - turning.seen("roof", 1, turning.POST)).max() < 0.08
    np.testing.assert_allclose(np.unique(post[:, 4])[1::2], np.arange(10) / 10, atol=1e-6)
    sweeps = index.read_sweeps(2, 5, 0, np.eye(4))
    assert len(sweeps) == 5 and max(np.abs(each.points[:, GROUND_VELOCITY]).max() for each in sweeps) < 0.01
    assert len(list(index.root.glob("samples/front/*"))) == 3


def test_a_file_of_mounts_adds_one_and_corrects_another(from_bag, tmp_path, printed):
    log = without(entries(2, ("roof", "front")), "/tf_static")
    wrong = {("base_link", "roof"): turning.placed(0, 0, 1.9, 0)}
    log.append(bags.transforms("/tf_static", bags.START, wrong))
    assert not from_bag(log).cameras and "bag.mounts= can add one" in printed()
    shutil.rmtree(tmp_path / "out")

    roof, front = (turning.placed(*turning.MOUNTS[name]) for name in ("roof", "front"))
    poses = {
        ("base_link", "roof"): roof,
        ("roof", "front_optical"): np.linalg.inv(roof) @ front @ turning.OPTICAL,
    }
    mounts = [
        {
            "parent": parent,
            "child": child,
            "translation": pose[:3, 3].tolist(),
            "rotation": np.roll(Rotation.from_matrix(pose[:3, :3]).as_quat(), 1).tolist(),
        }
        for (parent, child), pose in poses.items()
    ]
    (tmp_path / "mounts.yaml").write_text(yaml.safe_dump(mounts))
    index = from_bag(log, "bag.mounts=mounts.yaml")
    assert index.cameras == ("front",)
    check_geometry(index)


def test_damaged_messages_and_unread_sensors_are_named_and_left_out(from_bag, printed, monkeypatch):
    log = entries(6, ("roof", "front"))
    for topic, number in (("/roof/points", 2), ("/front/image_raw/compressed", 0)):
        [entry for entry in log if entry[0] == topic][number][2]["data"] = b""
    monkeypatch.setitem(bags._FIELDS, "velodyne_msgs/VelodyneScan", "string data")
    index = from_bag([*log, ("/packets", "velodyne_msgs/VelodyneScan", {"data": ""}, bags.START)])
    assert index.keyframes.token.tolist() == names([0, 1, 3, 4, 5])
    assert (index.keyframes.image_file[:, 0] != b"").tolist() == [False, True, True, True, True]
    check_geometry(replace(index, keyframes=index.keyframes[1:]))
    said = printed()
    assert "1 messages of /roof/points" in said and "1 messages of /front/image_raw/compressed" in said
    assert "/packets, since its type velodyne_msgs/msg/VelodyneScan is not read" in said


def test_keys_choose_the_topics(from_bag):
    index = from_bag(
        entries(), "bag.lidars=[/corner/points]", "bag.cameras=[]", "bag.radars=[]", "bag.poses=odom"
    )
    assert index.keyframes.token[0] == str(nanoseconds(0.041) // 1000)
    assert not index.cameras and not len(index.radars.channels)
    check_geometry(index)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("bag.lidars=[/points]", "bag.lidars must be some of .*/roof/points"),
        ("bag.ego_frame=body", "bag.ego_frame must be one of base_link"),
        ("bag.poses=map", "bag.poses must be odom"),
        ("tolerance=0.02", "/corner/points has no message within 0.02 s"),
        ("data.scan_dtype=float64", "layout has no effect"),
    ],
)
def test_a_wrong_key_is_named_and_leaves_nothing(from_bag, tmp_path, key, message):
    with pytest.raises(SystemExit, match=message):
        from_bag(entries(2), key)
    assert not (tmp_path / "out").exists()


def test_copies_depths_and_maps_are_left_out(from_bag, printed):
    log = entries(2, ("roof", "front"))
    for time in map(nanoseconds, (0, 0.1)):
        points = turning.scan("roof", 0)
        log += [
            bags.cloud("/roof/filtered", time, "roof", points[:50]),
            bags.cloud("/merged", time, "base_link", np.tile(points, (2, 1))),
            bags.cloud("/map_cloud", time, "odom", points),
            bags.cloud("/front/points", time, "front_optical", points),
            bags.image("/front/image_raw", time, "front_optical", np.zeros((240, 320, 3), "u1"), "rgb8"),
            bags.image("/front/depth", time, "front_optical", np.zeros((240, 320), "<u2"), "16UC1"),
            bags.image("/debug/view", time, "", np.zeros((20, 20), "u1"), "mono8"),
            ("/chatter", "std_msgs/String", {"data": "hello"}, time),
        ]
    index = from_bag(log)
    check_geometry(index)
    assert (index.cameras, index.scans.lidar_count) == (("front",), 1)
    assert printed().count("left out: ") == 7


@pytest.mark.parametrize("pitch", [0, 12])
def test_without_a_base_link_the_ego_frame_stands_on_the_ground_below_the_lidar(from_bag, pitch):
    lean = Rotation.from_euler("y", pitch, degrees=True).as_matrix()
    points = turning.scan("roof", 0)
    points[:, :3] = points[:, :3] @ lean
    index = from_bag([bags.cloud("/points", nanoseconds(n / 10), "velodyne", points) for n in range(3)])
    np.testing.assert_allclose(index.scans.global_from_lidar[0, :3], np.c_[lean, [0, 0, 1.9]], atol=0.01)
    assert not index.has_motion


def test_a_base_link_high_above_the_ground_is_lowered(from_bag):
    mount = bags.transforms("/tf_static", bags.START, {("base_link", "roof"): turning.placed(0, 0, 0.9, 0)})
    index = from_bag(
        [mount, bags.cloud("/points", bags.START, "/roof", turning.scan("roof", 0))], "bag.poses=stationary"
    )
    mounted = np.linalg.inv(index.keyframes.global_from_ego[0]) @ index.scans.global_from_lidar[0]
    assert mounted[2, 3] == pytest.approx(1.9) and index.is_stationary


def test_a_lidar_that_shows_no_ground_needs_its_height(from_bag):
    log = [bags.cloud("/points", bags.START, "velodyne", turning.scan("roof", 0)[:20])]
    with pytest.raises(SystemExit, match="give lidar_height="):
        from_bag(log)
    assert from_bag(log, "lidar_height=0.7").scans.global_from_lidar[0, 2, 3] == 0.7


def test_a_camera_that_names_its_body_frame(from_bag):
    log = entries(2, ("roof", "front"))
    for topic, _, message, _ in log:
        if topic.startswith("/front"):
            message["header"]["frame_id"] = "front"
    check_geometry(from_bag(log))


@pytest.mark.parametrize("clock", ["power-on", "zero", "replayed"])
def test_sensors_on_other_clocks(from_bag, clock):
    log = entries(4)
    for topic, _, message, _ in log:
        if topic == "/corner/points" and clock != "replayed":
            stamp = message["header"]["stamp"]
            stamp |= (
                {"sec": stamp["sec"] - 1_699_999_000} if clock == "power-on" else {"sec": 0, "nanosec": 0}
            )
    index = from_bag([(*entry[:3], entry[3] + 10**15 * (clock == "replayed")) for entry in log])
    assert index.keyframes.token.tolist() == names(range(4))
    check_geometry(index)


def test_frames_without_a_pose_are_left_out(from_bag, printed):
    log = [entry for entry in entries(8, ("roof",)) if entry[0] != "/tf" or entry[3] > nanoseconds(0.25)]
    assert from_bag(log).keyframes.token.tolist() == names(range(2, 8))
    assert "2 frames are at times without a pose" in printed()


def test_a_slow_sensor_serves_two_frames(from_bag):
    log = entries(6, ("roof", "corner"))
    slow = [entry for entry in log if entry[0] == "/corner/points"][::2]
    index = from_bag(without(log, "/corner/points") + slow)
    check_geometry(index)
    scans = index.scans
    is_linked = scans.previous != np.arange(len(scans))
    assert set((scans.timestamp - scans.timestamp[scans.previous])[is_linked]) == {100_000, 200_000}


def test_a_folder_of_bags_has_a_scene_for_each_drive(imported, tmp_path):
    log = sorted(entries(6), key=lambda entry: entry[3])
    bags.write_bag(tmp_path / "logs/monday_0.bag", log[:20], compression="bz2")
    bags.write_bag(tmp_path / "logs/monday_1.bag", log[20:])  # It has no tf_static.
    bags.write_bag(tmp_path / "logs/tuesday.mcap", entries(2, ("roof",), first=100), compression="zstd")
    index = imported(tmp_path / "logs")
    assert index.keyframes.scene.tolist() == ["monday_0"] * 6 + ["tuesday"] * 2


@pytest.mark.parametrize(
    ("name", "compression", "zeros"),
    [
        ("a.mcap", "none", 0),
        ("a.mcap", "zstd", 0),
        ("a.mcap", "none", 9999),
        ("a.bag", "none", 9999),
        ("a.bag", "bz2", 0),
        ("a.db3", "none", 0),
    ],
)
def test_a_bag_that_was_cut_off_gives_its_whole_frames(imported, tmp_path, printed, name, compression, zeros):
    path = bags.write_bag(tmp_path / "log" / name, entries(20), compression=compression, chunk_size=2**15)
    content = path.read_bytes()
    path.write_bytes(content[: int(0.6 * len(content))] + bytes(zeros))
    index = imported(path.parent)  # The recorder writes its metadata.yaml last.
    count = len(index.keyframes)
    assert 9 <= count <= 13 and index.keyframes.token.tolist() == names(range(count))
    check_geometry(index)
    assert printed().count("was cut off") == 1


@pytest.mark.parametrize("has_zeros", [False, True])
def test_a_database_that_is_cut_anywhere_gives_all_its_earlier_messages_unchanged(tmp_path, has_zeros):
    """Its tree of pages has three levels, so most cuts remove a page that SQLite needs to find any row."""
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 600, 900)
    path = bags.write_bag(
        tmp_path / "a.db3", [bags.cloud("/a", n, "a", rng.random((size, 4))) for n, size in enumerate(sizes)]
    )
    with closing(sqlite3.connect(path)) as database:
        rows = database.execute("SELECT timestamp, data FROM messages").fetchall()
    content = path.read_bytes()
    for length in rng.integers(len(content) - 4096, size=12):
        path.write_bytes(content[:length].ljust(len(content) * has_zeros, b"\0"))
        with ExitStack() as stack:
            [bag] = Bag.open(path, stack, tmp_path)
            got = sorted((raw.nanoseconds, raw.data) for raw in bag.messages(""))
        assert bag.is_cut_off and set(got) <= set(rows)
        assert abs(len(got) / len(rows) - length / len(content)) < 0.03


@pytest.mark.parametrize("mode", ["file", "message"])
def test_a_compressed_ros2_bag_without_its_metadata(imported, tmp_path, mode):
    log = sorted(entries(6), key=lambda entry: entry[3])
    first = bags.write_bag(tmp_path / "log/log_0.db3", log[:20])
    bags.write_bag(tmp_path / "log/log_1.db3", log[20:])
    if mode == "file":
        first.with_suffix(".db3.zstd").write_bytes(zstd.compress(first.read_bytes()))
        first.unlink()
    else:
        with closing(sqlite3.connect(first, isolation_level=None)) as database:
            database.create_function("compressed", 1, zstd.compress)
            database.execute("UPDATE messages SET data = compressed(data)")
    index = imported(first.parent)
    assert index.keyframes.token.tolist() == names(range(6))
    check_geometry(index)


def test_messages_in_sqlites_write_ahead_log_are_not_lost(imported, tmp_path):
    whole = bags.write_bag(tmp_path / "whole.db3", entries(4))
    live = bags.write_bag(tmp_path / "live/a.db3", entries(4))
    with closing(sqlite3.connect(live, isolation_level=None)) as database:
        database.execute("DELETE FROM messages WHERE id > 8")
        database.execute("ATTACH ? AS whole", (str(whole),))
        database.execute("PRAGMA main.journal_mode=WAL")
        database.execute("INSERT INTO main.messages SELECT * FROM whole.messages WHERE id > 8")
        shutil.copytree(live.parent, tmp_path / "lost")
    assert len(imported(tmp_path / "lost").keyframes) == 4


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (lambda *at: bags.image(*at, np.zeros((240, 320), "<f4"), "32FC1"), "encoding 32FC1 is not read"),
        (lambda *at: bags.compressed(*at, b"\0\0\0\1frame", "h264"), "format h264 is not read"),
        (
            lambda *at: bags.image(*at, np.zeros((120, 160), "u1"), "mono8"),
            "160 x 120, and its CameraInfo is of 320",
        ),
    ],
)
def test_images_that_cannot_be_used_are_refused_by_name(from_bag, image, message):
    log = [*entries(1, ("roof", "front")), image("/front/image", bags.START, "front_optical")]
    with pytest.raises(SystemExit, match=f"/front/image: .*{message}"):
        from_bag(without(log, "/front/image_raw/compressed"))


def test_a_file_of_another_kind_is_refused(imported, tmp_path):
    (tmp_path / "a.bag").write_text("not a bag")
    with pytest.raises(SystemExit, match=r"a\.bag is no ROS bag"):
        imported(tmp_path / "a.bag")
    with pytest.raises(SystemExit, match=r"no PointCloud2.*std_msgs/msg/String"):
        imported(bags.write_bag(tmp_path / "b.mcap", [("/chatter", "std_msgs/String", {"data": ""}, 1)]))


@pytest.mark.parametrize("own_frame", [False, True])
def test_a_stereo_pair_with_a_window_and_binning(from_bag, own_frame):
    """The left camera's images are raw and the right one's are rectified, 0.3 m along the rectified x."""
    rectification = Rotation.from_rotvec([0.01, 0.03, -0.02]).as_matrix()
    left = turning.placed(1, 0, 1.5, 0) @ turning.OPTICAL
    right = left @ np.block([[rectification.T, rectification.T @ [[0.3], [0], [0]]], [0, 0, 0, 1]])
    projection = np.array([[380.0, 0, 330, 0], [0, 380, 250, 0], [0, 0, 1, 0]])
    shifted = projection - np.outer([1, 0, 0], [0, 0, 0, 380 * 0.3])
    raw = np.array([[400.0, 0, 340], [0, 400, 260], [0, 0, 1]])
    shared = {"d": (-0.1, 0.02, 0, 0, 0), "binning": 2, "roi": (20, 10, 640, 480)}
    frame = "right" if own_frame else "left"
    pixels = np.zeros(SIZE[::-1], "u1")
    index = from_bag(
        [
            bags.transforms("/tf_static", 0, {("base_link", "left"): left, ("base_link", "right"): right}),
            bags.camera_info(
                "/left/camera_info", 1, "left", (700, 500), raw, r=rectification, p=projection, **shared
            ),
            bags.camera_info("/right/camera_info", 1, frame, (700, 500), 2 * K, p=shifted, **shared),
            bags.image("/left/image_raw", bags.START, "left", pixels, "mono8"),
            bags.image("/right/image_rect", bags.START, frame, pixels, "mono8"),
        ]
    )
    frames = index.keyframes
    np.testing.assert_allclose(frames.ego_from_camera[0], [left, right], atol=1e-9)
    # The first binned pixel's centre lies between the window's first two.
    binned = [
        [[200, 0, 159.75], [0, 200, 124.75], [0, 0, 1]],
        [[190, 0, 154.75], [0, 190, 119.75], [0, 0, 1]],
    ]
    np.testing.assert_allclose(frames.intrinsics[0], binned)
    assert [lens and lens.coefficients for lens in frames.lenses(0)] == [shared["d"], None]


def test_a_bag_is_imported_without_torch(tmp_path):
    bags.write_bag(tmp_path / "a.mcap", entries(2))
    script = "import sys; from flashbev_det.cli.main import main; main(); print('torch' in sys.modules)"
    command = [sys.executable, "-c", script, "import", "source=a.mcap"]
    assert subprocess.run(command, cwd=tmp_path, check=True, capture_output=True).stdout.endswith(b"False\n")
