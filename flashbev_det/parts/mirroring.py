"""Test-time augmentation runs a model on mirrored copies of each frame, and merges what it predicts."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from flashbev_det.core.batch import Frame, Memory, Prediction, Tree, map_tensors
from flashbev_det.core.errors import require
from flashbev_det.core.geometry.mirror import Mirror, Mirrored
from flashbev_det.models.heads import CenterHead
from flashbev_det.parts.model import BEVModel, merged
from flashbev_det.parts.runner import Predict
from flashbev_det.settings.data import DataSettings
from flashbev_det.settings.ops import Ops

log = logging.getLogger(__name__)

_LEAST_OVERLAP = 0.75  # The IoU of a labelled region and its reflection. A camera rarely looks dead ahead.


class MirroredRunner:
    """This wraps a runner of `model`, and mirrors each frame as the `data` of its training were mirrored.

    A temporal model has a memory for each mirror. They follow one another along the memory's second axis.

    Args:
        together: Whether the copies run as one batch, which is faster for single frames.
    """

    def __init__(
        self, runner: Predict, model: BEVModel, ops: Ops, data: DataSettings, *, together: bool = False
    ) -> None:
        self.runner = runner
        self.model = model
        self.ops = ops
        self.together = together
        self.mirrors = choose_mirrors(model, data)
        self.undoes_flips = bool(data.augmentation.undo_flips)
        self.radar_velocities = data.point_rules != "simplebev"

    def __str__(self) -> str:
        axes = "x, y and both" if self.mirrors[2:] else "x" if self.mirrors[1].x else "y"
        return f"Test-time augmentation mirrors each frame along {axes}."

    def __call__(self, frame: Frame) -> Prediction:
        frames = self._copies(frame)
        if self.together:
            whole = self.runner(_joined(frames, 0))
            predictions = _parts(whole, len(frames), 0)
        else:
            predictions = [self.runner(each) for each in frames]
        prediction = self._merged(list(zip(self._mirrors_of_outputs(), predictions, strict=True)))
        return prediction._replace(memory=_joined([each.memory for each in predictions], 1))

    def heat_map(self, frame: Frame) -> Tensor | None:
        """Average the model's heat maps, for pictures."""
        maps = [
            mirror.cells(heat)
            for mirror, each in zip(self._mirrors_of_outputs(), self._copies(frame), strict=True)
            if (heat := self.model.heat_map(each, self.ops)) is not None
        ]
        return torch.stack(maps).mean(0) if maps else None

    def _copies(self, frame: Frame) -> list[Frame]:
        memories: list[Memory | None] = _parts(frame.memory, len(self.mirrors), 1)
        pairs = zip(self.mirrors, memories, strict=True)
        return [self._reflected(frame, mirror)._replace(memory=memory) for mirror, memory in pairs]

    def _reflected(self, frame: Frame, mirror: Mirror) -> Frame:
        if not self.undoes_flips:
            return mirror.frame(frame, radar_velocities=self.radar_velocities)
        # Such a model reverses the images and its own maps itself, so the grid's middle is the mirror's.
        x, y = [(low + high) / 2 for low, high, _ in (self.model.grid.x, self.model.grid.y)]
        frame = replace(mirror, images=False).frame(frame, (x, y), self.radar_velocities)
        first = next(leaf for leaf in tree_leaves(frame) if leaf is not None)
        flipped = torch.tensor([mirror.x, mirror.y], device=first.device).expand(len(first), 2)
        return _with_mirrored_encoder(frame, mirror.images)._replace(flipped=flipped)

    def _mirrors_of_outputs(self) -> list[Mirror]:
        return [Mirror()] * len(self.mirrors) if self.undoes_flips else self.mirrors

    def _merged(self, mirrored: Mirrored) -> Prediction:
        """Average the masks' logits, and let the tasks merge the rest. Else the plain value stands."""
        plain = mirrored[0][1]
        masks = {
            name: torch.stack([mirror.cells(each.masks[name]) for mirror, each in mirrored]).float().mean(0)
            for name in plain.masks
        }
        active = [mirror.cells(each.active) for mirror, each in mirrored if each.active is not None]
        own = [task.merge(mirrored, self.ops) for task in self.model.tasks.values()]
        return Prediction(
            next((each.detections for each in own if each.detections is not None), plain.detections),
            masks | merged(each.masks for each in own),
            torch.stack(active).any(0) if active else None,
            plain.outputs | merged(each.outputs for each in own),
        )


def choose_mirrors(model: BEVModel, data: DataSettings) -> list[Mirror]:
    """List those of training's mirrors that map the grid and the labelled region onto themselves.

    The first is the identity. A model that learned none of them gets the world from right to left, which is
    at least a world that could be.
    """
    ranges = data.augmentation
    symmetric = [axis for axis in "xy" if ranges.undo_flips or _is_symmetric(model, axis)]
    learned = [axis for axis in symmetric if data.augment and ranges.bev_flip and axis in ranges.flip_axes]
    if not learned:
        require(
            "y" in symmetric,
            "tta=true needs a mirror that maps model.grid and data.sectors onto themselves, but they are not "
            "symmetric along y, nor along an axis that training mirrored",
        )
        log.warning("The model was not trained on a world that is mirrored along y, so tta=true may do harm.")
    axes = learned or ["y"]
    # An image is mirrored with a world that changes hands, unless training left the images as they were.
    has_images = ranges.image_flip or not learned
    choices = [(False, True) if axis in axes else (False,) for axis in "xy"]
    return [Mirror(x, y, has_images and x != y) for x, y in product(*choices)]


def _is_symmetric(model: BEVModel, axis: str) -> bool:
    """Tell whether a mirror along `axis` maps every part's grid, and where a head searches, onto itself."""
    for part in model.modules():
        low, high, cells = getattr(getattr(part, "grid", None), axis, (0, 0, 1))
        if abs(low + high) > 1e-3 * (high - low) / cells:
            return False
        if isinstance(part, CenterHead) and part.searched is not None:
            region = part.searched.view(part.grid.shape[:2])
            reflection = region.flip("xy".index(axis))
            if (region & reflection).sum() < _LEAST_OVERLAP * (region | reflection).sum():
                return False
    return True


def _with_mirrored_encoder(frame: Frame, mirrored: bool) -> Frame:
    if frame.cameras is None:
        return frame
    flags = torch.full_like(frame.cameras.image_from_grid[..., 0, 0], mirrored, dtype=torch.bool)
    past = tuple(_with_mirrored_encoder(earlier, mirrored) for earlier in frame.past)
    return frame._replace(cameras=frame.cameras._replace(mirrored=flags), past=past)


def _joined(trees: Sequence[Tree], axis: int) -> Tree:
    return tree_map(lambda *leaves: None if leaves[0] is None else torch.cat(leaves, axis), *trees)


def _parts(tree: Tree, count: int, axis: int) -> list[Tree]:
    """Undo `_joined`."""

    def part(number: int) -> Tree:
        return map_tensors(lambda whole: whole.tensor_split(count, axis)[number], tree)

    return [part(number) for number in range(count)]
