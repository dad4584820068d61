"""KITTI's object layout: `calib`, `label_2`, and `image_2`, `velodyne` or both.

The ego frame is the LiDAR's, levelled and lowered to the ground, since the models expect that at z = 0.
"""

import json
import logging
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from flashbev_det.core.errors import UserError, require
from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.core.geometry.frames import affine, headings, transform, yaw_matrices
from flashbev_det.core.geometry.region import Region
from flashbev_det.data.importers.ground import Ground, ground_under
from flashbev_det.data.importers.recordings import (
    IMAGES,
    SCANS,
    FrameNames,
    LabelledBoxes,
    RecordedFrame,
    Recordings,
    SensorFile,
    entry_of,
    files_by_frame,
    image_size,
    in_natural_order,
)
from flashbev_det.data.importers.sheets import read_text
from flashbev_det.data.sensors.calibration import read_calibration, read_mount
from flashbev_det.data.synthetic.recording import pose_fields
from flashbev_det.data.tables.index import CAMERAS, LIDAR
from flashbev_det.data.tables.labelled import LEAST_IN_VIEW, Frustum, view_bearings

log = logging.getLogger(__name__)

SCAN_COLUMNS = ["x", "y", "z", "intensity"]

_LIDAR_HEIGHT = 1.73  # Metres, on KITTI's car.
_LEVEL_CAMERA = 1.5  # Degrees. KITTI's own is tilted by under 1 against its LiDAR.
_RIG_LABELS = 30  # A rig with fewer labels gets the ground of all the labels.
# As the tracking set calls them.
_OTHER_KEYS = {"R_rect": "R0_rect", "Tr_velo_cam": "Tr_velo_to_cam"}
_UPRIGHT_FROM_CAMERA = np.array([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]])  # To x forward, y left and z up.
_VISIBILITY = {0: "4", 1: "3", 2: "1"}  # Fully visible, partly occluded and largely occluded.
_Label = tuple[str, str, str, list[float]]  # The frame, the origin, the class, and the numbers after it.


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
        """Without a LiDAR, the camera's own position with x forward and z up stands in for its frame."""
        if not (has_scan or "Tr_velo_to_cam" in self.entries):
            return affine(_UPRIGHT_FROM_CAMERA, np.zeros(3))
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
    ground: Ground | None  # In the LiDAR's frame, if `denorm` states it.

    @staticmethod
    def read(folder: Path, name: str, image: Path | None, scan: Path | None) -> "_Files":
        calibration = _Calibration.read(folder / "calib" / f"{name}.txt")
        pose = calibration.lidar_from_rectified(has_scan=scan is not None)
        plane = folder / "denorm" / f"{name}.txt"
        return _Files(
            image, scan, calibration, pose, _stated_ground(plane, pose) if plane.is_file() else None
        )

    @property
    def rig(self) -> tuple[str, ...]:
        """Frames of one rig have equal calibrations."""
        return tuple(word for _, words in self.calibration.entries.values() for word in words)


def read_kitti(source: Path, lidar_height: float | None) -> Recordings:
    """`source` holds `training` and perhaps `testing` and `ImageSets`, or is such a `training` itself.

    Every frame is a scene of its own, since the layout has no times and no poses.
    """
    require(source.is_dir(), f"source: {source} is not a folder")
    training = source / "training" if (source / "training").is_dir() else source
    for name in ("calib", "label_2"):
        require((training / name).is_dir(), f"{training} has no folder {name}, which KITTI's layout needs")

    recorded, label_files = _recorded(training), files_by_frame(training / "label_2", (".txt",))
    require(recorded, f"{training} has no images in image_2, and no scans in velodyne")
    splits = _listed_splits(training, FrameNames(recorded))
    if not splits and len(recorded) > 1:
        log.warning(
            "There is no ImageSets, so frames are split by name, and one drive may be in both splits."
        )
    lists_training = "train" in splits.values()
    wanted = [name for name in recorded if name in label_files and (name in splits or not lists_training)]
    require(wanted, f"{training / 'label_2'} has no file of a frame in image_2 or velodyne")
    if left_out := len(recorded) - len(wanted):
        log.warning(
            "%d frames have no label file or are in no list of ImageSets, and are left out.", left_out
        )
    if unrecorded := len(label_files.keys() - recorded.keys()):
        log.warning("%d label files have no image and no scan, and are left out.", unrecorded)

    files = {name: _Files.read(training, name, *recorded[name]) for name in wanted}
    for name, captured in _recorded(source / "testing").items():  # Its names repeat those of `training`.
        files[f"testing-{name}"] = _Files.read(source / "testing", name, *captured)
        splits[f"testing-{name}"] = "test"
    labels = [label for name in wanted for label in _labels(name, label_files[name])]
    require(labels, f"{training / 'label_2'} has no boxes")

    frames: list[RecordedFrame] = []
    views: dict[str, _View] = {}
    for name, ground in _grounds(files, labels, lidar_height).items():
        frame, views[name] = _frame(name, files[name], ground.ego_from_sensor)
        frame.split = splits.get(name, "")
        frames.append(frame)
    boxes = _boxes(labels, np.array([views[label[0]].ego_from_rectified for label in labels]))
    unlabelled = [each for name in wanted for each in _dont_cares(name, label_files[name], views[name])]

    # KITTI's own scorer needs these.
    kept = {f"kitti/label_2/{name}.txt": label_files[name].read_bytes() for name in wanted}
    kept["kitti/frames.json"] = json.dumps({name: view.record() for name, view in views.items()}).encode()
    return Recordings(frames, boxes, _region(views[wanted[0]], boxes), unlabelled, kept)


