"""KITTI's object layout has `calib`, `label_2`, and `image_2`, `velodyne` or both.

The ego frame is the LiDAR's, levelled and lowered to the ground, since the models expect that at z = 0.
"""

import json
import logging
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np

from flashbev_det.core.errors import UserError, require
from flashbev_det.core.files import read_text
from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.core.geometry.frames import affine, headings, transform, yaw_matrices
from flashbev_det.core.geometry.region import Region
from flashbev_det.data.importers.ground import GroundPlane, ground_under
from flashbev_det.data.importers.names import (
    IMAGES,
    SCANS,
    FrameNames,
    entry_of,
    files_by_frame,
    in_natural_order,
    plain,
)
from flashbev_det.data.importers.recordings import LabelledBoxes, RecordedFrame, Recordings, SensorFile
from flashbev_det.data.sensors.calibration import read_calibration, read_mount
from flashbev_det.data.sensors.image_files import image_size
from flashbev_det.data.tables.index import CAMERAS, LIDAR
from flashbev_det.data.tables.labelled import LEAST_IN_VIEW, Frustum, view_bearings
from flashbev_det.data.tables.writer import pose_fields

log = logging.getLogger(__name__)

SCAN_COLUMNS = ["x", "y", "z", "intensity"]
UPRIGHT_FROM_CAMERA = np.array([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]])  # To x forward, y left and z up.

_LIDAR_HEIGHT = 1.73  # Metres, on KITTI's car.
_LEVEL_CAMERA = 1.5  # Degrees. KITTI's own is tilted by under 1 against its LiDAR.
_RIG_LABELS = 30  # A rig with fewer labels gets the ground of all the labels.
# As the tracking set calls them.
_OTHER_KEYS = {"R_rect": "R0_rect", "Tr_velo_cam": "Tr_velo_to_cam"}
_VISIBILITY: dict[float, str] = {
    0: "4",
    1: "3",
    2: "1",
}  # Fully visible, partly occluded and largely occluded.


@dataclass(frozen=True)
class _Label:
    """A label is a row with a 3D box, which stands in the rectified camera frame, where y is down."""

    frame: str
    origin: str  # Its file and line.
    category: str
    occlusion: float
    size: tuple[float, float, float]  # Length, width and height.
    floor: list[float]  # The middle of its floor.
    rotation_y: float


@dataclass(frozen=True)
class _View:
    """A view is what KITTI's labels and result files of one frame refer to."""

    ego_from_rectified: np.ndarray  # (4, 4)
    projection: np.ndarray | None  # (3, 4): P2, which only a frame without an image may lack
    image_size: tuple[int, int] | None

    @property
    def rectified_from_ego(self) -> np.ndarray:
        return np.linalg.inv(self.ego_from_rectified)

    def record(self) -> dict[str, object]:
        """Give its entry in `kitti/frames.json`."""
        return {
            "P2": None if self.projection is None else self.projection.tolist(),
            "rectified_from_ego": self.rectified_from_ego.tolist(),
            "image_size": self.image_size,
        }


@dataclass(frozen=True)
class _Calibration:
    """A calibration file has a matrix on each line."""

    path: Path
    entries: dict[str, tuple[str, list[str]]]  # By key: the origin of its line, and its numbers.

    @staticmethod
    def read(path: Path) -> "_Calibration":
        require(path.is_file(), f"{path} is missing, and every frame needs its calibration")
        lines = [(key.rstrip(":"), (origin, words)) for origin, (key, *words) in _lines(path)]
        return _Calibration(path, {_OTHER_KEYS.get(key, key): line for key, line in lines})

    def origin(self, key: str) -> str:
        return self.entries[key][0]

    def matrix(self, key: str, columns: int) -> np.ndarray:
        require(key in self.entries, f"{self.path} has no line {key}")
        origin, words = self.entries[key]
        require(len(words) == 3 * columns, f"{origin}: {key} has {len(words)} numbers, not {3 * columns}")
        return np.reshape(_numbers(origin, words), (3, columns))

    def lidar_from_rectified(self, *, has_scan: bool) -> np.ndarray:
        """Give the transform (4, 4). Without a LiDAR, the camera stands in, with x forward and z up."""
        if not (has_scan or "Tr_velo_to_cam" in self.entries):
            return affine(UPRIGHT_FROM_CAMERA, np.zeros(3))
        pose = np.linalg.inv(self._rigid("R0_rect", 3) @ self._rigid("Tr_velo_to_cam", 4))
        require(
            pose[2, 1] < -0.5,
            f"{self.origin('Tr_velo_to_cam')}: Tr_velo_to_cam must take a frame with z up to one with y down",
        )
        return pose

    def _rigid(self, key: str, columns: int) -> np.ndarray:
        rows = self.matrix(key, columns)
        turn = rows[:, :3]
        is_rotation = np.allclose(turn.T @ turn, np.eye(3), atol=0.02) and np.linalg.det(turn) > 0
        require(is_rotation, f"{self.origin(key)}: the first three columns of {key} are no rotation")
        return affine(turn, rows[:, 3] if columns == 4 else np.zeros(3))


