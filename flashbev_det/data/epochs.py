"""Epochs put a run's training samples in order, one by one or in clips of consecutive frames.

Each sample depends only on the seed and its position, so a run can start anywhere.
"""

import math
import random
from collections.abc import Iterator
from copy import copy

import numpy as np
import torch
from pytorch_lightning.utilities.seed import isolate_rng
from torch.utils.data import Dataset, DistributedSampler

from flashbev_det.core.batch import Batch
from flashbev_det.core.errors import require
from flashbev_det.core.geometry.boxes import WorldBoxes
from flashbev_det.data.dataset import FrameDataset
from flashbev_det.data.tables.splits import scenes_of


def balanced_samples(boxes: WorldBoxes, classes: int, rng: np.random.Generator) -> np.ndarray:
    """Draw an epoch in which each class contributes equally many of its samples, with replacement."""
    boxes = boxes[boxes.points != 0]
    holders = [np.unique(boxes.sample[boxes.label == label]) for label in range(classes)]
    total = sum(map(len, holders))
    require(total, "data.balance=true needs boxes of a detection class in the training split")
    share = max(total // classes, 1)
    return np.concatenate([rng.choice(samples, share) for samples in holders if len(samples)])


def seed_generators(stream: str, *numbers: int) -> int:
    """Seed Python's, NumPy's and torch's global generators on the CPU, and return the seed.

    A user's own parts may draw from any of them. Each `stream` is independent of the others.
    """
    random.seed(f"{stream} {numbers}")
    seed = random.getrandbits(32)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    return seed


class ShuffledEpochs(Dataset[Batch]):
    """Epochs of `samples` follow one another. The length is one epoch's, but any later position is valid."""

    def __init__(self, dataset: FrameDataset, samples: np.ndarray, seed: int) -> None:
        self.dataset = dataset
        self.end_of_mixing = math.inf  # Samples from this position on get no objects of other frames.
        self.samples = samples
        self.seed = seed
        self.epoch = -1
        self.order = samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, position: int) -> Batch:
        epoch, offset = divmod(position, len(self))
        if epoch != self.epoch:
            self._shuffle(np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=[epoch])))
            self.epoch = epoch
        dataset = self.dataset if position < self.end_of_mixing else self.dataset.unmixed()
        with isolate_rng(include_cuda=False):  # Without workers, the generators are the caller's own.
            seed_generators("sample", self.seed, position)
            return self._item(dataset, offset)

    def leaving_jpegs(self) -> "ShuffledEpochs":
        other = copy(self)
        other.dataset = self.dataset.leaving_jpegs()
        return other

    def _shuffle(self, rng: np.random.Generator) -> None:
        self.order = rng.permutation(self.samples)

    def _item(self, dataset: FrameDataset, offset: int) -> Batch:
        return dataset[int(self.order[offset])]


class ClipEpochs(ShuffledEpochs):
    """In these epochs each of a batch's `rows` walks through one clip after another.

    A clip is at most `length` consecutive frames of a scene, and they all get the same augmentation. It comes
    as often as its frames do in `samples`, on average, so classes stay balanced.
    """

    def __init__(self, dataset: FrameDataset, samples: np.ndarray, seed: int, length: int, rows: int) -> None:
        super().__init__(dataset, samples, seed)
        self.length = length
        self.rows = rows
        self.clip_seeds = np.zeros(len(samples), int)

    def _shuffle(self, rng: np.random.Generator) -> None:
        counts = np.bincount(self.samples, minlength=len(self.dataset))
        clips = self._cut(rng)
        repeats = [int(counts[clip].mean() + rng.random()) for clip in clips]
        # Rounding may leave the clips a few frames short, or over. They are then repeated, or cut.
        drawn = rng.permutation(np.repeat(np.arange(len(clips)), repeats) if any(repeats) else len(clips))
        frames = np.concatenate([clips[number] for number in drawn])
        seeds = np.repeat(rng.integers(2**62, size=len(drawn)), [len(clips[number]) for number in drawn])
        row_by_row = np.argsort(np.arange(len(self)) % self.rows, kind="stable")
        places = row_by_row.argsort() % len(frames)
        self.order = frames[places]
        self.clip_seeds = seeds[places]

    def _cut(self, rng: np.random.Generator) -> list[np.ndarray]:
        """Cut the split into clips, at other frames in each epoch, so that every frame gets a past."""
        clips = []
        for scene in scenes_of(self.dataset.split.keyframes.scene):
            first = rng.integers(self.length) + 1 if len(scene) > self.length else len(scene)
            clips += np.split(np.array(scene), range(first, len(scene), self.length))
        return clips

    def _item(self, dataset: FrameDataset, offset: int) -> Batch:
        item = dataset.drawn(int(self.order[offset]), np.random.default_rng(self.clip_seeds[offset]))
        if offset >= self.rows and self.clip_seeds[offset - self.rows] == self.clip_seeds[offset]:
            return item
        motion = item.frame.motion
        assert motion is not None
        motion = motion._replace(seconds=0 * motion.seconds)  # This empties the row's memory.
        return item._replace(frame=item.frame._replace(motion=motion))


def training_epochs(dataset: FrameDataset, seed: int, rows: int = 1) -> ShuffledEpochs:
    """Give a run's epochs. `rows` counts the samples of a batch, over all processes."""
    split = dataset.split
    samples = np.arange(len(dataset))
    if dataset.settings.balance:
        rng = np.random.default_rng(seed)
        samples = balanced_samples(split.annotations.boxes, len(split.classes.names), rng)
    if dataset.needs.clip:
        return ClipEpochs(dataset, samples, seed, dataset.needs.clip, rows)
    return ShuffledEpochs(dataset, samples, seed)


class Positions(DistributedSampler[int]):
    """This sampler gives one process's share of an epoch of `ShuffledEpochs`.

    Lightning leaves a sampler of this type alone. Where an epoch does not divide among the processes, the
    next epoch's first samples fill it up. Each pass is a new epoch, also in a loop that never sets one.
    """

    def __init__(
        self, epochs: ShuffledEpochs, processes: int, rank: int, start: tuple[int, int], multiple: int
    ) -> None:
        """`start` is the first epoch, and how many of its samples each process leaves out.

        Each process's share is filled up to a `multiple` of so many samples.
        """
        super().__init__(epochs, processes, rank)
        self.num_samples += -self.num_samples % multiple
        self.total_size = self.num_samples * processes
        self.size = len(epochs)
        self.start = start
        self.epoch = start[0]

    def __iter__(self) -> Iterator[int]:
        first_epoch, skipped = self.start
        epoch = self.epoch
        share = range(epoch * self.size + self.rank, epoch * self.size + self.total_size, self.num_replicas)
        return self._then_next_epoch(share[skipped:] if epoch == first_epoch else share, epoch)

    def _then_next_epoch(self, share: range, epoch: int) -> Iterator[int]:
        """A loader may make an iterator that it never reads, so only one that has ended counts."""
        yield from share
        if self.epoch == epoch:
            self.epoch += 1
