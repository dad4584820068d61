"""The dataset turns a split's samples into a model's inputs and its tasks' targets."""

import math
from collections.abc import Callable, Mapping
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.utils.data import Dataset, default_collate

from flashbev_det.core.batch import Batch, Frame, motion_between
from flashbev_det.core.errors import require
from flashbev_det.core.geometry.frames import CAMERA_FROM_GRID
from flashbev_det.data.augment.dropout import Failure
from flashbev_det.data.augment.geometric import mirror, random_points, random_world_warp
from flashbev_det.data.augment.mix import MixedObjects, ObjectPool
from flashbev_det.data.augment.paste import ObjectBank, scan_stamps
from flashbev_det.data.readers import READERS
from flashbev_det.data.sample import Sample, Scan
from flashbev_det.data.sensors.lidar import Cloud
from flashbev_det.data.tables.labels import Labels
from flashbev_det.data.tables.splits import Split
from flashbev_det.data.tables.usable import spread
from flashbev_det.settings.data import DataSettings
from flashbev_ops import BEVGrid

_POSES_TRIED = 200  # Scenes may each have their own cameras, and so their own labelled region.


@dataclass(frozen=True)
class Needs:
    """A model states here what it needs of a dataset."""

    sensors: tuple[str, ...]  # Fields of `Frame`.
    frame: str  # The grid's: "ego", "camera" or "lidar".
    grid: BEVGrid
    targets: Mapping[str, Callable[[Sample], Mapping[str, ArrayLike]]]  # By task.
    past: int | None = None  # For a temporal model, how many earlier frames come with a sample; else None.
    clip: int | None = None  # If set, training walks through clips of so many frames, and loads no past.
    gone: tuple[str, ...] = ()  # Those of the sensors that are left out, and that the model gets as empty.
    annotations: bool = True  # Whether any task learns from the dataset's boxes.
    pixels: bool = True  # Whether a task may look at the images to build its targets.

    @property
    def working(self) -> tuple[str, ...]:
        return tuple(sensor for sensor in self.sensors if sensor not in self.gone)

    def streamed(self) -> "Needs":
        """Give the needs of frames that come in order, and so get a memory in place of their past."""
        return replace(self, past=None if self.past is None else 0)

    def inputs_only(self) -> "Needs":
        """Give the needs of unscored predictions, which must not depend on a file that only targets read."""
        return replace(self, targets={})


