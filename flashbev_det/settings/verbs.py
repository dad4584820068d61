"""Each verb has a dataclass of its settings, which `VERBS` lists."""

from dataclasses import dataclass, fields
from typing import Any

from flashbev_det.core.errors import require
from flashbev_det.settings.data import (
    DataSettings,
    LabelSource,
    SampleChoice,
    SensorSource,
    SourceWithRadar,
    StoredBatches,
    StoredSamples,
    as_in_training,
)
from flashbev_det.settings.limits import check_limits
from flashbev_det.settings.ops import Ops, tuned_mode
from flashbev_det.settings.recordings import RecordingSource
from flashbev_det.settings.schema import Config, key
from flashbev_det.settings.scoring import Scoring, ScoringRules
from flashbev_det.settings.training import EvalTrainer, RunSettings

MOST_POINTS = 2**24
MAX_GAP = 3.25  # Seconds. At 2 Hz, that bridges five missed frames.

VIEW_EXPERIMENTS = ("paper", "variants", "heights", "depth", "yardsticks")
_LONG_EXPERIMENTS = ("start", "sensors", "sparse_conv", "training", "evaluation", "scale", "tracking", "maps")
_PEERS = ("spconv_triton", "deformops")
USUAL_EXPERIMENTS = (*VIEW_EXPERIMENTS, "tail", "frame", "centerpoint", "cross_attention")


def _trusted_targets() -> Any:
    return key("Your own classes that the checkpoint may name.", [])


def _without() -> Any:
    return key("Sensors to leave out: cameras, lidar, radar, or single cameras and radars by name.", [])


def _tta() -> Any:
    return key("Whether each frame also runs mirrored, and the predictions are merged.", False)


def _device() -> Any:
    return key("Where to run: auto, cpu, cuda or cuda:N.", "auto")


def _video() -> Any:
    return key("The video of a scene's pictures; null for none.", None, choices=("gif", "mp4"))


def _rerun() -> Any:
    return key("Whether to write scene.rrd too, for Rerun's 3D viewer.", False)


@dataclass(kw_only=True)
class Analyze:
    results: str = key("A submission file in the official format.")
    against: str | None = key("Another submission file, such as a baseline's, to compare with.", None)
    worst: int = key("How many of the worst samples to draw.", 6, limits=(0, 50))
    data: SensorSource
    scoring: ScoringRules


@dataclass(kw_only=True)
class BinaryScans:
    scan_columns: list[str] | None = key(
        "The columns of a .bin scan; by default x, y, z, intensity and, except for KITTI, ring.", None
    )
    scan_dtype: str | None = key(
        "The type of a .bin scan's numbers; by default float32.",
        None,
        choices=("float16", "float32", "float64"),
    )

    def source(self) -> SensorSource:
        return SensorSource(scan_columns=self.scan_columns, scan_dtype=self.scan_dtype)


@dataclass(kw_only=True)
class Import(RecordingSource):
    source: str = key("Your recordings: a folder, a bag, a folder of bags, or an earlier import.")
    format: str | None = key(
        "Its layout; by default folder, unless it is a bag, Argoverse 2 or an earlier import.",
        None,
        choices=("folder", "rosbag", "dataset", "kitti", "argoverse2", "sustechpoints"),
    )
    labels: str | None = key(
        "A boxes.csv or a SUSTechPOINTS folder, whose labels replace their frames'.", None
    )
    val_share: float | None = key(
        "The share of scenes for validation, if the source names no splits; by default 0.2.",
        None,
        limits=(0.01, 0.99),
    )
    labelled: Any = key(
        "Where objects are labelled: all, cameras or {bearing:[from,to],range:metres}; by default inferred.",
        None,
    )
    empty_frames: bool = key("Whether frames without a box show no object, or else are unlabelled.", False)
    data: BinaryScans

    def __post_init__(self) -> None:
        self.data.source()  # This checks the columns.


@dataclass(kw_only=True)
class RigSample:
    """Any of these keys names a dataset."""

    root: Any = key("A dataset of the rig to export for; by default as in training.", None)
    version: str | None = key("That dataset's folder of tables; by default as in training.", None)
    sample: str | None = key("The one sample to use; by default the first gives the calibration.", None)
    scene: str | None = key("The one scene to use, in place of a sample.", None)
    cameras: list[str] | None = key("The fixed rig's cameras, in order; by default as in training.", None)
    radars: list[str] | None = as_in_training("radars")
    scan_columns: list[str] | None = as_in_training("scan_columns")
    scan_dtype: str | None = as_in_training("scan_dtype")
    sweeps: int | None = as_in_training("sweeps")
    radar_sweeps: int | None = as_in_training("radar_sweeps")

    def __post_init__(self) -> None:
        self.as_samples()  # It checks the keys against each other.

    def as_samples(self) -> StoredSamples:
        return StoredSamples(**vars(self))


