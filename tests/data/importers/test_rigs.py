"""Radars and each scene's own calibration in the folder format, against a drive that is worked out here."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from helpers import TINY_RADAR, read_json
from nuscenes import NuScenes
from nuscenes.utils.data_classes import RadarPointCloud
from PIL import Image
from pypcd4 import PointCloud
from scipy.spatial.transform import Rotation

from flashbev_det.core.errors import UserError
from flashbev_det.core.geometry.radar import AGE, GROUND_VELOCITY, RCS, RELATIVE_VELOCITY
from flashbev_det.data.sensors.radar_sweeps import gathered
from flashbev_det.data.tables.splits import select_split
from flashbev_det.inference import Radar
from flashbev_det.inference.frame_file import read_frame
from flashbev_det.inference.inputs import require_ground_velocities
from flashbev_det.viz.style import RADAR

TIMES = [0.0, 0.1, 0.18, 0.3]
PLACE = np.array([3.0, 0.8, 0.5])
TURN = Rotation.from_euler("z", 40, degrees=True)
MOUNT = {"translation": PLACE.tolist(), "rotation": np.roll(TURN.as_quat(), 1).tolist()}
QUICK = ["trainer.accelerator=cpu", "trainer.max_steps=2", "data.num_workers=0", "output_dir=run"]
ALL_FRAMES = "empty_frames=true"  # Only one frame of the drive has a box.
RADAR_ALONE = [*TINY_RADAR, "model.branches.camera=null", "data.image_size=null", "data.crop_top=null"]


def vehicle(time):
    """It drives round a bend at 10 m/s."""
    yaw = 1 + 0.4 * time
    return Rotation.from_euler("z", yaw), np.array([100 + 25 * np.sin(yaw), -25 * np.cos(yaw), 0])


def seen(time):
    """Gives 60 targets in the radar's frame, of which 5 move, with their range rates and those at rest."""
    rng = np.random.default_rng(0)
    start = vehicle(0)[1] + vehicle(0)[0].apply(rng.uniform((12, -5, 0), (40, 25, 2), (60, 3)))
    velocity = rng.normal(0, 5, (60, 3)) * (1, 1, 0) * (np.arange(60) < 5)[:, None]

    def local(of_radar, of_targets):
        turn, place = vehicle(of_radar)
        return TURN.inv().apply(turn.inv().apply(start + velocity * of_targets - place) - PLACE)

    later = time + 1e-6
    ranges = [np.linalg.norm(local(*each), axis=1) for each in ((time, time), (later, later), (time, later))]
    return local(time, time), (ranges[1] - ranges[0]) / 1e-6, (ranges[2] - ranges[0]) / 1e-6


def save(path, rows, names):
    rows = rows.astype("<f4")
    if path.suffix == ".pcd":
        PointCloud.from_points(rows, names, [np.float32] * len(names)).save(path)
    elif path.suffix == ".ply":
        header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(rows)}"]
        header += [*(f"property float {name}" for name in names), "end_header\n"]
        path.write_bytes("\n".join(header).encode() + rows.tobytes())
    elif path.suffix == ".bin":
        rows.tofile(path)
    else:
        np.save(path, np.rec.fromarrays(rows.T, names=names) if names else rows)


@pytest.fixture
def drive(tmp_path):
    """Writes a folder with one radar. `speed` gives its velocity from the relative and the ground one."""

    def write(ending=".npy", names="x y z v_r rcs", speed=lambda relative, _: relative, poses=True, **keys):
        folder = tmp_path / "drive"
        (folder / "nose").mkdir(parents=True)
        lines = ["frame,scene,split,timestamp,x,y,z,qx,qy,qz,qw" if poses else "frame,scene,split"]
        for number, time in enumerate(TIMES):
            points, relative, ground = seen(time)
            rows = np.column_stack([points, speed(relative, ground), np.arange(60) - 20])
            save(folder / f"nose/{number}{ending}", rows, names.split())
            turn, place = vehicle(time)
            cells = [number, "bend", "train", *([1.7e9 + time, *place, *turn.as_quat()] if poses else [])]
            lines.append(",".join(map(str, cells)))
        (folder / "frames.csv").write_text("\n".join(lines))
        (folder / "boxes.csv").write_text("frame,class,x,y,z,length,width,height,yaw\n1,bus,25,8,1,12,6,3,0")
        (folder / "rig.yaml").write_text(yaml.safe_dump({"radars": [{"name": "nose", **MOUNT, **keys}]}))
        return folder

    return write


