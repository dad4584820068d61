"""The planner measures a dataset here. It looks only at the training split, and reads few files."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.core.geometry.lens import view_count
from flashbev_det.data.sensors.radar_sweeps import Sweep
from flashbev_det.data.tables.splits import Split
from flashbev_det.data.tables.usable import posed_sweeps, spread
from flashbev_det.evaluation.detection.protocol import protocol_for
from flashbev_det.settings.scoring import ScoringRules

_FRAMES_READ = 32


@dataclass(frozen=True)
class Survey:
    """A survey measures each property of a split when it is first asked for."""

    split: Split
    scoring: ScoringRules

    @property
    def frames(self) -> int:
        return len(self.split.keyframes)

    @cached_property
    def sensors(self) -> list[str]:
        """List the kinds of sensor that recorded any of the frames."""
        split = self.split
        has = {
            "cameras": (split.keyframes.image_file != b"").any(),
            "lidar": split.has_scan.any(),
            "radar": len(self._radar_samples),
        }
        return [sensor for sensor, is_there in has.items() if is_there]

    @cached_property
    def boxes(self) -> Cuboids:
        """Give all labels, each in the ego frame of its own sample."""
        boxes = self.split.annotations.boxes
        return boxes.cuboids.moved(np.linalg.inv(self.split.keyframes.global_from_ego)[boxes.sample])

    @cached_property
    def is_scored(self) -> np.ndarray:
        """Mark the labels (M,) that are of a class, and within that class's range."""
        names = self.split.classes.names
        ranges = protocol_for(names, self.scoring, self.split.ground_truth()).class_range
        by_label = np.array([*(ranges.get(name, 0) for name in names), 0])
        return np.linalg.norm(self.boxes.centre[:, :2], axis=1) < by_label[self.split.annotations.boxes.label]

    @cached_property
    def shares(self) -> dict[str, float]:
        """Give each class that has labels its share of them, the most common first."""
        labels = self.split.annotations.boxes.label
        counts = Counter(labels[labels >= 0].tolist())
        return {
            self.split.classes.names[label]: count / counts.total() for label, count in counts.most_common()
        }

    @cached_property
    def sizes(self) -> dict[str, np.ndarray]:
        """Give each class that has labels its median length, width and height."""
        names = self.split.classes.names
        labels = self.split.annotations.boxes.label
        return {name: np.median(self.boxes.size[labels == names.index(name)], axis=0) for name in self.shares}

    @cached_property
    def frame_interval(self) -> float | None:
        """Find the usual seconds between a scene's frames, if the dataset has their times and their poses."""
        frames = self.split.keyframes
        in_one_scene = frames.scene[1:] == frames.scene[:-1]
        if not (self.split.has_motion and np.diff(frames.global_from_ego, axis=0)[in_one_scene].any()):
            return None
        return float(np.median(np.diff(frames.timestamp)[in_one_scene])) / 1e6

    @property
    def views(self) -> int:
        """Count the images of a sample. A wide lens gives several."""
        return sum(map(view_count, self.split.keyframes.lenses(0)))

    @cached_property
    def image_size(self) -> tuple[float, float]:
        """Find the usual width and height of an image."""
        frames = self.split.keyframes
        width, height = np.median(frames.image_size[frames.image_file != b""], axis=0).tolist()
        return width, height

    @property
    def object_rows(self) -> tuple[float, float]:
        """Find where nearly all scored labels lie in the images, from 0 at the top to 1 at the bottom."""
        frames = self.split.keyframes
        boxes = self.split.annotations.boxes[self.is_scored]
        if (frames.lens != b"").any():  # An undistorted view has other rows than its image.
            return 0.0, 1.0
        corners = np.pad(boxes.cuboids.corners(), [(0, 0), (0, 0), (0, 1)], constant_values=1)
        rows = [np.empty((0, 8))]
        for camera in range(len(self.split.cameras)):
            poses = np.linalg.inv(frames.global_from_camera[:, camera])[:, :3]
            scaled = corners @ (frames.intrinsics[:, camera] @ poses)[boxes.sample].swapaxes(1, 2)
            ahead = (scaled[..., 2] > 0).all(1)
            sizes = frames.image_size[boxes.sample[ahead], camera].clip(min=1)
            places = scaled[ahead, :, :2] / scaled[ahead, :, 2:] / sizes[:, None]
            rows.append(places[((places > 0) & (places < 1)).all(2).any(1), :, 1])
        seen = np.concatenate(rows).clip(0, 1)
        if not len(seen):
            return 0.0, 1.0
        return float(np.quantile(seen.min(1), 0.02)), float(np.quantile(seen.max(1), 0.98))

    @cached_property
    def scans(self) -> list[np.ndarray]:
        """Read the LiDAR's points (P, 5) of some frames."""
        split = self.split
        return list(map(split.read_scan, spread(np.flatnonzero(split.has_scan), _FRAMES_READ)))

    @property
    def scan_interval(self) -> float | None:
        """Find the usual seconds between the LiDAR's scans, if they can serve as each other's sweeps."""
        scans = self.split.scans
        return _interval(scans.timestamp, scans.previous, scans.previous != np.arange(len(scans)))

    @cached_property
    def sweeps(self) -> list[tuple[Sweep, np.ndarray]]:
        """Read the radars' newest sweeps of some frames, each with its frame's pose."""
        return posed_sweeps(self.split, _FRAMES_READ)

    @property
    def sweep_interval(self) -> float | None:
        """Find the usual seconds between a radar's sweeps, if they are linked."""
        sweeps = self.split.radars.sweeps
        return _interval(sweeps.timestamp, sweeps.previous, sweeps.previous >= 0)

    @cached_property
    def _radar_samples(self) -> np.ndarray:
        return np.flatnonzero(self.split.radars.find(self.split.keyframes.token) >= 0)


def _interval(microseconds: np.ndarray, previous: np.ndarray, is_linked: np.ndarray) -> float | None:
    gaps = (microseconds - microseconds[previous])[is_linked]
    return float(np.median(gaps)) / 1e6 if len(gaps) else None
