"""The folder format has a `rig.yaml`, a folder for each sensor, `frames.csv` and `boxes.csv`."""

import logging
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from flashbev_det.core.errors import UserError, blamed, require
from flashbev_det.core.geometry.region import Region
from flashbev_det.data.importers.matching import Match, Matches, match_files
from flashbev_det.data.importers.names import (
    IMAGES,
    SCANS,
    FrameNames,
    entry_of,
    files_by_frame,
    in_natural_order,
)
from flashbev_det.data.importers.recordings import RecordedFrame, Recordings, SensorFile, leading_sensor
from flashbev_det.data.importers.sheets import ONLY_SCENE, find_table, read_boxes, read_frames
from flashbev_det.data.importers.timing import USUAL_TOLERANCE, report_gaps
from flashbev_det.data.sensors.calibration import (
    Mount,
    parse_rig_file,
    read_calibration,
    read_mount,
    refuse_misspelt,
    warn_of_unused,
)
from flashbev_det.data.sensors.image_files import image_size
from flashbev_det.data.sensors.plausibility import check_count
from flashbev_det.data.sensors.radar import FORMAT_KEYS, read_format
from flashbev_det.data.tables.labelled import parse_region

log = logging.getLogger(__name__)

_KEYS = ("cameras", "lidar", "lidars", "radars", "scenes", "labelled", "stationary")
_AT_ORIGIN = {"translation": [0, 0, 0], "rotation": [1, 0, 0, 0]}
_NO_VALUE = (None, "", "null", "~")  # The file's values all stay text.

Entry = dict[str, object]  # A mapping of the rig file.


@dataclass(frozen=True)
class RigSensor:
    """This is a sensor as the rig file describes it, with the files of its folder."""

    kind: str  # "camera", "lidar" or "radar"
    entry: Entry
    files: dict[str, Path]  # By frame.


@dataclass(frozen=True)
class RigFile:
    """This is the content of `rig.yaml`."""

    path: Path
    sensors: dict[str, RigSensor]  # By name.
    scenes: dict[str, dict[str, Entry]]  # By scene and sensor: the keys that replace the sensor's own.
    labelled: Region | None
    is_stationary: bool  # Whether it stands still, as on a pole.

    def add_captures(self, frames: list[RecordedFrame], matches: Matches) -> None:
        """Give each frame its sensors' files, with the calibration of its scene."""
        with blamed(self.path):
            unknown = sorted(self.scenes.keys() - {frame.scene for frame in frames})
            require(not unknown, f"scenes names {', '.join(unknown)}, which is no scene of frames.csv")
            for name, own in matches.items():
                groups: dict[str | None, list[RecordedFrame]] = defaultdict(list)
                for frame in frames:
                    if frame.name in own:
                        is_own = name in self.scenes.get(frame.scene, {})
                        groups[frame.scene if is_own else None].append(frame)
                for scene, group in groups.items():
                    taken = [own[frame.name] for frame in group]
                    for frame, capture in zip(group, self._captures(name, scene, taken), strict=True):
                        match = own[frame.name]
                        frame.captures[name] = replace(
                            capture, microseconds=match.microseconds, global_from_ego=match.global_from_ego
                        )

    def _captures(self, name: str, scene: str | None, matches: list[Match]) -> list[SensorFile]:
        sensor = self.sensors[name]
        entry = sensor.entry | (self.scenes[scene][name] if scene else {})
        files = [sensor.files[match.name] for match in matches]
        owner = f"{sensor.kind} {name}"
        with blamed(f"scene {scene}") if scene else nullcontext(), blamed(owner):
            if sensor.kind == "camera":
                return _images(name, entry, files)
            radar = read_format(entry) if sensor.kind == "radar" else None
            refuse_misspelt(entry, ("columns", "radial_velocity") if radar else ())
            mount = _mount(owner, {key: entry[key] for key in entry if not (radar and key in FORMAT_KEYS)})
            return [SensorFile(path, mount, radar=radar) for path in files]


