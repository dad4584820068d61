"""KITTI's object layout: `calib`, `label_2`, and `image_2`, `velodyne` or both.

The ego frame is the LiDAR's, lowered to the ground, since the models expect the ground at z = 0.
"""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from flashbev_det.data.calibration import read_calibration, read_mount
from flashbev_det.data.index import CAMERAS, LIDAR
from flashbev_det.data.labelled import LEAST_IN_VIEW, Frustum, view_bearings
from flashbev_det.errors import UserError, require
from flashbev_det.geometry.boxes import Cuboids
from flashbev_det.geometry.frames import affine
from flashbev_det.geometry.region import Region
from flashbev_det.importing.names import FrameNames, in_natural_order
from flashbev_det.importing.recordings import Capture, LabelledBoxes, RecordedFrame, Recordings
from flashbev_det.importing.sensor_files import IMAGES, SCANS, files_by_frame, image_size
from flashbev_det.importing.sheets import read_text
from flashbev_det.synthetic.recording import pose_fields

log = logging.getLogger(__name__)

SCAN_COLUMNS = ["x", "y", "z", "intensity"]

_LIDAR_HEIGHT = 1.73  # Metres, on KITTI's car.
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


def read_kitti(source: Path, lidar_height: float | None) -> Recordings:
    """`source` holds `training` and perhaps `testing` and `ImageSets`, or is such a `training` itself.

    Every frame is a scene of its own, since the layout has no times and no poses.
    """
    require(source.is_dir(), f"source: {source} is not a folder")
    training = source / "training" if (source / "training").is_dir() else source
    for name in ("calib", "label_2"):
        require((training / name).is_dir(), f"{training} has no folder {name}, which KITTI's layout needs")
    ego_from_lidar = affine(np.eye(3), [0, 0, _LIDAR_HEIGHT if lidar_height is None else lidar_height])

    recorded, label_files = _recorded(training), files_by_frame(training / "label_2", (".txt",))
    require(recorded, f"{training} has no images in image_2, and no scans in velodyne")
    splits = _listed_splits(source / "ImageSets", FrameNames(recorded))
    wanted = [name for name in recorded if name in label_files and (name in splits or not splits)]
    require(wanted, f"{training / 'label_2'} has no file of a frame in image_2 or velodyne")
    if left_out := len(recorded) - len(wanted):
        log.warning(
            "%d frames have no label file or are in no list of ImageSets, and are left out.", left_out
        )
    if unrecorded := len(label_files.keys() - recorded.keys()):
        log.warning("%d label files have no image and no scan, and are left out.", unrecorded)

    frames: list[RecordedFrame] = []
    labels: list[_Label] = []
    unlabelled: list[Frustum] = []
    views: dict[str, _View] = {}
    for name in wanted:
        frame, views[name] = _frame(training, name, recorded[name], ego_from_lidar)
        frame.split = splits.get(name, "")
        frames.append(frame)
        labels += _labels(name, label_files[name])
        unlabelled += _dont_cares(name, label_files[name], views[name])
    require(labels, f"{training / 'label_2'} has no boxes")
    boxes = _boxes(labels, np.array([views[label[0]].ego_from_rectified for label in labels]))
    region = _region(views[wanted[0]], boxes)
    for name, files in _recorded(source / "testing").items():  # Its names repeat those of `training`.
        frame, view = _frame(source / "testing", name, files, ego_from_lidar)
        frame.name = frame.scene = f"testing-{name}"
        frame.split = "test"
        frames.append(frame)
        views[frame.name] = view

    # KITTI's own scorer needs these.
    kept = {f"kitti/label_2/{name}.txt": label_files[name].read_bytes() for name in wanted}
    kept["kitti/frames.json"] = json.dumps({name: view.record() for name, view in views.items()}).encode()
    return Recordings(frames, boxes, region, unlabelled, kept)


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


def _listed_splits(folder: Path, names: FrameNames) -> dict[str, str]:
    """The split of each frame that `train.txt` or `val.txt` lists."""
    splits: dict[str, str] = {}
    for split in ("train", "val"):
        for origin, words in _lines(path) if (path := folder / f"{split}.txt").is_file() else ():
            name = names.find(words[0], origin)
            require(splits.setdefault(name, split) == split, f"{origin}: {name} is also in train.txt")
    return splits


