"""The radar reader against the devkit, and what it makes of bad files."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import TINY_RADAR, data_settings, edit_table, keyframes_with_radar, read_json, writable_copy
from nuscenes import NuScenes
from nuscenes.utils.data_classes import RadarPointCloud
from nuscenes.utils.geometry_utils import points_in_box
from PIL import Image
from pyquaternion import Quaternion

from flashbev_det.core.errors import UserError
from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.data.dataset import FrameDataset, Needs
from flashbev_det.data.sensors.radar import is_trusted, read_sweep
from flashbev_det.data.synthetic.world import generate_world
from flashbev_det.data.tables.index import RADARS
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.data.tables.splits import select_split
from flashbev_det.data.tables.writer import radar_pcd
from flashbev_det.settings.verbs import Generate
from flashbev_det.viz.style import RADAR
from flashbev_ops import BEVGrid

GRID = BEVGrid((-50, 50, 100), (-50, 50, 100), (-5, 5, 1))


@pytest.fixture(scope="module")
def real(shared, tmp_path_factory):
    return keyframes_with_radar(shared, tmp_path_factory.mktemp("radar") / "root")


@pytest.fixture(scope="module")
def settings():
    return data_settings(*TINY_RADAR, "data.augmentation.bev_rotation=90", "data.augmentation.bev_zoom=0.2")


@pytest.fixture(scope="module")
def devkit(world):
    return NuScenes("v1.0-trainval", str(world), verbose=False)


@pytest.fixture
def root(world, tmp_path):
    return writable_copy(world, tmp_path / "root")


def dataset_of(root, settings, split="val", frame="ego", augment=False, **options):
    chosen = select_split(open_dataset(root, None, **options), split, radar_sweeps=settings.radar_sweeps)
    needs = Needs(("radar",), frame, GRID, {"all": lambda labels: vars(labels.cuboids)})
    return FrameDataset(chosen, settings, needs, augment=augment)


def multisweep(devkit, token, sweeps):
    sample = devkit.get("sample", token)
    found = [
        RadarPointCloud.from_file_multisweep(devkit, sample, name, "LIDAR_TOP", sweeps) for name in RADARS
    ]
    return np.concatenate([np.vstack([cloud.points, ages]).T for cloud, ages in found])


@pytest.mark.parametrize(("sweeps", "filters"), [(1, True), (2, True), (5, True), (5, False)])
def test_real_points_equal_the_devkits(real, settings, monkeypatch, sweeps, filters):
    if not filters:
        for name in ("invalid_states", "dynprop_states", "ambig_states"):
            monkeypatch.setattr(RadarPointCloud, name, range(18))
    settings = replace(settings, radar_sweeps=sweeps, radar_filters=filters)
    dataset = dataset_of(real, settings, "mini_val", "lidar")
    got = dataset[0].frame.radar.numpy()
    want = multisweep(
        NuScenes("v1.0-mini", str(real), verbose=False), dataset.split.keyframes.token[0], sweeps
    )
    assert got.shape == (5 * min(sweeps, 3) * (70 if filters else 125), 19)
    unturned = [*range(6), *range(10, 19)]
    np.testing.assert_allclose(got[:, unturned], want[:, unturned], atol=2e-5, rtol=0)


def test_generated_points_equal_the_devkits_and_their_velocities_are_turned(world, devkit, settings):
    dataset = dataset_of(world, replace(settings, radar_sweeps=5), frame="lidar")
    token = dataset.split.keyframes.token[1]  # Its history reaches past the keyframe before.
    got, want = dataset[1].frame.radar.numpy(), multisweep(devkit, token, 5)

    def turn(record):
        ego = devkit.get("ego_pose", record["ego_pose_token"])
        mount = devkit.get("calibrated_sensor", record["calibrated_sensor_token"])
        return Quaternion(ego["rotation"]) * Quaternion(mount["rotation"])

    data, velocities = devkit.get("sample", token)["data"], []
    for name in RADARS:
        record = devkit.get("sample_data", data[name])
        for _ in range(5):
            cloud = RadarPointCloud.from_file(devkit.get_sample_data_path(record["token"]))
            cloud.remove_close(1.0)
            rotation = (
                turn(devkit.get("sample_data", data["LIDAR_TOP"])).inverse * turn(record)
            ).rotation_matrix
            velocities.append((cloud.points[6:10].T.reshape(-1, 2) @ rotation[:2, :2].T).reshape(-1, 4))
            record = devkit.get("sample_data", record["prev"])
    assert np.abs(want[:, 6:10] - np.concatenate(velocities)).max() > 5
    want[:, 6:10] = np.concatenate(velocities)
    np.testing.assert_allclose(got, want, atol=2e-5, rtol=0)


def test_the_augmentation_moves_points_and_velocities_with_the_labels(world, settings):
    def facts(augment):
        """Each point against the fastest box, in numbers that no turn, flip, shift or zoom changes."""
        item = dataset_of(world, settings, augment=augment)[1]
        points = item.frame.radar.numpy()
        boxes = Cuboids(**{name: values.numpy() for name, values in item.targets["all"].items()})
        box = boxes[np.linalg.norm(boxes.velocity, axis=1).argsort()[-1:]]
        vectors = points[:, :2] - box.centre[:, :2], points[:, 6:8], points[:, 8:10]
        products = [each @ box.velocity[0, :2] / box.size[0, 0] ** 2 for each in vectors]
        return np.sort(products), points[:, 8:10].std(0)

    want, plain = facts(False)
    for _ in range(3):
        got, spread = facts(True)
        assert np.abs(spread - plain).max() > 0.05
        np.testing.assert_allclose(got, want, atol=1e-3)


def test_the_generated_radar_is_sparse_noisy_and_radial(devkit):
    counts, errors, strays, missed, doubted = [], [], 0, 0, 0
    for sample in devkit.sample[1::3]:
        for name in RADARS:
            path, boxes, _ = devkit.get_sample_data(sample["data"][name])
            points = RadarPointCloud.from_file(path, range(18), range(18), range(18)).points
            counts.append(points.shape[1])
            doubted += counts[-1] - RadarPointCloud.from_file(path).nbr_points()
            rays = points[:2] / np.linalg.norm(points[:2], axis=0)
            for x, y in (points[6:8], points[8:10]):
                np.testing.assert_allclose(x * rays[1], y * rays[0], atol=1e-4)

            record = devkit.get("sample_data", sample["data"][name])
            turns = [
                devkit.get(table, record[f"{table}_token"]) for table in ("ego_pose", "calibrated_sensor")
            ]
            radar_from_global = (Quaternion(turns[0]["rotation"]) * Quaternion(turns[1]["rotation"])).inverse
            in_any = np.zeros(counts[-1], bool)
            for box in boxes:
                box.wlh = box.wlh + 0.8
                inside = points_in_box(box, points[:3])
                true = radar_from_global.rotate(devkit.box_velocity(box.token))[:2]
                if np.linalg.norm(true) > 2:
                    errors += ((points[8:10] - true[:, None]) * rays).sum(0)[inside].tolist()
                in_any |= inside
                missed += not inside.any() and abs(box.center[1]) < box.center[0] < 40
            strays += (~in_any).sum()
    assert 10 < np.mean(counts) < 125 and len(errors) > 30
    assert 0.03 < np.median(np.abs(errors)) < 0.2
    assert min(strays, missed, doubted) > 20


def test_radar_changes_nothing_else_of_a_world(tmp_path):
    for sweeps in (0, 2):
        generate_world(tmp_path / str(sweeps), Generate(3, 1, 1, 2, 64, 1, 0, radar_sweeps=sweeps))
    files = [path for path in (tmp_path / "0").rglob("*.*") if path.is_file()]
    assert len(files) > 28 and not list(tmp_path.glob("0/*/RADAR*"))
    assert len(list(tmp_path.glob("2/*/RADAR*/*.pcd"))) == 2 * 2 * 5 * 2
    for path in files:
        other = tmp_path / "2" / path.relative_to(tmp_path / "0")
        if path.stem in ("sensor", "calibrated_sensor", "sample_data", "ego_pose"):
            old = read_json(path)
            assert [record for record in read_json(other) if record in old] == old
        else:
            assert other.read_bytes() == path.read_bytes()
    with pytest.raises(UserError, match="has no radar, which this model needs"):
        select_split(open_dataset(tmp_path / "0", None), "val", radar_sweeps=1)


def test_an_empty_sweep_is_zero_points(root, settings):
    for path in root.glob("*/RADAR*/*.pcd"):
        path.write_bytes(radar_pcd(np.empty(0)))
    assert RadarPointCloud.from_file(str(path)).nbr_points() == 0
    assert dataset_of(root, settings)[0].frame.radar.shape == (0, 19)


def test_a_radar_with_fewer_fields_is_trusted(tmp_path):
    header = "VERSION 0.7\nFIELDS x y z vx_comp vy_comp rcs\nSIZE 4 4 4 4 4 4\nTYPE F F F F F F\nWIDTH 1\n"
    (tmp_path / "own.pcd").write_text(f"{header}HEIGHT 1\nPOINTS 1\nDATA ascii\n9 2 0 3 1 7\n")
    points = read_sweep(tmp_path / "own.pcd")
    assert points[0, [0, 1, 5, 8, 9]].tolist() == [9, 2, 7, 3, 1] and is_trusted(points).all()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: b"", "does not begin with the header"),
        (lambda content: content[400:], "does not begin with the header"),
        (lambda content: content[:200], "cut off"),
        (lambda content: content[:2000], "cut off"),
        (lambda content: content[: content.index(b"binary\n") + 7 + 43 * 60], "60 points, but its header"),
        (lambda content: content.replace(b"POINTS 125", b"POINTS 99999999999"), "damaged|header states"),
        (lambda content: content.replace(b"POINTS 125", b"POINTS many"), "damaged"),
        (lambda content: content.replace(b" rcs ", b" power "), "lacks the fields rcs"),
        (lambda content: content.replace(b"SIZE 4 4 4 1 2", b"SIZE 4 4 4 2 2"), "must be within"),
    ],
)
def test_a_bad_file_is_refused_by_name(shared, tmp_path, damage, cause):
    (tmp_path / "bad.pcd").write_bytes(damage((shared / "radar/sweep.pcd").read_bytes()))
    with pytest.raises(UserError, match=f"the radar sweep .*bad.pcd cannot be used: .*({cause})"):
        read_sweep(tmp_path / "bad.pcd")


def test_check_names_cut_and_missing_sweeps(cli, root, tmp_path):
    cut, lost = min(root.glob("samples/RADAR_BACK_LEFT/*")), min(root.glob("sweeps/RADAR_FRONT/*"))
    cut.write_bytes(cut.read_bytes()[:500])
    lost.unlink()
    with pytest.raises(SystemExit, match=cut.name):
        cli("check", f"data.root={root}", "output_dir=out")
    first, second = read_json(tmp_path / "out/check.json")
    assert first["sensor"] == "RADAR_BACK_LEFT" and cut.name in first["undecodable"][0]
    assert (second["sensor"], second["missing"]) == ("radar sweeps", [f"sweeps/RADAR_FRONT/{lost.name}"])
    cli("check", f"data.root={root}", "data.radars=[]", "output_dir=without")


def test_show_draws_radar(cli, world, tmp_path):
    def pink(folder):
        pixels = np.asarray(Image.open(tmp_path / folder / "000.png").convert("RGB")).astype(int)
        return (np.abs(pixels - RADAR).max(-1) < 40).sum()

    cli("show", f"data.root={world}", "output_dir=with")
    cli("show", f"data.root={world}", "data.radars=[]", "output_dir=without")
    cli("show", *TINY_RADAR, f"data.root={world}", "output_dir=training")
    assert min(pink("with"), pink("training")) > pink("without") + 200


def test_radars_can_be_chosen_or_drop_a_sweep(root, settings):
    whole = dataset_of(root, settings)
    others = dataset_of(root, settings, radars=RADARS[1:])[0].frame.radar
    assert 0 < len(others) < len(whole[0].frame.radar)
    with pytest.raises(UserError, match=r"data\.radars must be some of \[RADAR_FRONT, "):
        dataset_of(root, settings, radars=["RADAR_TOP"])

    def drop(rows):
        token = whole.split.keyframes.token[0]
        rows[:] = [r for r in rows if not (r["sample_token"] == token and "/RADAR_FRONT/" in r["filename"])]

    edit_table(root / "v1.0-trainval", "sample_data", drop)
    dataset = dataset_of(root, settings)
    assert torch.equal(dataset[0].frame.radar, others)
    assert any("1 radar sweeps of val were dropped" in note for note in dataset.split.notes)


def test_missing_sweeps_stop_a_run_with_advice(root, settings):
    shutil.rmtree(root / "sweeps")
    with pytest.raises(UserError, match=r"the radar sweep .* is missing.*data\.radar_sweeps=1 does without"):
        dataset_of(root, settings)
    assert len(dataset_of(root, replace(settings, radar_sweeps=1))[0].frame.radar)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [("ego_pose_token", "lost", "not in ego_pose.json"), ("timestamp", 1.6e9, "must be in microseconds")],
)
def test_a_fault_of_the_radars_records_stops_only_radar(tables, field, value, message):
    edit_table(
        tables,
        "sample_data",
        lambda rows: [r.update({field: value}) for r in rows if "RADAR" in r["filename"]],
    )
    index = open_dataset(tables.parent, None)
    assert len(select_split(index, "val", images=True, sweeps=2).keyframes) == 6
    with pytest.raises(UserError, match=message):
        select_split(index, "val", radar_sweeps=1)
