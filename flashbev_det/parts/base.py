"""The three kinds of part: branches read sensors, stages change BEV features, and tasks predict from them.

BEV features are a dense map (B, C, X, Y) on the model's grid. Only those of `LidarBranch` are sparse.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor, nn

from flashbev_det.core.batch import Frame, Prediction, Tensors
from flashbev_det.data.dataset import FrameDataset
from flashbev_det.data.sample import Sample
from flashbev_det.data.tables.root import Index
from flashbev_det.settings.ops import Ops
from flashbev_det.settings.scoring import ScoringRules

Arrays = Mapping[str, np.ndarray]


class WithExtras(NamedTuple):
    """What a branch gives if a task is to read more of it than its BEV features."""

    bev: Any
    extras: Mapping[str, Any]


class Branch(nn.Module, ABC):
    """One sensor's network."""

    sensors: tuple[str, ...] = ()  # The fields of `Frame` that it reads: "cameras", "lidar" or "radar".
    extras: tuple[str, ...] = ()  # The names in its `WithExtras`, if it gives that.

    @abstractmethod
    def forward(self, frame: Frame, ops: Ops) -> Any:
        """The BEV features of a batch of frames."""


class Stage(nn.Module, ABC):
    """A step between the branches and the tasks."""

    @abstractmethod
    def forward(self, *maps: Any) -> Any:
        """New BEV features. The first stage gets those of every branch, and a later one those before it."""


class Task(nn.Module, ABC):
    """A head with its targets, losses and scores. A task that defines only `losses` is a plain loss term."""

    reads: str | None = None  # The name of a branch's extra, which the task then gets in place of `bev`.
    needs_annotations = True  # False lets a task with labels of its own learn on a dataset without boxes.
    best_by: str | None = None  # The entry of `score` that picks `best.ckpt`, in place of the usual one.
    lower_is_better = False  # Whether that entry is an error.

    def targets(self, sample: Sample) -> Mapping[str, ArrayLike]:
        """Build one sample's targets. This runs in the data workers, on a copy of the untrained task.

        A batch pads the first axis of arrays whose lengths differ: with NaN, -1 or False, by their type.
        """
        return {}

    def forward(self, bev: Any, ops: Ops) -> Prediction:
        """What the task predicts. It never sees the targets."""
        return Prediction()

    @abstractmethod
    def losses(self, bev: Any, targets: Tensors, ops: Ops) -> Tensors:
        """Weighted scalars. All tasks' terms are added up for training, and each is logged by its name."""

    def measure(self, prediction: Prediction, targets: Tensors) -> Tensors:
        """What `score` needs of a validation batch. Each tensor has one entry for each sample: (B, ...)."""
        return {}

    def score(self, measured: Arrays) -> dict[str, Any]:
        """Entries of `metrics.json`, from what `measure` gave for all samples (S, ...); by default means."""
        return {name: float(values.mean()) for name, values in measured.items()}

    def heat_map(self, bev: Any, ops: Ops) -> Tensor | None:
        """A map (B, X, Y) from 0 to 1 for the pictures, if the task has one."""
        return None

    def check_dataset(self, index: Index) -> None:
        """Internal: refuses a dataset that the task cannot learn from."""

    def report_split(
        self,
        measured: Arrays,
        samples: np.ndarray,
        dataset: FrameDataset,
        rules: ScoringRules,
        folder: Path | None,
    ) -> Any:
        """Internal: `score`, for a task that needs the dataset too, or that writes files into `folder`."""
        return self.score(measured)
