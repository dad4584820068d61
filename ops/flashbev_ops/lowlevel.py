"""The steps that whole models are built from, beside the ops of `flashbev_ops` itself.

They run several times in every frame, so unlike those ops they do not check their arguments.
"""

from flashbev_ops.attention import MAX_HEAD_CHANNELS, MAX_SAMPLING_POINTS
from flashbev_ops.attention.tensorized import visible_queries
from flashbev_ops.backend import uses_kernels
from flashbev_ops.branches import infer_branches, train_branches
from flashbev_ops.branches.tensorized import take_selected
from flashbev_ops.branches.weights import BRANCH_NORM_EPS, BranchWeights
from flashbev_ops.decode import decode_boxes
from flashbev_ops.decode.tensorized import MAX_LOG_SIZE
from flashbev_ops.nms import keep_best
from flashbev_ops.norm import normalize
from flashbev_ops.norm.state import Activation, NormState
from flashbev_ops.operators import is_traced
from flashbev_ops.selection import Candidates, select_candidates
from flashbev_ops.sparse import conv_epilogue, sites_from_keys
from flashbev_ops.sparse.sites import is_site, marked_indices, site_keys
from flashbev_ops.sparse.streams import beside_products
from flashbev_ops.sparse.tensorized import convolve_by_table
from flashbev_ops.sparse.window import MAX_KERNEL, Window
from flashbev_ops.sums import sum_rows
from flashbev_ops.upsample import upsample_twice
from flashbev_ops.view import MAX_CAMERAS
from flashbev_ops.view.gather import view_depth_taps, view_taps
from flashbev_ops.view.tensorized import visible_voxels
from flashbev_ops.voxels import voxelize
from flashbev_ops.warp import warp_images

__all__ = [  # noqa: RUF022
    # A centre-based head, from its features to its boxes.
    "infer_branches",
    "train_branches",
    "BranchWeights",
    "BRANCH_NORM_EPS",
    "select_candidates",
    "Candidates",
    "take_selected",
    "decode_boxes",
    "MAX_LOG_SIZE",
    "keep_best",
    # Voxels, and sparse layers of one's own.
    "voxelize",
    "site_keys",
    "is_site",
    "marked_indices",
    "sites_from_keys",
    "beside_products",
    "sum_rows",
    "conv_epilogue",
    "convolve_by_table",
    "Window",
    "MAX_KERNEL",
    # Training: the layers between convolutions, and the images' augmentation.
    "normalize",
    "NormState",
    "Activation",
    "upsample_twice",
    "warp_images",
    # The geometry and the limits of the camera ops.
    "visible_voxels",
    "visible_queries",
    "view_taps",
    "view_depth_taps",
    "MAX_CAMERAS",
    "MAX_HEAD_CHANNELS",
    "MAX_SAMPLING_POINTS",
    # Which implementation runs.
    "uses_kernels",
    "is_traced",
]
