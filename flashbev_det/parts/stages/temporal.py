"""This stage joins the present BEV map with those of earlier frames."""

import logging
import math

import numpy as np
import torch
from torch import Tensor, nn

from flashbev_det.core.batch import Memory, Motion
from flashbev_det.core.errors import UserError
from flashbev_det.data.tables.root import Index
from flashbev_det.models.cells import Warp, cells_of
from flashbev_det.models.layers import aligned_conv
from flashbev_det.parts.base import Stage
from flashbev_det.settings.arguments import Channels, Clip, Decay, Frames, MaxGap
from flashbev_det.settings.ops import Ops
from flashbev_ops import BEVGrid

log = logging.getLogger(__name__)

_MAX_DECAY = 0.9
_FORGOTTEN = 0.002  # A frame with a smaller share in the memory no longer counts.


class TemporalStage(Stage):
    """This stage moves earlier maps by the ego motion, and adds a convolution of all to the present one.

    The convolution starts at zero, so a single-frame checkpoint gives the same results at first. With a
    `decay` the memory is recurrent: it is a moving average of the maps, so no stream can make it grow.
    """

    def __init__(
        self,
        grid: BEVGrid,
        channels: Channels,
        frames: Frames,
        max_gap: MaxGap,
        decay: Decay = 0.0,
        clip: Clip = 1,
    ) -> None:
        super().__init__()
        if not (type(decay) in (int, float) and 0 <= decay <= _MAX_DECAY):
            raise ValueError(f"decay must be from 0 to {_MAX_DECAY}, not {decay}")
        if not (isinstance(max_gap, int | float) and 0 < max_gap < math.inf):
            raise ValueError(f"max_gap must be a positive number of seconds, not {max_gap}")
        self.grid = grid
        self.channels = channels
        self.frames = frames
        self.max_gap = max_gap
        self.decay = decay
        self.clip = clip
        self.mix = nn.Conv2d(channels + frames * (channels + 1), channels, 3, padding=1, bias=False)
        nn.init.zeros_(self.mix.weight)
        self.warp = Warp(grid, margin=0.5)

    @property
    def history(self) -> int:
        """Count the earlier frames that a prediction depends on."""
        return self.frames + (math.ceil(math.log(_FORGOTTEN, self.decay)) - 1 if self.decay else 0)

    def forward(self, bev: Tensor, motion: Motion, memory: Memory, ops: Ops) -> tuple[Tensor, Memory]:
        """Turn a map (B, C, X, Y) into one of the same shape, and give the memory for the next frame."""
        memory = self._advanced(memory, motion, bev)
        maps, covered = self.aligned(memory, ops)
        following = self._with_newest(self._averaged(bev, maps, covered), memory)
        # A map's age says what speed a shift stands for. It is 0 where that map has seen nothing.
        ages = covered * memory.ages[..., None, None]
        return bev + aligned_conv(self.mix, [bev, *maps.unbind(1), ages]), following

    def remember(self, bev: Tensor, motion: Motion, memory: Memory, ops: Ops) -> Memory:
        """Give the memory that `forward` gives, for an earlier frame of which nothing is predicted."""
        memory = self._advanced(memory, motion, bev)
        newest = self._averaged(bev, *self.aligned(memory, ops)) if self.decay else bev
        return self._with_newest(newest, memory)

    def empty(self, batch: int, device: torch.device) -> Memory:
        shapes = (*self.grid.shape[:2], self.channels), (4, 4), ()
        maps, *others = [torch.zeros(batch, self.frames, *shape, device=device) for shape in shapes]
        return Memory(maps.movedim(-1, 2), *others)

    def aligned(self, memory: Memory, ops: Ops) -> tuple[Tensor, Tensor]:
        """Warp the maps (B, K, C, X, Y) to the present grid, and mark the cells (B, K, X, Y) they cover."""
        maps = memory.maps.flatten(0, 1)
        cells = cells_of(memory.map_from_grid.flatten(0, 1), self.grid)
        covered = self.warp.covered(maps, cells)
        maps = self.warp(maps, cells, ops)
        return maps.unflatten(0, memory.ages.shape), covered.unflatten(0, memory.ages.shape)

    def check_dataset(self, index: Index) -> None:
        """Warn of a dataset that gives the stage no earlier frames, or no ego motion."""
        frames = index.keyframes
        seconds = np.diff(frames.timestamp) / 1e6
        in_one_scene = frames.scene[1:] == frames.scene[:-1]
        continues = in_one_scene & (seconds > 0) & (seconds <= self.max_gap)
        if not in_one_scene.any():
            log.warning("The temporal stage will see no earlier frame, since no two samples share a scene.")
        elif not continues.any():
            log.warning(
                "The temporal stage will see no earlier frame, since samples are typically %g s apart, "
                "and model.time.max_gap is %g s.",
                np.median(seconds[in_one_scene]),
                self.max_gap,
            )
        elif not index.is_stationary and not np.diff(frames.global_from_ego, axis=0)[continues].any():
            log.warning(
                "The vehicle's pose never changes, so the temporal stage will not move the earlier maps. "
                "If the vehicle did move, the dataset needs its poses."
            )

    def _advanced(self, memory: Memory, motion: Motion, bev: Tensor) -> Memory:
        """Refer a memory to the frame of `bev`. Its maps stay as they are, so each is resampled once."""
        if not isinstance(bev, Tensor) or bev.shape[1:] != memory.maps.shape[2:]:
            raise UserError(f"the temporal stage needs a dense map of {tuple(memory.maps.shape[2:])}")
        continues = (motion.seconds > 0) & (motion.seconds <= self.max_gap)
        # This is a matrix product, which autocast and TF32 would round to centimetres or worse.
        poses = (memory.map_from_grid[..., None] * motion.previous_from_grid[:, None, None]).sum(-2)
        ages = memory.ages + motion.seconds[:, None]
        return Memory(memory.maps, poses * continues[:, None, None, None], ages * continues[:, None])

    def _averaged(self, bev: Tensor, maps: Tensor, covered: Tensor) -> Tensor:
        """Blend the present map with the newest of the aligned `maps`, wherever that has seen anything."""
        if not self.decay:
            return bev
        return bev.detach().float().lerp(maps[:, 0].float(), self.decay * covered[:, :1].float())

    def _with_newest(self, bev: Tensor, memory: Memory) -> Memory:
        here = torch.eye(4, device=bev.device).expand(len(bev), 4, 4)
        # The maps stay channels-last, as the network makes them and as the warp reads them.
        newest = bev.detach().float().movedim(1, -1), here, torch.zeros_like(memory.ages[:, 0])
        pairs = zip(newest, memory._replace(maps=memory.maps.movedim(2, -1)), strict=True)
        maps, *others = [torch.cat([new[:, None], old[:, :-1]], 1) for new, old in pairs]
        return Memory(maps.movedim(-1, 2), *others)
