from itertools import combinations

import numpy as np
import pytest
import shapely
from nuscenes import NuScenes
from nuscenes.utils.data_classes import LidarPointCloud
from pyquaternion import Quaternion

from flashbev_det.core.geometry.frames import headings
from flashbev_det.data.occupancy import CLASSES, FREE
from flashbev_det.data.synthetic.town import random_town_scene
from flashbev_det.data.tables.labels import DETECTION_CLASSES


@pytest.mark.parametrize(("number", "seconds"), [(1, 0), (2, 4), (3, 4), (1110, 10)])
def test_traffic_keeps_to_the_streets_and_nothing_collides(number, seconds):
    scene = random_town_scene(number, seconds, np.random.default_rng(number))
    layers = {name: shapely.union_all(shapes) for name, shapes in scene.ground.layers.items()}
    drives = np.array([actor.kind != "pedestrian" and actor.speed > 0 for actor in scene.actors])
    is_scenery = np.array([actor.kind in ("building", "tree", "hedge") for actor in scene.actors])
    for time in np.linspace(0, seconds, 4):
        boxes, ego = scene.boxes(time), scene.global_from_ego(time)
        roofs = shapely.polygons(boxes.corners()[:, :4, :2])
        assert shapely.contains_xy(
            layers["drivable_area"], *np.c_[boxes.centre[drives].T, ego[:3, 3]][:2]
        ).all()
        assert not shapely.intersects(layers["drivable_area"], roofs[is_scenery]).any()
        assert not shapely.contains_xy(roofs, *ego[:2, 3]).any()
        assert not shapely.intersects(*np.array(list(combinations(roofs, 2))).T).any()
        way = scene.boxes(time + 0.1).centre - boxes.centre
        cosines = np.cos(np.arctan2(way[:, 1], way[:, 0]) - headings(boxes.axes))
        assert drives.any() and (cosines[drives] > 0.98).all()


def test_the_ground_is_painted_where_the_map_says():
    scene = random_town_scene(1, 0, np.random.default_rng(0))
    ego = shapely.Point(scene.global_from_ego(0)[:2, 3])

    def colours(layer):
        near = [each for each in scene.ground.layers[layer] if each.distance(ego) < 60]
        places = shapely.get_coordinates(shapely.point_on_surface(shapely.intersection(near, ego.buffer(70))))
        assert len(places)
        return scene.ground.colours(*places.T[:, None].astype(np.float32))[0].astype(int)

    assert colours("stop_line").min() > 160
    assert (colours("road_divider") @ (1, 0, -1) > 60).all()
    assert (colours("carpark_area") @ (-1, 0, 1) > 5).all()


def test_occupancy_agrees_with_the_scans_and_the_boxes(town):
    devkit = NuScenes("v1.0-trainval", str(town), verbose=False)
    for sample in devkit.sample[::3]:
        labels = np.load(
            town / "gts" / devkit.get("scene", sample["scene_token"])["name"] / sample["token"] / "labels.npz"
        )
        assert {(each.shape, each.dtype.name) for each in labels.values()} == {((200, 200, 16), "uint8")}
        classes = labels["semantics"]
        record = devkit.get("sample_data", sample["data"]["LIDAR_TOP"])
        path, boxes, _ = devkit.get_sample_data(record["token"], use_flat_vehicle_coordinates=True)
        mount = devkit.get("calibrated_sensor", record["calibrated_sensor_token"])
        points = Quaternion(mount["rotation"]).rotation_matrix @ LidarPointCloud.from_file(path).points[:3]
        voxels = np.floor((points.T + mount["translation"] + (40, 40, 1)) / 0.4).astype(int)
        hit = tuple(voxels[((voxels >= 0) & (voxels < (200, 200, 16))).all(1)].T)
        assert (classes[hit] != FREE).mean() > 0.98 and labels["mask_lidar"][hit].mean() > 0.9
        assert classes[100, 100, 2] == CLASSES.index("driveable_surface")

        for box in (each for each in boxes if np.abs(each.center).max() < 39 and each.name == "vehicle.car"):
            centre = tuple(np.floor((box.center + np.array([40, 40, 1])) / 0.4).astype(int))
            assert CLASSES[classes[centre]] == DETECTION_CLASSES[box.name]
            assert not labels["mask_camera"][centre]  # It is inside.
        ground = labels["mask_camera"][:, :, 2]
        assert 0.2 < ground.mean() < 0.95 and not ground[102, 100]