def sweeps_of(index, sample, count=1):
    split = select_split(index, "train", radar_sweeps=count)
    return split.read_sweeps(sample, count, split.keyframes.timestamp[sample], np.eye(4))


def along_rays(points, speeds):
    return speeds[:, None] * points[:, :2] / np.linalg.norm(points, axis=1, keepdims=True)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"ending": ".pcd", "names": "x y z Doppler power"},
        {"ending": ".ply", "names": "x y z radial_velocity snr"},
        {"names": "", "columns": ["x", "y", "z", "velocity", "intensity"]},
        {"ending": ".bin", "columns": ["x", "y", "z", "range_rate", "rcs"]},
        {"speed": lambda _, ground: ground, "names": "x y z v_r_compensated rcs"},
        {"speed": lambda _, ground: ground, "radial_velocity": "compensated"},
        {"speed": lambda _, ground: ground},
        {"speed": lambda relative, _: -relative, "radial_velocity": "reversed"},
        {"speed": lambda relative, _: -relative},
    ],
)
def test_any_radar_gives_both_velocities(imported, drive, keys):
    index = imported(drive(**keys), ALL_FRAMES)
    for sample, time in enumerate(TIMES):
        [sweep] = sweeps_of(index, sample)
        points, relative, ground = seen(time)
        np.testing.assert_allclose(sweep.points[:, :3], points, atol=1e-5)
        np.testing.assert_array_equal(sweep.points[:, RCS], np.arange(60) - 20)
        # At a scene's ends a chord stands for the tangent, which is off by half the turn: 0.024 of 10 m/s.
        error = 0.01 if 0 < sample < 3 else 0.25
        np.testing.assert_allclose(
            sweep.points[:, RELATIVE_VELOCITY], along_rays(points, relative), atol=error
        )
        np.testing.assert_allclose(sweep.points[:, GROUND_VELOCITY], along_rays(points, ground), atol=error)


def test_earlier_scans_are_sweeps_and_boxes_count_their_points(imported, drive):
    index = imported(drive(), ALL_FRAMES)
    sweeps = sweeps_of(index, 3, count=3)
    assert [sweep.points[0, AGE] for sweep in sweeps] == pytest.approx([0, 0.12, 0.2], abs=1e-5)
    still = gathered(sweeps, np.eye(4)).reshape(3, 60, -1)[:, 5:, :3]
    np.testing.assert_allclose(still, still[[0, 0, 0]], atol=1e-4)

    in_box = (np.abs(TURN.apply(seen(TIMES[1])[0]) + PLACE - (25, 8, 1)) < (6, 3, 1.5)).all(1)
    devkit = NuScenes("v1.0-trainval", "out", verbose=False)
    assert devkit.sample_annotation[0]["num_radar_pts"] == in_box.sum() > 0
    cloud = RadarPointCloud.from_file(devkit.get_sample_data_path(devkit.get("sample", "3")["data"]["nose"]))
    np.testing.assert_array_equal(cloud.points.T, sweeps[0].points[:, :AGE])
    pixels = np.asarray(Image.open("out/import.png")).astype(int)[100:]  # The caption has that colour too.
    assert (np.abs(pixels - RADAR).max(-1) < 40).sum() > 60


def test_an_unlabelled_frames_scan_is_a_sweep_of_the_next(imported, drive):
    index = imported(drive())
    assert index.keyframes.token.tolist() == ["1"]
    assert [sweep.points[0, AGE] for sweep in sweeps_of(index, 0, count=3)] == pytest.approx(
        [0, 0.1], abs=1e-5
    )