@dataclass(kw_only=True)
class Capacity:
    margin: float = key(
        "The spare capacity for points, voxels and sites, as a share of the most that were measured.",
        0.5,
        limits=(0, 20),
    )
    samples: int = key("How many of a dataset's samples are measured, at the most.", 50, limits=(1, 100_000))
    lidar_points: int | None = key(
        "The rows of the input lidar; by default as measured.", None, limits=(1, MOST_POINTS)
    )
    radar_points: int | None = key(
        "The rows of the input radar; by default as measured.", None, limits=(1, MOST_POINTS)
    )


@dataclass(kw_only=True)
class Show:
    data: SampleChoice
    video: str | None = _video()
    rerun: bool = _rerun()


@dataclass(kw_only=True)
class TrainingSamples(DataSettings, SampleChoice):
    sample: str | None = key("One sample of the training split, in place of the run's first ones.", None)
    scene: str | None = key("One scene of the training split, in place of the run's first samples.", None)


@dataclass(kw_only=True)
class ShowTraining:
    """This form of `show` has those keys of `flashbev train` that decide what a model gets."""

    data: TrainingSamples
    model: Config
    seed: int = key("Seeds the order and the augmentation, as in training.", limits=(0, 2**31 - 1))
    samples: int | None = key(
        "How many pictures to draw; by default one batch, or each chosen sample once.", None, limits=(1, 1000)
    )
    video: str | None = _video()
    rerun: bool = _rerun()

    def __post_init__(self) -> None:
        require(self.data.split is None, "data.split has no effect on training samples: set data.train_split")
        check_limits(self.model)


@dataclass(kw_only=True)
class Track:
    results: str = key("A detection submission file in the official format.")
    max_gap: float = key(
        "The most seconds between two successive boxes of a track.", MAX_GAP, limits=(0.001, 60)
    )
    refine: bool = key("Whether to write results_refined.json too: detections mended by whole tracks.", False)
    data: LabelSource


@dataclass(kw_only=True)
class Thresholds:
    """None keeps the value that the checkpoint has."""

    score_threshold: float | None = key("What a box's score must exceed.", None, limits=(0, 1))
    nms_threshold: float | None = key("The IoU above which NMS drops the weaker box.", None, limits=(0, 1))
    peak_window: int | None = key("The cells across within which only a class's best one counts.", None)
    min_distance: Any = key("The metres between two boxes of a class: one number, or by class.", None)


@dataclass(kw_only=True)
class StoredModel:
    head: Thresholds


@dataclass(kw_only=True)
class FromCheckpoint:
    checkpoint: str = key("A file written by flashbev train or convert.")
    trusted_targets: list[str] = _trusted_targets()
    model: StoredModel


@dataclass(kw_only=True)
class Train(RunSettings):
    resume: str | None = key("A checkpoint whose run to continue, with its settings.", None)
    init_from: Any = key(
        "A checkpoint whose weights to start from, or a list with one for each sensor.", None
    )
    init_partial: bool = key("Whether init_from loads only what fits, and classes by their names.", False)
    trusted_targets: list[str] = _trusted_targets()

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not (self.resume and self.init_from), "give resume= or init_from=, not both")
        require(self.init_from or not self.init_partial, "init_partial has no effect without init_from=")
        require(
            all(isinstance(file, str) for file in self.starts), "init_from must name a file, or list files"
        )
        check_limits(self.model)

    @property
    def starts(self) -> list[str]:
        """List the files of `init_from`."""
        if isinstance(self.init_from, list):
            return self.init_from
        return [self.init_from] if self.init_from else []

    def stored(self) -> RunSettings:
        """Return the settings without the keys that say where the run starts from."""
        return RunSettings(**{each.name: getattr(self, each.name) for each in fields(RunSettings)})


@dataclass(kw_only=True)
class Eval(FromCheckpoint):
    tuned: Any = key("Whether to run the tuned mode too, and compare. The value graph skips torch.compile.")
    tta: bool = _tta()
    tf32: bool = key("Whether to allow TF32. Without it, both op sets give the same boxes.")
    without: list[str] = _without()
    data: StoredBatches
    ops: Ops
    trainer: EvalTrainer
    scoring: Scoring

    def __post_init__(self) -> None:
        self.tuned = tuned_mode(self.tuned)


