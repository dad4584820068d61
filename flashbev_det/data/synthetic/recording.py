"""One scene's sensor files, and its records in the nuScenes tables."""

import io
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from flashbev_det.core.classes import MOVING_SPEED, USUAL_ATTRIBUTES
from flashbev_det.core.files import write_file
from flashbev_det.core.geometry.frames import quaternions
from flashbev_det.data.synthetic import radar
from flashbev_det.data.synthetic.scene import KINDS, GeneratedScene, random_scene
from flashbev_det.data.synthetic.sensors import Hits, Sensor, photograph, random_rig, scan
from flashbev_det.data.tables.index import LIDAR, RADARS, SYNTHETIC_VEHICLE
from flashbev_det.data.tables.origin import token

KEYFRAME_INTERVAL = 0.5
VISIBILITY_LEVELS = (0, 40, 60, 80, 100)  # Percent: the bounds of levels "1" to "4".

Record = dict[str, Any]
Tables = dict[str, list[Record]]


def record_scene(
    name: str, root: Path, seed: int, frames: int, sweeps: int, image_width: int, radar_sweeps: int = 0
) -> Tables:
    """Write the files of the scene called `name`, which depends on nothing but its name and the seed."""
    number = int(name.removeprefix("scene-"))
    rng = np.random.default_rng([seed, number])
    scene, rig = random_scene((frames - 1) * KEYFRAME_INTERVAL, rng), random_rig(image_width, rng)
    recorder = _Recorder(root, name, seed, 1_600_000_000_000_000 + number * 3_600_000_000, scene)
    for frame in range(frames):
        recorder.keyframe(frame * KEYFRAME_INTERVAL, rig, sweeps if frame else 0)
    if radar_sweeps:  # With random numbers of its own, so that all else is the same without it.
        recorder.radar(radar_sweeps, np.random.default_rng([seed, number, 1]))
    return recorder.finish(rig)