class FrameDataset(Dataset[Batch]):
    """An item is a `Batch` without the batch axis."""

    def __init__(self, split: Split, settings: DataSettings, needs: Needs, *, augment: bool = False) -> None:
        self.split = split
        self.settings = settings
        self.needs = needs
        self.augment = augment
        self.readers = {sensor: READERS[sensor](settings) for sensor in needs.sensors}
        self.bank: ObjectBank | None = None  # It has the objects that are pasted into scans.
        self.pool: ObjectPool | None = None  # It has those that are mixed into every sensor.
        if augment and settings.augmentation.mix:
            require(
                not settings.augmentation.undo_flips,
                "other frames' objects cannot be flipped back: set data.augmentation.mix=0",
            )
            require(
                not needs.clip,
                "other frames' objects do not move along a clip: set data.augmentation.mix=0, or use "
                "model/time=aligned",
            )
            self.pool = ObjectPool(self._unaugmented, len(self), needs.grid)
        if augment and settings.augmentation.paste:
            require(
                not (needs.past or needs.clip),
                "pasted objects have no past, so a temporal model needs data.augmentation.paste=0",
            )
            sources = settings.sweeps, split.keyframes.scan, split.scans, split.scan_layout, split.annotations
            state = *sources, scan_stamps(split, settings.sweeps or 1)
            self.bank = ObjectBank(self._cloud, len(self), split.classes.names, state, settings.num_workers)

    def __len__(self) -> int:
        return len(self.split.keyframes)

    def __getitem__(self, sample: int) -> Batch:
        seed = int(torch.randint(2**62, ()))  # A run seeds torch for each sample.
        return self.drawn(sample, np.random.default_rng(seed))

    def drawn(self, sample: int, rng: np.random.Generator) -> Batch:
        """Give the item whose augmentation is drawn from `rng`."""
        ranges = self.settings.augmentation
        labels = self.split.labels(sample)
        recordings = self._read(sample)
        scan = recordings["lidar"].scan if "lidar" in recordings else None
        failure = Failure.drawn(ranges, self.needs.sensors, rng) if self.augment else Failure()
        # Only the LiDAR gets the pasted objects, so any other sensor would contradict it.
        if self.bank and set(self.needs.sensors) - set(failure.sensors) == {"lidar"}:
            recordings["lidar"], labels = self.bank.paste(recordings["lidar"], labels, ranges.paste, rng)

        # The world augmentation is part of this one matrix, so it moves every sensor and the labels alike.
        grid_from_global = self._random_grid(sample, rng) if self.augment else self.grid_from_global[sample]
        labels = labels.moved(grid_from_global)
        sensors_from_global = grid_from_global
        flipped = sensors_from_grid = None
        if self.augment and ranges.bev_flip and ranges.undo_flips:  # The labels stay: the model flips back.
            flipped = torch.from_numpy((rng.random(2) < 0.5) & np.isin(["x", "y"], ranges.flip_axes))
            sensors_from_grid = mirror(self.needs.grid, flipped.numpy())
            sensors_from_global = sensors_from_grid @ grid_from_global

        # Each earlier frame gets the same warp of its own grid, and the same random numbers for its images.
        warp = sensors_from_global @ self.global_from_grid[sample]
        past = tuple(
            self._frame(each, self._read(each), warp @ self.grid_from_global[each], deepcopy(rng))
            for each in self._earlier(sample)
        )
        frame = self._frame(sample, recordings, sensors_from_global, rng)
        if self.pool:
            drawn = self.pool.draw(warp, ranges, rng)
            position = self._lidar_position(sample, grid_from_global)
            frame, labels, placed = self.pool.add(frame, labels, drawn, position, ranges, rng)
            earlier = zip(self._earlier(sample), past, strict=True)
            past = tuple(self._mixed_past(sample, *each, warp, placed, rng) for each in earlier)
        if self.augment:
            frame, *earlier_frames = [random_points(ranges, each, rng) for each in (frame, *past)]
            past = tuple(earlier_frames)
        frame = failure.applied(frame)
        frame = frame._replace(flipped=flipped, past=tuple(map(failure.applied, past)))

        whole = self._sample(sample, labels, grid_from_global, frame, sensors_from_grid, scan)
        targets = {
            task: {name: _as_tensor(each) for name, each in build(whole).items()}
            for task, build in self.needs.targets.items()
        }
        return Batch(frame, torch.tensor(sample), targets)

    def without_sensors(self, sample: int) -> Sample:
        """Give a sample without augmentation, and with an empty `frame`, so that no file is read."""
        pose = self.grid_from_global[sample]
        return self._sample(sample, self.split.labels(sample).moved(pose), pose, Frame())

    def unmixed(self) -> "FrameDataset":
        """Give the same samples without the objects of other frames."""
        other = copy(self)
        other.pool = None
        return other

    @property
    def can_leave_jpegs(self) -> bool:
        """Tell whether there are images, and nothing here needs their pixels."""
        return "cameras" in self.readers and not (self.pool or self.needs.pixels)

    def leaving_jpegs(self) -> "FrameDataset":
        """Give the same samples with their JPEGs still encoded."""
        other = copy(self)
        other.readers = self.readers | {"cameras": replace(self.readers["cameras"], leaves_jpegs=True)}
        return other

    @cached_property
    def global_from_grid(self) -> np.ndarray:
        """This is the pose (S, 4, 4) of each sample's grid, without augmentation."""
        frames = self.split.keyframes
        if self.needs.frame == "lidar":
            return self.split.scans.global_from_lidar[frames.scan]
        if self.needs.frame == "camera":
            return frames.global_from_ego @ frames.ego_from_camera[:, 0] @ CAMERA_FROM_GRID
        return frames.global_from_ego

    @cached_property
    def grid_from_global(self) -> np.ndarray:
        return np.linalg.inv(self.global_from_grid)

    def ego_from_grid(self, sample: int) -> np.ndarray:
        return np.linalg.inv(self.split.keyframes.global_from_ego[sample]) @ self.global_from_grid[sample]

    def labelled_sectors(self) -> list[list[float]] | None:
        """Find where any sample is labelled, as `data.sectors` in the grid's frame. None is everywhere."""
        if self.split.coverage is None:
            return None
        grid = self.needs.grid
        coverage = replace(self.split.coverage, frusta=self.split.coverage.frusta[:, :0])
        corner = math.hypot(*np.abs([grid.x[:2], grid.y[:2]]).max(1))
        radius = min(float(coverage.range.max()), corner)
        bearings = np.radians(np.arange(-180, 180) + 0.5)
        ring = 0.8 * radius * np.column_stack([np.cos(bearings), np.sin(bearings)])
        is_labelled = np.zeros(len(ring), bool)
        for sample in spread(np.arange(len(self)), _POSES_TRIED).tolist():
            is_labelled |= coverage[sample : sample + 1].moved(self.grid_from_global[sample]).from_above(ring)
        if not is_labelled.any() or (is_labelled.all() and radius == corner):
            return None
        edges = np.flatnonzero(np.diff(is_labelled, prepend=False, append=False)) - 180
        return [[first, last, math.ceil(radius)] for first, last in edges.reshape(-1, 2).tolist()]

    def _sample(
        self,
        sample: int,
        labels: Labels,
        grid_from_global: np.ndarray,
        frame: Frame,
        sensors_from_grid: np.ndarray | None = None,
        scan: np.ndarray | None = None,
    ) -> Sample:
        dataset, scene, token = self.split.origin_of(sample)
        return Sample(
            **vars(labels),
            root=dataset.root,
            version=dataset.version,
            token=token,
            scene=scene,
            settings=self.settings,
            global_from_ego=self.split.keyframes.global_from_ego[sample].copy(),
            grid_from_global=grid_from_global.copy(),
            augmentation=grid_from_global @ self.global_from_grid[sample],
            frame=frame,
            sensors_from_grid=sensors_from_grid,
            read_scan=cache(partial(self._scan, sample, scan)),
        )

    def _read(self, sample: int) -> dict[str, Any]:
        """Read each working sensor's recording, whose type is its reader's own."""
        return {sensor: self.readers[sensor].read(self.split, sample) for sensor in self.needs.working}

    def _scan(self, sample: int, points: np.ndarray | None) -> Scan:
        """Give the keyframe's own scan, since earlier sweeps would smear every object that moves.

        The file is read only if the LiDAR's reader has not given its `points`.
        """
        require(
            self.pool is None,
            "a task learns from the scan, which lacks the objects of other frames: "
            "set data.augmentation.mix=0, or learn depth from the labels with model/depth=objects",
        )
        split = self.split
        if "lidar" in self.needs.gone or not split.has_scan[sample]:
            return np.zeros((0, 3), np.float32), np.eye(4)
        row = split.keyframes.scan[sample]
        if points is None:
            points = split.read_scan(sample)
        return points[:, :3], split.scans.global_from_lidar[row]

    def _frame(
        self, sample: int, recordings: dict[str, Any], grid_from_global: np.ndarray, rng: np.random.Generator
    ) -> Frame:
        sensors = {
            sensor: reader.prepare(recordings[sensor], grid_from_global, rng if self.augment else None)
            if sensor in recordings
            else reader.nothing()
            for sensor, reader in self.readers.items()
        }
        if self.needs.past is None:
            return Frame(**sensors)
        previous = self._previous(sample)
        warp = grid_from_global @ self.global_from_grid[sample]
        previous_from_grid = warp @ self.grid_from_global[previous] @ np.linalg.inv(grid_from_global)
        return Frame(**sensors, motion=motion_between(previous_from_grid, self._seconds(previous, sample)))

    def _seconds(self, earlier: int, later: int) -> float:
        times = self.split.keyframes.timestamp
        return (times[later] - times[earlier]) / 1e6

    def _unaugmented(self, sample: int) -> tuple[Frame, Labels]:
        pose = self.grid_from_global[sample]
        recordings = self._read(sample)
        sensors = {sensor: self.readers[sensor].prepare(each, pose) for sensor, each in recordings.items()}
        return Frame(**sensors), self.split.labels(sample).moved(pose)

    def _mixed_past(
        self,
        sample: int,
        earlier: int,
        frame: Frame,
        warp: np.ndarray,
        placed: MixedObjects,
        rng: np.random.Generator,
    ) -> Frame:
        """Add the objects that were `placed` into `sample` to the `frame` of an `earlier` one."""
        assert self.pool is not None
        grid_from_global = warp @ self.grid_from_global[earlier]
        earlier_from_grid = grid_from_global @ self.global_from_grid[sample] @ np.linalg.inv(warp)
        before = self.pool.earlier(placed, earlier_from_grid, self._seconds(earlier, sample))
        labels = replace(self.split.labels(earlier), coverage=None).moved(grid_from_global)
        position = self._lidar_position(earlier, grid_from_global)
        return self.pool.add(frame, labels, before, position, self.settings.augmentation, rng)[0]

    def _lidar_position(self, sample: int, grid_from_global: np.ndarray) -> np.ndarray:
        """Find where the LiDAR is on the grid. A dataset without one has no points that it could hide."""
        scans = self.split.scans
        pose = scans.global_from_lidar[self.split.keyframes.scan[sample]] if len(scans) else np.eye(4)
        return (grid_from_global @ pose)[:3, 3]

    def _previous(self, sample: int) -> int:
        """A scene's first sample is its own predecessor. No time passes then, which empties a memory."""
        scenes = self.split.keyframes.scene
        return sample - 1 if sample and scenes[sample - 1] == scenes[sample] else sample

    def _earlier(self, sample: int) -> list[int]:
        """List the samples of the past, oldest first."""
        chain = [sample]
        for _ in range(self.needs.past or 0):
            chain.append(self._previous(chain[-1]))
        return chain[:0:-1]

    def _random_grid(self, sample: int, rng: np.random.Generator) -> np.ndarray:
        """Draw an augmented `grid_from_global`."""
        ranges = self.settings.augmentation
        frames = self.split.keyframes
        grid_from_global = self.grid_from_global[sample]
        if ranges.any_reference:  # SimpleBEV's published training never draws the front left camera.
            choices = [n for n, camera in enumerate(self.split.cameras) if camera != "CAM_FRONT_LEFT"] or [0]
            ego_from_grid = frames.ego_from_camera[sample, rng.choice(choices)] @ CAMERA_FROM_GRID
            grid_from_global = np.linalg.inv(frames.global_from_ego[sample] @ ego_from_grid)
        return random_world_warp(ranges, rng) @ grid_from_global

    def _cloud(self, sample: int) -> tuple[Cloud, Labels]:
        return self.readers["lidar"].read(self.split, sample), self.split.labels(sample)


