"""Training on clips: their order, their balance, and the memory that is carried along them."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import TINY, open_residual_blocks, train_settings

from flashbev_det.core.errors import UserError
from flashbev_det.data.dataset import FrameDataset, collate
from flashbev_det.data.epochs import ClipEpochs, balanced_samples
from flashbev_det.data.loader import NuScenesData
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.parts.build import build_model

RECURRENT = [*TINY, "model/time=recurrent", "data.batch_size=2", "data.augmentation.bev_rotation=90"]


class Scenes:
    """All that the order of clips needs of a dataset."""

    def __init__(self, names):
        self.split = SimpleNamespace(keyframes=SimpleNamespace(scene=names))

    def __len__(self):
        return len(self.split.keyframes.scene)


def model_and_data(world, *overrides):
    settings = train_settings(*RECURRENT, *overrides)
    model = build_model(settings.model, pretrained=False)
    return model, NuScenesData(open_dataset(world, None), settings.data, model.needs(), seed=0)


@pytest.mark.parametrize("seed", range(20))
def test_an_epoch_has_every_frame_once_and_each_row_walks_through_clips(seed):
    rng = np.random.default_rng(seed)
    scenes = np.repeat(np.arange(6), rng.integers(1, 30, 6))
    length, rows = int(rng.integers(2, 12)), int(rng.integers(1, 9))
    epochs = ClipEpochs(Scenes(scenes), np.arange(len(scenes)), 0, length, rows)
    epochs._shuffle(rng)
    order, clips = epochs.order, epochs.clip_seeds
    assert sorted(order) == list(range(len(scenes)))
    continues = clips[rows:] == clips[:-rows]
    assert (order[rows:] == order[:-rows] + 1)[continues].all()
    assert (scenes[order[rows:]] == scenes[order[:-rows]])[continues].all()
    assert np.unique(clips, return_counts=True)[1].max() <= length
    assert continues.sum() >= len(scenes) - (len(scenes) // length + 2 * 6 + rows)


def test_clips_keep_the_balance_of_real_classes(shared):
    index = open_dataset(shared / "nuscenes/mini_val_tables", None)
    boxes = index.annotations.boxes
    boxes = boxes[(boxes.points != 0) & (boxes.label >= 0)]
    rng = np.random.default_rng(0)
    samples = np.concatenate([balanced_samples(boxes, 10, rng) for _ in range(20)])
    epochs = ClipEpochs(Scenes(index.keyframes.scene), samples, 0, 10, 8)
    orders = [epochs._shuffle(rng) or epochs.order for _ in range(10)]

    holds = np.zeros((len(index.keyframes), 10))
    holds[boxes.sample, boxes.label] = 1
    plain, balanced, in_clips = holds.mean(0), holds[samples].mean(0), holds[np.concatenate(orders)].mean(0)
    assert np.abs(in_clips - balanced).sum() < np.abs(plain - balanced).sum() / 3


def test_the_carried_memory_is_that_of_the_clips_earlier_frames(world):
    """The oracle loads each sample's whole past again, under the clip's augmentation."""
    model, data = model_and_data(world)
    open_residual_blocks(model)
    model.temporal.mix.weight.data.normal_(0, 0.25)
    for layer in model.modules():  # Batch norm would tie each row to the other.
        layer.training = layer is model
    with_past = FrameDataset(data.train.split, data.settings, replace(model.needs(), past=2), augment=True)

    depths = []
    for step, batch in zip(range(4), data.train_dataloader(), strict=False):
        assert batch.frame.past == ()
        losses = model.losses(batch)
        clips = data.epochs.clip_seeds
        items = []
        for row in range(2):
            own = clips[2 * step + row]
            depth = int((clips[row : 2 * step : 2] == own).sum())
            item = with_past.drawn(int(batch.samples[row]), np.random.default_rng(own))
            past = [*item.frame.past, item.frame]
            start = past[2 - depth]
            past[2 - depth] = start._replace(motion=start.motion._replace(seconds=torch.tensor(0.0)))
            items.append(item._replace(frame=past[2]._replace(past=tuple(past[:2]))))
            depths.append(depth)
        torch.testing.assert_close(losses, model.step(collate(items), None, model.ops)[0])
        alone = model.step(batch, None, model.ops)[0]
        assert torch.allclose(losses["heat"], alone["heat"]) == (depths[-2:] == [0, 0])
    assert set(depths) == {0, 1, 2}

    again = model.losses(batch)  # A batch that does not follow the last one gets no memory.
    torch.testing.assert_close(again, alone)


def test_the_last_batch_of_clips_is_filled_up(world):
    _, data = model_and_data(world)
    assert [len(batch.samples) for batch in data.train_dataloader()] == [2] * 5


def test_objects_that_cannot_follow_a_clip_are_refused(world):
    with pytest.raises(UserError, match=r"mix=0, or use model/time=aligned"):
        model_and_data(world, "data.augmentation.mix=3")
