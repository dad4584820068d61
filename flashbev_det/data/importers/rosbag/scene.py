"""A drive is laid out as frames, and then the messages that those take are unpacked into files."""

import logging
import os
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from flashbev_det.core.errors import blamed, require
from flashbev_det.core.files import writing
from flashbev_det.core.geometry.frames import quaternions
from flashbev_det.data.importers.recordings import RecordedFrame, SensorFile, leading_sensor
from flashbev_det.data.importers.rosbag import messages
from flashbev_det.data.importers.rosbag.cameras import BODY_FROM_OPTICAL, is_body_frame
from flashbev_det.data.importers.rosbag.rig import BagRig, BagSensor, choose_rig
from flashbev_det.data.importers.rosbag.storage import Bag, decode
from flashbev_det.data.importers.rosbag.survey import Drive
from flashbev_det.data.importers.rosbag.unindexed import RawMessage
from flashbev_det.data.importers.timing import nearest, own_velocities, report_gaps, thinned, tolerance_of
from flashbev_det.data.sensors.calibration import CameraCalibration, Mount
from flashbev_det.data.sensors.radar import SELF_DESCRIBED
from flashbev_det.settings.recordings import RecordingSource

log = logging.getLogger(__name__)

# All times are in microseconds.
_OTHER_CLOCK = 2_000_000  # No driver delays its messages by so much more than the others do.
_LAST_MOMENTS = 1_000_000  # Before a cut, the sensors' messages may still have been on their way.
_MOST_THREADS = 8


