"""A drive's sensors, its ego frame and the source of its poses are chosen, where no key names them."""

import re
from dataclasses import dataclass, field

import numpy as np

from flashbev_det.core.errors import UserError, require
from flashbev_det.data.importers.ground import GroundPlane, ground_in_scans
from flashbev_det.data.importers.rosbag.cameras import CameraInfo, is_rectified
from flashbev_det.data.importers.rosbag.survey import Drive, Topic
from flashbev_det.data.importers.rosbag.transforms import FrameTree, Link, frame_name
from flashbev_det.data.sensors.radar import has_radar_fields
from flashbev_det.settings.recordings import BagChoice

_BASES = ("base_footprint", "base_link")  # The first is on the ground, where the models' grids expect it.
_FIXED = ("odom", "map", "world")  # The first does not jump when the vehicle finds itself on a map.
_RADAR_POINTS = 20_000  # A larger cloud with velocities is of an FMCW LiDAR.
_OFF_THE_GROUND = 0.5  # Metres. A base_link at an axle's height serves as it is.
# Other types that carry a sensor's data, such as a LiDAR's packets or a video.
_SENSOR_TYPE = re.compile("packet|scan|point_?cloud|image|video|livox|radar", re.IGNORECASE)
# The words of a topic that say what it carries, and not which sensor it is of.
_CONTENT = re.compile(r"compressed|(image|points|point_?cloud|cloud)\w*|raw|rect\w*", re.IGNORECASE)


@dataclass(frozen=True)
class BagSensor:
    modality: str  # "lidar", "camera" or "radar"
    topic: Topic
    info: CameraInfo | None = None  # Only a camera has one.

    @property
    def frame(self) -> str:
        return self.topic.frame or (self.info.frame if self.info else "")


@dataclass
class BagRig:
    """A rig is what is taken from a drive."""

    tree: FrameTree
    base: str  # The frame that the ego frame is fixed to.
    ego_from_base: np.ndarray = field(default_factory=lambda: np.eye(4))
    sensors: dict[str, BagSensor] = field(default_factory=dict)  # By name, with the LiDARs first.
    fixed: str | None = None  # The frame of the tree in which the poses are, if they are from the tree.
    odometry: Link | None = None  # Or else their source.
    notes: list[str] = field(default_factory=list)  # What was chosen, and what was left out.

    def ego_from(self, frame: str, microseconds: np.ndarray) -> np.ndarray:
        return self.ego_from_base @ self.tree.at(self.base, frame, microseconds)

    def global_from_ego(self, microseconds: np.ndarray) -> np.ndarray | None:
        """Give the vehicle's poses (N, 4, 4), if the drive has any. One at a time without a pose is NaN."""
        if self.odometry:
            child = self.odometry.child or self.base
            return self.odometry.at(microseconds) @ np.linalg.inv(self.ego_from(child, microseconds))
        return None if self.fixed is None else np.linalg.inv(self.ego_from(self.fixed, microseconds))

    @property
    def pose_lag(self) -> int | None:
        """This tells the poses' clock, as `Topic.lag` does a sensor's."""
        links = [self.odometry] if self.odometry else self.tree.path(self.fixed or self.base, self.base)
        return next((link.lag for link in links or () if link.moves), None)


