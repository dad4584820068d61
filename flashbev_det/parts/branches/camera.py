"""The cameras' branch joins an image encoder, a view transform and any depth network."""

from torch import Tensor

from flashbev_det.core.batch import Frame
from flashbev_det.models import CrossAttentionView, ImageEncoder, SamplingView
from flashbev_det.models.camera.depth import DepthNet, bin_weights
from flashbev_det.models.layers import flip
from flashbev_det.parts.base import Branch, WithExtras
from flashbev_det.parts.tasks.depth import DepthLogits
from flashbev_det.settings.ops import Ops


class CameraBranch(Branch):
    """This branch encodes each image, and lifts the features into the grid.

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
        self.encoder = encoder
        self.view = view
        self.depth = depth
        self.grid = view.grid
        self.extras = () if depth is None else ("depth",)

    def forward(self, frame: Frame, ops: Ops) -> Tensor | WithExtras:
        assert frame.cameras is not None
        images = frame.cameras.images
        mirrored = frame.cameras.mirrored
        levels = [flip(level, mirrored, -1) for level in self.encoder(flip(images, mirrored, -1))]
        geometry = frame.cameras.image_from_grid, images.shape[-2:]
        if self.depth is None:
            return self.view(levels, *geometry, ops)
        logits = self.depth(levels[0], *geometry)
        weights = [bin_weights(logits, level.shape[-2:]) for level in levels]
        bev = self.view(levels, *geometry, ops, depth=weights, depth_range=self.depth.range)
        return WithExtras(bev, {"depth": DepthLogits(logits, self.depth.range, *geometry)})
