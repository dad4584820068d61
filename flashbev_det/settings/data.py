"""The `data` group says which samples a verb reads, and how they are prepared."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from flashbev_det.core.classes import parse_class_map, parse_classes
from flashbev_det.core.errors import UserError, require
from flashbev_det.settings.limits import check_batch
from flashbev_det.settings.schema import key


@dataclass(kw_only=True)
class LabelSource:
    root: Any = key("The dataset's folder, which holds samples/ and v1.0-*/, or a list of such.", None)
    version: str | None = key("The folder of tables; by default the first official one that is there.", None)
    split: Any = key("A split's name or a list of scenes; by default the version's validation split.", None)
    classes: Any = key("The box classes, where an inner list is a group; by default the dataset's.", None)
    class_map: Any = key("New names for labels, as in {Person:pedestrian,Van:car}; equal ones merge.", None)

    def __post_init__(self) -> None:
        self.root = _root(self.root)
        self.split = _split("split", self.split)
        self.class_map = parse_class_map(self.class_map)
        parse_classes(self.classes)

    @property
    def roots(self) -> list[str]:
        return self.root if isinstance(self.root, list) else [] if self.root is None else [self.root]


@dataclass(kw_only=True)
class SensorSource(LabelSource):
    cameras: list[str] | None = key("The cameras to use; by default all.", None)
    scan_columns: list[str] | None = key(
        "A scan file's columns, of which x, y, z and intensity are read; by default those and ring.", None
    )
    scan_dtype: str | None = key(
        "The type of a scan file's numbers; by default float32.",
        None,
        choices=("float16", "float32", "float64"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (columns := self.scan_columns) is not None:
            require(
                [columns.count(axis) for axis in "xyz"] == [1, 1, 1] and columns.count("intensity") <= 1,
                f"data.scan_columns must name x, y, z and any intensity once each, not {columns}",
            )


@dataclass(kw_only=True)
class SourceWithRadar(SensorSource):
    radars: list[str] | None = key("The radars to use; by default all.", None)


@dataclass(kw_only=True)
class SampleChoice(SourceWithRadar):
    sample: str | None = key("One sample's token; by default the first sample of the split.", None)
    scene: str | None = key("A scene's name, for all its samples.", None)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(None in (self.sample, self.scene), "give data.sample= or data.scene=, not both")


@dataclass(kw_only=True)
class Augmentation:
    """Each amount is drawn evenly from minus to plus its value, and each flip happens half of the time."""

    image_zoom: float = key("The largest change of an image's scale.", 0.0, limits=(0, 0.9))
    image_shift: float = key("The largest shift of an image, as a share of its size.", 0.0, limits=(0, 180))
    image_rotation: float = key("The largest rotation of an image, in degrees.", 0.0, limits=(0, 180))
    image_flip: bool = key("Whether images are mirrored.", False)
    image_colour: float = key("The largest change of brightness, contrast and colour.", 0.0, limits=(0, 0.9))
    bev_zoom: float = key("The largest change of the world's scale.", 0.0, limits=(0, 0.9))
    bev_shift: float = key("The largest shift of the world, in metres.", 0.0, limits=(0, 180))
    bev_rotation: float = key("The largest rotation of the world, in degrees.", 0.0, limits=(0, 180))
    bev_tilt: float = key("The largest pitch and roll of the world, in degrees.", 0.0, limits=(0, 20))
    bev_flip: bool = key("Whether the world is mirrored along flip_axes.", False)
    flip_axes: list[str] = key("The axes along which bev_flip mirrors.", ["x", "y"], choices=("x", "y"))
    flip_together: bool = key("Whether image_flip mirrors just the images of a mirrored world.", False)
    any_reference: bool = key("Whether a random camera carries the grid, for model.frame=camera.", False)
    paste: int = key("The objects that each class of a LiDAR cloud is topped up to.", 0, limits=(0, 180))
    mix: int = key("How many objects of other frames are drawn for a sample, on average.", 0, limits=(0, 200))
    mix_until: float = key("The share of the run after which no objects are mixed in.", 1.0, limits=(0, 1))
    point_dropout: float = key("The largest share of its points that a cloud loses.", 0.0, limits=(0, 0.9))
    point_noise: float = key("The standard deviation of a point's shift, in metres.", 0.0, limits=(0, 1))
    lidar_gain: float = key("The largest change of a scan's intensities.", 0.0, limits=(0, 0.9))
    normal_shift: bool | None = key("Whether bev_shift is a standard deviation along x, y and z.", None)
    undo_flips: bool | None = key("Whether flips are undone after the encoder and before the tasks.", None)
    drop_cameras: float = key("The chance that a sample loses all its cameras.", 0.0, limits=(0, 0.9))
    drop_one_camera: float = key("The chance that a sample loses one of its cameras.", 0.0, limits=(0, 1))
    drop_lidar: float = key("The chance that a sample loses its LiDAR.", 0.0, limits=(0, 0.9))
    drop_radar: float = key("The chance that a sample loses all its radars.", 0.0, limits=(0, 0.9))

    def dropout(self, sensor: str) -> float:
        """Return the chance that a sample loses this field of `Frame`."""
        return float(getattr(self, f"drop_{sensor}"))


@dataclass(kw_only=True)
class DataSettings(SourceWithRadar):
    sensors: list[str] | None = key(
        "What experiment=auto plans a model for; by default all that the dataset has.",
        None,
        choices=("cameras", "lidar", "radar"),
    )
    train_split: Any = key("What to train on; by default the version's training split.", None)
    sectors: Any = key(
        "Where the head looks, as [[from degrees,to degrees,metres]]; by default where objects are labelled.",
        None,
    )
    occupancy: str | None = key("The folder of Occ3D's labels; by default gts in the dataset's.", None)
    batch_size: int = key("Samples in a batch, on each device.", limits=(1,))
    num_workers: int = key("Processes that load samples, for each device.", limits=(0, 1024))
    gpu_decode: bool | None = key(
        "Whether training decodes JPEGs on the GPU; by default so if that has a hardware decoder.", None
    )
    balance: bool = key("Whether training resamples so that each class brings equally many samples.", False)
    augment: bool = key("Whether training samples are augmented at all.")
    pipeline: str = key(
        "The preset that fills in resize, static_calibration, point_rules, normal_shift and undo_flips.",
        "camera",
        choices=("camera", "simplebev", "lidar"),
    )
    image_size: list[int] | None = key("The encoder's [height, width], in 16s.", None, limits=(32, 4096))
    resize: str | None = key("Shrink and crop, or stretch as SimpleBEV.", None, choices=("crop", "nearest"))
    crop_top: float | None = key("The share of the spare rows that is cut off the top.", None, limits=(0, 1))
    static_calibration: bool | None = key("Whether to ignore the car's motion between sensors' times.", None)
    sweeps: int | None = key("LiDAR scans in a cloud: the keyframe's and earlier ones.", None, limits=(1, 40))
    intensity_scale: float | None = key(
        "The model's highest LiDAR intensity, to which scans are scaled; by default the dataset's.",
        None,
        limits=(0, 65535),
    )
    radar_sweeps: int | None = key("Each radar's sweeps in a frame, at the most.", None, limits=(1, 40))
    radar_filters: bool | None = key(
        "Whether the devkit's filters drop doubtful points; by default so.", None
    )
    radar_span: float | None = key(
        "The m/s at which radial velocities wrap. With it, static points give the radar's own motion.",
        None,
        limits=(0.1, 2000),
    )
    point_rules: str | None = key(
        "Whether radar and LiDAR points are gathered with SimpleBEV's quirks.",
        None,
        choices=("own", "simplebev"),
    )
    augmentation: Augmentation = field(default_factory=Augmentation)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.train_split = _split("train_split", self.train_split)
        size = self.image_size
        require(
            size is None or (len(size) == 2 and size[0] % 16 == size[1] % 16 == 0),
            f"data.image_size must be [height, width], in multiples of 16, not {size}",
        )
        check_batch(self.batch_size, size)
        require(
            self.sectors is None
            or (isinstance(self.sectors, list) and self.sectors and all(map(_is_sector, self.sectors))),
            f"data.sectors must list [from,to,metres], in degrees, as in [[-45,45,60]], not {self.sectors}",
        )
        simplebev = self.pipeline == "simplebev"
        _fill(self, resize="nearest" if simplebev else "crop", static_calibration=simplebev)
        _fill(self, point_rules="simplebev" if simplebev else "own")
        _fill(self.augmentation, undo_flips=simplebev, normal_shift=self.pipeline == "lidar")

    def check_for(self, sensors: Collection[str], frame: str) -> None:
        """Refuse settings that a model with these sensors and this frame lacks, or would ignore."""
        cameras, lidar, radar = [each in sensors for each in ("cameras", "lidar", "radar")]
        crops = cameras and self.resize == "crop"
        ranges = self.augmentation
        require(
            self.sensors is None or set(self.sensors) == set(sensors),
            f"data.sensors chooses the sensors of experiment=auto. This model reads {' and '.join(sensors)}",
        )
        wanted = {"image_size": cameras, "crop_top": crops, "sweeps": lidar, "radar_sweeps": radar}
        for name, used in wanted.items():
            require(
                not used or getattr(self, name) is not None,
                f"the model reads {' and '.join(sensors)}, so it needs data.{name}: an experiment= sets both",
            )
        for path, _, need in self.idle_keys(sensors, frame):
            raise UserError(f"{path} has no effect without {need}")
        for other in sensors if ranges.paste else ():
            require(
                other == "lidar" or ranges.dropout(other),
                f"data.augmentation.paste has no effect without data.augmentation.drop_{other}: objects are "
                "pasted only into samples that have lost every sensor but the LiDAR",
            )

    def idle_keys(
        self, sensors: Collection[str], frame: str
    ) -> Iterator[tuple[str, "DataSettings | Augmentation", str]]:
        """Yield each key that is set although such a model ignores it, with its group and what it needs."""
        cameras, lidar, radar = [each in sensors for each in ("cameras", "lidar", "radar")]
        crops = cameras and self.resize == "crop"
        ranges = self.augmentation
        flips = crops or (cameras and ranges.undo_flips)
        needs = {
            "a camera branch": (
                cameras,
                "image_size static_calibration image_zoom image_shift image_colour drop_one_camera",
            ),
            "a camera branch and data.resize=crop": (crops, "crop_top image_rotation flip_together"),
            "data.resize=crop or undo_flips": (flips, "image_flip"),
            "a LiDAR branch": (lidar, "sweeps intensity_scale paste"),
            "a radar branch": (radar, "radar_sweeps radar_filters radar_span"),
            "model.frame=camera": (frame == "camera", "any_reference"),
            **{
                f"a branch for the {each} and one for another sensor": (
                    each in sensors and len(sensors) > 1,
                    f"drop_{each}",
                )
                for each in ("cameras", "lidar", "radar")
            },
        }
        for need, (met, names) in needs.items():
            for name in names.split():
                group = self if hasattr(self, name) else ranges
                path = "data" if group is self else "data.augmentation"
                value = getattr(group, name)
                is_set = value is not None if name in ("crop_top", "radar_filters") else value
                if is_set and not met:
                    yield f"{path}.{name}", group, need


def as_in_training(name: str) -> Any:
    """Declare a key of `DataSettings` again, for which None keeps the checkpoint's value."""
    metadata = DataSettings.__dataclass_fields__[name].metadata
    description = f"{metadata['description'].partition(';')[0].rstrip('.')}; by default as in training."
    return key(description, None, limits=metadata["limits"], choices=metadata["choices"])


