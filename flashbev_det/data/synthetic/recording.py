"""A generated scene is recorded: its sensors' files are written, and its records are collected."""

import io
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image

from flashbev_det.core.classes import MOVING_SPEED, USUAL_ATTRIBUTES
from flashbev_det.core.files import write_file
from flashbev_det.data.occupancy import labels_file
from flashbev_det.data.synthetic import radar
from flashbev_det.data.synthetic.scene import KINDS, GeneratedScene, random_scene
from flashbev_det.data.synthetic.sensors import Hits, RaySensor, photograph, random_rig, scan
from flashbev_det.data.synthetic.town import city_of, random_town_scene
from flashbev_det.data.synthetic.voxels import occupancy_labels
from flashbev_det.data.tables.expansion import Layers
from flashbev_det.data.tables.index import LIDAR, RADARS, SYNTHETIC_VEHICLE
from flashbev_det.data.tables.writer import (
    VISIBILITY_LEVELS,
    TableWriter,
    box_fields,
    pose_fields,
    radar_pcd,
    token,
)
from flashbev_det.settings.verbs import Generate

KEYFRAME_INTERVAL = 0.5  # Seconds.


def record_scene(name: str, root: Path, settings: Generate) -> tuple[TableWriter, str, Layers]:
    """Write the files of the scene called `name`, which depends on nothing but its name and the settings.

    Returns:
        Its records, its location, and its part of that location's map.
    """
    number = int(name.removeprefix("scene-"))
    rng = np.random.default_rng([settings.seed, number])
    duration = (settings.frames - 1) * KEYFRAME_INTERVAL
    if settings.roads == "town":
        scene = random_town_scene(number, duration, rng)
        location = city_of(number)
    else:  # Such roads lie across each other, so each has a map of its own.
        scene = random_scene(duration, rng)
        location = name
    rig = random_rig(settings.image_width, rng)
    recorder = _Recorder(root, name, settings.seed, 1_600_000_000_000_000 + number * 3_600_000_000, scene)
    for frame in range(settings.frames):
        recorder.add_keyframe(
            frame * KEYFRAME_INTERVAL, rig, settings.sweeps if frame else 0, settings.occupancy
        )
    if settings.radar_sweeps:  # With random numbers of their own, so that all else is the same without them.
        recorder.add_radars(settings.radar_sweeps, np.random.default_rng([settings.seed, number, 1]))
    return recorder.finish(rig, location), location, scene.ground.layers


