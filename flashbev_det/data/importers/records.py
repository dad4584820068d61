"""Recordings as the records of nuScenes' tables."""

from collections import defaultdict
from collections.abc import Callable
from itertools import groupby, pairwise

import numpy as np

from flashbev_det.core.errors import require
from flashbev_det.core.geometry.frames import quaternions
from flashbev_det.data.importers.recordings import SCAN_GAP, RecordedFrame, Recordings
from flashbev_det.data.synthetic.recording import Record, Tables, pose_fields
from flashbev_det.data.tables.origin import token

_ASSUMED_INTERVAL = 500_000  # Microseconds between frames without timestamps.
_BOX_GAP = 10_000_000  # The most microseconds between two linked boxes.


class TableBuilder:
    """Has in `tables` all but those that are the same for every dataset.

    Args:
        points: (M, 2): the LiDAR points in each box, or -1, and the radar points.
        filename: Gives the path from the dataset's root, for a frame and one of its sensors.
    """

    def __init__(
        self, recordings: Recordings, points: np.ndarray, filename: Callable[[RecordedFrame, str], str]
    ) -> None:
        self.tables: Tables = defaultdict(list)
        self.origins: dict[str, str] = {}  # By token: the file and line that a record comes from.
        self._filename = filename
        self._has_motion = recordings.has_motion
        self._shared: set[str] = set()
        self._frames = {frame.name: frame for frame in recordings.frames}
        self._times = {
            frame.name: number * _ASSUMED_INTERVAL if frame.microseconds is None else frame.microseconds
            for number, frame in enumerate(each for own in recordings.frames for each in own.moments)
        }
        for scene, frames in groupby(recordings.frames, lambda frame: frame.scene):
            self._add_scene(scene, list(frames))
        self._add_boxes(recordings, points)

    def _add_scene(self, name: str, frames: list[RecordedFrame]) -> None:
        log = self._add_once("log", name, logfile=name, vehicle="", date_captured="", location="")
        scene = token("scene", name)
        samples = [
            {"token": frame.name, "timestamp": self._times[frame.name], "scene_token": scene}
            for frame in frames
        ]
        self._add_chain("sample", samples)
        self._add_once("scene", name, name=name, description="", log_token=log, **_span(samples, "sample"))

        chains: dict[str, list[Record]] = defaultdict(list)
        for sample, frame in ((own.name, each) for own in frames for each in own.moments):
            pose = pose_fields(_pose(frame))
            pose_token = self._add_once("ego_pose", frame.name, timestamp=self._times[frame.name], **pose)
            self.origins[pose_token] = frame.origin
            for sensor in frame.captures:
                chains[sensor].append(self._capture(frame, sensor, sample, pose_token))
        # A model takes the scans before a frame as its sweeps, which takes their times and poses.
        for chain in chains.values():
            is_camera = chain[0]["width"] > 0
            self._add_chain("sample_data", chain, np.inf if is_camera else SCAN_GAP * self._has_motion)

    def _capture(self, frame: RecordedFrame, sensor: str, sample: str, pose_token: str) -> Record:
        capture = frame.captures[sensor]
        is_image = capture.modality == "camera"
        calibration = {"camera_intrinsic": [], **capture.calibration.record()}
        owner = self._add_once("sensor", sensor, channel=sensor, modality=capture.modality)
        rig = self._add_once("calibrated_sensor", (sensor, calibration), sensor_token=owner, **calibration)
        return {
            "token": token("sample_data", frame.name, sensor),
            "sample_token": sample,
            "ego_pose_token": pose_token,
            "calibrated_sensor_token": rig,
            "timestamp": self._times[frame.name],
            "fileformat": capture.path.suffix[1:].lower() if is_image else "pcd",
            "is_key_frame": frame.name == sample,
            "width": capture.size[0],
            "height": capture.size[1],
            "filename": self._filename(frame, sensor),
        }

    def _add_boxes(self, recordings: Recordings, points: np.ndarray) -> None:
        boxes, names = recordings.boxes, recordings.boxes.frame.tolist()
        poses = np.array([_pose(self._frames[name]) for name in names]).reshape(-1, 4, 4)
        cuboids = boxes.cuboids.moved(poses)
        rotations, sizes = quaternions(cuboids.axes).tolist(), boxes.cuboids.size[:, [1, 0, 2]].tolist()
        objects: dict[tuple, list[Record]] = defaultdict(list)
        counts: dict[str, int] = defaultdict(int)
        for row in sorted(range(len(boxes)), key=lambda row: self._times[names[row]]):
            frame, category, track = names[row], str(boxes.category[row]), str(boxes.track[row])
            counts[frame] += 1
            own = token("sample_annotation", frame, counts[frame])
            identity = (category, self._frames[frame].scene, track) if track else (category, own)
            if chain := objects[identity]:
                require(
                    chain[-1]["sample_token"] != frame,
                    f"{boxes.origin[row]}: the track {track} of {category} has another box in this frame, in "
                    f"{self.origins[chain[-1]['token']]}; give each object its own track",
                )
            self.origins[own] = boxes.origin[row]
            record = {
                "token": own,
                "sample_token": frame,
                "instance_token": token("instance", identity),
                "visibility_token": str(boxes.visibility[row]),
                "attribute_tokens": [],
                "translation": cuboids.centre[row].tolist(),
                "size": sizes[row],
                "rotation": rotations[row],
                "num_lidar_pts": int(points[row, 0]),
                "num_radar_pts": int(points[row, 1]),
            }
            if np.isfinite(cuboids.velocity[row]).all():
                record["global_velocity"] = cuboids.velocity[row, :2].tolist()
            chain.append(record)

        # Velocities are derived from linked boxes, so boxes without true times and poses stay unlinked.
        for identity, chain in objects.items():
            self._add_chain("sample_annotation", chain, _BOX_GAP * self._has_motion)
            category_token = self._add_once("category", identity[0], name=identity[0], description="")
            self._add_once("instance", identity, category_token=category_token, **_span(chain, "annotation"))

    def _add_once(self, table: str, key: object, /, **fields: object) -> str:
        """The token of the record that `key` stands for."""
        if (own := token(table, key)) not in self._shared:
            self._shared.add(own)
            self.tables[table].append({"token": own, **fields})
        return own

    def _add_chain(self, table: str, chain: list[Record], longest_gap: float = np.inf) -> None:
        """Links successive records by `prev` and `next`, unless they are too many microseconds apart."""
        for record in chain:
            record.update(prev="", next="")
        for pair in pairwise(chain):
            before, after = (self._time_of(each) for each in pair)
            if after - before <= longest_gap:
                pair[0]["next"], pair[1]["prev"] = pair[1]["token"], pair[0]["token"]
        self.tables[table] += chain

    def _time_of(self, record: Record) -> int:
        """A box has the time of its sample."""
        return int(record["timestamp"]) if "timestamp" in record else self._times[record["sample_token"]]


def _pose(frame: RecordedFrame) -> np.ndarray:
    return np.eye(4) if frame.global_from_ego is None else frame.global_from_ego


def _span(chain: list[Record], noun: str) -> Record:
    return {
        f"nbr_{noun}s": len(chain),
        f"first_{noun}_token": chain[0]["token"],
        f"last_{noun}_token": chain[-1]["token"],
    }