def read_folder(source: Path, tolerance: int = USUAL_TOLERANCE, *, labels: bool = True) -> Recordings:
    """Read the recordings in `source`. Without `labels`, any `boxes.csv` is left unread."""
    require(source.is_dir(), f"source: {source} is not a folder")
    rig = read_rig(source)
    recorded = in_natural_order({name for sensor in rig.sensors.values() for name in sensor.files})
    names = FrameNames(recorded)
    if table := find_table(source, "frames"):
        frames = read_frames(table, names)
    else:
        frames = [RecordedFrame(name, str(source), {}, ONLY_SCENE) for name in recorded]

    place = {name: number for number, name in enumerate(recorded)}
    scenes = {name: number for number, name in enumerate(in_natural_order({each.scene for each in frames}))}
    frames.sort(key=lambda frame: (scenes[frame.scene], frame.microseconds or 0, place[frame.name]))
    if rig.is_stationary:
        _stand_still(frames)
    files = {name: sensor.files for name, sensor in rig.sensors.items()}
    lead = leading_sensor({name: sensor.kind for name, sensor in rig.sensors.items()})
    frames, matches = match_files(frames, files, lead, tolerance)
    is_in_step = all(match.name == frame for own in matches.values() for frame, match in own.items())
    if table and (left_out := len(recorded if is_in_step else files[lead]) - len(frames)):
        log.warning("%d recorded frames are not in %s, and are left out.", left_out, table.name)
    rig.add_captures(frames, matches)
    _check_gaps(source, frames, list(rig.sensors), tolerance)
    lidars = [name for name, sensor in rig.sensors.items() if sensor.kind == "lidar"]
    recordings = Recordings(
        frames, labelled=rig.labelled, is_stationary=rig.is_stationary, lidar_order=lidars
    )
    path = find_table(source, "boxes") if labels else None
    if path is None:
        return recordings

    boxes = read_boxes(path, names)
    listed = np.isin(boxes.frame, [frame.name for frame in frames])
    require(listed.any(), f"{path} has no boxes" + (" of the frames in frames.csv" if len(boxes) else ""))
    if not listed.all():
        first = boxes.origin[listed.argmin()]
        log.warning("%d boxes are of frames that are left out. The first is in %s.", (~listed).sum(), first)
    return replace(recordings, boxes=boxes[listed])


def _stand_still(frames: list[RecordedFrame]) -> None:
    for frame in frames:
        require(
            frame.global_from_ego is None,
            f"{frame.origin}: it gives a pose, but rig.yaml has `stationary: true`; keep one of the two",
        )
        frame.global_from_ego = np.eye(4)


def _check_gaps(source: Path, frames: list[RecordedFrame], sensors: list[str], tolerance: int) -> None:
    """Report dropped files, and refuse sensors whose files match neither by name nor by time."""
    require(
        len(sensors) == 1 or any(len(frame.captures) > 1 for frame in frames),
        f"{source}: no two of {', '.join(sensors)} have a frame in common; "
        "the files of one frame must have the same name in each sensor's folder, "
        f"or be named by times that are within tolerance={tolerance / 1e6:g} seconds",
    )
    report_gaps(frames, sensors, tolerance)


def read_rig(source: Path) -> RigFile:
    """Read `rig.yaml`. A single LiDAR needs none: its frame is then the ego frame."""
    path = entry_of(source, "rig.yaml", "rig.yml") or source / "rig.yaml"
    folders = _sensor_folders(source)
    scanned = [name for name, endings in folders.items() if endings == SCANS]
    if path.is_file():
        content = parse_rig_file(path)
    else:
        is_kitti = any((source / name).is_dir() for name in ("label_2", "training/calib"))
        hint = "; flashbev import takes KITTI's layout with format=kitti" if is_kitti else ""
        require(
            len(folders) == len(scanned) == 1 and not hint,
            f"{source} has no rig.yaml, which only a single folder of scans can do without{hint}",
        )
        content = {"lidar": {}}

    with blamed(path):
        content = content if isinstance(content, dict) else {}
        content = {key: value for key, value in content.items() if value not in _NO_VALUE}
        others = [str(key) for key in content if key not in _KEYS]
        refuse_misspelt(content, _KEYS)
        stationary = str(content.get("stationary", "false")).lower()
        require(stationary in ("true", "false"), f"stationary must be true or false, not {stationary}")
        sensors = _sensors(source, content, scanned)
        labelled = parse_region(content["labelled"]) if "labelled" in content else None
        require(
            not (labelled and labelled.cameras) or content.get("cameras"),
            "labelled is the cameras' view, but there are no cameras",
        )
        rig = RigFile(
            path, sensors, _scenes(content.get("scenes", {}), sensors), labelled, stationary == "true"
        )
    if others:
        log.warning("%s: %s is not used; its keys are %s.", path, ", ".join(others), ", ".join(_KEYS))
    if unused := [name for name in folders if name not in sensors]:
        log.warning("%s names no sensor %s, so those files are left out.", path, ", ".join(unused))
    return rig


