"""The labelling tool SUSTechPOINTS has a folder for each scene.

    lidar/FRAME.pcd
    label/FRAME.json              boxes in the cloud's frame
    camera/NAME/FRAME.jpg
    calib/camera/NAME.json        or calib/camera/NAME/FRAME.json, for one frame
    flashbev.json                 ours, which the tool leaves alone: the ego frame, times and poses

Without the last, the ego frame stands below the LiDAR on the ground that the labels show.
"""

import logging
import unicodedata
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
import numpy as np
from scipy.spatial.transform import Rotation

from flashbev_det.core.errors import UserError, require
from flashbev_det.core.files import read_json
from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.core.geometry.frames import affine
from flashbev_det.data.importers.ground import ground_under
from flashbev_det.data.importers.kitti import SCAN_COLUMNS
from flashbev_det.data.importers.names import IMAGES, SCANS, files_by_frame, in_natural_order
from flashbev_det.data.importers.recordings import LabelledBoxes, RecordedFrame, Recordings, SensorFile
from flashbev_det.data.sensors.calibration import read_calibration, read_mount
from flashbev_det.data.sensors.image_files import image_size
from flashbev_det.data.tables.index import LIDAR
from flashbev_det.data.tables.writer import pose_fields

log = logging.getLogger(__name__)

ORIGIN = "flashbev.json"

_LIDAR_HEIGHT = 1.8  # Metres, unless the labels show another.
_NO_TRACK = ("", "undefined", "null", "NaN")  # The tool saves a missing identity as JavaScript prints it.

Content = TypeVar("Content")
Matrix = Annotated[list[float], msgspec.Meta(min_length=16, max_length=16)]  # (4, 4), row by row


class Vector(msgspec.Struct):
    x: float
    y: float
    z: float


class Placement(msgspec.Struct):
    position: Vector  # The box's centre.
    scale: Vector  # Its length, width and height.
    rotation: Vector  # Radians. Its axes are the product of the turns about x, y and z, in that order.


class Label(msgspec.Struct):
    psr: Placement
    obj_type: str
    obj_id: str | int | None = None


class _WrappedLabels(msgspec.Struct):
    """The tool's branch for fusion saves a frame's labels like this, and its main one as a bare list."""

    objs: list[Label]


class CameraFile(msgspec.Struct, omit_defaults=True):
    extrinsic: Matrix  # From the cloud's frame to the camera's.
    intrinsic: list[float]  # (3, 3), or a projection (3, 4)
    rect: Matrix | None = None  # A further turn after `extrinsic`, as KITTI has.


class FrameOrigin(msgspec.Struct, omit_defaults=True):
    name: str
    microseconds: int | None = None
    global_from_ego: Matrix | None = None


class SceneOrigin(msgspec.Struct):
    """This is the content of `ORIGIN`."""

    name: str
    ego_from_cloud: Matrix
    frames: dict[str, FrameOrigin]  # By their files' names.
    stationary: bool = False
    classes: list[str] = []  # As the model spells them.


@dataclass(frozen=True)
class _SceneFolder:
    folder: Path
    origin: SceneOrigin | None
    scans: dict[str, Path]  # By their files' names, in order.
    labels: dict[str, LabelledBoxes]  # Likewise, for the frames with a label file. In the cloud's frame.

    @staticmethod
    def read(folder: Path) -> "_SceneFolder":
        origin = _read(folder / ORIGIN, SceneOrigin) if (folder / ORIGIN).is_file() else None
        scans = files_by_frame(folder / "lidar", SCANS)
        require(scans, f"{folder / 'lidar'} has no scans, which end in {', '.join(SCANS)}")
        files = files_by_frame(folder / "label", (".json",))
        for stem, path in files.items():
            require(stem in scans, f"{path} is of no scan in {folder / 'lidar'}")
        stems = in_natural_order(scans)
        if origin:
            for stem in stems:
                require(stem in origin.frames, f"{scans[stem]} is not among the frames of {folder / ORIGIN}")
            stems = [stem for stem in origin.frames if stem in scans]
        labels = {stem: _read_labels(files[stem]) for stem in stems if stem in files}
        return _SceneFolder(folder, origin, {stem: scans[stem] for stem in stems}, labels)

    @property
    def name(self) -> str:
        return self.origin.name if self.origin else self.folder.resolve().name

    def frame(self, stem: str) -> FrameOrigin:
        return self.origin.frames[stem] if self.origin else FrameOrigin(stem)