@dataclass(kw_only=True)
class StoredData(SourceWithRadar):
    """A verb that starts from a checkpoint may change these keys of the checkpoint's `data`."""

    root: Any = as_in_training("root")
    version: str | None = as_in_training("version")
    classes: Any = as_in_training("classes")
    class_map: Any = as_in_training("class_map")
    cameras: list[str] | None = as_in_training("cameras")
    radars: list[str] | None = as_in_training("radars")
    scan_columns: list[str] | None = as_in_training("scan_columns")
    scan_dtype: str | None = as_in_training("scan_dtype")
    image_size: list[int] | None = as_in_training("image_size")
    crop_top: float | None = as_in_training("crop_top")
    sweeps: int | None = as_in_training("sweeps")
    radar_sweeps: int | None = as_in_training("radar_sweeps")
    radar_filters: bool | None = as_in_training("radar_filters")
    occupancy: str | None = as_in_training("occupancy")

    def given(self) -> dict[str, Any]:
        """Return the keys that are not None."""
        return {each.name: value for each in fields(self) if (value := getattr(self, each.name)) is not None}

    def over(self, stored: DataSettings) -> DataSettings:
        """Lay these keys over `stored`, whose split is dropped, and whose version is only preferred."""
        given = {name: value for name, value in self.given().items() if hasattr(stored, name)}
        if self.classes is not None:
            _check_renaming(parse_classes(stored.classes).names, parse_classes(self.classes).names)
        return replace(replace(stored, version=None, split=None), **given)