@dataclass(kw_only=True)
class Score:
    results: str = key("A submission file in the official format, or a folder of KITTI's result files.")
    task: str = key("What the results hold.", "detection", choices=("detection", "tracking", "kitti"))
    labels: str | None = key("For task=kitti, the folder of label files, such as training/label_2.", None)
    frames: str | None = key("For task=kitti, a file of the frames to score; by default the results'.", None)
    data: LabelSource
    scoring: Scoring

    def __post_init__(self) -> None:
        if self.task != "kitti":
            require(not (self.labels or self.frames), "labels= and frames= are for task=kitti")
            return
        require(self.labels, "labels= is needed: the folder of label files, such as training/label_2")
        for group in ("data", "scoring"):
            for name, value in vars(getattr(self, group)).items():
                require(not value, f"{group}.{name} has no effect with task=kitti, which has its own rules")


@dataclass(kw_only=True)
class Predict(RecordingSource, FromCheckpoint):
    frame: str | None = key("A YAML or JSON file of sensors, in place of a dataset.")
    source: str | None = key(
        "A folder of recordings or a bag, as for flashbev import, in place of a dataset.", None
    )
    data: StoredSamples
    ops: Ops
    device: str = _device()
    tuned: Any = key("Whether a frame runs as one bfloat16 CUDA graph. The value graph skips torch.compile.")
    tta: bool = _tta()
    pictures: bool = key("Whether to draw each frame.")
    draw_above: float = key(
        "The least score of a box in the pictures. detections.json has all boxes.", limits=(0, 1)
    )
    video: str | None = _video()
    rerun: bool = _rerun()
    labels: str | None = key(
        "The format in which to write labels too, for people to correct.",
        None,
        choices=("csv", "kitti", "sustechpoints"),
    )
    label_above: float = key(
        "The least score of a track that becomes labels, or of a box if there is no log.", 0.25, limits=(0, 1)
    )

    def __post_init__(self) -> None:
        self.tuned = tuned_mode(self.tuned)
        require(not (self.labels and self.frame), "labels= needs source= or a dataset, and not frame=")
        of_a_dataset = set(self.data.given()) - {"scan_columns", "scan_dtype"}
        require(not (self.frame and of_a_dataset), "give frame= or data.*, not both")
        require(not (self.source and self.frame), "give source= or frame=, not both")
        require(self.source or not self.reading_keys(), f"{', '.join(self.reading_keys())} needs source=")
        unused = sorted(of_a_dataset - {"cameras", "image_size", "crop_top", "sweeps"})
        require(not (self.source and unused), f"data.{', data.'.join(unused)} has no effect with source=")


@dataclass(kw_only=True)
class Ablate(FromCheckpoint):
    device: str = _device()
    samples: int | None = key("How many samples of the split to score; by default all.", limits=(1,))
    repeats: int = key("Timed calls of each variant.", limits=(2, 100_000))
    without: list[str] = _without()
    data: StoredBatches
    scoring: ScoringRules


@dataclass(kw_only=True)
class Export(FromCheckpoint):
    format: str = key("An AOTInductor package (aoti) or standard operators (onnx).", choices=("aoti", "onnx"))
    device: str = key("The device that an AOTInductor package is for: auto, cpu or cuda.")
    cameras: int = key("Cameras in a frame.", limits=(1, 64))
    batch_size: int = key("Frames in a call.", limits=(1, 64))
    frame: str | None = key("A frame file, as for predict, whose calibration and points to export for.", None)
    data: RigSample
    fixed_rig: bool = key("Whether the calibration of frame or data is fixed in the file.", True)
    raw_images: bool = key("Whether a file for a fixed rig undistorts, resizes and crops the images.", True)
    room: Capacity

    def __post_init__(self) -> None:
        of_a_dataset = set(self.data.as_samples().given()) - {"scan_columns", "scan_dtype"}
        require(not (self.frame and of_a_dataset), "give frame= or data.*, not both")


@dataclass(kw_only=True)
class Profiling:
    ops: Ops
    device: str = _device()
    tuned: Any = key(
        "Whether to time the tuned mode too; by default on a GPU. graph skips torch.compile.", None
    )
    batch_size: int = key("Frames in a call.", 1, limits=(1, 64))
    repeats: int | None = key(
        "Timed calls; by default 50 on a GPU and 5 on a CPU.", None, limits=(1, 100_000)
    )

    def __post_init__(self) -> None:
        self.tuned = None if self.tuned is None else tuned_mode(self.tuned)