def read_sustechpoints(source: Path, *, needs_origin: bool = False) -> Recordings:
    """Read one scene's folder, or a folder of those. A frame without a label file is left out.

    Args:
        needs_origin: Whether the boxes must lie in the ego frame of the recordings that they were made for.
    """
    require(source.is_dir(), f"source: {source} is not a folder")
    folders = (
        [source] if (source / "lidar").is_dir() else [each.parent for each in source.glob("[!.]*/lidar")]
    )
    require(folders, f"{source} has no scene of SUSTechPOINTS, which is a folder with scans in lidar/")
    by_name = {folder.name: folder for folder in folders}
    scenes = [_SceneFolder.read(by_name[name]) for name in in_natural_order(by_name)]
    for scene in scenes:
        require(
            scene.origin or not needs_origin,
            f"{scene.folder} has no {ORIGIN}, so it is unknown how its clouds lie on the source's vehicle: "
            "import it by itself, with format=sustechpoints",
        )
    # Logs that were pre-labelled apart may have one name, and their frames too.
    scene_counts = Counter(scene.name for scene in scenes)
    frame_counts = Counter(scene.frame(stem).name for scene in scenes for stem in scene.scans)

    frames: list[RecordedFrame] = []
    boxes: list[LabelledBoxes] = []
    for scene in scenes:
        name = scene.name if scene_counts[scene.name] == 1 else scene.folder.name
        is_distinct = all(frame_counts[scene.frame(stem).name] == 1 for stem in scene.scans)
        ego_from_cloud = _ego_from_cloud(scene)
        for stem, captures in _captures(scene, ego_from_cloud).items():
            own = scene.frame(stem)
            frame = RecordedFrame(
                own.name if is_distinct else f"{scene.folder.name}-{own.name}",
                str(scene.scans[stem]),
                captures,
                name,
                microseconds=own.microseconds,
                global_from_ego=None if own.global_from_ego is None else _matrix(own.global_from_ego),
            )
            if (labels := scene.labels.get(stem)) is not None:
                frames.append(frame)
                moved = labels.cuboids.moved(ego_from_cloud)
                boxes.append(replace(labels, frame=np.full(len(labels), frame.name), cuboids=moved))
    require(any(map(len, boxes)), f"{source} has no boxes in label/")
    if left_out := frame_counts.total() - len(frames):
        log.warning("%d frames have no label file, and are left out as unlabelled.", left_out)
    _agree_on_motion(frames)
    classes = [name for scene in scenes if scene.origin for name in scene.origin.classes]
    is_stationary = all(scene.origin and scene.origin.stationary for scene in scenes)
    # A checkpoint keeps its dataset's layout, and would take a needless one to the next log.
    has_bare_scans = any(path.suffix.lower() == ".bin" for scene in scenes for path in scene.scans.values())
    return Recordings(
        frames,
        _respelt(LabelledBoxes.joined(boxes), classes),
        is_stationary=is_stationary,
        scan_columns=SCAN_COLUMNS if has_bare_scans else None,
    )


def _respelt(boxes: LabelledBoxes, classes: list[str]) -> LabelledBoxes:
    """Give a box that was added from the tool's own menu, as a `Car`, the model's spelling of its class."""

    def bare(name: str) -> str:
        return name.casefold().replace("_", "").replace(" ", "")

    spellings = {bare(name): name for name in classes}
    names = [name if name in classes else spellings.get(bare(name), name) for name in boxes.category.tolist()]
    return replace(boxes, category=np.array(names, str))


def _agree_on_motion(frames: list[RecordedFrame]) -> None:
    """Keep times and poses only if every frame has both, since a dataset cannot have them in part."""
    lacking = [frame for frame in frames if frame.microseconds is None or frame.global_from_ego is None]
    if 0 < len(lacking) < len(frames):
        log.warning("The scene %s has no times and poses, so no scene keeps its own.", lacking[0].scene)
    for frame in frames if lacking else ():
        frame.microseconds = None
        frame.global_from_ego = None


def _ego_from_cloud(scene: _SceneFolder) -> np.ndarray:
    if scene.origin:
        return _matrix(scene.origin.ego_from_cloud)
    cuboids = LabelledBoxes.joined([LabelledBoxes.none(), *scene.labels.values()]).cuboids
    if not len(cuboids):
        return affine(np.eye(3), (0, 0, _LIDAR_HEIGHT))
    return ground_under(cuboids.corners()[:, 4:].mean(1), _LIDAR_HEIGHT).ego_from_sensor


