"""The rules by which `experiment=auto` chooses a recipe from a survey of the dataset, as nnU-Net does.

Each rule may read what the earlier ones chose, or what the command line put in its place.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import joblib
import numpy as np
import torch

from flashbev_det.core.errors import require
from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.core.geometry.frames import yaw_matrices
from flashbev_det.core.geometry.radar import RCS
from flashbev_det.data.sensors.intensity import NUSCENES_SCALE, scale_of
from flashbev_det.data.sensors.radar_sweeps import needed_span, static_share
from flashbev_det.data.tables.root import check_classes, open_data, with_defaults
from flashbev_det.data.tables.splits import select_split
from flashbev_det.data.tables.usable import dataset_intensities
from flashbev_det.models.sparse.backbone import STRIDE
from flashbev_det.planning.recipe import Recipe
from flashbev_det.planning.survey import Survey
from flashbev_det.settings.data import DataSettings
from flashbev_det.settings.scoring import ScoringRules

_LARGE_DATASET = 5000  # From so many frames on, the network is a wide one.
_SIZE_RATIO = 1.5  # Classes whose sides differ by less than this factor share their box branches.
_LABELS_OF_GROUP = 100  # Rare classes with fewer labels cannot train box branches of their own.
_COMMON = 0.1  # A class with this share of the labels must be resolved by the grid.
_USUAL_CELLS = 20_000
_MOST_CELLS = 65_000
_PIXELS_OF_IMAGE = 350_000
_PIXELS_OF_SAMPLE = 1_100_000
_CLOUD_SECONDS = 0.5  # The sweeps of so long make one cloud.
_LONGEST_SWEEP_GAP = 0.15  # In seconds.
_MOST_POINTS = 300_000  # Of one cloud.
_LONGEST_FRAME_GAP = 1.5  # In seconds, as for model/time=aligned.
_ONE_SIDED = 0.1  # With a smaller share of the labels on one side, the world is not mirrored to that side.
_KEPT = 0.95  # The share of the labels that a turn of the world must leave on the grid.
_POINTS_OF_BATCH = 250_000
_VOXEL_LEVELS = 24
_ALL_VOXELS = 2**24
_BATCH_NORM = "Batch norm treats a crowded scene as it does an empty one, unlike instance norm."
_VALIDATIONS = "A run is validated four times, or every 100 steps if it is short."
_OBJECTS = 24  # Mixing draws what a frame lacks of so many objects.


def plan(recipe: Recipe, data: DataSettings, scoring: ScoringRules, accelerator: str) -> None:
    """Fill `recipe` for the dataset that `data` names."""
    data = with_defaults(data)
    index = open_data(data)
    check_classes(index)
    split = select_split(index, data.train_split or index.default_splits[0], key="data.train_split")
    survey = Survey(split, scoring)
    require(
        survey.is_scored.any(),
        f"experiment=auto plans from the labels, and the split {split.name} has none of "
        f"{', '.join(split.classes.names)} within scoring.max_distance",
    )
    wanted = survey.sensors if data.sensors is None else data.sensors
    require(
        wanted and set(wanted) <= set(survey.sensors),
        f"data.sensors must be some of [{','.join(survey.sensors)}], which the split {split.name} has, "
        f"not [{','.join(wanted)}]",
    )
    has_gpu = accelerator != "cpu" and torch.cuda.device_count() > 0
    rules = _Rules(recipe, survey, [sensor for sensor in survey.sensors if sensor in wanted], has_gpu)
    rules.network()
    rules.head()
    rules.grid()
    rules.heights()
    for sensor in rules.sensors:
        getattr(rules, sensor)()
    rules.time()
    rules.augmentation()
    rules.schedule()
    rules.machine()


@dataclass(frozen=True)
class _Rules:
    recipe: Recipe
    survey: Survey
    sensors: list[str]
    has_gpu: bool

    @property
    def is_large(self) -> bool:
        return self.survey.frames >= _LARGE_DATASET

    @property
    def is_lidar_alone(self) -> bool:
        return self.sensors == ["lidar"]

    @property
    def width(self) -> int:
        return 128 if self.is_large else 96 if self.is_lidar_alone else 64

    @cached_property
    def scan_points(self) -> int:
        return max(int(np.median([len(scan) for scan in self.survey.scans])), 1)

    @cached_property
    def boxes(self) -> Cuboids:
        """These are the labels that the grid should hold."""
        return self.survey.boxes[self.survey.is_scored]

    @cached_property
    def two_sided(self) -> list[str]:
        """These are the axes along which there are labels on both sides of the vehicle."""
        shares = (self.boxes.centre[:, :2] > 0).mean(0)
        return [axis for axis, share in zip("xy", shares, strict=True) if min(share, 1 - share) >= _ONE_SIDED]

    def network(self) -> None:
        recipe = self.recipe
        reason = f"The dataset's sensors are {', '.join(self.survey.sensors)}, and its labels are boxes."
        recipe.use("data", "common", reason)
        recipe.use("model", "camera" if "cameras" in self.sensors else "points", reason)
        recipe.choose({"data.sensors": self.sensors}, reason)
        if not recipe.has_typed_below("model.tasks.masks"):
            recipe.choose({"model.tasks.masks": None}, reason)
        reason = f"The network's width suits its sensors, and {self.survey.frames:,} training frames."
        recipe.choose({"model.channels": self.width, "model.head.channels": self.width}, reason)
        if self._has_built_in("decoder"):
            recipe.choose({"model.decoder.norm": "batch"}, _BATCH_NORM)
            if self.is_lidar_alone:
                reason = "A LiDAR alone leaves time for a wide decoder, which skips blocks at random."
                recipe.choose(
                    {"model.decoder.widths": [128, 192, 256], "model.decoder.drop_path": 0.1}, reason
                )

    def head(self) -> None:
        recipe = self.recipe
        survey = self.survey
        groups: list[list[str]] = []
        for name, size in survey.sizes.items():
            ratios = [np.exp(np.abs(np.log(size / survey.sizes[group[0]])).max()) for group in groups]
            if ratios and min(ratios) < _SIZE_RATIO:
                groups[int(np.argmin(ratios))].append(name)
            else:
                groups.append([name])
        least = min(_COMMON, _LABELS_OF_GROUP / (survey.split.annotations.boxes.label >= 0).sum())
        groups = [own for own in groups if sum(survey.shares[name] for name in own) >= least]
        if rare := [name for name in survey.split.classes.names if not any(name in own for own in groups)]:
            groups.append(rare)
        reason = "Classes of about one size share their box branches, and so do all rare ones."
        recipe.choose({"data.classes": groups}, reason)

        most = int(np.bincount(survey.split.annotations.boxes.sample).max())
        reason = f"The sparse head has room for frames of {most} labels, and ranks boxes by their overlap."
        if recipe.use("model/head", "voxelnext", reason) == "voxelnext":
            recipe.choose({"model.head.rows": min(max(40 * most, 1500), 5000)}, reason)
        recipe.use("model/objective", "iou", reason)
        narrowest = min(size[:2].min() for size in survey.sizes.values())
        thresholds = {
            "model.head.score_threshold": 0.01,
            "model.head.nms_threshold": 0.2,
            "model.head.min_distance": _rounded(0.6 * narrowest),
        }
        reason = f"Solid objects hardly overlap, and the narrowest class is {narrowest:.2f} m wide."
        recipe.choose(thresholds, reason)

    def grid(self) -> None:
        survey = self.survey
        common = [size for name, size in survey.sizes.items() if survey.shares[name] >= _COMMON]
        length, width, _ = np.transpose(common or list(survey.sizes.values()))
        low, high = np.quantile(self.boxes.centre[:, :2], [0.001, 0.999], axis=0)
        margin = 0.05 * (high - low).max() + length.max() / 2
        low -= margin
        high += margin
        for number in map("xy".index, self.two_sided):
            high[number] = max(high[number], -low[number])
            low[number] = -high[number]
        area = np.prod(high - low)
        narrowest = np.minimum(length, width).min()
        cell = _rounded(np.clip(narrowest / 2, math.sqrt(area / _MOST_CELLS), math.sqrt(area / _USUAL_CELLS)))
        axes = {}
        for axis, first, last in zip("xy", low.tolist(), high.tolist(), strict=True):
            cells = 8 * max(math.ceil((last - first) / cell / 8), 2)  # The decoder halves them three times.
            axes[f"model.grid.{axis}"] = _axis_around(first, last, cell, cells)
        reason = (
            f"{survey.split.labelled} The grid holds those that are scored, with cells of {cell:g} m for "
            f"common objects that are {narrowest:.1f} m wide."
        )
        self.recipe.choose(axes, reason)

    def heights(self) -> None:
        middles = self.boxes.centre[:, 2]
        heights = self.boxes.size[:, 2]
        bottom = math.floor(10 * np.quantile(middles - heights / 2, 0.01)) / 10
        top = math.ceil(10 * np.quantile(middles + heights / 2, 0.97)) / 10
        levels = int(np.clip(round(3 * (top - bottom) / np.median(heights)), 4, 8))
        reason = f"Nearly all labels lie between {bottom:g} and {top:g} m of height."
        self.recipe.choose({"model.grid.z": [bottom, top, levels]}, reason)

    def cameras(self) -> None:
        recipe = self.recipe
        survey = self.survey
        width, height = survey.image_size
        top, bottom = survey.object_rows
        rows = height * min(bottom - top + 0.2, 1)
        pixels = min(_PIXELS_OF_IMAGE, _PIXELS_OF_SAMPLE / survey.views)
        scale = min(math.sqrt(pixels / (width * rows)), 1)
        size = [max(16 * math.floor(scale * side / 16), 32) for side in (rows, width)]
        spare = 1 - (size[0] / size[1]) / (height / width)  # The share of the rows that is cut off.
        above = (top + bottom - 1 + spare) / 2
        crop_top = round(min(max(above / spare, 0.0), 1.0), 2) if spare > 0 else 0.5
        reason = (
            f"Images have {width:.0f} x {height:.0f} pixels, with objects from {top:.0%} to {bottom:.0%} of "
            f"their height, and a sample has {survey.views}."
        )
        recipe.choose({"data.image_size": size, "data.crop_top": crop_top}, reason)

        is_deep = self.is_large or self.sensors == ["cameras"]  # Alone, it must also judge every distance.
        encoder: dict[str, object] = {
            "model.encoder.backbone": "resnet50.a1_in1k" if is_deep else "resnet18.a1_in1k",
            "model.encoder.neck_channels": 256 if self.is_large else 128,
        }
        if self._has_built_in("encoder"):  # A user's own may have no backbone.
            recipe.choose({"model.encoder.norm": "batch"}, _BATCH_NORM)
            encoder["optimizer.lr_factors"] = {"encoder.backbone": 0.25}
        recipe.choose(
            encoder, "The encoder suits the sensors and the dataset's size, and starts from ImageNet."
        )
        reason = "Heights are stacked, and the labels teach each object's depth, as far as the grid reaches."
        view = recipe.use("model/view", "sampling_stack", reason)
        if view == "sampling_stack" and not recipe.has_typed_below("model.view"):
            recipe.choose({"model.view.norm": "batch"}, _BATCH_NORM)
        if recipe.use("model/depth", "objects", reason):
            far = math.ceil(1.15 * np.abs(self._extent()).max())
            recipe.choose({"model.depth.depth_range": [_rounded(far / 64), far]}, reason)

    def lidar(self) -> None:
        scans = self.survey.scans
        count = self.scan_points
        sweeps, why = _sweeps(self.survey.scan_interval, min(max(_MOST_POINTS // count, 1), 10))
        self.recipe.choose({"data.sweeps": sweeps}, f"The LiDAR's scans have {count:,} points. {why}")
        own = scale_of(dataset_intensities(self.survey.split))
        self.recipe.choose({"data.intensity_scale": own}, f"Its intensities are on a scale up to {own:g}.")
        wants_pillars = self.recipe.has_typed_below("model.branches.lidar")
        # On a CPU, voxels take several times the time and memory.
        if self.is_lidar_alone and self.has_gpu and not wants_pillars:
            reason = "A LiDAR alone must tell objects by their shapes, which fine voxels keep."
            self.recipe.use("model/lidar", "voxelnext", reason)
        if self.recipe.option("model/lidar") == "voxelnext":
            self._voxels(has_intensities=own > 0)
        else:
            gain = (self.recipe["data.intensity_scale"] or own) / own if own else 1
            self._pillars("lidar", gain * np.concatenate(scans)[:, 3])

    def _voxels(self, has_intensities: bool) -> None:
        recipe = self.recipe
        grid = {}
        for axis in "xy":
            low, high, cells = recipe[f"model.grid.{axis}"]
            grid[f"model.voxels.grid.{axis}"] = [low, high, STRIDE * cells]
        bottom, top, _ = recipe["model.grid.z"]
        step = _rounded(1.25 * (top - bottom) / _VOXEL_LEVELS)
        grid["model.voxels.grid.z"] = _axis_around(bottom, top, step, _VOXEL_LEVELS)
        reason = (
            f"A cell is {STRIDE} voxels wide. They reach a little past the labels' heights, and all are kept."
        )
        place = {"model.branches.lidar.mount": [0, 0, 0, 0], "model.voxels.training_voxels": _ALL_VOXELS}
        recipe.choose(grid | place, reason)
        widths = [16, 32, 64, recipe.typed("model.channels") or self.width]
        recipe.choose({"model.backbone.widths": widths}, "The sparse backbone ends at the size of a cell.")
        if has_intensities:
            reason = "The backbone takes intensities as they are, so they are brought to the usual scale."
            recipe.choose({"data.intensity_scale": float(NUSCENES_SCALE)}, reason)

    def radar(self) -> None:
        survey = self.survey
        sweeps, why = _sweeps(survey.sweep_interval, 6)
        strengths = [sweep.points[:, RCS] for sweep, _ in survey.sweeps]
        count = int(np.median(list(map(len, strengths))))
        self.recipe.choose({"data.radar_sweeps": sweeps}, f"A radar's sweeps have {count:,} points. {why}")
        self._pillars("radar", np.concatenate(strengths))
        span = needed_span(survey.sweeps)
        if span and (after := static_share(survey.sweeps, span)) > 0.5:
            reason = (
                f"Once the radar's own motion is estimated, {after:.0%} of its points stand still, in place "
                f"of {static_share(survey.sweeps, None):.0%}. Its radial velocities lie within this span."
            )
            self.recipe.choose({"data.radar_span": span}, reason)

    def _pillars(self, sensor: str, intensities: np.ndarray) -> None:
        values = intensities if len(intensities) else np.zeros(1)
        low, usual, high = np.quantile(values, [0.05, 0.5, 0.95]).tolist()
        reason = (
            f"The {sensor}'s points form pillars, and most have intensities from {low:.3g} to {high:.3g}."
        )
        if self.recipe.use(f"model/{sensor}", "pillars", reason) == "pillars":
            scale = [_rounded(usual), _rounded((high - low) / 3) or 1.0]
            self.recipe.choose({f"model.branches.{sensor}.intensity": scale}, reason)

    def time(self) -> None:
        recipe = self.recipe
        interval = self.survey.frame_interval
        if interval is not None and interval <= _LONGEST_FRAME_GAP:
            reason = f"Frames have poses and come every {interval:.2g} s, so the model gets the one before."
            recipe.use("model/time", "aligned", reason)
        sees_motion = recipe.option("model/time") or "radar" in self.sensors or self._has_sweeps()
        if sees_motion and np.isfinite(self.boxes.velocity[:, 0]).any():
            reason = "The labels have velocities, and the model can see motion."
            recipe.use("model/velocity", "map", reason)
            recipe.choose({"model.head.velocity_weight": 2.0, "model.head.velocity_beta": 4.0}, reason)

    def augmentation(self) -> None:
        def choose(reason: str, **values: object) -> None:
            self.recipe.choose({f"data.augmentation.{key}": value for key, value in values.items()}, reason)

        degrees = next((each for each in (20, 15, 10, 5) if self._kept(each) >= _KEPT * self._kept(0)), 0)
        reason = f"Turning the world so far leaves {self._kept(degrees):.0%} of the labels on the grid."
        choose(reason, bev_rotation=degrees)
        has_cameras = "cameras" in self.sensors
        if self.two_sided:
            reason = "The world is mirrored along the axes that have labels on both sides, with any images."
            choose(reason, bev_flip=True, flip_axes=self.two_sided)
            if has_cameras:
                choose(reason, image_flip=True, flip_together=True)
        if self.sensors != ["cameras"]:  # Cameras alone judge distance by usual sizes, and by the ground.
            shift = _rounded(np.median(self.boxes.size[:, 2]) / 10)
            reason = "Points show an object's true size and height, so the world is scaled and shifted."
            choose(reason, bev_zoom=0.05 if has_cameras else 0.1, bev_shift=shift, normal_shift=True)
        if has_cameras:
            reason = "Images vary in light. They are not zoomed, since size tells distance."
            choose(reason, image_colour=0.3, image_shift=0.02)
        else:
            reason = "A model of points alone soon knows its frames by heart, so the points vary."
            choose(reason, point_dropout=0.3, point_noise=0.02, bev_tilt=0.7)
            if "lidar" in self.sensors:
                choose(reason, lidar_gain=0.35)
        if len(self.sensors) > 1:
            chances = {f"drop_{sensor}": 0.15 for sensor in self.sensors}
            choose("Each sensor fails at times, so that the model relies on none alone.", **chances)
        usual = len(self.boxes) / self.survey.frames
        can_mix = (
            self.recipe.option("model/depth") != "bins" and self.recipe.option("model/time") != "recurrent"
        )
        if round(usual) < _OBJECTS and can_mix:
            reason = f"A frame has only {usual:.1f} labels, so it gets objects from other frames too."
            choose(reason, mix=_OBJECTS - round(usual))
            if self.is_lidar_alone:  # The other sensors' models would overfit meanwhile.
                choose("The run ends on frames as they are, to learn where objects stand.", mix_until=0.85)

    def schedule(self) -> None:
        recipe = self.recipe
        frames = self.survey.frames
        reason = "Muon learns much in few steps. Weight decay and averaging guard against overfitting."
        optimizer = {
            "optimizer.method": "muon",
            "optimizer.lr": 1e-3 if self.is_large else 2e-3,
            "optimizer.weight_decay": 0.05,
            "optimizer.warmup": 0.1,
            "ema": 0.998,
        }
        recipe.choose(optimizer, reason)

        cheapness = 1.0 if len(self.sensors) > 1 else 1.3
        cheapness *= 1.0 if "cameras" in self.sensors else 1.4
        steps = 100 * math.ceil(cheapness * math.sqrt(frames))
        batch_size = 8
        if self.is_lidar_alone:  # Thin clouds leave a GPU idle.
            cloud = self.scan_points * recipe["data.sweeps"]
            batch_size = int(np.clip(_POINTS_OF_BATCH // cloud, 8, 16))
        batch_size = min(batch_size, frames)
        reason = "The schedule grows with the root of the dataset's size, and is longer if steps are cheap."
        by_epochs = recipe.typed("trainer.max_epochs") is not None
        recipe.choose(
            {"data.batch_size": batch_size, "trainer.max_steps": None if by_epochs else steps}, reason
        )
        length = recipe.typed("trainer.max_steps")
        length = length if isinstance(length, int) and length > 0 else steps
        if not by_epochs and recipe.typed("trainer.limit_train_batches") is None:
            recipe.choose({"trainer.val_check_interval": max(length // 4, 100)}, _VALIDATIONS)

    def machine(self) -> None:
        cores = joblib.cpu_count()
        if self.has_gpu:
            settings = {"trainer.precision": "bf16-mixed", "data.num_workers": min(cores - 1, 8)}
            self.recipe.choose(settings, f"The run has a GPU and {cores} cores.")
        else:
            settings = {"trainer.precision": "32-true", "data.num_workers": cores // 8}
            reason = f"On {cores} cores and no GPU the run takes hours. To try it, lower trainer.max_steps."
            self.recipe.choose(settings, reason)

    def _has_built_in(self, part: str) -> bool:
        """Tell whether a part is the usual one, and so takes the keys that the rules know."""
        is_replaced = self.recipe.has_typed_below(f"model.{part}._target_")
        return not (is_replaced or self.recipe.has_typed_group(f"model/{part}"))

    def _has_sweeps(self) -> bool:
        return "lidar" in self.sensors and self.recipe["data.sweeps"] > 1

    def _extent(self) -> np.ndarray:
        """Give the grid's lowest x and y, and its highest, as (2, 2)."""
        return np.transpose([self.recipe[f"model.grid.{axis}"][:2] for axis in "xy"])

    def _kept(self, degrees: float) -> float:
        """Find the share of the labels that stay on the grid when the world turns by up to `degrees`."""
        turns = yaw_matrices(np.radians(np.linspace(-degrees, degrees, 9)))
        places = (self.boxes.centre @ turns)[..., :2]
        low, high = self._extent()
        return float(((places >= low) & (places < high)).all(-1).mean())


def _sweeps(interval: float | None, most: int) -> tuple[int, str]:
    """Choose how many scans or sweeps make a cloud, and say why."""
    if interval is None:
        return 1, "Without times and poses, a frame has only its own."
    if interval > _LONGEST_SWEEP_GAP:
        return 1, f"They are {interval:.2g} s apart, too far to make one cloud."
    count = min(max(round(_CLOUD_SECONDS / interval), 1), most)
    return count, f"They come every {interval:.2g} s, so {count} make a cloud."


def _axis_around(low: float, high: float, cell: float, cells: int) -> list[float]:
    """Centre a grid's axis on a range, as nearly as borders at multiples of `cell` allow."""
    start = round((low + high) / 2 / cell - cells / 2) * cell
    return [round(start, 4), round(start + cells * cell, 4), cells]


def _rounded(value: float) -> float:
    """Round to two significant digits."""
    return float(f"{value:.2g}")