def test_without_poses_velocities_stay_as_measured(imported, drive):
    [sweep] = sweeps_of(imported(drive(poses=False), ALL_FRAMES), 3, count=3)
    points, relative, _ = seen(TIMES[3])
    for columns in (RELATIVE_VELOCITY, GROUND_VELOCITY):
        np.testing.assert_allclose(sweep.points[:, columns], along_rays(points, relative), atol=1e-5)


def test_what_a_radar_lacks_is_zero(imported, drive, capsys):
    [sweep] = sweeps_of(imported(drive(names="x y z pace echo"), ALL_FRAMES), 1)
    assert len(sweep.points) == 60 and not sweep.points[:, RCS : GROUND_VELOCITY.stop].any()
    assert "0.npy: pace, echo is not used" in capsys.readouterr().out


def test_empty_scans_lost_points_and_linear_powers(imported, drive):
    source, names = drive(), ["x", "y", "z", "power"]
    save(source / "nose/0.npy", np.empty((0, 4)), names)
    save(source / "nose/1.npy", np.array([[np.nan, 0, 0, 1], [9, 0, 0, 255], [9, 1, 0, 255e6]]), names)
    index = imported(source, ALL_FRAMES)
    assert not len(sweeps_of(index, 0)[0].points)
    assert sweeps_of(index, 1)[0].points[:, RCS] == pytest.approx([255, 315])


def test_a_frame_file_takes_such_a_scan(drive):
    source = drive(ending=".bin")
    turn, place = vehicle(0.1)
    later_turn, later_place = vehicle(0.1 + 1e-6)
    own = turn.inv().apply(later_place + later_turn.apply(PLACE) - place - turn.apply(PLACE)) / 1e-6
    keys = {"columns": ["x", "y", "z", "v_r", "rcs"], "ego_velocity": own.tolist(), **MOUNT}
    (source / "frame.yaml").write_text(yaml.safe_dump({"radars": [{"file": "nose/1.bin", **keys}]}))
    points, _, ground = seen(0.1)
    for radar in (*read_frame(source / "frame.yaml")[1].radars, Radar("nose", source / "nose/1.bin", **keys)):
        np.testing.assert_allclose(radar.points[:, GROUND_VELOCITY], along_rays(points, ground), atol=1e-3)


def test_relative_velocities_need_the_radars_own(drive):
    file = drive(ending=".bin") / "nose/1.bin"

    def check(fourth_column, **keys):
        columns = ["x", "y", "z", fourth_column, "rcs"]
        require_ground_velocities([Radar("nose", file, columns=columns, **MOUNT, **keys)])

    with pytest.raises(UserError, match=r"radar nose: .* ego_velocity"):
        check("v_r")
    check("v_r", ego_velocity=[0, 0, 0])
    check("v_r", radial_velocity="compensated")
    check("v_r_comp")
    check("noise")


def test_radars_alone_go_through_every_verb(cli, imported, drive):
    source = drive()
    index = imported(source, ALL_FRAMES)
    assert index.cameras == () and not len(index.scans)
    np.testing.assert_allclose(index.keyframes.global_from_ego[2, :3, 3], vehicle(TIMES[2])[1])
    data = "data.root=out", "data.split=train"
    cli("check", *data)
    cli("show", *data, "output_dir=show")
    cli("train", *RADAR_ALONE, *data, *QUICK, "model.head.score_threshold=0.001")
    found = []
    for choice in ("data.scene=bend", f"source={source}"):
        cli("predict", "checkpoint=run/checkpoints/last.ckpt", choice, "output_dir=found")
        found.append([frame["boxes"] for frame in read_json(Path("found/detections.json"))["frames"]])
    assert found[0] == found[1] and len(found[0]) == 4 and all(found[0])


