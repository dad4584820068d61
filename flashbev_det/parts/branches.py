"""The branches of the cameras and of the LiDAR, and the stage that joins branches."""

from functools import reduce

import torch
from torch import Tensor

from flashbev_det.errors import UserError
from flashbev_det.geometry.batch import Frame
from flashbev_det.models import CrossAttentionView, ImageEncoder, SamplingView, VoxelBackbone, Voxelizer
from flashbev_det.models.layers import flip
from flashbev_det.models.sparse import Sites
from flashbev_det.parts.base import Branch, Stage
from flashbev_det.settings.ops import Ops


class CameraBranch(Branch):
    """Encodes each image, and lifts the features into the grid.

    Args:
        encoder: The network from images to feature maps.
        view: The view transform from feature maps to the BEV map.
    """

    sensors = ("cameras",)

    def __init__(self, encoder: ImageEncoder, view: SamplingView | CrossAttentionView) -> None:
        super().__init__()
        self.encoder, self.view, self.grid = encoder, view, view.grid

    def forward(self, frame: Frame, ops: Ops) -> Tensor:
        assert frame.cameras is not None
        images, mirrored = frame.cameras.images, frame.cameras.mirrored
        levels = [flip(level, mirrored, -1) for level in self.encoder(flip(images, mirrored, -1))]
        return self.view(levels, frame.cameras.image_from_grid, images.shape[-2:], ops)


class LidarBranch(Branch):
    """VoxelNeXt's way from points to the features (R, C) of the active BEV cells, and their sites.

    Args:
        voxels: What turns points into voxels.
        backbone: The sparse network on those voxels.
    """

    sensors = ("lidar",)

    def __init__(self, voxels: Voxelizer, backbone: VoxelBackbone) -> None:
        super().__init__()
        self.voxels, self.backbone, self.grid = voxels, backbone, voxels.grid

    def forward(self, frame: Frame, ops: Ops) -> tuple[Tensor, Sites]:
        return self.backbone(*self.voxels(frame.lidar, ops.sparse_conv), ops.sparse_conv)


class AddMaps(Stage):
    """Joins the branches by adding their maps. The features of a lone branch pass through as they are."""

    def forward(self, *maps: Tensor) -> Tensor:
        shapes = [tuple(each.shape) if isinstance(each, Tensor) else None for each in maps]
        if any(shape is None or shape != shapes[0] for shape in shapes[1:]):
            raise UserError(f"the branches must give dense maps of one shape to be added, not {shapes}")
        return reduce(torch.add, maps)
