"""One scene's sensor files, and its records in the nuScenes tables."""

import hashlib
import io
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from flashbev_det.classes import MOVING_SPEED, USUAL_ATTRIBUTES
from flashbev_det.data.index import LIDAR, SYNTHETIC_VEHICLE
from flashbev_det.geometry.frames import quaternions
from flashbev_det.outputs import write_file
from flashbev_det.synthetic.scene import Scene, random_scene
from flashbev_det.synthetic.sensors import Hits, Sensor, photograph, random_rig, scan
from flashbev_det.synthetic.shapes import KINDS

KEYFRAME_INTERVAL = 0.5
VISIBILITY_LEVELS = (0, 40, 60, 80, 100)  # Percent: the bounds of levels "1" to "4".

Record = dict[str, Any]
Tables = dict[str, list[Record]]


def token(*key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def record_scene(name: str, root: Path, seed: int, frames: int, sweeps: int, image_width: int) -> Tables:
    """Write the files of the scene called `name`, which depends on nothing but its name and the seed."""
    number = int(name.removeprefix("scene-"))
    rng = np.random.default_rng([seed, number])
    scene, rig = random_scene((frames - 1) * KEYFRAME_INTERVAL, rng), random_rig(image_width, rng)
    recorder = _Recorder(root, name, seed, 1_600_000_000_000_000 + number * 3_600_000_000, scene)
    for frame in range(frames):
        recorder.keyframe(frame * KEYFRAME_INTERVAL, rig, sweeps if frame else 0)
    return recorder.finish(rig)


@dataclass
class _Recorder:
    root: Path
    name: str
    seed: int
    start: int  # Microseconds.
    scene: Scene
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
        timestamp, is_lidar = self._timestamp(time), sensor.channel == LIDAR
        folder = "samples" if is_key_frame else "sweeps"
        stem = f"{folder}/{sensor.channel}/{self.name}__{sensor.channel}__{timestamp}"
        file = stem + (".pcd.bin" if is_lidar else ".jpg")
        content, hits = (scan if is_lidar else photograph)(self.scene, sensor, time)
        write_file(self.root / file, content.tobytes() if is_lidar else as_jpeg(Image.fromarray(content)))
        self._link(
            "sample_data",
            sensor.channel,
            sample_token=sample,
            ego_pose_token=self._add(
                "ego_pose", file, timestamp=timestamp, **pose_fields(self.scene.global_from_ego(time))
            ),
            calibrated_sensor_token=self._token("calibrated_sensor", sensor.channel),
            timestamp=timestamp,
            fileformat="pcd" if is_lidar else "jpg",
            is_key_frame=is_key_frame,
            width=sensor.size[0],
            height=sensor.size[1],
            filename=file,
        )
        return hits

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
