"""A CameraInfo becomes the calibration of one of its camera's topics, which may be raw or rectified."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from flashbev_det.core.errors import require
from flashbev_det.core.geometry.frames import affine, resizing
from flashbev_det.core.geometry.lens import Lens
from flashbev_det.data.importers.rosbag.storage import Message
from flashbev_det.data.importers.rosbag.transforms import frame_name
from flashbev_det.data.sensors.lenses import read_lens

# A body's frame has x forward, y left and z up, and an optical one has x right, y down and z forward.
BODY_FROM_OPTICAL = affine(np.array([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]]), np.zeros(3))


def is_rectified(topic: str) -> bool:
    """Tell by its name, as in image_proc's `image_rect_color`, whether a topic has no distortion left."""
    return bool(re.search(r"(?<![a-z])(rect|rectified|undistorted)(?![a-z])", topic.lower()))


def is_body_frame(frame: str, ego_from_frame: np.ndarray) -> bool:
    """Tell whether a driver names its camera's body where ROS asks for the optical frame.

    Taken as optical, that frame would look upwards and lie on its side.
    """
    return "optical" not in frame and ego_from_frame[2, 2] > 0.5 and abs(ego_from_frame[2, 1]) < 0.3


@dataclass(frozen=True)
class CameraInfo:
    """This is a camera's calibration for its whole sensor, and the part of that which its images show."""

    frame: str
    size: tuple[int, int]  # Of the images, after the window and the binning.
    image_from_sensor: np.ndarray  # (3, 3), in pixels
    intrinsic: np.ndarray  # (3, 3): K, of the raw image
    model: str
    distortion: list[float]
    rectification: np.ndarray  # (3, 3): R, from the camera's frame to the rectified one
    projection: np.ndarray  # (3, 4): P, of the rectified image

    @staticmethod
    def of(message: Message) -> "CameraInfo | None":
        """Read a message, unless its camera is uncalibrated. ROS 1 names the matrices in capitals."""
        k, d, r, p = (
            np.array(getattr(message, each if hasattr(message, each) else each.upper())) for each in "kdrp"
        )
        if not k[0] and not p[0]:
            return None
        projection = p.reshape(3, 4) if p[0] else np.column_stack([k.reshape(3, 3), np.zeros(3)])
        window = message.roi
        binning = np.maximum([message.binning_x, message.binning_y], 1)
        width, height = np.array([window.width or message.width, window.height or message.height]) // binning
        return CameraInfo(
            frame=frame_name(message.header.frame_id),
            size=(int(width), int(height)),
            image_from_sensor=resizing(1 / binning) @ affine(np.eye(2), [-window.x_offset, -window.y_offset]),
            intrinsic=k.reshape(3, 3) if k[0] else projection[:, :3],
            model=message.distortion_model,
            distortion=d.tolist(),
            rectification=r.reshape(3, 3) if r.any() else np.eye(3),
            projection=projection,
        )

    def optics(self, topic: str, size: tuple[int, int]) -> tuple[np.ndarray, Lens | None]:
        """Give the intrinsic (3, 3) and the lens of this topic's images."""
        require(
            self.size in (size, (0, 0)),
            f"its images are {size[0]} x {size[1]}, and its CameraInfo is of {self.size[0]} x {self.size[1]}",
        )
        if is_rectified(topic):
            return self.image_from_sensor @ self.projection[:, :3], None
        lens = read_lens({"distortion": self.distortion, "distortion_model": self.model})
        return self.image_from_sensor @ self.intrinsic, lens

    def frame_from_camera(self, topic: str, others: Iterable["CameraInfo"]) -> np.ndarray:
        """Give the pose (4, 4) of the camera that took this topic's images, in the frame of its header.

        The second camera of a stereo pair has the baseline in its projection, and usually names the first
        one's frame. If it names one of its own, the transforms hold the baseline already.
        """
        pair = (each for each in others if np.allclose(each.projection[:, :3], self.projection[:, :3]))
        first = next((each for each in pair if not each.projection[:, 3].any()), self)
        offset = -np.linalg.solve(self.projection[:, :3], self.projection[:, 3])
        if not offset.any() or first.frame != self.frame:
            first = self
            offset = np.zeros(3)
        frame_from_rectified = affine(first.rectification.T, first.rectification.T @ offset)
        return frame_from_rectified @ affine(
            np.eye(3) if is_rectified(topic) else self.rectification, np.zeros(3)
        )
