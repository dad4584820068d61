import json
import shutil

import numpy as np
import pytest
import shapely
from map_oracle import LAYERS, devkit_masks
from nuscenes import NuScenes
from nuscenes.map_expansion.map_api import NuScenesMap
from scipy.spatial.transform import Rotation

from flashbev_det.core.errors import UserError
from flashbev_det.core.geometry.frames import affine
from flashbev_det.data.maps import Maps
from flashbev_det.data.tables.expansion import write_maps
from flashbev_det.data.tables.root import open_dataset
from flashbev_ops import BEVGrid

GRID = BEVGrid((-50, 50, 200), (-50, 50, 200), (-1, 1, 1))
CITY = "boston-seaport"


def one_scene(root, layers=None, location=CITY):
    """The least of a dataset that has a map."""
    (root / "tables").mkdir(exist_ok=True)
    (root / "tables/scene.json").write_text(json.dumps([{"token": "s", "name": "scene", "log_token": "l"}]))
    (root / "tables/log.json").write_text(json.dumps([{"token": "l", "location": location}]))
    write_maps(root, {CITY: layers} if layers else {})
    return root / f"maps/expansion/{CITY}.json"


def pose(x, y, *degrees):
    return affine(Rotation.from_euler("ZYX"[: len(degrees)], degrees, degrees=True).as_matrix(), (x, y, 0))


def test_a_towns_masks_equal_the_devkits(town):
    tables, maps = NuScenes("v1.0-trainval", str(town), verbose=False), Maps(town, "v1.0-trainval")
    frames, total, noisy = open_dataset(town, None).keyframes, 0, 0
    for scene in tables.scene:
        devkit = NuScenesMap(str(town), tables.get("log", scene["log_token"])["location"])
        for global_from_ego in frames.global_from_ego[frames.scene == scene["name"]]:
            ours = maps.draw(scene["name"], np.linalg.inv(global_from_ego), GRID, [*LAYERS, "divider"])
            np.testing.assert_array_equal(ours[:-1], devkit_masks(devkit, global_from_ego))
            np.testing.assert_array_equal(ours[-1], ours[-2] | ours[-3])
            total += ours.sum((1, 2))
            noisy += (ours[:-1] != devkit_masks(devkit, global_from_ego, digits=14)).sum()
    assert total.min() > 100
    assert noisy < 0.02 * total[-1]


def test_tangled_shapes_equal_the_devkits_on_any_grid(tmp_path):
    rng = np.random.default_rng(0)

    def blobs(count):
        """Polygons with holes and many bays, which the grid's edge cuts into several parts."""
        discs = shapely.buffer(
            shapely.points(rng.uniform(100, 260, (count, 2))), rng.uniform(2, 14, count), 2
        )
        return list(shapely.get_parts(shapely.union_all(discs)))

    layers = {layer: [*blobs(90), *blobs(8)] for layer in LAYERS[:5]}
    layers["walkway"].append(shapely.Polygon([(150, 150), (200, 200), (200, 150), (150, 200)]))  # Invalid.
    for layer in LAYERS[5:]:
        layers[layer] = list(
            shapely.linestrings(rng.uniform(100, 260, (5, 1, 2)) + rng.normal(0, 30, (5, 4, 2)))
        )
    assert any(polygon.interiors for polygon in layers["drivable_area"])
    one_scene(tmp_path, layers)
    maps, devkit = Maps(tmp_path, "tables"), NuScenesMap(str(tmp_path), CITY)
    for _ in range(12):
        global_from_grid = pose(*rng.uniform(60, 300, 2), rng.uniform(-180, 180), *rng.normal(0, 3, 2))
        metres, cells, zoom = rng.uniform(30, 120, 2), tuple(rng.integers(20, 150, 2)), rng.uniform(0.8, 1.2)
        grid = BEVGrid(
            *[(-zoom * m / 2, zoom * m / 2, n) for m, n in zip(metres, cells, strict=True)], (0, 1, 1)
        )
        zoomed = np.diag([zoom, zoom, zoom, 1]) @ np.linalg.inv(global_from_grid)
        want = devkit_masks(devkit, global_from_grid, metres, cells)
        np.testing.assert_array_equal(maps.draw("scene", zoomed, grid, LAYERS), want)
    assert not maps.draw("scene", np.eye(4), GRID, LAYERS).any()


def test_a_mirrored_grid_that_lies_ahead_shows_the_mirrored_map(tmp_path):
    one_scene(tmp_path, {"walkway": [shapely.box(90, 110, 96, 130)]})  # 10 to 30 m ahead, 4 to 10 m left.
    grid = BEVGrid((0, 40, 40), (-20, 20, 40), (0, 1, 1))
    for sign, columns in ((1, (24, 30)), (-1, (10, 16))):
        grid_from_global = np.diag([1, sign, 1, 1]) @ np.linalg.inv(pose(100, 100, 90, 0))
        cells = np.argwhere(Maps(tmp_path, "tables").draw("scene", grid_from_global, grid, ["walkway"])[0])
        assert [cells.min(0).tolist(), cells.max(0).tolist()] == [[10, columns[0]], [30, columns[1]]]


def test_the_default_worlds_maps_open_in_the_devkit(world, tmp_path):
    frames = open_dataset(world, None).keyframes
    (tmp_path / "maps/expansion").mkdir(parents=True)
    shutil.copy(world / f"maps/expansion/{frames.scene[0]}.json", tmp_path / f"maps/expansion/{CITY}.json")
    ego = frames.global_from_ego[0]
    ours = Maps(world, "v1.0-trainval").draw(frames.scene[0], np.linalg.inv(ego), GRID, LAYERS)
    np.testing.assert_array_equal(ours, devkit_masks(NuScenesMap(str(tmp_path), CITY), ego))
    assert ours[0, 100, 100] and not ours[2, 100, 100]


def test_a_changed_map_is_indexed_again(tmp_path):
    for size in (10, 20):
        one_scene(tmp_path, {"walkway": [shapely.box(0, 0, size, size)]})
        assert (
            Maps(tmp_path, "tables").draw("scene", np.eye(4), GRID, ["walkway"]).sum() == (2 * size + 1) ** 2
        )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: shutil.rmtree(file.parent), "unpack nuScenes' map expansion into"),
        (lambda file: file.unlink(), f"{CITY}.json is missing"),
        (lambda file: file.write_text(file.read_text()[:99]), "not valid JSON"),
        (lambda file: file.write_text("{}"), "is no map of"),
        (lambda file: file.write_text(file.read_text().replace('"1.3"', '"1.2"')), "of version 1.2"),
        (lambda file: file.write_text(file.read_text().replace("node-0", "lost", 1)), "names the token"),
        (lambda file: file.write_text(file.read_text().replace('"x":9.0', '"x":NaN')), "not a finite"),
        (lambda file: one_scene(file.parents[2], location=""), "has no location"),
    ],
)
def test_a_faulty_map_is_named(tmp_path, damage, message):
    damage(one_scene(tmp_path, {"walkway": [shapely.box(0, 0, 9, 9)]}))
    with pytest.raises(UserError, match=message):
        Maps(tmp_path, "tables").draw("scene", np.eye(4), GRID, ["walkway"])
