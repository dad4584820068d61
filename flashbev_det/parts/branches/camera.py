"""The branches of the cameras and of the LiDAR, and the stage that joins branches."""

from functools import reduce

import torch
from torch import Tensor

from flashbev_det.core.batch import Frame
from flashbev_det.core.errors import UserError
from flashbev_det.models import CrossAttentionView, ImageEncoder, SamplingView, VoxelBackbone, Voxelizer
from flashbev_det.models.camera.depth import DepthNet, bin_weights
from flashbev_det.models.layers import flip
from flashbev_det.models.sparse import Sites
from flashbev_det.parts.base import Branch, Stage, WithExtras
from flashbev_det.parts.tasks.depth import DepthLogits
from flashbev_det.settings.ops import Ops


class CameraBranch(Branch):
    """Encodes each image, and lifts the features into the grid.

    Args:
        encoder: The network from images to feature maps.
        view: The view transform from feature maps to the BEV map.
        depth: The network whose depths weight each voxel's sample, if there is one.
    """

    sensors = ("cameras",)

    def __init__(
        self, encoder: ImageEncoder, view: SamplingView | CrossAttentionView, depth: DepthNet | None = None
    ) -> None:
        super().__init__()
        if depth is not None and not isinstance(view, SamplingView):
            raise ValueError("depth needs model/view=sampling or sampling_stack")
        self.encoder, self.view, self.depth, self.grid = encoder, view, depth, view.grid
        self.extras = () if depth is None else ("depth",)

    def forward(self, frame: Frame, ops: Ops) -> Tensor | WithExtras:
        assert frame.cameras is not None
        images, mirrored = frame.cameras.images, frame.cameras.mirrored
        levels = [flip(level, mirrored, -1) for level in self.encoder(flip(images, mirrored, -1))]
        geometry = frame.cameras.image_from_grid, images.shape[-2:]
        if self.depth is None:
            return self.view(levels, *geometry, ops)
        logits = self.depth(levels[0], *geometry)
        weights = [bin_weights(logits, level.shape[-2:]) for level in levels]
        bev = self.view(levels, *geometry, ops, depth=weights, depth_range=self.depth.range)
        return WithExtras(bev, {"depth": DepthLogits(logits, self.depth.range, geometry[0], geometry[1])})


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
