"""Folders whose sensors are not in step, against a drive that is known in closed form."""

import numpy as np
import pytest
import turning

from flashbev_det.core.geometry.radar import GROUND_VELOCITY
from flashbev_det.data.importers.timing import Trajectory, at_rate

NAMES = {
    "nanoseconds": lambda seconds: str(turning.nanoseconds(seconds)),
    "seconds": lambda seconds: f"{1700000000 + seconds:.6f}",
    "since power-on": lambda seconds: f"{round(1000 * seconds) + 500:06d}",
}


@pytest.mark.parametrize("name", NAMES.values(), ids=NAMES)
def test_each_file_has_the_pose_of_its_own_time(imported, tmp_path, name):
    folder = turning.write_folder(tmp_path / "drive", name)
    turning.write_labels(folder / "boxes.csv", range(6), name=name)
    index = imported(folder)
    assert sorted(index.keyframes.token) == [name(frame / 10) for frame in range(6)]
    turning.check_geometry(index)
    assert index.annotations.lidar_points.tolist() == [40] * 6


def test_a_radar_sees_the_post_stand_still_from_the_first_frame_to_the_last(imported, tmp_path):
    index = imported(turning.write_folder(tmp_path / "drive", sensors=("roof", "front", "nose")))
    for sample in range(6):
        [sweep] = index.read_sweeps(sample, 1, 0, np.eye(4))
        place = sweep.world_from_radar @ [*sweep.points[0, :3], 1]
        np.testing.assert_allclose(place[:3], turning.POST, atol=1e-3)
        assert np.abs(sweep.points[:, GROUND_VELOCITY]).max() < 0.01


def test_files_that_are_too_far_from_a_frame_are_not_taken(imported, tmp_path):
    folder = turning.write_folder(tmp_path / "drive")
    with pytest.raises(SystemExit, match=r"within tolerance=0\.01 seconds"):
        imported(folder, "tolerance=0.01")
    index = imported(folder, "tolerance=0.035")
    assert index.cameras == ("front",) and index.scans.lidar_count == 1


def test_frames_csv_may_time_files_of_any_names(imported, tmp_path):
    folder = turning.write_folder(
        tmp_path / "drive", lambda seconds: f"at{seconds:.3f}", sensors=("roof", "front")
    )
    rows = ["frame,timestamp_s,x,y,z,qw,qx,qy,qz"]
    for file in folder.glob("*/*"):
        seconds = float(file.stem[2:])
        pose = [*turning.vehicle(seconds)[:3, 3], np.cos(seconds / 4), 0, 0, np.sin(seconds / 4)]
        rows.append(",".join(map(str, [file.stem, seconds + 9, *pose])))
    (folder / "frames.csv").write_text("\n".join(rows))
    index = imported(folder)
    assert len(index.keyframes) == 6
    turning.check_geometry(index)


def test_sensors_in_step_keep_a_frame_that_the_lidar_dropped(imported, source):
    for table in ("frames.csv", "boxes.csv"):
        (source / table).unlink()
    for file in list(source.glob("*/00*")):
        file.rename(file.with_stem(str(1700000000000 + 50 * int(file.stem))))
    (source / "roof/1700000000450.npy").unlink()
    index = imported(source)
    assert index.has_scan.tolist() == [True, False, True]


def test_a_trajectory_follows_a_bend_but_bridges_no_gap():
    times = np.array([0, 0.5, 1, 1.5, 9])
    path = Trajectory((1e6 * times).astype(int), np.array(list(map(turning.vehicle, times))))
    wanted = np.array([-0.05, 0.25, 1.1, 5, -0.5])
    poses = path.at((1e6 * wanted).astype(int))
    np.testing.assert_allclose(poses[:3], list(map(turning.vehicle, wanted[:3])), atol=1e-5)
    assert np.isnan(poses[3:]).all()


@pytest.mark.parametrize(("rate", "step"), [(2, 5), (5, 2), (10, 1), (30, 1)])
def test_a_lower_rate_is_even_despite_jitter(rate, step):
    times = 100_000 * np.arange(200) + np.random.default_rng(0).integers(-9000, 9000, 200)
    assert at_rate(times, rate).tolist() == list(range(0, 200, step))
