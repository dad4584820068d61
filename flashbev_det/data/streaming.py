"""Evaluation of a temporal model: each scene's frames in order, so that a frame is encoded only once."""

from collections.abc import Callable, Iterator

import numpy as np
from torch.utils.data import Dataset, DistributedSampler

from flashbev_det.geometry.batch import Batch, Frame, Memory, Prediction, map_tensors


class SceneBatches(DistributedSampler[list[int]]):
    """One process's batches, in which each row goes through whole scenes. Lightning leaves this type alone.

    The rows that end first come last, so a batch only ever shrinks from its end. Processes must have equally
    many batches, so one that ends early repeats its first row.
    """

    def __init__(self, scenes: np.ndarray, batch_size: int, processes: int, rank: int) -> None:
        """`scenes` (S,) names the scene of each sample, and those of one scene stand together."""
        super().__init__(scenes, processes, rank)  # type: ignore[arg-type]
        whole = np.split(np.arange(len(scenes)), np.flatnonzero(scenes[1:] != scenes[:-1]) + 1)
        rows: list[list[int]] = [[] for _ in range(batch_size * processes)]
        for scene in whole:
            min(rows, key=len).extend(scene.tolist())
        rows.sort(key=len, reverse=True)
        own = [np.resize(rows[rank] or rows[0], len(rows[0])).tolist(), *rows[rank + processes :: processes]]
        self.batches = [[row[step] for row in own if step < len(row)] for step in range(len(rows[0]))]

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self.batches)

    def __len__(self) -> int:
        return len(self.batches)


class InBatches(Dataset[list[Batch]]):
    """Takes what `SceneBatches` gives."""

    def __init__(self, dataset: Dataset[Batch]) -> None:
        self.dataset = dataset

    def __getitem__(self, samples: list[int]) -> list[Batch]:
        return [self.dataset[sample] for sample in samples]


class Remembering:
    """Runs a model on the frames of `SceneBatches`, and hands each the memory of the one before."""

    def __init__(self, model: Callable[[Frame], Prediction]) -> None:
        self.model = model
        self.memory: Memory | None = None

    def __call__(self, frame: Frame) -> Prediction:
        rows = 0 if frame.motion is None else len(frame.motion.seconds)
        prediction = self.model(frame._replace(memory=map_tensors(lambda each: each[:rows], self.memory)))
        self.memory = prediction.memory
        return prediction
