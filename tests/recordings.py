"""A generated world as the folder that `flashbev import` reads. The devkit does the reading."""

import csv
from pathlib import Path

import numpy as np
import yaml
from nuscenes import NuScenes
from nuscenes.eval.detection.utils import category_to_detection_name
from nuscenes.utils.splits import create_splits_scenes
from pyquaternion import Quaternion

YARD_CAMERAS = {"CAM_FRONT": "bow", "CAM_BACK": "stern", "CAM_FRONT_LEFT": "port", "CAM_FRONT_RIGHT": "right"}
YARD_CLASSES = {"car": "tug", "truck": "forklift", "pedestrian": "worker"}


def write_recordings(
    world, folder, cameras=YARD_CAMERAS, classes=YARD_CLASSES, *, lidar="roof", velocity=False
):
    """Returns `folder`. A frame is named by its number, as 000007, and keeps its scene and its split.

    Args:
        cameras: The new name of each camera that is kept.
        classes: The new name of each detection class that is kept.
        lidar: The LiDAR's new name, or None to leave it out.
        velocity: Whether `boxes.csv` has vx and vy, besides its tracks.

    The folder has one rig, which is that of the first scene. In the world each scene's rig differs by a
    little, and each camera has its own time, so boxes fit the images only nearly.
    """
    devkit, folder = NuScenes("v1.0-trainval", str(world), verbose=False), Path(folder)
    sensors = cameras | ({"LIDAR_TOP": lidar} if lidar else {})
    for name in sensors.values():
        (folder / name).mkdir(parents=True)
    (folder / "rig.yaml").write_text(yaml.safe_dump(_rig(devkit, cameras, lidar)))

    frames, boxes, validation = [], [], create_splits_scenes()["val"]
    for number, sample in enumerate(devkit.sample):
        frame, scene = f"{number:06d}", devkit.get("scene", sample["scene_token"])["name"]
        for channel, name in sensors.items():
            file = Path(devkit.get_sample_data_path(sample["data"][channel])).resolve()
            (folder / name / f"{frame}{file.suffix}").symlink_to(file)
        pose = devkit.get(
            "ego_pose", devkit.get("sample_data", sample["data"]["LIDAR_TOP"])["ego_pose_token"]
        )
        split = "val" if scene in validation else "train"
        frames.append([frame, scene, split, sample["timestamp"], *pose["translation"], *pose["rotation"]])
        for annotation in sample["anns"]:
            box = devkit.get_box(annotation)
            if name := classes.get(category_to_detection_name(box.name)):
                box.velocity = devkit.box_velocity(annotation)
                box.translate(-np.array(pose["translation"]))
                box.rotate(Quaternion(pose["rotation"]).inverse)
                track = devkit.get("sample_annotation", annotation)["instance_token"]
                numbers = [*box.center, *box.wlh[[1, 0, 2]], box.orientation.yaw_pitch_roll[0]]
                boxes.append([frame, name, *numbers, track, *box.velocity[: 2 * velocity]])

    write_csv(folder / "frames.csv", "frame,scene,split,timestamp,x,y,z,qw,qx,qy,qz", frames)
    write_csv(
        folder / "boxes.csv", "frame,class,x,y,z,length,width,height,yaw,track" + ",vx,vy" * velocity, boxes
    )
    return folder


def write_csv(path, header, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header.split(","), *rows])


def _rig(devkit, cameras, lidar):
    def entry(channel, name):
        capture = devkit.get("sample_data", devkit.sample[0]["data"][channel])
        mount = devkit.get("calibrated_sensor", capture["calibrated_sensor_token"])
        intrinsic = {"intrinsic": mount["camera_intrinsic"]} if channel in cameras else {}
        return {"name": name, "translation": mount["translation"], "rotation": mount["rotation"], **intrinsic}

    rig = {"cameras": [entry(*names) for names in cameras.items()]}
    return rig | ({"lidar": entry("LIDAR_TOP", lidar)} if lidar else {})
