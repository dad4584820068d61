"""ROS 1 bags, ROS 2 bags and MCAP files are read without ROS.

A first pass surveys the topics. From that the rig is chosen and the frames are laid out, and a second pass
unpacks only the messages that a frame takes.
"""

from contextlib import ExitStack
from pathlib import Path

from flashbev_det.core.errors import blamed, require
from flashbev_det.data.importers.recordings import Recordings, name_apart
from flashbev_det.data.importers.rosbag.scene import BagScene
from flashbev_det.data.importers.rosbag.storage import Bag, find_bags
from flashbev_det.data.importers.rosbag.survey import survey
from flashbev_det.data.importers.rosbag.transforms import read_mounts
from flashbev_det.settings.recordings import RecordingSource


def read_rosbag(source: Path, settings: RecordingSource, scratch: Path) -> Recordings:
    """Read a bag or a folder of bags, with a scene for each drive, and unpack it into `scratch`."""
    require(source.exists(), f"source: there is no {source}")
    paths = find_bags(source)
    require(
        paths, f"source: {source} neither is nor holds a ROS 2 bag or a file that ends in .bag, .mcap or .db3"
    )
    mounts = read_mounts(Path(settings.bag.mounts).expanduser()) if settings.bag.mounts else []
    with ExitStack() as stack:
        scenes: list[BagScene] = []
        for drive in survey([bag for path in paths for bag in Bag.open(path, stack, scratch)]):
            drive.tree.overrule(mounts)
            name = drive.bags[0].name
            name += f"-{len(scenes) + 1}" if any(name == each.name for each in scenes) else ""
            with blamed(drive.bags[0].path):
                scenes.append(BagScene(name, drive, settings, scratch / str(len(scenes))))
        _check_together(scenes)
        for scene in scenes:
            scene.unpack()

    frames = [frame for scene in scenes for frame in scene.frames]
    name_apart(frames)  # A simulator's clock starts anew in each bag.
    lidars = [
        name for scene in scenes for name, each in scene.rig.sensors.items() if each.modality == "lidar"
    ]
    return Recordings(
        frames,
        is_stationary=settings.bag.poses == "stationary",
        lidar_order=list(dict.fromkeys(lidars)),
        is_unpacked=True,
    )


def _check_together(scenes: list[BagScene]) -> None:
    posed = {scene.frames[0].global_from_ego is not None: scene.name for scene in scenes}
    require(
        len(posed) == 1,
        f"{posed.get(True)} has poses and {posed.get(False)} has none: import them apart, "
        "and train on both with data.root=[a,b]",
    )