def _sensor_folders(source: Path) -> dict[str, tuple[str, ...]]:
    """Find the folders that hold images or scans, and give each the endings of its kind."""
    found: dict[str, tuple[str, ...]] = {}
    for folder in sorted(source.iterdir()):
        if folder.is_dir() and not folder.name.startswith("."):
            for endings in (IMAGES, SCANS):
                if any(file.name.lower().endswith(endings) for file in folder.glob("[!.]*")):
                    found[folder.name] = endings
    return found


def _sensors(source: Path, content: Entry, scanned: list[str]) -> dict[str, RigSensor]:
    """List the sensors. `lidar:` needs no name if one of the `scanned` folders is left over for it."""
    cameras, radars, lidars = (_listed(content, kind) for kind in ("camera", "radar", "lidar"))
    if cameras:
        check_count(len(cameras))
    if (lidar := content.get("lidar")) is not None:
        if not isinstance(lidar, dict):
            raise UserError(
                "lidar must be one sensor, with name, translation and rotation; lidars takes a list"
            )
        taken = [entry["name"] for entry in (*cameras, *radars, *lidars)]
        spare = [name for name in scanned if name not in taken]
        lidars.insert(0, _named({"name": spare[0]} | lidar if len(spare) == 1 else lidar, "lidar"))

    sensors: dict[str, RigSensor] = {}
    for kind, entries in (("camera", cameras), ("radar", radars), ("lidar", lidars)):
        endings = IMAGES if kind == "camera" else SCANS
        for entry in entries:
            name = str(entry["name"])
            require(name not in sensors, f"two sensors are called {name}")
            with blamed(f"{kind} {name}"):
                files = files_by_frame(source / name, endings)
                require(
                    files,
                    f"{source / name} must be a folder with its files, which end in {', '.join(endings)}",
                )
            sensors[name] = RigSensor(kind, entry, files)
    require(sensors, "it must have `cameras:`, `lidar:`, `lidars:` or `radars:`")
    return sensors


def _listed(content: Entry, kind: str) -> list[Entry]:
    """Give the entries of all sensors of one `kind`."""
    entries = content.get(f"{kind}s", [])
    if not isinstance(entries, list):
        raise UserError(f"{kind}s must be a list")
    return [_named(entry, f"{kind} {number}") for number, entry in enumerate(entries, 1)]


def _named(entry: object, owner: str) -> Entry:
    """Give back a sensor's entry, if its name can be that of a folder."""
    name = entry.get("name") if isinstance(entry, dict) else None
    is_folder_name = (
        isinstance(name, str) and name not in ("", ".", "..") and not {"/", "\\", "\0"} & set(name)
    )
    if isinstance(entry, dict) and is_folder_name:
        return entry
    raise UserError(f"{owner} needs a name, which is that of its folder beside this file")


def _scenes(scenes: object, sensors: dict[str, RigSensor]) -> dict[str, dict[str, Entry]]:
    form = "as in `scenes: {north: {front: {translation: [1.7, 0, 1.5]}}}`"
    if not isinstance(scenes, dict):
        raise UserError(f"scenes must map a scene's name to its sensors, {form}")
    for scene, own in scenes.items():
        require(
            isinstance(own, dict) and all(isinstance(keys, dict) for keys in own.values()),
            f"scene {scene} must map a sensor's name to the keys that differ, {form}",
        )
        unknown = [name for name in own if name not in sensors]
        require(
            not unknown, f"scene {scene}: {', '.join(unknown)} is none of the sensors {', '.join(sensors)}"
        )
    return dict(scenes)


def _images(name: str, entry: Entry, files: list[Path]) -> list[SensorFile]:
    calibration = read_calibration(entry)
    warn_of_unused(name, entry)
    size = image_size(files[0])
    calibration.check_for(size)  # Any lesser doubt is noted when the tables are read.
    for path in files:
        width, height = image_size(path)
        require(
            (width, height) == size,
            f"{path} is {width} x {height} and {files[0].name} is {size[0]} x {size[1]}, "
            "but an intrinsic belongs to one size",
        )
    return [SensorFile(path, calibration, size) for path in files]


def _mount(owner: str, entry: Entry) -> Mount:
    others = [str(key) for key in entry if key not in ("name", *_AT_ORIGIN)]
    if others and set(_AT_ORIGIN) <= set(entry):
        log.warning("%s of the %s is not used.", ", ".join(others), owner)
    # Beside a key that we do not know, a missing pose is more likely misspelt than meant as the origin.
    return read_mount(entry if others else _AT_ORIGIN | entry)
