"""A run's samples in order. Each depends only on the seed and its position, so a run can start anywhere."""

import random
from collections.abc import Iterator

import numpy as np
import torch
from torch.utils.data import Dataset, DistributedSampler

from flashbev_det.geometry.batch import Batch


def seed_generators(stream: str, *numbers: int) -> int:
    """Seeds Python's, NumPy's and torch's global generators on the CPU, and returns the seed.

    A user's own parts may draw from any of them. Each `stream` is independent of the others.
    """
    random.seed(f"{stream} {numbers}")
    seed = random.getrandbits(32)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    return seed


class ShuffledEpochs(Dataset[Batch]):
    """Epochs of `samples`, one after another. Its length is one epoch's, but any later position is valid."""

    def __init__(self, dataset: Dataset[Batch], samples: np.ndarray, seed: int) -> None:
        self.dataset, self.samples, self.seed = dataset, samples, seed
        self.epoch, self.order = -1, samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, position: int) -> Batch:
        epoch, offset = divmod(position, len(self))
        if epoch != self.epoch:
            rng = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=[epoch]))
            self.epoch, self.order = epoch, rng.permutation(self.samples)
        seed_generators("sample", self.seed, position)
        return self.dataset[int(self.order[offset])]


class Positions(DistributedSampler[int]):
    """One process's share of an epoch of `ShuffledEpochs`. Lightning leaves a sampler of this type alone.

    Where an epoch does not divide among the processes, the next epoch's first samples fill it up.
    """

    def __init__(self, epochs: ShuffledEpochs, processes: int, rank: int, start: tuple[int, int]) -> None:
        """`start` is the first epoch, and how many of its samples each process leaves out."""
        super().__init__(epochs, processes, rank)
        self.size, self.start, self.epoch = len(epochs), start, start[0]

    def __iter__(self) -> Iterator[int]:
        first, (resumed, skipped) = self.epoch * self.size, self.start
        share = range(first + self.rank, first + self.total_size, self.num_replicas)
        return iter(share[skipped:] if self.epoch == resumed else share)
