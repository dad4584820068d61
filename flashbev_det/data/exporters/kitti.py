"""Samples are written in KITTI's object layout, with one camera and one cloud.

The cloud's frame is the ego frame, raised to the LiDAR's height, since KITTI's users expect the ground below
z = 0. `denorm` states that ground, so an import finds the same ego frame again.
"""

from pathlib import Path

import numpy as np
from tqdm import tqdm

from flashbev_det.core.geometry.boxes import image_rectangles
from flashbev_det.core.geometry.frames import affine, transform
from flashbev_det.data.exporters.shared import (
    DECIMALS,
    IdealImage,
    LabelledSamples,
    add_file,
    file_names,
    rounded,
)
from flashbev_det.data.importers.kitti import UPRIGHT_FROM_CAMERA, label_axes
from flashbev_det.data.importers.recordings import LabelledBoxes

_MATRIX_DECIMALS = 9
_UNKNOWN_OCCLUSION = 3


def write_kitti(folder: Path, labelled: LabelledSamples) -> None:
    """Write `folder/training`. Every box is written, also if the camera does not see it."""
    split = labelled.split
    stems = file_names(list(map(labelled.name, labelled.samples)))
    progress = tqdm(labelled.samples, "Writing labels", unit="frame", disable=None)
    for sample, stem in zip(progress, stems, strict=True):
        image = _front_image(labelled, sample)
        height = labelled.ego_from_lidar(sample)[2, 3] if split.has_scan[sample] else 0
        ego_from_cloud = affine(np.eye(3), (0, 0, height))
        ego_from_camera = image.ego_from_camera if image else ego_from_cloud @ affine(UPRIGHT_FROM_CAMERA, 0)
        files: dict[str, str | bytes] = {
            f"calib/{stem}.txt": _calibration(image, np.linalg.inv(ego_from_camera) @ ego_from_cloud),
            f"denorm/{stem}.txt": _line(ego_from_camera[2], _MATRIX_DECIMALS),
            f"label_2/{stem}.txt": _labels(labelled.boxes_of(sample), ego_from_camera, image),
        }
        if image:
            files[f"image_2/{stem}.png"] = image.content
        if split.has_scan[sample]:
            files[f"velodyne/{stem}.bin"] = labelled.cloud(sample, ego_from_cloud, top_intensity=1).tobytes()
        for name, content in files.items():
            add_file(folder / "training" / name, content)


def _front_image(labelled: LabelledSamples, sample: int) -> IdealImage | None:
    """Give the image of the camera, and of its view, that looks most nearly ahead."""
    mounts = labelled.split.keyframes.ego_from_camera[sample]
    images = labelled.images(sample, int(mounts[:, 0, 2].argmax()), "PNG") if len(mounts) else ()
    return max(images, key=lambda image: image.ego_from_camera[0, 2], default=None)


def _calibration(image: IdealImage | None, camera_from_cloud: np.ndarray) -> str:
    """Give all seven lines, which other readers expect in this order. Without a camera, P2 is zeros."""
    projection = np.pad(image.intrinsic, [(0, 0), (0, 1)]) if image else np.zeros((3, 4))
    matrices = {
        **dict.fromkeys(("P0", "P1", "P2", "P3"), projection),
        "R0_rect": np.eye(3),
        "Tr_velo_to_cam": camera_from_cloud[:3],
        "Tr_imu_to_velo": np.eye(4)[:3],
    }
    return "".join(f"{key}: {_line(matrix, _MATRIX_DECIMALS)}" for key, matrix in matrices.items())


def _labels(boxes: LabelledBoxes, ego_from_camera: np.ndarray, image: IdealImage | None) -> str:
    """Give the lines that `import` turns back into these centres, sizes and yaws."""
    cuboids = boxes.cuboids
    camera_from_ego = np.linalg.inv(ego_from_camera)
    [upright] = label_axes(ego_from_camera[None])
    # Seen from above, this direction in the labels' own level plane has the box's yaw.
    ahead = cuboids.axes[:, :2, 0] @ np.linalg.inv(upright[:2, :2]).T
    rotation_y = _wrapped(-np.arctan2(ahead[:, 1], ahead[:, 0]) - np.pi / 2)
    floor = transform(camera_from_ego, cuboids.centre - upright[:, 2] * cuboids.size[:, 2:] / 2)
    alpha = _wrapped(rotation_y - np.arctan2(floor[:, 0], floor[:, 2]))

    rectangles = np.zeros((len(boxes), 4))
    if image:
        rectangles = image_rectangles(cuboids.corners(), image.intrinsic @ camera_from_ego[:3], image.size)
    is_seen = (rectangles[:, 2:] - rectangles[:, :2]).min(1) > 0
    rectangles[~is_seen] = 0
    numbers = np.column_stack([alpha, rectangles.round(2), cuboids.size[:, ::-1], floor, rotation_y])
    return "".join(
        f"{'_'.join(name.split())} {int(not seen)} {_UNKNOWN_OCCLUSION} {_line(row)}"
        for name, seen, row in zip(boxes.category.tolist(), is_seen, numbers, strict=True)
    )


def _wrapped(angles: np.ndarray) -> np.ndarray:
    return (angles + np.pi) % (2 * np.pi) - np.pi


def _line(values: np.ndarray, decimals: int = DECIMALS) -> str:
    return " ".join(map(str, rounded(values, decimals))) + "\n"
