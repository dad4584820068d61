"""ROS 1 bags, ROS 2 bags and MCAP files are read without ROS.

A first pass surveys the topics. From that the rig is chosen and the frames are laid out, and a second pass
unpacks only the messages that a frame takes.
"""

import logging
import os
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from flashbev_det.core.errors import blamed, require
from flashbev_det.core.files import writing
from flashbev_det.core.geometry.frames import quaternions
from flashbev_det.data.importers.recordings import RecordedFrame, Recordings, SensorFile, leading_sensor
from flashbev_det.data.importers.rosbag import messages
from flashbev_det.data.importers.rosbag.cameras import BODY_FROM_OPTICAL, is_body_frame
from flashbev_det.data.importers.rosbag.rig import BagRig, BagSensor, choose_rig
from flashbev_det.data.importers.rosbag.storage import Bag, decode, find_bags
from flashbev_det.data.importers.rosbag.survey import Drive, survey
from flashbev_det.data.importers.rosbag.unindexed import RawMessage
from flashbev_det.data.importers.timing import at_rate, nearest, report_gaps, tolerance_of
from flashbev_det.data.sensors.calibration import CameraCalibration, Mount
from flashbev_det.data.sensors.radar import SELF_DESCRIBED
from flashbev_det.settings.recordings import RecordingSource

log = logging.getLogger(__name__)

# All times are in microseconds.
_OTHER_CLOCK = 2_000_000  # No driver delays its messages by so much more than the others do.
_LAST_MOMENTS = 1_000_000  # Before a cut, the sensors' messages may still have been on their way.
_INSTANT = 50_000  # A radar's own velocity is measured from so long before its sweep until so long after.
_MOST_THREADS = 8


def read_rosbag(source: Path, settings: RecordingSource, scratch: Path) -> Recordings:
    """Read a bag or a folder of bags, with a scene for each drive, and unpack it into `scratch`."""
    require(source.exists(), f"source: there is no {source}")
    paths = find_bags(source)
    require(
        paths, f"source: {source} neither is nor holds a ROS 2 bag or a file that ends in .bag, .mcap or .db3"
    )
    with ExitStack() as stack:
        drives = survey([bag for path in paths for bag in Bag.open(path, stack)])
        scenes: list[_Scene] = []
        for drive in drives:
            name = drive.bags[0].name
            name += f"-{len(scenes) + 1}" if any(name == each.name for each in scenes) else ""
            with blamed(drive.bags[0].path):
                scenes.append(_Scene(name, drive, settings, scratch / str(len(scenes))))
        _check_together(scenes)
        for scene in scenes:
            scene.unpack()

    frames = [frame for scene in scenes for frame in scene.frames]
    if len({frame.name for frame in frames}) < len(frames):  # A simulator's clock starts anew in each bag.
        frames = [replace(frame, name=f"{frame.scene}-{frame.name}") for frame in frames]
    lidars = [
        name for scene in scenes for name, each in scene.rig.sensors.items() if each.modality == "lidar"
    ]
    return Recordings(
        frames,
        is_stationary=settings.bag.poses == "stationary",
        lidar_order=list(dict.fromkeys(lidars)),
        is_unpacked=True,
    )


def _check_together(scenes: list["_Scene"]) -> None:
    posed = {scene.frames[0].global_from_ego is not None: scene.name for scene in scenes}
    require(
        len(posed) == 1,
        f"{posed.get(True)} has poses and {posed.get(False)} has none: import them apart, "
        "and train on both with data.root=[a,b]",
    )