def choose_rig(drive: Drive, choice: BagChoice, lidar_height: float | None) -> BagRig:
    left_out = {  # By topic, why.
        topic: f"its type {kind} is not read"
        for topic, kind in drive.other_topics.items()
        if _SENSOR_TYPE.search(kind)
    }
    lidars, radars = _clouds(drive, choice, left_out)
    sensors = [*lidars, *_cameras(drive, choice.cameras, left_out), *radars]
    rig = BagRig(drive.tree, _base(drive, choice.ego_frame, sensors, left_out))

    def is_mounted(sensor: BagSensor) -> bool:
        if drive.tree.path(rig.base, sensor.frame) is not None:
            return True
        reason = f"no transform leads from {rig.base} to its frame {sensor.frame}; bag.mounts= can add one"
        require(getattr(choice, f"{sensor.modality}s") is None, f"{sensor.topic.name}: {reason}")
        left_out[sensor.topic.name] = reason
        return False

    sensors = list(filter(is_mounted, sensors))
    _require_some(sensors, drive, left_out)
    for sensor in sensors:
        key = f"bag.{sensor.modality}s"
        require(
            not sensor.topic.fault,
            f"{sensor.topic.name}: {sensor.topic.fault}. {key}=[...] takes other topics",
        )
    rig.sensors = dict(zip(_names([each.topic.name for each in sensors]), sensors, strict=True))
    rig.notes += [f"{each.modality} {name}: {each.topic.name}" for name, each in rig.sensors.items()]
    _stand_on_ground(rig, choice.ego_frame is not None, lidar_height)
    _choose_poses(rig, drive, choice)
    rig.notes += [f"left out: {topic}, since {reason}" for topic, reason in left_out.items()]
    for topic in (each.topic for each in sensors if each.topic.faults):
        reason = next(iter(topic.faults.values()))
        rig.notes.append(f"left out: {len(topic.faults)} messages of {topic.name}, since {reason}")
    return rig


def _require_some(sensors: list[BagSensor], drive: Drive, left_out: dict[str, str]) -> None:
    others = sorted(set(drive.other_topics.values()))
    reasons = [f"{topic} is left out, since {reason}" for topic, reason in left_out.items()]
    reasons = reasons or [f"its other messages are {', '.join(others)}"] * bool(others)
    require(sensors, "; ".join(["it has no PointCloud2, Image or CompressedImage to use", *reasons]))


def _named(drive: Drive, key: str, names: list[str], *, is_cloud: bool) -> list[Topic]:
    """Find the topics that a key lists. Their first slash may be left out."""
    topics = {name.lstrip("/"): each for name, each in drive.sensors.items() if each.is_cloud == is_cloud}
    wanted = [name.lstrip("/") for name in names]
    listed = ",".join(each.name for each in topics.values())
    require(
        len(topics.keys() & set(wanted)) == len(wanted),
        f"bag.{key} must be some of [{listed}], each once, not {names}",
    )
    return [topics[name] for name in wanted]


def _clouds(
    drive: Drive, choice: BagChoice, left_out: dict[str, str]
) -> tuple[list[BagSensor], list[BagSensor]]:
    """Choose the LiDARs, of which the densest comes first, and the radars."""
    named = {
        key: _named(drive, key, getattr(choice, key) or [], is_cloud=True) for key in ("lidars", "radars")
    }
    taken = [*named["lidars"], *named["radars"]]
    clouds = [each for each in drive.sensors.values() if each.is_cloud and each not in taken]
    # A cloud in a sensor's own frame is the original of any that is in the vehicle's.
    for topic in sorted(clouds, key=lambda each: (_is_base(each.frame), -each.points, each.name)):
        is_sparse = topic.points < _RADAR_POINTS
        is_radar = "radar" in topic.name.lower() or (is_sparse and has_radar_fields(topic.fields))
        key = "radars" if is_radar else "lidars"
        if getattr(choice, key) is not None:
            continue
        if topic.frame in _FIXED:
            left_out[topic.name] = f"its points are in {topic.frame}"
        elif "optical" in topic.frame or any(topic.frame == info.frame for info in drive.infos.values()):
            left_out[topic.name] = "it is a camera's"
        elif original := next((each for each in named[key] if _is_copy(topic, each)), None):
            left_out[topic.name] = f"it is of the same sensor as {original.name}"
        else:
            named[key].append(topic)
    lidars = [BagSensor("lidar", each) for each in named["lidars"]]
    return lidars, [BagSensor("radar", each) for each in named["radars"]]


