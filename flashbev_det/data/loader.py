"""The data module shares a run's samples among its processes, and starts the workers that load them."""

import math
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning_fabric.utilities.seed import pl_worker_init_function
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Sampler, Subset

from flashbev_det.core.batch import Batch, Frame, Memory, Prediction, map_tensors
from flashbev_det.data.building import build_dataset, settle_intensity, training_dataset
from flashbev_det.data.dataset import Needs, collate
from flashbev_det.data.epochs import Positions, ShuffledEpochs, training_epochs
from flashbev_det.data.sensors.jpegs import Decoder, has_decoder
from flashbev_det.data.tables.root import Index
from flashbev_det.data.tables.splits import scenes_of
from flashbev_det.data.threads import limit_threads, start_method
from flashbev_det.settings.data import DataSettings
from flashbev_ops import Backend


def start_worker(number: int) -> None:
    """Seed a worker apart from other processes' workers, and let only its own parent end it with SIGTERM.

    A scheduler signals every process of a job. A worker that died of that would stop the run before it saves.
    """
    pl_worker_init_function(number)
    if hasattr(signal, "sigwaitinfo"):  # Linux.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_when_told, args=(os.getppid(),), daemon=True).start()
    limit_threads(number)  # It comes last, since the threads that OpenBLAS starts must block SIGTERM too.


def _exit_when_told(parent: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        pass
    os._exit(0)


class SceneBatches(DistributedSampler[list[int]]):
    """This sampler gives one process's batches, in which each row goes through whole scenes.

    The rows that end first come last, so a batch only ever shrinks from its end. Processes must have equally
    many batches, so one that ends early repeats its first row. Lightning leaves this type alone.
    """

    def __init__(self, scenes: np.ndarray, batch_size: int, processes: int, rank: int) -> None:
        """`scenes` (S,) names the scene of each sample, and those of one scene stand together."""
        super().__init__(scenes, processes, rank)  # type: ignore[arg-type]
        rows: list[list[int]] = [[] for _ in range(batch_size * processes)]
        for scene in scenes_of(scenes):
            min(rows, key=len).extend(scene)
        rows.sort(key=len, reverse=True)
        own = [np.resize(rows[rank] or rows[0], len(rows[0])).tolist(), *rows[rank + processes :: processes]]
        self.batches = [[row[step] for row in own if step < len(row)] for step in range(len(rows[0]))]

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self.batches)

    def __len__(self) -> int:
        return len(self.batches)


class InBatches(Dataset[list[Batch]]):
    """This dataset is indexed by the lists of samples that `SceneBatches` gives."""

    def __init__(self, dataset: Dataset[Batch]) -> None:
        self.dataset = dataset

    def __getitem__(self, samples: list[int]) -> list[Batch]:
        return [self.dataset[sample] for sample in samples]