def _captures(scene: _SceneFolder, ego_from_cloud: np.ndarray) -> dict[str, dict[str, SensorFile]]:
    """Give each frame's scan and images. The tool shows an image without a calibration, but we cannot."""
    mount = read_mount(pose_fields(ego_from_cloud))
    captures = {stem: {LIDAR: SensorFile(path, mount)} for stem, path in scene.scans.items()}
    for camera in sorted(scene.folder.glob("camera/[!.]*")):
        calibrations = scene.folder / "calib/camera"
        common = calibrations / f"{camera.name}.json"
        own = files_by_frame(calibrations / camera.name, (".json",))
        images = {stem: path for stem, path in files_by_frame(camera, IMAGES).items() if stem in captures}
        if images and not (common.is_file() or own):
            log.warning("%s is missing, so that camera is left out.", common)
            continue
        for stem, path in images.items():
            captures[stem][camera.name] = _image(path, own.get(stem, common), ego_from_cloud)
    return captures


def _image(path: Path, calibration_file: Path, ego_from_cloud: np.ndarray) -> SensorFile:
    require(calibration_file.is_file(), f"{calibration_file} is missing, and {path} has no calibration")
    stated = _read(calibration_file, CameraFile)
    size = image_size(path)
    try:
        require(len(stated.intrinsic) in (9, 12), "intrinsic must have 9 or 12 numbers")
        projection = np.reshape(stated.intrinsic, (3, -1))
        camera_from_cloud = (_matrix(stated.rect) if stated.rect else np.eye(4)) @ _matrix(stated.extrinsic)
        if projection.shape[1] == 4:  # The last column is the intrinsic times a further shift.
            camera_from_cloud[:3, 3] += np.linalg.lstsq(projection[:, :3], projection[:, 3], rcond=None)[0]
        turn = camera_from_cloud[:3, :3]
        require(
            np.allclose(turn.T @ turn, np.eye(3), atol=0.02) and np.linalg.det(turn) > 0,
            "the first three rows and columns of extrinsic are no rotation",
        )
        require(np.allclose(camera_from_cloud[3], [0, 0, 0, 1]), "extrinsic must end in 0, 0, 0, 1")
        pose = pose_fields(ego_from_cloud @ np.linalg.inv(camera_from_cloud))
        calibration = read_calibration({"intrinsic": projection[:, :3], **pose})
        calibration.check_for(size)
    except UserError as error:
        raise UserError(f"{calibration_file}: {error}") from None
    return SensorFile(path, calibration, size)


def _read_labels(path: Path) -> LabelledBoxes:
    """Read a label file's boxes, in the cloud's frame and as yet without their frame's name."""
    content: list[Label] | _WrappedLabels = _read(path, list[Label] | _WrappedLabels)  # type: ignore[arg-type]
    labels = content if isinstance(content, list) else content.objs
    origins = [f"{path}, box {number}" for number in range(1, len(labels) + 1)]
    vectors = [list(map(msgspec.structs.astuple, msgspec.structs.astuple(label.psr))) for label in labels]
    centre, size, angles = np.array(vectors, float).reshape(-1, 3, 3).swapaxes(0, 1)
    categories = [" ".join(unicodedata.normalize("NFC", label.obj_type).split()) for label in labels]
    for origin, category, sides in zip(origins, categories, size, strict=True):
        require(category, f"{origin}: its obj_type is empty")
        require((sides > 0).all(), f"{origin}: its scale must be positive")
    axes = Rotation.from_euler("XYZ", angles).as_matrix() if labels else np.empty((0, 3, 3))
    tracks = ["" if label.obj_id is None else str(label.obj_id).strip() for label in labels]
    return LabelledBoxes(
        frame=np.full(len(labels), ""),
        origin=np.array(origins, object),
        category=np.array(categories, str),
        cuboids=Cuboids(centre, size, axes, np.full((len(labels), 3), np.nan)),
        track=np.array(["" if track in _NO_TRACK else track for track in tracks], str),
        visibility=np.full(len(labels), ""),
    )


def _read(path: Path, schema: type[Content]) -> Content:
    try:
        return read_json(path, schema)
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is malformed: {error}".replace("`", "'")) from None


def _matrix(numbers: list[float]) -> np.ndarray:
    return np.reshape(numbers, (4, 4))