def test_a_frame_with_only_a_radar_is_kept_for_those_that_read_it(cli, imported, source, checkpoint):
    shutil.copytree(source / "roof", source / "nose")
    with (source / "rig.yaml").open("a") as file:
        file.write("radars: [{name: nose}]\n")
    (source / "bow/0009.png").unlink()
    (source / "roof/0009.npy").unlink()
    index = imported(source)
    assert select_split(index, "train", images=True, radar_sweeps=1).keyframes.token.tolist() == [
        "0008",
        "0009",
    ]
    assert select_split(index, "train", images=True, sweeps=1).keyframes.token.tolist() == ["0008"]
    (source / "nose/0008.npy").write_text("A model without radar does not mind.")
    cli("predict", f"checkpoint={checkpoint}", f"source={source}", "pictures=false", "output_dir=found")
    assert len(read_json(Path("found/detections.json"))["frames"]) == 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"ending": ".bin"}, r"0\.bin cannot be used: .* give the radar `columns:`"),
        ({"ending": ".bin", "columns": [*"xyzabcd"]}, r"0\.bin cannot be used: its 1200 bytes are no whole"),
        (
            {"names": "", "columns": [*"xyz"]},
            r"0\.npy cannot be used: it has 5 columns, but `columns:` names 3",
        ),
        ({"names": "x y h v rcs"}, r"0\.npy cannot be used: it lacks the fields z"),
        ({"speed": lambda relative, _: 1000 * relative}, r"0\.npy cannot be used: a point's velocity is"),
        ({"columns": "xyz"}, r"rig\.yaml: radar nose: columns must list"),
        ({"dtype": "int8"}, r"rig\.yaml: radar nose: dtype must be one of"),
        ({"radial_velocity": "yes"}, r"rig\.yaml: radar nose: radial_velocity must be one of"),
        ({"rotation": [0, 0, 40]}, r"rig\.yaml: radar nose: rotation must be 4 finite numbers"),
        ({"name": "tail"}, r"rig\.yaml: radar tail: .*tail must be a folder"),
    ],
)
def test_a_bad_radar_is_refused_by_name(imported, drive, keys, message):
    with pytest.raises(SystemExit, match=message):
        imported(drive(**keys), ALL_FRAMES)


SCENES = """\
scenes:
  yard 10:
    bow: {intrinsic: [[200, 0, 128], [0, 200, 72], [0, 0, 1]], translation: [2, 0.5, 1]}
    roof: {rotation: [1, 0, 0, 0]}
"""


def test_a_scene_has_its_own_calibration(cli, imported, source, checkpoints):
    with (source / "rig.yaml").open("a") as file:
        file.write(SCENES)
    Image.open(source / "bow/0010.png").resize((256, 144)).save(source / "bow/0010.png")
    index = imported(source)
    frames = index.keyframes
    assert frames.token.tolist() == ["0010", "0008", "0009"]
    assert frames.intrinsics[:, 0, 0, 0].tolist() == [200, 100, 100]
    assert frames.image_size[:, 0, 0].tolist() == [256, 128, 128]
    assert frames.ego_from_camera[:, 0, :3, 3].tolist() == [[2, 0.5, 1], [1.7, 0, 1.5], [1.7, 0, 1.5]]
    ego_from_lidar = np.linalg.inv(frames.global_from_ego) @ index.scans.global_from_lidar[frames.scan]
    np.testing.assert_allclose(ego_from_lidar[:, 0], [[1, 0, 0, 1], [-1, 0, 0, 1], [-1, 0, 0, 1]], atol=1e-9)

    found = []
    for choice in (["data.root=out", "data.scene=yard 10"], [f"source={source}"]):
        cli("predict", f"checkpoint={checkpoints['camera']}", *choice, "pictures=false", "output_dir=found")
        found.append(read_json(Path("found/detections.json"))["frames"][-1]["boxes"])
    assert found[0] == found[1] != []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[yard 9]", "scenes must map a scene's name to its sensors"),
        ("{yard 9: {translation: [1, 0, 0]}}", "scene yard 9 must map a sensor's name"),
        ("{yard 9: {stern: {}}}", "scene yard 9: stern is none of the sensors bow, roof"),
        ("{yard 11: {bow: {}}}", r"scenes names yard 11, which is no scene of frames\.csv"),
        ("{yard 9: {bow: {translation: [1]}}}", "scene yard 9: camera bow: translation must be 3"),
    ],
)
def test_a_bad_scene_is_refused_by_name(imported, source, text, message):
    with (source / "rig.yaml").open("a") as file:
        file.write(f"scenes: {text}\n")
    with pytest.raises(SystemExit, match=rf"rig\.yaml: {message}"):
        imported(source)