@dataclass(kw_only=True)
class ProfiledSample(StoredSamples):
    sample: str | None = key("One sample's token; by default the last of the split's first scene.", None)
    scene: str | None = key("A scene's name, for its last sample.", None)


@dataclass(kw_only=True)
class Profile(Profiling, FromCheckpoint):
    checkpoint: str = key("A file written by flashbev train or convert, unless you name an experiment=.")
    data: ProfiledSample


@dataclass(kw_only=True)
class ExperimentSamples(DataSettings, SampleChoice):
    sample: str | None = key("One sample's token; by default the last of the split's first scene.", None)
    scene: str | None = key("A scene's name, for its last sample.", None)


@dataclass(kw_only=True)
class ProfileExperiment(Profiling):
    """This form of `profile` has those keys of `flashbev train` that decide a model and its inputs."""

    data: ExperimentSamples
    model: Config

    def __post_init__(self) -> None:
        super().__post_init__()
        check_limits(self.model)


@dataclass(kw_only=True)
class Convert:
    source: str = key("A checkpoint as its authors published it.")
    model: str = key("Whose it is: simplebev or voxelnext.", choices=("simplebev", "voxelnext"))


@dataclass(kw_only=True)
class CheckedData(SourceWithRadar):
    split: Any = key("A split's name or a list of scenes; by default every scene.", None)


@dataclass(kw_only=True)
class Check:
    data: CheckedData
    workers: int = key("Threads that decode files; 0 takes every core.", limits=(0, 1024))


@dataclass
class Generate:
    seed: int = key("Seeds the world. A scene depends only on this and its name.", limits=(0, 2**32 - 1))
    train_scenes: int = key("Scenes of the training split.", limits=(1, 700))
    val_scenes: int = key("Scenes of the validation split.", limits=(1, 150))
    frames: int = key("Keyframes in a scene, half a second apart.", limits=(1, 40))
    image_width: int = key("The width of the images, which are 16:9.", limits=(64, 1600))
    workers: int = key("Processes that draw scenes; 0 takes every core.", limits=(0, 256))
    sweeps: int = key("LiDAR scans between two keyframes. nuScenes has nine.", 0, limits=(0, 9))
    radar_sweeps: int = key("Each radar's sweeps for a keyframe, at 13 Hz; 0 for no radar.", 3, limits=(0, 6))
    roads: str = key(
        "arc is one gentle curve; a town's streets bend and cross, and have every layer of a map.",
        "arc",
        choices=("arc", "town"),
    )
    occupancy: bool = key("Whether to write occupancy labels, in Occ3D's format.", False)


@dataclass(kw_only=True)
class Bench:
    device: str = key("Where to run.", choices=("auto", "cpu", "cuda"))
    experiments: list[str] | None = key(
        "What to measure; by default paper on a CPU, and on a GPU all that come before start.",
        choices=(*USUAL_EXPERIMENTS, *_LONG_EXPERIMENTS, *_PEERS),
    )
    repeats: int | None = key("Timed calls; by default 50 on a GPU and 5 on a CPU.", limits=(2, 100_000))
    root: str | None = key("A dataset for training, evaluation and sparse_conv, besides generated data.")
    recipes: list[str] | None = key(
        "What training times: each an experiment's name, then any keys. By default every nuScenes recipe."
    )


VERBS: dict[str, tuple[type, str]] = {
    "train": (Train, "train a model"),
    "eval": (Eval, "evaluate a checkpoint, and write its submission file"),
    "score": (Score, "score any detector's submission file"),
    "analyze": (Analyze, "report where a submission file's detector fails"),
    "track": (Track, "give a submission file's boxes identities over time"),
    "predict": (Predict, "predict on a sample, a scene or your own rig, with pictures"),
    "show": (Show, "draw a dataset's labels"),
    "ablate": (Ablate, "compare a checkpoint's fused and tensorized ops"),
    "profile": (Profile, "measure each part's parameters, FLOPs, memory and latency"),
    "export": (Export, "write a model for AOTInductor or ONNX Runtime"),
    "convert": (Convert, "import a published SimpleBEV or VoxelNeXt checkpoint"),
    "import": (Import, "write your own recordings as a dataset"),
    "check": (Check, "list a dataset's missing and undecodable files"),
    "generate": (Generate, "write a synthetic dataset in nuScenes format"),
    "bench": (Bench, "check and time the fused ops"),
}
