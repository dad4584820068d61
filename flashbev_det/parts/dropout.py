"""A dropout copy is a training sample that is learned a second time, without some of its sensors.

Dropout splits the samples between a model with a sensor and the same model without it, so both learn less.
A copy lets both learn from every sample, and costs no second pass of the branches whose sensors it keeps.
"""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from flashbev_det.core.batch import Batch, Frame, Tree
from flashbev_det.data.readers import READERS


def with_dropout_copies(batch: Batch, lost: Collection[str]) -> Batch:
    """Append a copy of each sample, which has the same targets and lacks the sensors `lost`."""
    copies = batch._replace(frame=_without(batch.frame, lost))
    return tree_map(lambda own, copy: None if own is None else torch.cat([own, copy]), batch, copies)


def originals(frame: Frame) -> Frame:
    """Take the first half of a frame with dropout copies."""
    return tree_map_only(Tensor, lambda both: both[: len(both) // 2], frame)


def repeated(found: Tree) -> Tree:
    """Repeat what a branch found for the `originals`, so that it stands for their copies too."""
    return tree_map_only(Tensor, lambda own: torch.cat([own, own]), found)


def _without(frame: Frame, lost: Collection[str]) -> Frame:
    """Remove the sensors `lost`. As in dropout, a sample that would lose every sensor keeps them all."""
    kept = [sensor for sensor in READERS if sensor not in lost and getattr(frame, sensor) is not None]
    loses = torch.stack([_works(frame, sensor) for sensor in kept]).any(0)
    return _failed(frame, lost, loses)._replace(past=tuple(_failed(each, lost, loses) for each in frame.past))


def _works(frame: Frame, sensor: str) -> Tensor:
    """Tell whether each sample (B,) has any camera, or any point, of this sensor."""
    value = getattr(frame, sensor)
    return (value.image_from_grid != 0 if sensor == "cameras" else ~value.isnan()).flatten(1).any(1)


def _failed(frame: Frame, lost: Collection[str], loses: Tensor) -> Frame:
    """The samples that `loses` (B,) marks get only padding for points, and cameras that see no voxel."""
    failed = {}
    for sensor in lost:
        value = getattr(frame, sensor)
        if sensor == "cameras":
            blind = value.image_from_grid.masked_fill(loses[:, None, None, None], 0.0)
            failed[sensor] = value._replace(image_from_grid=blind)
        else:
            failed[sensor] = value.masked_fill(loses[:, None, None], torch.nan)
    return frame._replace(**failed)
