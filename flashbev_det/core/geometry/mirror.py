"""A mirror reflects a batch of frames as training's augmentation does, and reflects predictions back."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from flashbev_det.core.batch import Cameras, Frame, Motion, Prediction
from flashbev_det.core.geometry.radar import GROUND_VELOCITY, RELATIVE_VELOCITY


@dataclass(frozen=True)
class Mirror:
    """A mirror reverses the world along x, y or both, and may reverse the images from left to right."""

    x: bool = False
    y: bool = False
    images: bool = False

    def cells(self, maps: Tensor, x_axis: int = -2) -> Tensor:
        """Reflect maps whose `x_axis` runs along x, and whose next axis along y."""
        return maps.flip([x_axis] * self.x + [x_axis + 1] * self.y)

    def pixels(self, maps: Tensor) -> Tensor:
        """Reflect images (..., H, W), or maps that span them."""
        return maps.flip(-1) if self.images else maps

    def vectors(self, vectors: Tensor) -> Tensor:
        """Reflect positions or directions (..., D) that start with x and y."""
        reflected = vectors.clone()
        for axis in [0] * self.x + [1] * self.y:
            reflected[..., axis].neg_()
        return reflected

    def boxes(self, boxes: Tensor) -> Tensor:
        """Reflect flat boxes (..., 9)."""
        yaw = boxes[..., 6]
        cos, sin = self.vectors(torch.stack([yaw.cos(), yaw.sin()], -1)).unbind(-1)
        return torch.cat(
            [self.vectors(boxes[..., :6]), sin.atan2(cos)[..., None], self.vectors(boxes[..., 7:])], -1
        )

    def frame(
        self, frame: Frame, centre: tuple[float, float] = (0, 0), radar_velocities: bool = True
    ) -> Frame:
        """Reflect every sensor and the motion about `centre`, in the past frames too, but not the memory."""
        shift = 2 * centre[0] * self.x, 2 * centre[1] * self.y
        lidar = None if frame.lidar is None else self._points(frame.lidar, shift)
        radar = None if frame.radar is None else self._points(frame.radar, shift)
        if radar is not None and radar_velocities:
            for columns in RELATIVE_VELOCITY, GROUND_VELOCITY:
                radar[..., columns] = self.vectors(radar[..., columns])
        return frame._replace(
            cameras=frame.cameras and self._cameras(frame.cameras, shift),
            lidar=lidar,
            radar=radar,
            motion=frame.motion and self._motion(frame.motion, shift),
            past=tuple(self.frame(earlier, centre, radar_velocities) for earlier in frame.past),
        )

    def _points(self, points: Tensor, shift: tuple[float, float], weights: Tensor | int = 1) -> Tensor:
        """Reflect points (..., D), which may be homogeneous ones of the given `weights`."""
        points = self.vectors(points)
        for axis, metres in enumerate(shift):
            points[..., axis] += metres * weights
        return points

    def _before(self, matrices: Tensor, shift: tuple[float, float]) -> Tensor:
        """Multiply matrices (..., 4) by the reflection, without a matrix product, which autocast rounds."""
        product = self.vectors(matrices)
        product[..., 3] += shift[0] * matrices[..., 0] + shift[1] * matrices[..., 1]
        return product

    def _cameras(self, cameras: Cameras, shift: tuple[float, float]) -> Cameras:
        projections = self._before(cameras.image_from_grid, shift)
        if self.images:
            last_column = cameras.images.shape[-1] - 1
            projections[..., 0, :] = last_column * projections[..., 2, :] - projections[..., 0, :]
        return cameras._replace(images=self.pixels(cameras.images), image_from_grid=projections)

    def _motion(self, motion: Motion, shift: tuple[float, float]) -> Motion:
        columns = self._before(motion.previous_from_grid, shift).mT
        return motion._replace(previous_from_grid=self._points(columns, shift, columns[..., 3]).mT)


Mirrored = Sequence[tuple[Mirror, Prediction]]  # A model's prediction in each mirror. The first is plain.


def mean_map(mirrored: Mirrored, name: str, x_axis: int = -2) -> Tensor:
    """Reflect back and average the output `name`, whose `x_axis` runs along x, and next axis along y."""
    maps = [mirror.cells(prediction.outputs[name], x_axis) for mirror, prediction in mirrored]
    return torch.stack(maps).float().mean(0)