def collate(items: list[Any]) -> Any:
    """Stack items into a batch. Tensors of unequal length are padded with NaN, -1 or False, by type."""
    first = items[0]
    if isinstance(first, tuple):
        fields = [collate(list(column)) for column in zip(*items, strict=True)]
        return getattr(first, "_make", tuple)(fields)
    if isinstance(first, dict):
        return {name: collate([item[name] for item in items]) for name in first}
    if first is None:
        return None
    if all(item.shape == first.shape for item in items):
        return default_collate(items)
    # In a worker, `default_collate` puts the batch straight into shared memory. Left to the queue's thread,
    # that would take a copy, and a lack of such memory would drop the batch and hang the run.
    blank = first.new_full((), padding_of(first)).expand(max(map(len, items)), *first.shape[1:])
    padded = default_collate([blank] * len(items))
    for row, item in zip(padded, items, strict=True):
        row[: len(item)] = item
    return padded


def padding_of(tensor: torch.Tensor) -> float:
    """Give the value that fills up a tensor of this type."""
    return math.nan if tensor.is_floating_point() else -1 if tensor.is_signed() else 0


def _as_tensor(value: ArrayLike) -> torch.Tensor:
    """NumPy's float64 becomes float32, the type of the losses."""
    tensor = torch.as_tensor(value)
    return tensor.float() if tensor.dtype == torch.float64 else tensor