@dataclass(kw_only=True)
class StoredBatches(StoredData):
    batch_size: int | None = as_in_training("batch_size")
    num_workers: int | None = as_in_training("num_workers")


@dataclass(kw_only=True)
class StoredSamples(StoredData, SampleChoice):
    """A verb that starts from a checkpoint may also choose its samples."""


def _root(value: object) -> str | list[str] | None:
    """Give one folder as text, and several as a list. A checkpoint has None for each that is unknown here."""
    roots = list(value) if isinstance(value, list | tuple) else [value]
    require(
        roots and not any(isinstance(each, list | dict) for each in roots),
        f"data.root must be a folder or a list of folders, not {value}",
    )
    if None in roots:
        return None
    return list(map(str, roots)) if roots[1:] else str(roots[0])


def _is_sector(sector: object) -> bool:
    if not (
        isinstance(sector, list) and len(sector) == 3 and all(type(each) in (int, float) for each in sector)
    ):
        return False
    return bool(-360 <= sector[0] < sector[1] <= 720 and sector[2] > 0)


def _check_renaming(stored: Sequence[str], given: Sequence[str]) -> None:
    """A model's outputs may get new names, but not each other's."""
    places = {name.lower(): place for place, name in enumerate(stored)}
    for place, name in enumerate(given):
        require(
            places.get(name.lower(), place) == place,
            f"data.classes renames the model's classes, which are {', '.join(stored)} in that order, so it "
            f"cannot move {name}. To rename or merge the dataset's labels, use data.class_map",
        )


def _fill(settings: object, **preset: object) -> None:
    """Set those of the keys that are None."""
    vars(settings).update({name: value for name, value in preset.items() if getattr(settings, name) is None})


def _split(name: str, value: object) -> str | list[str] | None:
    """Hydra makes a number of a name such as 2024, so each is turned back into text."""
    require(not isinstance(value, dict) and value != [], f"data.{name} must name a split, or list scenes")
    if isinstance(value, list):
        return list(map(str, value))
    return None if value is None else str(value)