class BagScene:
    """A drive is laid out as `frames`, whose files `unpack` then writes into `folder`."""

    def __init__(self, name: str, drive: Drive, settings: RecordingSource, folder: Path) -> None:
        self.name = name
        self.rig = choose_rig(drive, settings.bag, settings.lidar_height)
        self._drive = drive
        self._folder = folder
        self._tolerance = tolerance_of(settings)
        self._lead = leading_sensor({name: each.modality for name, each in self.rig.sensors.items()})
        self._messages: dict[Path, tuple[str, int]] = {}  # Each file's topic, and its message's number there.

        frames = self._with_poses(self._matched_frames())
        if any(bag.is_cut_off for bag in drive.bags):
            self._drop_unfinished(frames)
        self.frames = thinned(frames, settings.rate)
        log.info("%s: %d frames\n  %s", name, len(self.frames), "\n  ".join(self.rig.notes))
        report_gaps(self.frames, list(self.rig.sensors), self._tolerance)

    def _matched_frames(self) -> list[RecordedFrame]:
        """Make a frame for each message of the leading sensor, with the nearest of each other sensor."""
        sensors = self.rig.sensors
        times = _on_one_clock(self.rig)
        moments = np.unique(times[self._lead][sensors[self._lead].topic.sound])
        origin = self._drive.bags[0].path
        frames = [
            RecordedFrame(str(time), f"{origin}, frame {time}", {}, self.name, microseconds=time)
            for time in moments.tolist()
        ]
        for name, sensor in sensors.items():
            sound = sensor.topic.sound
            rising, first = np.unique(times[name][sound], return_index=True)
            found = nearest(rising, moments, self._tolerance)
            rows = np.flatnonzero(found >= 0)
            key = f"bag.{sensor.modality}s"
            require(
                len(rows),
                f"{sensor.topic.name} has no message within {self._tolerance / 1e6:g} s of one of "
                f"{sensors[self._lead].topic.name}; raise tolerance=, or choose {key}=[...]",
            )
            with blamed(sensor.topic.name):
                captures = self._captures(name, rising[found[rows]])
            numbers = sound[first[found[rows]]].tolist()
            for row, number, capture in zip(rows, numbers, captures, strict=True):
                if capture:
                    frames[row].captures[name] = capture
                    self._messages[capture.path] = sensor.topic.name, number
        return frames

    def _with_poses(self, frames: list[RecordedFrame]) -> list[RecordedFrame]:
        """Give each frame its leading sensor's pose, and leave out those at whose time that is unknown."""
        lead = self._lead
        posed = [
            replace(frame, global_from_ego=frame.captures[lead].global_from_ego)
            for frame in frames
            if lead in frame.captures
        ]
        require(posed, f"its poses do not cover the times of {self.rig.sensors[lead].topic.name}")
        if left_out := len(frames) - len(posed):
            log.warning("%s: %d frames are at times without a pose, and are left out.", self.name, left_out)
        return posed

    def _drop_unfinished(self, frames: list[RecordedFrame]) -> None:
        """Remove the last frames before a cut, as far as they lack a sensor."""
        earliest = int(frames[-1].name) - _LAST_MOMENTS
        sensors = len(self.rig.sensors)
        while len(frames) > 1 and len(frames[-1].captures) < sensors and int(frames[-1].name) > earliest:
            frames.pop()

    def _captures(self, name: str, times: np.ndarray) -> list[SensorFile | None]:
        """Describe a sensor's messages of these times. One at whose time a pose is unknown is None."""
        sensor = self.rig.sensors[name]
        mounts = self.rig.ego_from(sensor.frame, times)
        poses = self.rig.global_from_ego(times)
        known = np.flatnonzero(np.isfinite(mounts if poses is None else poses @ mounts).all((1, 2)))
        captures: list[SensorFile | None] = [None] * len(times)
        if not len(known):
            return captures

        is_radar = sensor.modality == "radar"
        velocities = _radar_velocities(self.rig, sensor, times) if is_radar else [None] * len(times)
        for row, calibration in zip(known, self._calibrations(name, mounts[known]), strict=True):
            captures[row] = SensorFile(
                self._folder / name / f"{times[row]}{sensor.topic.ending}",
                calibration,
                sensor.topic.size,
                radar=SELF_DESCRIBED if is_radar else None,
                velocity=velocities[row],
                microseconds=int(times[row]),
                global_from_ego=None if poses is None else poses[row],
            )
        return captures

    def _calibrations(self, name: str, ego_from_frame: np.ndarray) -> Sequence[Mount | CameraCalibration]:
        """Give a sensor's calibration for each pose (N, 4, 4) of its frame, which may move on the vehicle."""
        sensor = self.rig.sensors[name]
        topic = sensor.topic
        if sensor.info is None:
            return _mounts(ego_from_frame)
        frame_from_camera = sensor.info.frame_from_camera(topic.name, self._drive.infos.values())
        if is_body_frame(sensor.frame, ego_from_frame[0]):
            self.rig.notes.append(f"{sensor.frame} has z up, so {name} is taken to look along its x")
            frame_from_camera = BODY_FROM_OPTICAL @ frame_from_camera
        intrinsic, lens = sensor.info.optics(topic.name, topic.size)
        mounts = _mounts(ego_from_frame @ frame_from_camera)
        calibrations = [CameraCalibration(intrinsic, mount, lens) for mount in mounts]
        calibrations[0].check_for(topic.size)  # Any lesser doubt is noted when the tables are read.
        return calibrations

    def unpack(self) -> None:
        """Write the files of the frames and their sweeps. Only a few messages are in memory at a time."""
        sensors = {each.topic.name: each for each in self.rig.sensors.values()}
        moments = [moment for frame in self.frames for moment in frame.moments]
        files = {
            self._messages[each.path]: each.path for frame in moments for each in frame.captures.values()
        }
        for name in self.rig.sensors:
            (self._folder / name).mkdir(parents=True)
        seen: Counter[str] = Counter()
        pending: deque[Future[None]] = deque()
        threads = min(os.cpu_count() or 1, _MOST_THREADS)
        with ThreadPoolExecutor(threads) as pool:
            for bag in self._drive.bags:
                for raw in bag.messages("Unpacking", sensors):
                    if path := files.get((raw.topic, seen[raw.topic])):
                        pending.append(pool.submit(_write, bag, raw, sensors[raw.topic], path))
                    seen[raw.topic] += 1
                    if len(pending) > 2 * threads:
                        pending.popleft().result()
            for job in pending:
                job.result()


def _mounts(poses: np.ndarray) -> list[Mount]:
    return list(map(Mount, poses[:, :3, 3], quaternions(poses[:, :3, :3])))


def _write(bag: Bag, raw: RawMessage, sensor: BagSensor, path: Path) -> None:
    with blamed(f"{bag.path}: {raw.topic} at {path.stem}"):
        message = decode(raw)
        if sensor.modality == "camera":
            content = messages.image_file(message)
        elif sensor.modality == "lidar":
            content = messages.lidar_file(message)
        else:
            content = messages.radar_file(message)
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


def _radar_velocities(rig: BagRig, radar: BagSensor, times: np.ndarray) -> list[np.ndarray | None]:
    """Give a radar's velocity (3,) over the ground along its own axes, at each time at which it is known."""
    if rig.global_from_ego(times[:1]) is None:
        return [None] * len(times)
    velocities = own_velocities(lambda at: rig.global_from_ego(at) @ rig.ego_from(radar.frame, at), times)
    return [each if np.isfinite(each).all() else None for each in velocities]
