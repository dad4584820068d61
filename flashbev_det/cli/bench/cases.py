"""A case is one setting at which the view transform is measured."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from flashbev_det.core.geometry.frames import affine, resizing, yaw_matrices
from flashbev_det.data.synthetic.sensors import random_rig
from flashbev_ops import BEVGrid, Height

_CAMERAS = 6
_MAP = (56, 100)
DEPTH_RANGE = (1.0, 64.0)


@dataclass(frozen=True)
class Case:
    """The defaults are the FlashBEV paper's setting, forward, on channels-last features."""

    name: str
    backward: bool = False
    with_forward: bool = False  # Whether a backward pass is timed together with its forward pass.
    one_thread: bool = False  # Whether the backward pass runs on the caller's thread, and not on autograd's.
    channels: int = 128
    side: int = 200
    heights: int = 8
    height: Height = "sum"
    levels: int = 1
    dtype: str = "float32"
    channels_last: bool = True
    deterministic: bool = False
    depths: int = 0  # With none, the samples are not weighted.

    @property
    def grid(self) -> BEVGrid:
        return BEVGrid((-50, 50, self.side), (-50, 50, self.side), (-5, 5, self.heights))

    def inputs(self, device: torch.device) -> tuple[list[Tensor], list[Tensor]]:
        """Return unit-normal features and their projections, for each level."""
        sizes = [
            (math.ceil(_MAP[0] / 2**level), math.ceil(_MAP[1] / 2**level)) for level in range(self.levels)
        ]
        shapes = [(1, _CAMERAS, self.channels, *size) for size in sizes]
        features = [torch.randn(shape, device=device).to(getattr(torch, self.dtype)) for shape in shapes]
        projections = [torch.tensor(rig(_CAMERAS, *size), device=device).float()[None] for size in sizes]
        return with_layout(features, self.channels_last), projections

    def depth(self, features: list[Tensor]) -> list[Tensor]:
        """Return each level's (B, N, D, H, W) weights in float32, or nothing without `depths`."""
        return [
            torch.randn(*level.shape[:2], self.depths, *level.shape[3:], device=level.device).softmax(2)
            for level in (features if self.depths else [])
        ]


EXPERIMENTS = {
    "paper": [
        Case("forward"),
        Case("backward", backward=True),
        Case("forward and backward", backward=True, with_forward=True),
        Case("the same, on one thread", backward=True, with_forward=True, one_thread=True),
    ],
    "variants": [
        Case("forward from NCHW", channels_last=False),
        Case("backward to NCHW", backward=True, channels_last=False),
        Case("backward, deterministic", backward=True, deterministic=True),
        Case("stack, forward", height="stack"),
        Case("stack, backward", height="stack", backward=True),
        Case("bfloat16, forward", dtype="bfloat16"),
        Case("bfloat16, backward", dtype="bfloat16", backward=True),
        Case("3 levels, forward", levels=3),
        Case("3 levels, backward", levels=3, backward=True),
    ],
    "heights": [Case(f"Z = {count}", heights=count) for count in (16, 32)],
    "depth": [Case("D = 64, forward", depths=64), Case("D = 64, backward", depths=64, backward=True)],
}


def with_layout(features: list[Tensor], channels_last: bool) -> list[Tensor]:
    if channels_last:
        return [level.movedim(2, -1).contiguous().movedim(-1, 2) for level in features]
    return [level.contiguous() for level in features]


def rig(cameras: int, height: int, width: int) -> np.ndarray:
    """Return the projections (N, 3, 4) of a nuScenes-like rig.

    Past six cameras it repeats, turned by 30 degrees.
    """
    six = random_rig(1600, np.random.default_rng(0))[1:]
    map_from_image = resizing((width / 1600, height / 900))
    matrices = []
    for index in range(cameras):
        camera = six[index % 6]
        turn = affine(yaw_matrices(index // 6 * np.pi / 6), 0)
        matrices.append(map_from_image @ camera.intrinsics @ np.linalg.inv(turn @ camera.ego_from_sensor)[:3])
    return np.stack(matrices)