def _frame(
    folder: Path, name: str, files: tuple[Path | None, Path | None], ego_from_lidar: np.ndarray
) -> tuple[RecordedFrame, _View]:
    (image, scan), path, captures = files, folder / "calib" / f"{name}.txt", {}
    require(path.is_file(), f"{path} is missing, and every frame needs its calibration")
    entries = {words[0].rstrip(":"): (origin, words[1:]) for origin, words in _lines(path)}

    def matrix(key: str, columns: int) -> np.ndarray:
        require(key in entries, f"{path} has no line {key}")
        origin, words = entries[key]
        require(len(words) == 3 * columns, f"{origin}: {key} has {len(words)} numbers, not {3 * columns}")
        return np.reshape(_numbers(origin, words), (3, columns))

    def rigid(key: str, columns: int) -> np.ndarray:
        rows = matrix(key, columns)
        turn = rows[:, :3]
        is_rotation = np.allclose(turn.T @ turn, np.eye(3), atol=0.02) and np.linalg.det(turn) > 0
        require(is_rotation, f"{entries[key][0]}: the first three columns of {key} are no rotation")
        return affine(turn, rows[:, 3] if columns == 4 else np.zeros(3))

    if scan or "Tr_velo_to_cam" in entries:
        ego_from_rectified = ego_from_lidar @ np.linalg.inv(rigid("R0_rect", 3) @ rigid("Tr_velo_to_cam", 4))
        require(
            ego_from_rectified[2, 1] < -0.5,
            f"{entries['Tr_velo_to_cam'][0]}: Tr_velo_to_cam must take a frame with z up to one with y down",
        )
    else:
        ego_from_rectified = ego_from_lidar @ affine(_UPRIGHT_FROM_CAMERA, np.zeros(3))
    projection = matrix("P2", 4) if image or "P2" in entries else None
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
            raise UserError(f"{entries['P2'][0]}: {error}") from None
        captures[CAMERAS[0]] = Capture(image, calibration, size)
    if scan:
        captures[LIDAR] = Capture(scan, read_mount(pose_fields(ego_from_lidar)))
    return RecordedFrame(name, str(path), captures, scene=name), _View(ego_from_rectified, projection, size)


def _labels(frame: str, path: Path) -> Iterator[_Label]:
    for origin, (category, *words) in _lines(path):
        if category.lower() != "dontcare":
            require(
                len(words) in (14, 15),  # A result file adds a score.
                f"{origin}: a label is a class without spaces and 14 numbers, but {len(words)} follow here",
            )
            numbers = _numbers(origin, words[:14])
            require(min(numbers[7:10]) > 0, f"{origin}: height, width and length must be positive")
            yield frame, origin, category, numbers


def _dont_cares(frame: str, path: Path, view: _View) -> Iterator[Frustum]:
    for origin, (category, *words) in _lines(path):
        if category.lower() == "dontcare" and view.projection is not None:
            require(len(words) >= 7, f"{origin}: a DontCare row needs its box in the image, after 3 numbers")
            left, top, right, bottom = _numbers(origin, words[3:7])
            image_from_ego = view.projection @ view.rectified_from_ego
            yield Frustum(frame, image_from_ego.tolist(), (left, top, right, bottom))


def _boxes(labels: list[_Label], ego_from_rectified: np.ndarray) -> LabelledBoxes:
    """A label is upright in the rectified frame, where y is down, and its position is on its floor."""
    frames, origins, categories, rows = zip(*labels, strict=True)
    occlusion, (height, width, length, x, y, z, turn) = np.array(rows)[:, 1], np.array(rows)[:, 7:].T
    unknown = np.full(len(rows), np.nan)
    flat = np.column_stack(
        [z, -x, height / 2 - y, length, width, height, -turn - np.pi / 2, unknown, unknown]
    )
    cuboids = Cuboids.from_flat(flat).moved(ego_from_rectified @ affine(_UPRIGHT_FROM_CAMERA.T, np.zeros(3)))
    return LabelledBoxes(
        frame=np.array(frames, str),
        origin=np.array(origins, object),
        category=np.array(categories, str),
        cuboids=Cuboids(cuboids.centre, flat[:, 3:6], cuboids.axes, cuboids.velocity),
        track=np.full(len(rows), ""),
        visibility=np.array([_VISIBILITY.get(level, "") for level in occlusion.tolist()], str),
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
