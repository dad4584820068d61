"""Recordings become the records of nuScenes' tables."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby, pairwise
from typing import cast

import numpy as np

from flashbev_det.core.errors import require
from flashbev_det.data.importers.recordings import SCAN_GAP, RecordedFrame, Recordings
from flashbev_det.data.tables.origin import token
from flashbev_det.data.tables.writer import TableWriter, box_fields

_NOMINAL_INTERVAL = 500_000  # Microseconds between frames without timestamps. They only order the frames.
_BOX_GAP = 10_000_000  # The most microseconds between two linked boxes.


class ImportedTables:
    """The tables of some recordings are collected in `writer`.

    Args:
        points: (M, 2): the LiDAR points in each box, or -1, and the radar points.
        filename: Gives the path from the dataset's root, for a frame and one of its sensors.
    """

    def __init__(
        self, recordings: Recordings, points: np.ndarray, filename: Callable[[RecordedFrame, str], str]
    ) -> None:
        self.writer = TableWriter()
        self.origins: dict[str, str] = {}  # By token: the file and line that a record comes from.
        self._filename = filename
        self._has_motion = recordings.has_motion
        self._frames = {frame.name: frame for frame in recordings.frames}
        self._times = {
            frame.name: number * _NOMINAL_INTERVAL if frame.microseconds is None else frame.microseconds
            for number, frame in enumerate(recordings.moments)
        }
        for scene, frames in groupby(recordings.frames, lambda frame: frame.scene):
            self._add_scene(scene, list(frames), scene if scene in recordings.maps else "")
        self._add_boxes(recordings, points)

    def _add_scene(self, name: str, frames: list[RecordedFrame], location: str) -> None:
        writer = self.writer
        scene = token("scene", name)
        samples = [writer.add_sample(frame.name, scene, self._times[frame.name]) for frame in frames]
        writer.add_scene(scene, name, writer.add_log(token("log", name), name, location=location), samples)

        # By sensor: each frame that it recorded, with the tokens of its sample and its calibration.
        recorded: dict[str, list[tuple[RecordedFrame, str, str]]] = defaultdict(list)
        for keyframe in frames:
            for frame in keyframe.moments:
                self._add_pose(frame)
                for sensor in frame.captures:
                    recorded[sensor].append((frame, keyframe.name, self._add_calibration(frame, sensor)))

        for sensor, entries in recorded.items():
            files = [self._add_file(sensor, *entry) for entry in entries]
            if entries[0][0].captures[sensor].modality == "camera":
                writer.link("sample_data", files)
            else:
                self._link_sweeps(files)

    def _add_pose(self, frame: RecordedFrame, sensor: str | None = None) -> tuple[str, int]:
        """Add the vehicle's pose at a frame's time, or at a `sensor`'s own, and give its token and time."""
        own = token("ego_pose", frame.name)
        time = self._times[frame.name]
        pose = frame.pose
        if sensor and (capture := frame.captures[sensor]).microseconds not in (None, time):
            own = token("ego_pose", frame.name, sensor)
            time = capture.microseconds or 0
            pose = pose if capture.global_from_ego is None else capture.global_from_ego
        self.origins[own] = frame.origin
        return self.writer.add_ego_pose(own, time, pose), time

    def _link_sweeps(self, files: list[str]) -> None:
        """Link a sensor's successive scans. A slow one serves two frames, and is no sweep of itself."""
        records = self.writer.tables["sample_data"]
        steps = [
            (time, list(same))
            for time, same in groupby(files, lambda own: cast(int, records[own]["timestamp"]))
        ]
        for (earlier, before), (later, same) in pairwise(steps):
            if self._has_motion and later - earlier <= SCAN_GAP:
                for own in reversed(same):
                    self.writer.link("sample_data", [before[-1], own])

    def _add_calibration(self, frame: RecordedFrame, sensor: str) -> str:
        capture = frame.captures[sensor]
        fields = {"camera_intrinsic": [], **capture.calibration.record()}
        self.writer.add_sensor(sensor, capture.modality)
        return self.writer.add_calibration(token("calibrated_sensor", (sensor, fields)), sensor, fields)

    def _add_file(self, sensor: str, frame: RecordedFrame, sample: str, calibration: str) -> str:
        ego_pose, time = self._add_pose(frame, sensor)
        return self.writer.add_sensor_file(
            token("sample_data", frame.name, sensor),
            self._filename(frame, sensor),
            sample=sample,
            ego_pose=ego_pose,
            calibration=calibration,
            time=time,
            is_key_frame=frame.name == sample,
            image_size=frame.captures[sensor].size,
        )

    def _add_boxes(self, recordings: Recordings, points: np.ndarray) -> None:
        boxes = recordings.boxes
        frames = boxes.frame.tolist()
        in_global = boxes.cuboids.moved(np.reshape([self._frames[name].pose for name in frames], (-1, 4, 4)))
        fields = box_fields(replace(in_global, size=boxes.cuboids.size))  # The move has rounded the sizes.
        has_velocity = np.isfinite(in_global.velocity).all(1)
        for identity, members in self._objects(recordings).items():
            instance = token("instance", identity)
            for row, own in members.items():
                self.origins[own] = boxes.origin[row]
                self.writer.add_annotation(
                    own,
                    fields[row],
                    sample=frames[row],
                    instance=instance,
                    visibility=str(boxes.visibility[row]),
                    lidar_points=int(points[row, 0]),
                    radar_points=int(points[row, 1]),
                    velocity=in_global.velocity[row, :2].tolist() if has_velocity[row] else None,
                )
            self.writer.add_instance(instance, identity[0], list(members.values()))
            by_frame = {frames[row]: own for row, own in members.items()}
            self._link_boxes(by_frame)

    def _objects(self, recordings: Recordings) -> dict[tuple[str, ...], dict[int, str]]:
        """Group the boxes by their object's identity, which starts with its category.

        An object has the row and the token of each of its boxes, in the order of time.
        """
        boxes = recordings.boxes
        frames = boxes.frame.tolist()
        objects: dict[tuple[str, ...], dict[int, str]] = defaultdict(dict)
        counts: Counter[str] = Counter()
        for row in sorted(range(len(boxes)), key=lambda row: self._times[frames[row]]):
            frame = frames[row]
            category = str(boxes.category[row])
            track = str(boxes.track[row])
            counts[frame] += 1
            own = token("sample_annotation", frame, counts[frame])
            members = objects[(category, self._frames[frame].scene, track) if track else (category, own)]
            if members:
                last = next(reversed(members))
                require(
                    frames[last] != frame,
                    f"{boxes.origin[row]}: the track {track} of {category} has another box in this frame, in "
                    f"{boxes.origin[last]}; give each object its own track",
                )
            members[row] = own
        return objects

    def _link_boxes(self, by_frame: dict[str, str]) -> None:
        """Link an object's successive boxes. That gives them velocities, so it needs true times and poses."""
        for before, after in pairwise(by_frame):
            if self._has_motion and self._times[after] - self._times[before] <= _BOX_GAP:
                self.writer.link("sample_annotation", [by_frame[before], by_frame[after]])