def _is_base(frame: str) -> bool:
    return frame.rpartition("/")[2] in _BASES


def _is_copy(cloud: Topic, other: Topic) -> bool:
    """Tell whether a cloud was made from the `other`, as by a filter, which keeps its frame or its stamps."""
    if _is_base(cloud.frame):
        return 2 * np.isin(cloud.stamps, other.stamps).sum() > len(cloud.stamps)
    return cloud.frame == other.frame


def _cameras(drive: Drive, names: list[str] | None, left_out: dict[str, str]) -> list[BagSensor]:
    """Choose one topic of images for each CameraInfo."""
    if names is not None:
        cameras = [
            BagSensor("camera", each, _info(drive, each))
            for each in _named(drive, "cameras", names, is_cloud=False)
        ]
        for camera in cameras:
            require(camera.info, f"{camera.topic.name} has no CameraInfo with a calibration")
        return cameras

    images = [each for each in drive.sensors.values() if not each.is_cloud]
    cameras = []
    for topic in sorted(images, key=_preference):
        info = _info(drive, topic)
        if "depth" in f"{topic.name} {topic.encoding}".lower() and re.match(
            "16UC1|32FC1|mono16", topic.encoding
        ):
            left_out[topic.name] = "it holds depths"
        elif info is None:
            left_out[topic.name] = "it has no CameraInfo with a calibration"
        elif original := next((each for each in cameras if each.info is info), None):
            left_out[topic.name] = f"it is of the same camera as {original.topic.name}"
        else:
            cameras.append(BagSensor("camera", topic, info))
    return sorted(cameras, key=lambda each: each.topic.name)


def _preference(topic: Topic) -> tuple[object, ...]:
    """Rank a camera's topics: readable, not throttled, in colour, with its whole view, and compressed."""
    rate = round(np.log2(len(topic.stamps) + 1))
    is_raw = "compressed" not in topic.name
    return (
        bool(topic.fault),
        -rate,
        topic.encoding.startswith("mono"),
        is_rectified(topic.name),
        is_raw,
        topic.name,
    )


def _info(drive: Drive, images: Topic) -> CameraInfo | None:
    """Find the CameraInfo beside a topic, as image_transport does, or else the likeliest of its frame."""
    folder = images.name.removesuffix("/compressed").rpartition("/")[0]
    beside = drive.infos.get(f"{folder}/camera_info")
    of_frame = [name for name, info in drive.infos.items() if info.frame == images.frame]
    if beside and (not of_frame or beside.frame == images.frame):
        return beside
    name = max(of_frame, key=lambda name: len({*name.split("/")} & {*images.name.split("/")}), default=None)
    return None if name is None else drive.infos[name]


def _names(topics: list[str]) -> list[str]:
    """Name the sensors after their topics, as briefly as keeps them apart."""
    words = [[word for word in topic.split("/") if word and not _CONTENT.fullmatch(word)] for topic in topics]
    names = [re.sub(r"\W+", "_", "_".join(each)) for each in words]
    whole = [re.sub(r"\W+", "_", topic.strip("/")) for topic in topics]
    names = [
        short if short and names.count(short) == 1 else long for short, long in zip(names, whole, strict=True)
    ]
    return [name if names.count(name) == 1 else f"{name}_{number}" for number, name in enumerate(names, 1)]


def _base(drive: Drive, named: str | None, sensors: list[BagSensor], left_out: dict[str, str]) -> str:
    """Choose the frame that the ego frame is fixed to."""
    _require_some(sensors, drive, left_out)
    frames = sorted({*drive.tree.frames, *(each.frame for each in sensors)})
    if named is not None:
        require(frame_name(named) in frames, f"bag.ego_frame must be one of {', '.join(frames)}, not {named}")
        return frame_name(named)
    bases = sorted(filter(_is_base, frames), key=lambda frame: _BASES.index(frame.rpartition("/")[2]))
    lidars = [each for each in sensors if each.modality == "lidar"]
    for base in bases:
        if any(drive.tree.path(base, each.frame) is not None for each in lidars or sensors):
            return base
    require(
        lidars,
        "it has no LiDAR, and no transform from base_link to a sensor; "
        f"bag.ego_frame= names a frame on the ground with x forward and z up, among {', '.join(frames)}",
    )
    return lidars[0].frame


