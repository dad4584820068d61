"""The detection heads differ in the cells that they look at, and share the way from there to boxes."""

from flashbev_det.models.heads.center import CenterHead
from flashbev_det.models.heads.dense import DenseHead
from flashbev_det.models.heads.objective import IoUObjective
from flashbev_det.models.heads.sparse import SparseHead
from flashbev_det.models.heads.voxel import VoxelHead

__all__ = ["CenterHead", "DenseHead", "IoUObjective", "SparseHead", "VoxelHead"]