def _stated_ground(path: Path, lidar_from_rectified: np.ndarray) -> Ground:
    """Read the plane ax + by + cz + d = 0 of the rectified frame, which roadside datasets give."""
    plane = np.array([number for origin, words in _lines(path) for number in _numbers(origin, words)])
    require(
        len(plane) == 4 and plane[1], f"{path} must hold the ground's plane, as the numbers a, b, c and d"
    )
    plane = -np.sign(plane[1]) * plane @ np.linalg.inv(lidar_from_rectified)
    plane /= np.linalg.norm(plane[:3])
    return Ground(plane[:3], float(plane[3]))


def _grounds(files: dict[str, _Files], labels: list[_Label], height: float | None) -> dict[str, Ground]:
    """Find each frame's ground: the stated one, or else that on which its rig's labels stand."""
    poses = np.array([files[label[0]].lidar_from_rectified for label in labels])
    floors = transform(poses, np.array([label[3][10:13] for label in labels]))
    rigs = {name: own.rig for name, own in files.items()}
    rows: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for row, label in enumerate(labels):
        rows[rigs[label[0]]].append(row)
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


def _recorded(folder: Path) -> dict[str, tuple[Path | None, Path | None]]:
    """Each frame's image and scan."""
    images, scans = files_by_frame(folder / "image_2", IMAGES), files_by_frame(folder / "velodyne", SCANS)
    return {name: (images.get(name), scans.get(name)) for name in in_natural_order(images | scans)}


def _listed_splits(training: Path, names: FrameNames) -> dict[str, str]:
    """Give the split of each frame that `train.txt` or `val.txt` of the nearest `ImageSets` lists."""
    places = [training, *Path(os.path.normpath(training.absolute())).parents[:2]]
    folder = next(filter(None, (entry_of(place, "ImageSets") for place in places)), None)
    splits: dict[str, str] = {}
    for split in ("train", "val"):
        if folder and (path := entry_of(folder, f"{split}.txt")):
            log.info("The split %s is that of %s.", split, path)
            for origin, words in _lines(path):
                name = names.find(words[0], origin)
                require(splits.setdefault(name, split) == split, f"{origin}: {name} is also in train.txt")
    return splits


def _frame(name: str, files: _Files, ego_from_lidar: np.ndarray) -> tuple[RecordedFrame, _View]:
    image, lines = files.image, files.calibration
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
            require(min(numbers[7:10]) > 0, f"{origin}: height, width and length must be positive")
            yield frame, origin, category, numbers


def _has_3d_box(origin: str, category: str, words: list[str]) -> bool:
    """An object that is labelled only in the image has no size, or zeros or -1 in its place."""
    if category.lower() == "dontcare" or len(words) == 7:
        return False
    require(
        len(words) in (14, 15),  # A result file adds a score.
        f"{origin}: a label is a class without spaces and 14 numbers, but {len(words)} follow here",
    )
    return max(_numbers(origin, words[7:10])) > 0


def _dont_cares(frame: str, path: Path, view: _View) -> Iterator[Frustum]:
    """Behind a row without a 3D box there is an object, which must not be learned as background."""
    for origin, (category, *words) in _lines(path):
        if not _has_3d_box(origin, category, words) and view.projection is not None:
            require(len(words) >= 7, f"{origin}: a DontCare row needs its box in the image, after 3 numbers")
            left, top, right, bottom = _numbers(origin, words[3:7])
            image_from_ego = view.projection @ view.rectified_from_ego
            yield Frustum(frame, image_from_ego.tolist(), (left, top, right, bottom))


def _boxes(labels: list[_Label], ego_from_rectified: np.ndarray) -> LabelledBoxes:
    """A label's position is on its floor, in the rectified frame, where y is down.

    It is upright in that frame if the camera is level, as on KITTI's car, and else on the ground.
    """
    frames, origins, categories, rows = zip(*labels, strict=True)
    numbers = np.array(rows)
    size = numbers[:, [9, 8, 7]]
    camera_axes = ego_from_rectified[:, :3, :3] @ _UPRIGHT_FROM_CAMERA.T
    is_level = camera_axes[:, 2, 2] > np.cos(np.radians(_LEVEL_CAMERA))
    upright = np.where(is_level[:, None, None], camera_axes, yaw_matrices(headings(camera_axes)))
    axes = upright @ yaw_matrices(-numbers[:, 13] - np.pi / 2)
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    centre = transform(ego_from_rectified, numbers[:, 10:13]) + upright[:, :, 2] * size[:, 2:] / 2
    return LabelledBoxes(
        frame=np.array(frames, str),
        origin=np.array(origins, object),
        category=np.array(categories, str),
        cuboids=Cuboids(centre, size, axes, np.full((len(rows), 3), np.nan)),
        track=np.full(len(rows), ""),
        visibility=np.array([_VISIBILITY.get(level, "") for level in numbers[:, 1].tolist()], str),
    )


def _lines(path: Path) -> Iterator[tuple[str, list[str]]]:
    """The origin and the words of each line that has any."""
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if words := line.split():
            yield f"{path}, line {number}", words


def _numbers(origin: str, words: list[str]) -> list[float]:
    try:
        numbers = list(map(float, words))
    except ValueError as error:
        raise UserError(f"{origin}: {error}") from None
    require(np.isfinite(numbers).all(), f"{origin}: its numbers must be finite")
    return numbers