@dataclass
class _Recorder:
    root: Path
    name: str
    seed: int
    start: int  # Microseconds.
    scene: GeneratedScene
    tables: Tables = field(default_factory=lambda: defaultdict(list))
    chains: dict[tuple[str, object], list[Record]] = field(default_factory=lambda: defaultdict(list))

    def keyframe(self, time: float, rig: list[Sensor], sweeps: int) -> None:
        sample = self._link("sample", None, timestamp=self._timestamp(time), scene_token=self._token("scene"))
        for before in range(sweeps, 0, -1):
            self._capture(
                rig[0], time - KEYFRAME_INTERVAL * before / (sweeps + 1), sample, is_key_frame=False
            )
        lidar, *cameras = [self._capture(sensor, time - sensor.lead, sample) for sensor in rig]
        percent = (
            100 * sum(hits.visible for hits in cameras) / np.maximum(sum(h.unoccluded for h in cameras), 1)
        )
        levels = np.digitize(percent, VISIBILITY_LEVELS[:-1])
        boxes = self.scene.boxes(time)
        rotations = quaternions(boxes.axes)
        for number, actor in enumerate(self.scene.actors):
            if KINDS[actor.kind].category:
                attribute = USUAL_ATTRIBUTES[actor.kind][bool(abs(actor.speed) > MOVING_SPEED)]
                self._link(
                    "sample_annotation",
                    number,
                    sample_token=sample,
                    instance_token=self._token("instance", number),
                    visibility_token=str(levels[number]),
                    attribute_tokens=[token("attribute", attribute)] if attribute else [],
                    translation=boxes.centre[number].tolist(),
                    size=boxes.size[number, [1, 0, 2]].tolist(),
                    rotation=rotations[number].tolist(),
                    num_lidar_pts=int(lidar.visible[number]),
                    num_radar_pts=0,
                )

    def radar(self, sweeps: int, rng: np.random.Generator) -> None:
        """Adds so many sweeps of each radar to every keyframe."""
        for frame, sample in enumerate(self.chains["sample", None]):
            for before in reversed(range(sweeps)):
                time = frame * KEYFRAME_INTERVAL - radar.LEAD - before * radar.INTERVAL
                pose = pose_fields(self.scene.global_from_ego(time))
                for channel, points in zip(RADARS, radar.sweep_all(self.scene, time, rng), strict=True):
                    content = radar.as_pcd(points)
                    self._store(channel, ".pcd", content, time, pose, sample["token"], before == 0)
        for channel, mount in radar.EGO_FROM_RADAR.items():
            owner = token("sensor", channel)
            self._add(
                "calibrated_sensor", channel, sensor_token=owner, camera_intrinsic=[], **pose_fields(mount)
            )

    def finish(self, rig: list[Sensor]) -> Tables:
        log = self._add(
            "log",
            logfile=self.name,
            vehicle=SYNTHETIC_VEHICLE,
            date_captured="2020-09-13",
            location="synthetic",
        )
        self._add(
            "scene",
            name=self.name,
            description="Synthetic",
            log_token=log,
            **self._span("sample", None, "sample"),
        )
        for sensor in rig:
            self._add(
                "calibrated_sensor",
                sensor.channel,
                sensor_token=token("sensor", sensor.channel),
                camera_intrinsic=sensor.intrinsics.tolist(),
                **pose_fields(sensor.ego_from_sensor),
            )
        for number, actor in enumerate(self.scene.actors):
            if category := KINDS[actor.kind].category:
                span = self._span("sample_annotation", number, "annotation")
                self._add("instance", number, category_token=token("category", category), **span)
        return dict(self.tables)

    def _capture(self, sensor: Sensor, time: float, sample: str, is_key_frame: bool = True) -> Hits:
        if sensor.channel == LIDAR:
            points, hits = scan(self.scene, sensor, time)
            suffix, content = ".pcd.bin", points.tobytes()
        else:
            image, hits = photograph(self.scene, sensor, time)
            suffix, content = ".jpg", as_jpeg(Image.fromarray(image))
        pose = pose_fields(self.scene.global_from_ego(time))
        self._store(sensor.channel, suffix, content, time, pose, sample, is_key_frame, sensor.size)
        return hits

    def _store(
        self,
        channel: str,
        suffix: str,
        content: bytes,
        time: float,
        pose: Record,
        sample: str,
        is_key_frame: bool,
        size: tuple[int, int] = (0, 0),
    ) -> None:
        timestamp, folder = self._timestamp(time), "samples" if is_key_frame else "sweeps"
        file = f"{folder}/{channel}/{self.name}__{channel}__{timestamp}{suffix}"
        write_file(self.root / file, content)
        self._link(
            "sample_data",
            channel,
            sample_token=sample,
            ego_pose_token=self._add("ego_pose", file, timestamp=timestamp, **pose),
            calibrated_sensor_token=self._token("calibrated_sensor", channel),
            timestamp=timestamp,
            fileformat=suffix.split(".")[1],
            is_key_frame=is_key_frame,
            width=size[0],
            height=size[1],
            filename=file,
        )

    def _timestamp(self, time: float) -> int:
        return self.start + round(time * 1e6)

    def _token(self, table: str, key: object = None) -> str:
        return token(self.seed, self.name, table, key)

    def _add(self, table: str, key: object = None, **fields: object) -> str:
        self.tables[table].append({"token": self._token(table, key), **fields})
        return self._token(table, key)

    def _link(self, table: str, key: object, **fields: object) -> str:
        """Add a record to the end of a chain, whose `prev` and `next` lead through time."""
        chain = self.chains[table, key]
        added = self._add(
            table, (key, len(chain)), prev=chain[-1]["token"] if chain else "", next="", **fields
        )
        if chain:
            chain[-1]["next"] = added
        chain.append(self.tables[table][-1])
        return added

    def _span(self, table: str, key: object, noun: str) -> Record:
        chain = self.chains[table, key]
        return {
            f"nbr_{noun}s": len(chain),
            f"first_{noun}_token": chain[0]["token"],
            f"last_{noun}_token": chain[-1]["token"],
        }


def as_jpeg(image: Image.Image) -> bytes:
    """Pillow's own file writer can cut a JPEG off on a full disk, without an error."""
    image.save(content := io.BytesIO(), "JPEG", quality=90)
    return content.getvalue()


def pose_fields(a_from_b: np.ndarray) -> Record:
    return {"translation": a_from_b[:3, 3].tolist(), "rotation": quaternions(a_from_b[:3, :3]).tolist()}