def _stand_on_ground(rig: BagRig, is_named: bool, lidar_height: float | None) -> None:
    """Put the ego frame on the ground below the rig's base, unless that is on it or a key named it."""
    lidar = next((each for each in rig.sensors.values() if each.modality == "lidar"), None)
    require(lidar or lidar_height is None, "it has no LiDAR, so lidar_height has no effect")
    ground = None
    if lidar and (lidar_height is not None or not is_named):
        mounts = rig.ego_from(lidar.frame, np.array(lidar.topic.stamps))
        mount = mounts[np.isfinite(mounts).all((1, 2)).argmax()]
        scans = [points @ mount[:3, :3].T + mount[:3, 3] for points in lidar.topic.samples]
        ground = ground_in_scans(scans, mount[:3, 3])
        if lidar_height is not None:
            ground = GroundPlane(
                ground.up if ground and not _is_base(rig.base) else np.eye(3)[2], lidar_height - mount[2, 3]
            )
        elif _is_base(rig.base):
            is_off = ground and abs(ground.height) > _OFF_THE_GROUND
            ground = GroundPlane(np.eye(3)[2], ground.height) if ground and is_off else None
        elif ground is None:
            raise UserError(
                f"it has no base_link, and {lidar.topic.name} shows no ground; give lidar_height="
            )
    if ground is None:
        rig.notes.append(f"ego frame: {rig.base}")
        return
    rig.ego_from_base = ground.ego_from_sensor
    level = f", and level, against which that leans by {ground.tilt:.1f} degrees" if ground.tilt else ""
    rig.notes.append(f"ego frame: on the ground, {ground.height:.2f} m below {rig.base}{level}")


def _choose_poses(rig: BagRig, drive: Drive, choice: BagChoice) -> None:
    """Take the poses from a frame of the tree in which the vehicle moves, or else from an Odometry."""
    tree = drive.tree
    above = tree.ancestors(rig.base)
    usual = [frame for name in _FIXED for frame in above if frame.rpartition("/")[2] == name]
    candidates = [*usual, *reversed(above)]
    moving = [frame for frame in candidates if any(link.moves for link in tree.path(frame, rig.base) or ())]
    usable = {
        topic: link
        for topic, link in sorted(drive.odometry.items(), key=lambda item: -len(item[1].rows))
        if tree.path(rig.base, link.child or rig.base) is not None
    }
    # A vehicle that is parked throughout has equal poses in odom, which no mount's frame is called.
    parked = [frame for frame in above if frame == _FIXED[0]]
    source = next(iter([*moving, *usable, *parked]), None)
    if choice.poses == "stationary":
        rig.fixed = rig.base
        rig.notes.append("poses: the rig stands still")
        return
    if choice.poses is not None:
        options = {name.lstrip("/"): name for name in [*above, *usable]}
        require(
            choice.poses.lstrip("/") in options,
            f"bag.poses must be {', '.join([*options.values(), ''])}or stationary, not {choice.poses}",
        )
        source = options[choice.poses.lstrip("/")]
    if source in usable:
        rig.odometry = usable[source]
        rig.notes.append(f"poses: {source}")
    elif source is not None:
        rig.fixed = source
        rig.notes.append(f"poses: the transforms from {source}")
    else:
        apart = "".join(f"no transform leads to the frame of {topic}; " for topic in drive.odometry)
        rig.notes.append(
            f"poses: none, so the motion is unknown ({apart}a fixed rig takes bag.poses=stationary)"
        )