class _Scene:
    """A drive is laid out as `frames`, whose files `unpack` then writes into `folder`."""

    def __init__(self, name: str, drive: Drive, settings: RecordingSource, folder: Path) -> None:
        self.name = name
        self.drive = drive
        self.folder = folder
        self.rig = choose_rig(drive, settings.bag, settings.lidar_height)
        self._files: dict[str, dict[int, Path]] = defaultdict(dict)  # By topic and the message's number.
        self.frames = self._frames(settings.rate, tolerance_of(settings))
        log.info("%s: %d frames\n  %s", name, len(self.frames), "\n  ".join(self.rig.notes))

    def _frames(self, rate: float | None, tolerance: int) -> list[RecordedFrame]:
        """Make a frame for each recording of the leading sensor, with the nearest of each other sensor."""
        sensors = self.rig.sensors
        times = _on_one_clock(self.rig)
        lead = leading_sensor({name: each.modality for name, each in sensors.items()})
        moments = np.unique(times[lead])
        moments = moments[at_rate(moments, rate)]
        origin = str(self.drive.bags[0].path)
        frames = [
            RecordedFrame(str(time), f"{origin}, frame {time}", {}, self.name, "", time)
            for time in moments.tolist()
        ]
        for name, sensor in sensors.items():
            rising, numbers = np.unique(times[name], return_index=True)
            found = nearest(rising, moments, tolerance)
            rows = np.flatnonzero(found >= 0)
            require(
                len(rows),
                f"{sensor.topic.name} has no message within {tolerance / 1e6:g} s of one of "
                f"{sensors[lead].topic.name}; raise tolerance=, or choose bag.{sensor.modality}s=[...]",
            )
            with blamed(sensor.topic.name):
                captures = list(self._captures(name, numbers[found[rows]], rising[found[rows]]))
            for row, capture in zip(rows, captures, strict=True):
                if capture:
                    frames[row].captures[name] = capture

        posed = [
            replace(each, global_from_ego=each.captures[lead].global_from_ego)
            for each in frames
            if lead in each.captures
        ]
        require(posed, f"its poses do not cover the times of {sensors[lead].topic.name}")
        if len(posed) < len(frames):
            log.warning(
                "%s: %d frames are at times without a pose, and are left out.",
                self.name,
                len(frames) - len(posed),
            )
        if any(bag.is_cut_off for bag in self.drive.bags):
            while (
                len(posed) > 1
                and len(posed[-1].captures) < len(sensors)
                and moments[-1] - int(posed[-1].name) < _LAST_MOMENTS
            ):
                posed.pop()
        report_gaps(posed, list(sensors), tolerance)
        taken = {capture.path for frame in posed for capture in frame.captures.values()}
        for files in self._files.values():
            for number in [number for number, path in files.items() if path not in taken]:
                del files[number]
        return posed

    def _captures(self, name: str, numbers: np.ndarray, times: np.ndarray) -> Iterator[SensorFile | None]:
        """Describe these messages of a sensor. One at whose time a pose is unknown is None."""
        sensor = self.rig.sensors[name]
        mounts = self.rig.ego_from(sensor.frame, times)
        poses = self.rig.global_from_ego(times)
        is_known = np.isfinite(mounts if poses is None else poses @ mounts).all((1, 2))
        if sensor.info:
            intrinsic, lens = sensor.info.optics(sensor.topic.name, sensor.topic.size)
            if is_body_frame(sensor.frame, mounts[is_known.argmax()]):
                self.rig.notes.append(f"{sensor.frame} has z up, so {name} is taken to look along its x")
                mounts = mounts @ BODY_FROM_OPTICAL
            mounts = mounts @ sensor.info.frame_from_camera(sensor.topic.name, self.drive.infos.values())
        rotations = quaternions(np.where(is_known[:, None, None], mounts, np.eye(4))[:, :3, :3])
        velocities = _own_velocities(self.rig, sensor, times) if sensor.modality == "radar" else None

        is_checked = False
        for row, number in enumerate(numbers.tolist()):
            if not is_known[row]:
                yield None
                continue
            calibration: Mount | CameraCalibration = Mount(mounts[row, :3, 3], rotations[row])
            if sensor.info:
                calibration = CameraCalibration(intrinsic, Mount(mounts[row, :3, 3], rotations[row]), lens)
                if not is_checked:  # Any lesser doubt is noted when the tables are read.
                    calibration.check_for(sensor.topic.size)
                    is_checked = True
            path = self.folder / name / f"{times[row]}{sensor.topic.ending}"
            self._files[sensor.topic.name][number] = path
            yield SensorFile(
                path,
                calibration,
                sensor.topic.size,
                radar=SELF_DESCRIBED if sensor.modality == "radar" else None,
                velocity=velocities[row]
                if velocities is not None and np.isfinite(velocities[row]).all()
                else None,
                microseconds=int(times[row]),
                global_from_ego=None if poses is None else poses[row],
            )

    def unpack(self) -> None:
        """Write the frames' files. Only a few messages are in memory at a time."""
        sensors = {each.topic.name: each for each in self.rig.sensors.values()}
        for name in self.rig.sensors:
            (self.folder / name).mkdir(parents=True)
        seen: Counter[str] = Counter()
        pending: deque[Future[None]] = deque()
        threads = min(os.cpu_count() or 1, _MOST_THREADS)
        with ThreadPoolExecutor(threads) as pool:
            for bag in self.drive.bags:
                for raw in bag.messages("Unpacking", sensors):
                    if path := self._files[raw.topic].get(seen[raw.topic]):
                        pending.append(pool.submit(_write, bag, raw, sensors[raw.topic], path))
                    seen[raw.topic] += 1
                    if len(pending) > 2 * threads:
                        pending.popleft().result()
            for job in pending:
                job.result()


def _write(bag: Bag, raw: RawMessage, sensor: BagSensor, path: Path) -> None:
    with blamed(f"{bag.path}: {raw.topic} at {path.stem}"):
        message = decode(raw)
        if sensor.modality == "camera":
            content = messages.image_file(message, sensor.topic.size)
        else:
            content = (
                messages.lidar_file(message) if sensor.modality == "lidar" else messages.radar_file(message)
            )
    with writing(path):
        path.write_bytes(content)


def _on_one_clock(rig: BagRig) -> dict[str, np.ndarray]:
    """Give each sensor's times, which are its headers' stamps if those are by the same clock as the others'.

    That is the poses' clock, or else the one nearest to the recorder's. The recorder's relates them all.
    """
    topics = {name: sensor.topic for name, sensor in rig.sensors.items()}
    lag = rig.pose_lag
    if lag is None:
        lag = min((each.lag for each in topics.values() if each.has_stamps), key=abs, default=0)
    times = {}
    for name, topic in topics.items():
        times[name] = np.array(topic.stamps)
        if not topic.has_stamps:
            rig.notes.append(f"{topic.name} has no stamps, so it is timed by its arrival")
            times[name] = np.array(topic.logged) - lag
        elif abs(offset := topic.lag - lag) > _OTHER_CLOCK:
            rig.notes.append(
                f"{topic.name} has a clock of its own, which its arrival sets by {offset / 1e6:+.3f} s"
            )
            times[name] += offset
    return times


def _own_velocities(rig: BagRig, radar: BagSensor, times: np.ndarray) -> np.ndarray | None:
    """Give a radar's velocities (N, 3) over the ground along its own axes, which are NaN where unknown."""
    poses = []
    for shift in (-_INSTANT, 0, _INSTANT):
        if (global_from_ego := rig.global_from_ego(times + shift)) is None:
            return None
        poses.append(global_from_ego @ rig.ego_from(radar.frame, times + shift))
    before, now, after = poses
    return np.einsum("nij,ni->nj", now[:, :3, :3], (after - before)[:, :3, 3]) / (2e-6 * _INSTANT)