@dataclass(frozen=True)
class _Files:
    """These are one frame's files, before its ego frame is known."""

    image: Path | None
    scan: Path | None
    calibration: _Calibration
    lidar_from_rectified: np.ndarray  # (4, 4)
    ground: GroundPlane | None  # In the LiDAR's frame, if `denorm` states it.

    @staticmethod
    def read(calibration: Path, plane: Path, image: Path | None, scan: Path | None) -> "_Files":
        lines = _Calibration.read(calibration)
        pose = lines.lidar_from_rectified(has_scan=scan is not None)
        return _Files(image, scan, lines, pose, _stated_ground(plane, pose) if plane.is_file() else None)

    @property
    def rig(self) -> tuple[str, ...]:
        """Frames of one rig have equal calibrations."""
        return tuple(word for _, words in self.calibration.entries.values() for word in words)


class _Part:
    """A part is `training` or `testing`, with the frames that have an image or a scan."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.images = files_by_frame(_folder(path, "image_2"), IMAGES)
        self.scans = files_by_frame(_folder(path, "velodyne"), SCANS)
        self.names = in_natural_order(self.images | self.scans)
        self._calibrations = _folder(path, "calib")
        self._planes = _folder(path, "denorm")

    def files(self, name: str) -> _Files:
        texts = self._calibrations / f"{name}.txt", self._planes / f"{name}.txt"
        return _Files.read(*texts, self.images.get(name), self.scans.get(name))


def read_kitti(source: Path, lidar_height: float | None) -> Recordings:
    """Read a `source` that holds `training` and perhaps `testing`, or is such a `training` itself.

    Every frame is a scene of its own, since the layout has no times and no poses.
    """
    require(source.is_dir(), f"source: {source} is not a folder")
    training = _Part(entry_of(source, "training") or source)
    testing = _Part(_folder(source, "testing"))
    for name in ("calib", "label_2"):
        require(
            _folder(training.path, name).is_dir(),
            f"{training.path} has no folder {name}, which KITTI's layout needs",
        )
    require(training.names, f"{training.path} has no images in image_2, and no scans in velodyne")
    splits = _listed_splits(training, has_testing=bool(testing.names))
    label_files = _label_files(training, splits)
    labels = [label for name, path in label_files.items() for label in _labels(name, path)]
    require(labels, f"{training.path / 'label_2'} has no boxes")

    files = {name: training.files(name) for name in label_files}
    # A drive has one calibration, so one that comes back after another shows that the drives are shuffled.
    runs = [rig for rig, _ in groupby(each.rig for each in files.values())]
    is_shuffled = len(set(runs)) < len(runs)
    for name in testing.names:  # These repeat the names of `training`.
        files[f"testing-{name}"] = testing.files(name)
        splits[f"testing-{name}"] = "test"

    frames: list[RecordedFrame] = []
    views: dict[str, _View] = {}
    for name, ground in _grounds(files, labels, lidar_height).items():
        frame, views[name] = _frame(name, files[name], ground.ego_from_sensor)
        frame.split = splits.get(name, "")
        frames.append(frame)
    boxes = _boxes(labels, np.array([views[label.frame].ego_from_rectified for label in labels]))
    unlabelled = [each for name, path in label_files.items() for each in _dont_cares(name, path, views[name])]

    # KITTI's own scorer needs these.
    kept = {f"kitti/label_2/{name}.txt": path.read_bytes() for name, path in label_files.items()}
    kept["kitti/frames.json"] = json.dumps({name: view.record() for name, view in views.items()}).encode()
    region = _region(views[frames[0].name], boxes)
    return Recordings(
        frames,
        boxes,
        region,
        unlabelled,
        kept,
        scan_columns=SCAN_COLUMNS,
        scenes="shuffled" if is_shuffled else "unknown",
    )


def _folder(parent: Path, name: str) -> Path:
    """Give the folder of this name in any case. It need not exist."""
    return entry_of(parent, name) or parent / name


def _label_files(training: _Part, splits: dict[str, str]) -> dict[str, Path]:
    """Give the label file of each frame that is imported. A `train.txt` leaves out the unlisted frames."""
    folder = _folder(training.path, "label_2")
    files = files_by_frame(folder, (".txt",))
    lists_training = "train" in splits.values()
    wanted = [name for name in training.names if name in files and (name in splits or not lists_training)]
    require(wanted, f"{folder} has no file of a frame in image_2 or velodyne")
    if left_out := len(training.names) - len(wanted):
        log.warning(
            "%d frames have no label file or are in no list of ImageSets, and are left out.", left_out
        )
    if unrecorded := len(files.keys() - set(training.names)):
        log.warning("%d label files have no image and no scan, and are left out.", unrecorded)
    return {name: files[name] for name in wanted}


def _stated_ground(path: Path, lidar_from_rectified: np.ndarray) -> GroundPlane:
    """Read the plane ax + by + cz + d = 0 of the rectified frame, which roadside datasets give."""
    plane = np.array([number for origin, words in _lines(path) for number in _numbers(origin, words)])
    require(
        len(plane) == 4 and plane[1], f"{path} must hold the ground's plane, as the numbers a, b, c and d"
    )
    plane = -np.sign(plane[1]) * plane @ np.linalg.inv(lidar_from_rectified)
    plane /= np.linalg.norm(plane[:3])
    return GroundPlane(plane[:3], float(plane[3]))


def _grounds(files: dict[str, _Files], labels: list[_Label], height: float | None) -> dict[str, GroundPlane]:
    """Find each frame's ground: the stated one, or else that on which its rig's labels stand."""
    poses = np.array([files[label.frame].lidar_from_rectified for label in labels])
    floors = transform(poses, np.array([label.floor for label in labels]))
    rigs = {name: own.rig for name, own in files.items()}
    rows: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for row, label in enumerate(labels):
        rows[rigs[label.frame]].append(row)
    common = ground_under(floors, _LIDAR_HEIGHT)
    fitted = {
        rig: ground_under(floors[own], _LIDAR_HEIGHT) for rig, own in rows.items() if len(own) >= _RIG_LABELS
    }
    grounds = {name: own.ground or fitted.get(rigs[name], common) for name, own in files.items()}
    if height is not None:
        grounds = {name: replace(ground, height=height) for name, ground in grounds.items()}
    usual = _LIDAR_HEIGHT if height is None else height
    if odd := next((name for name, each in grounds.items() if each.tilt or each.height != usual), None):
        log.info(
            "By %s, the sensors of %s are %.2f m above the ground and tilted by %.1f degrees. "
            "The ego frame stands level on that ground.",
            "denorm" if files[odd].ground else "the labels",
            odd,
            grounds[odd].height,
            grounds[odd].tilt,
        )
    return grounds


def _region(view: _View, boxes: LabelledBoxes) -> Region | None:
    """Give the camera's view, unless the labels show that this is other data in KITTI's layout."""
    if view.projection is None:
        return None
    intrinsic = view.projection[:, :3]
    size = np.array(view.image_size or 2 * intrinsic[:2, 2])
    start, end = view_bearings(intrinsic, view.ego_from_rectified[:3, :3], size)
    x, y, _ = (boxes.cuboids.centre - view.ego_from_rectified[:3, 3]).T
    # An object that the image's edge cuts is labelled, though its centre may be outside.
    margin = np.degrees(np.arctan2(boxes.cuboids.size[:, 0] / 2, np.hypot(x, y)))
    in_view = (np.degrees(np.arctan2(y, x)) - start + margin) % 360 <= end - start + 2 * margin
    if in_view.mean() < LEAST_IN_VIEW:
        return None
    return Region(cameras=True) if view.image_size else Region(bearing=(round(start), round(end)))


def _listed_splits(training: _Part, *, has_testing: bool) -> dict[str, str]:
    """Give the split of each frame that a list in the nearest `ImageSets` names."""
    places = [training.path, *Path(os.path.normpath(training.path.absolute())).parents[:2]]
    folder = next(filter(None, (entry_of(place, "ImageSets") for place in places)), None)
    names = FrameNames(training.names)
    splits: dict[str, str] = {}
    for split in ("train", "val", "test"):
        if not (folder and (path := entry_of(folder, f"{split}.txt"))):
            continue
        lines = [(origin, words[0]) for origin, words in _lines(path)]
        # KITTI's own test.txt names the frames of `testing`, whose names repeat those of the other lists.
        if split == "test":
            free = set(map(plain, set(training.names) - set(splits)))
            if has_testing or not splits or not {plain(cell) for _, cell in lines} <= free:
                continue
        log.info("The split %s is that of %s.", split, path)
        for origin, cell in lines:
            name = names.find(cell, origin)
            require(splits.setdefault(name, split) == split, f"{origin}: {name} is also in train.txt")
    return splits


def _frame(name: str, files: _Files, ego_from_lidar: np.ndarray) -> tuple[RecordedFrame, _View]:
    image = files.image
    lines = files.calibration
    captures = {}
    ego_from_rectified = ego_from_lidar @ files.lidar_from_rectified
    projection = lines.matrix("P2", 4) if image or "P2" in lines.entries else None
    size = None
    if not image and projection is not None and not np.linalg.det(projection[:, :3]):
        projection = None  # A rig without a camera fills it with zeros.
    if image and projection is not None:
        size = image_size(image)
        try:
            # The last column is the intrinsic times the rectified frame's origin, as this camera sees it.
            offset = np.linalg.lstsq(projection[:, :3], projection[:, 3], rcond=None)[0]
            pose = pose_fields(ego_from_rectified @ affine(np.eye(3), -offset))
            calibration = read_calibration({"intrinsic": projection[:, :3], **pose})
            calibration.check_for(size)
        except UserError as error:
            raise UserError(f"{lines.origin('P2')}: {error}") from None
        captures[CAMERAS[0]] = SensorFile(image, calibration, size)
    if files.scan:
        captures[LIDAR] = SensorFile(files.scan, read_mount(pose_fields(ego_from_lidar)))
    frame = RecordedFrame(name, str(lines.path), captures, scene=name)
    return frame, _View(ego_from_rectified, projection, size)


def _labels(frame: str, path: Path) -> Iterator[_Label]:
    for origin, (category, *words) in _lines(path):
        if _has_3d_box(origin, category, words):
            numbers = _numbers(origin, words[:14])
            height, width, length = numbers[7:10]
            require(min(height, width, length) > 0, f"{origin}: height, width and length must be positive")
            yield _Label(
                frame, origin, category, numbers[1], (length, width, height), numbers[10:13], numbers[13]
            )


def _has_3d_box(origin: str, category: str, words: list[str]) -> bool:
    """Tell a 3D label from one only in the image, which has no size, or zeros or -1 in its place."""
    if category.lower() == "dontcare" or len(words) == 7:
        return False
    require(
        len(words) in (14, 15),  # A result file adds a score.
        f"{origin}: a label is a class without spaces and 14 numbers, but {len(words)} follow here",
    )
    return max(_numbers(origin, words[7:10])) > 0


def _dont_cares(frame: str, path: Path, view: _View) -> Iterator[Frustum]:
    """Give what lies behind each row without a 3D box, since that must not be learned as background."""
    for origin, (category, *words) in _lines(path):
        if not _has_3d_box(origin, category, words) and view.projection is not None:
            require(len(words) >= 7, f"{origin}: a DontCare row needs its box in the image, after 3 numbers")
            left, top, right, bottom = _numbers(origin, words[3:7])
            image_from_ego = view.projection @ view.rectified_from_ego
            yield Frustum(frame, image_from_ego.tolist(), (left, top, right, bottom))


def label_axes(ego_from_rectified: np.ndarray) -> np.ndarray:
    """Give the axes (M, 3, 3) of a label that heads where the camera looks, for its poses (M, 4, 4).

    A label is upright in the rectified frame if the camera is level, as KITTI's is, and else on the ground.
    """
    camera_axes = ego_from_rectified[:, :3, :3] @ UPRIGHT_FROM_CAMERA.T
    is_level = camera_axes[:, 2, 2] > np.cos(np.radians(_LEVEL_CAMERA))
    return np.where(is_level[:, None, None], camera_axes, yaw_matrices(headings(camera_axes)))


def _boxes(labels: list[_Label], ego_from_rectified: np.ndarray) -> LabelledBoxes:
    """Move the labels into their ego frames, by their transforms (M, 4, 4)."""
    size = np.array([label.size for label in labels])
    floor = np.array([label.floor for label in labels])
    rotation_y = np.array([label.rotation_y for label in labels])
    upright = label_axes(ego_from_rectified)
    axes = upright @ yaw_matrices(-rotation_y - np.pi / 2)
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    centre = transform(ego_from_rectified, floor) + upright[:, :, 2] * size[:, 2:] / 2
    return LabelledBoxes(
        frame=np.array([label.frame for label in labels], str),
        origin=np.array([label.origin for label in labels], object),
        category=np.array([label.category for label in labels], str),
        cuboids=Cuboids(centre, size, axes, np.full((len(labels), 3), np.nan)),
        track=np.full(len(labels), ""),
        visibility=np.array([_VISIBILITY.get(label.occlusion, "") for label in labels], str),
    )


def _lines(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Give the origin and the words of each line that has any."""
    for number, line in enumerate(unicodedata.normalize("NFC", read_text(path)).splitlines(), 1):
        if words := line.split():
            yield f"{path}, line {number}", words


def _numbers(origin: str, words: list[str]) -> list[float]:
    try:
        numbers = list(map(float, words))
    except ValueError as error:
        raise UserError(f"{origin}: {error}") from None
    require(np.isfinite(numbers).all(), f"{origin}: its numbers must be finite")
    return numbers