class DecodingLoader(DataLoader[Batch]):
    """This loader's workers leave their JPEGs to a `decoder`, on whose device its batches' images lie."""

    def __init__(self, *arguments: Any, decoder: Decoder, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.decoder = decoder

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        return self.decoder.ahead(super().__iter__())


class Remembering:
    """This runs a model on the frames of `SceneBatches`, and hands each the memory of the one before."""

    def __init__(self, model: Callable[[Frame], Prediction]) -> None:
        self.model = model
        self.memory: Memory | None = None

    def __call__(self, frame: Frame) -> Prediction:
        rows = 0 if frame.motion is None else len(frame.motion.seconds)
        prediction = self.model(frame._replace(memory=map_tensors(lambda each: each[:rows], self.memory)))
        self.memory = prediction.memory
        return prediction


class NuScenesData(LightningDataModule):
    """The data module checks its splits when it is built, so a missing file stops a run before it starts.

    Only a training run gives a `seed`, from which its samples, their order and augmentation are drawn.
    """

    def __init__(
        self,
        index: Index,
        settings: DataSettings,
        needs: Needs,
        seed: int | None = None,
        without: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.settings = settings
        self.seed = seed
        self.start = 0, 0  # A resumed run's epoch, and the samples of it that each process has had.
        self.backend: Backend = "tensorized"  # Of the images' warp on a device. A module gives its own.
        self._epochs: dict[int, ShuffledEpochs] = {}
        if seed is not None:
            settle_intensity(index, settings, needs)
        self.val = build_dataset(index, settings, needs.streamed(), settings.split, without=without)
        if seed is not None:
            self.train = training_dataset(index, settings, needs.streamed() if needs.clip else needs)

    @property
    def classes(self) -> tuple[str, ...]:
        """A box's class is a position in these names."""
        return tuple(self.val.split.classes.names)

    @property
    def epochs(self) -> ShuffledEpochs:
        assert self.seed is not None
        rows = self.samples_per_batch  # It changes when a trainer starts its processes.
        if rows not in self._epochs:
            self._epochs[rows] = training_epochs(self.train, self.seed, rows)
        return self._epochs[rows]

    @property
    def shard(self) -> tuple[int, int]:
        """This is the number of processes and this one's rank. Lightning would assume equal nodes."""
        if self.trainer is None or not self.trainer._accelerator_connector.use_distributed_sampler:
            return 1, 0
        return self.trainer.world_size, self.trainer.global_rank

    @property
    def samples_per_batch(self) -> int:
        """This counts the samples of all processes."""
        return self.settings.batch_size * self.shard[0]

    def train_dataloader(self) -> DataLoader[Batch]:
        if (share := self.settings.augmentation.mix_until) < 1:
            self.epochs.end_of_mixing = share * self._samples_of_run() if share else 0
        # A smaller batch at an epoch's end would fit neither a CUDA graph nor the memory that clips carry.
        is_on_gpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        multiple = self.settings.batch_size if is_on_gpu or self.train.needs.clip else 1
        positions = Positions(self.epochs, *self.shard, self.start, multiple)
        decoder = self._decoder()
        epochs = self.epochs.leaving_jpegs() if decoder else self.epochs
        return self.loader(epochs, training=True, sampler=positions, decoder=decoder)

    def _decoder(self) -> Decoder | None:
        """Say what decodes the JPEGs of a fit that is under way, or give None if the workers do."""
        trainer = self.trainer
        if trainer is None or trainer.state.status != "running" or not self.train.can_leave_jpegs:
            return None
        device = trainer.strategy.root_device
        wish = self.settings.gpu_decode
        is_faster = has_decoder(device) and self.backend == "fused"
        return Decoder(device, self.backend) if (is_faster if wish is None else wish) else None

    def _samples_of_run(self) -> float:
        """Count the samples that the trainer will take. A loop without a trainer has no known end."""
        limits = [math.inf]
        if (trainer := self.trainer) is not None:
            if trainer.max_steps >= 0:
                limits.append(trainer.max_steps * trainer.accumulate_grad_batches * self.samples_per_batch)
            if trainer.max_epochs is not None and trainer.max_epochs >= 0:
                limits.append(trainer.max_epochs * len(self.epochs))
        return min(limits)

    def val_dataloader(self) -> DataLoader[Batch]:
        return self.first_of_val(len(self.val))

    def first_of_val(self, count: int) -> DataLoader[Batch]:
        """Load the first `count` validation samples. A temporal model needs `Remembering` for these."""
        first = Subset(self.val, range(count))
        if self.val.needs.past is None:
            return self.loader(first, training=False, sampler=DistributedSampler(first, *self.shard, False))
        batches = SceneBatches(self.val.split.keyframes.scene[:count], self.settings.batch_size, *self.shard)
        return self.loader(InBatches(first), training=False, sampler=batches)

    def loader(
        self,
        dataset: Dataset[Any],
        *,
        training: bool,
        sampler: Sampler[Any] | None = None,
        decoder: Decoder | None = None,
    ) -> DataLoader[Batch]:
        settings = self.settings
        kind = partial(DecodingLoader, decoder=decoder) if decoder else DataLoader
        return kind(
            dataset,
            batch_size=None if isinstance(dataset, InBatches) else settings.batch_size,
            sampler=sampler,
            num_workers=settings.num_workers,
            persistent_workers=training and settings.num_workers > 0,
            collate_fn=collate,
            worker_init_fn=start_worker,
            multiprocessing_context=start_method(settings.num_workers),
            pin_memory=torch.cuda.is_available(),
        )