class _Recorder:
    """A recorder takes times in seconds from its scene's `start`, which is in microseconds."""

    def __init__(self, root: Path, name: str, seed: int, start: int, scene: GeneratedScene) -> None:
        self.root = root
        self.name = name
        self.seed = seed
        self.start = start
        self.scene = scene
        self.writer = TableWriter(links_first=True)
        # These are chains of tokens through time: of the samples, by channel, and by the actor's number.
        self.samples: list[str] = []
        self.files: dict[str, list[str]] = defaultdict(list)
        self.annotations: dict[int, list[str]] = defaultdict(list)

    def add_keyframe(self, time: float, rig: list[RaySensor], sweeps: int, occupancy: bool) -> None:
        """Record a sample, after so many `sweeps` of the LiDAR, which is the first of the `rig`."""
        sample = self._next_token("sample", None, self.samples)
        self.writer.add_sample(sample, self._token("scene"), self._timestamp(time))
        for before in range(sweeps, 0, -1):
            earlier = time - KEYFRAME_INTERVAL * before / (sweeps + 1)
            self._capture(rig[0], earlier, sample, is_key_frame=False)
        lidar, *cameras = [self._capture(sensor, time - sensor.lead, sample) for sensor in rig]
        if occupancy:
            file = labels_file(self.root, None, self.name, sample)
            file.parent.mkdir(parents=True)
            write_file(file, occupancy_labels(self.scene, time, rig, [lidar, *cameras]))

        visible = sum(hits.visible for hits in cameras)
        unoccluded = sum(hits.unoccluded for hits in cameras)
        levels = np.digitize(100 * visible / np.maximum(unoccluded, 1), VISIBILITY_LEVELS[:-1])
        boxes = box_fields(self.scene.boxes(time))
        for number, actor in enumerate(self.scene.actors):
            if KINDS[actor.kind].category:
                self.writer.add_annotation(
                    self._next_token("sample_annotation", number, self.annotations[number]),
                    boxes[number],
                    sample=sample,
                    instance=self._token("instance", number),
                    visibility=str(levels[number]),
                    lidar_points=int(lidar.visible[number]),
                    attribute=USUAL_ATTRIBUTES[actor.kind][bool(abs(actor.speed) > MOVING_SPEED)],
                )

    def add_radars(self, sweeps: int, rng: np.random.Generator) -> None:
        """Add so many sweeps of each radar to every keyframe."""
        for frame, sample in enumerate(self.samples):
            for before in reversed(range(sweeps)):
                time = frame * KEYFRAME_INTERVAL - radar.LEAD - before * radar.INTERVAL
                for channel, points in zip(RADARS, radar.sweep_all(self.scene, time, rng), strict=True):
                    self._store(channel, ".pcd", radar_pcd(points), time, sample, is_key_frame=before == 0)
        for channel, mount in radar.EGO_FROM_RADAR.items():
            self.writer.add_calibration(
                self._token("calibrated_sensor", channel), channel, pose_fields(mount)
            )

    def finish(self, rig: list[RaySensor], location: str) -> TableWriter:
        """Add the records that span the whole scene."""
        writer = self.writer
        log = writer.add_log(self._token("log"), self.name, SYNTHETIC_VEHICLE, "2020-09-13", location)
        writer.add_scene(self._token("scene"), self.name, log, self.samples, "Synthetic")
        for sensor in rig:
            fields = {"camera_intrinsic": sensor.intrinsics.tolist(), **pose_fields(sensor.ego_from_sensor)}
            writer.add_calibration(self._token("calibrated_sensor", sensor.channel), sensor.channel, fields)
        for chain in self.files.values():
            writer.link("sample_data", chain)
        for number, chain in self.annotations.items():
            writer.link("sample_annotation", chain)
            writer.add_instance(
                self._token("instance", number), KINDS[self.scene.actors[number].kind].category, chain
            )
        return writer

    def _capture(self, sensor: RaySensor, time: float, sample: str, *, is_key_frame: bool = True) -> Hits:
        if sensor.channel == LIDAR:
            points, hits = scan(self.scene, sensor, time)
            self._store(LIDAR, ".pcd.bin", points.tobytes(), time, sample, is_key_frame=is_key_frame)
        else:
            image, hits = photograph(self.scene, sensor, time)
            content = as_jpeg(Image.fromarray(image))
            self._store(sensor.channel, ".jpg", content, time, sample, image_size=sensor.size)
        return hits

    def _store(
        self,
        channel: str,
        suffix: str,
        content: bytes,
        time: float,
        sample: str,
        *,
        is_key_frame: bool = True,
        image_size: tuple[int, int] = (0, 0),
    ) -> None:
        timestamp = self._timestamp(time)
        folder = "samples" if is_key_frame else "sweeps"
        file = f"{folder}/{channel}/{self.name}__{channel}__{timestamp}{suffix}"
        write_file(self.root / file, content)
        pose = self.scene.global_from_ego(time)
        self.writer.add_sensor_file(
            self._next_token("sample_data", channel, self.files[channel]),
            file,
            sample=sample,
            ego_pose=self.writer.add_ego_pose(self._token("ego_pose", file), timestamp, pose),
            calibration=self._token("calibrated_sensor", channel),
            time=timestamp,
            is_key_frame=is_key_frame,
            image_size=image_size,
        )

    def _timestamp(self, time: float) -> int:
        return self.start + round(time * 1e6)

    def _token(self, table: str, key: object = None) -> str:
        return token(self.seed, self.name, table, key)

    def _next_token(self, table: str, key: object, chain: list[str]) -> str:
        """Extend the `chain` that `key` stands for by a new token."""
        chain.append(self._token(table, (key, len(chain))))
        return chain[-1]


def as_jpeg(image: Image.Image) -> bytes:
    """Encode in memory, since Pillow's own file writer can cut a JPEG off on a full disk without an error."""
    image.save(content := io.BytesIO(), "JPEG", quality=90)
    return content.getvalue()
