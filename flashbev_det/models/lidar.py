"""The LiDAR model: points to boxes."""

from torch import Tensor, nn

from flashbev_det.geometry.batch import LidarBatch, Prediction
from flashbev_det.models.backbone import VoxelBackbone
from flashbev_det.models.heads import VoxelHead
from flashbev_det.models.losses import BoxLosses, check_weights
from flashbev_det.models.ops import Ops
from flashbev_det.models.sparse import Sites
from flashbev_det.models.voxels import Voxelizer


class LidarDetector(nn.Module):
    """VoxelNeXt. `box_weight` scales the box loss against the heat maps'."""

    pipeline = "lidar"

    def __init__(
        self, voxels: Voxelizer, backbone: VoxelBackbone, head: VoxelHead, box_weight: float
    ) -> None:
        super().__init__()
        if voxels.grid != head.voxel_grid:
            raise ValueError("the voxels and the head must have the same grid")
        check_weights(box_weight=box_weight)
        self.voxels, self.backbone, self.head = voxels, backbone, head
        self.grid, self.box_weight = voxels.grid, box_weight

    def forward(self, points: Tensor, ops: Ops) -> Prediction:
        """Takes the points of a `LidarBatch`."""
        return Prediction(self.head(*self.features(points, ops), ops))

    def losses(self, batch: LidarBatch, ops: Ops) -> BoxLosses:
        heat, box = self.head.losses(*self.features(batch.points, ops), *batch.labels, ops)
        return BoxLosses(heat, self.box_weight * box)

    def heat_map(self, points: Tensor, ops: Ops) -> Tensor:
        """As `CameraDetector.heat_map`, with a cell for each 8 x 8 columns of voxels."""
        return self.head.heat_map(*self.features(points, ops), ops)

    def features(self, points: Tensor, ops: Ops) -> tuple[Tensor, Sites]:
        return self.backbone(*self.voxels(points), ops.backend("sparse_conv"))
