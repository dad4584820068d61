"""A model has three kinds of part: branches read sensors, stages change BEV features, and tasks predict."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor, nn

from flashbev_det.core.batch import Frame, Prediction, Tensors
from flashbev_det.core.geometry.mirror import Mirrored
from flashbev_det.core.result import Result
from flashbev_det.data.dataset import FrameDataset
from flashbev_det.data.sample import Sample
from flashbev_det.data.tables.root import Index
from flashbev_det.settings.ops import Ops
from flashbev_det.settings.scoring import ScoringRules
from flashbev_det.viz.scene import Scene

Arrays = Mapping[str, np.ndarray]
# BEV features are a dense map (B, C, X, Y) on the model's grid, but those of `LidarBranch` are sparse, and
# an extra may be anything. Each part narrows this to the type that it takes.
Features = Any
Report = dict[str, Any]  # Entries of `metrics.json`, which may be nested.


class WithExtras(NamedTuple):
    """A branch gives this if a task is to read more of it than its BEV features."""

    bev: Features
    extras: Mapping[str, Features]


class Branch(nn.Module, ABC):
    """A branch is the network of one sensor."""

    sensors: tuple[str, ...] = ()  # The fields of `Frame` that it reads: "cameras", "lidar" or "radar".
    extras: tuple[str, ...] = ()  # The names in its `WithExtras`, if it gives that.

    @abstractmethod
    def forward(self, frame: Frame, ops: Ops) -> Features:
        """Compute the BEV features of a batch of frames."""


class Stage(nn.Module, ABC):
    """A stage is a step between the branches and the tasks."""

    @abstractmethod
    def forward(self, *maps: Features) -> Features:
        """Compute new BEV features from those of the stage before, or at first those of every branch."""


class Task(nn.Module, ABC):
    """A task is a head with its targets, losses and scores. With only `losses`, it is a plain loss term."""

    reads: str | None = None  # The name of a branch's extra, which the task then gets in place of `bev`.
    needs_annotations = True  # False lets a task with labels of its own learn on a dataset without boxes.
    best_by: str | None = None  # The entry of `score` that picks `best.ckpt`, in place of the usual one.
    lower_is_better = False  # Whether that entry is an error.

    def targets(self, sample: Sample) -> Mapping[str, ArrayLike]:
        """Build one sample's targets. This runs in the data workers, on a copy of the untrained task.

        A batch pads the first axis of arrays whose lengths differ: with NaN, -1 or False, by their type.
        """
        return {}

    def forward(self, bev: Features, ops: Ops) -> Prediction:
        """Predict from the features alone, without the targets."""
        return Prediction()

    @abstractmethod
    def losses(self, bev: Features, targets: Tensors, ops: Ops) -> Tensors:
        """Compute weighted scalars. Training adds up all tasks' terms, and logs each by its name."""

    def measure(self, prediction: Prediction, targets: Tensors) -> Tensors:
        """Take what `score` needs of a validation batch, as tensors (B, ...) with a row for each sample."""
        return {}

    def score(self, measured: Arrays) -> Report:
        """Compute scores from what `measure` gave for all samples (S, ...). By default they are means."""
        return {name: float(values.mean()) for name, values in measured.items()}

    def heat_map(self, bev: Features, ops: Ops) -> Tensor | None:
        """Give a map (B, X, Y) from 0 to 1 for the pictures, if the task has one."""
        return None

    def merge(self, mirrored: Mirrored, ops: Ops) -> Prediction:
        """For test-time augmentation, merge the task's own outputs from the (mirror, prediction) pairs.

        Masks are averaged anyway. An output that no task merges is that of the first, unmirrored frame.
        """
        return Prediction()

    def decode(self, outputs: Tensors) -> Tensors:
        """Turn all tasks' `Prediction.outputs` into those of a `Result`, by changing the task's own."""
        return outputs

    def describe_outputs(self) -> dict[str, Report]:
        """Say what each of the task's outputs holds, for an export's `model.json`. This hook is internal."""
        return {}

    def draw(self, scene: Scene, result: Result, sample: Sample | None) -> Scene:
        """Add to a picture and the 3D viewer. A dataset's `sample` has no sensors. This hook is internal."""
        return scene

    def check_labels(self, dataset: FrameDataset) -> None:
        """Refuse a split whose labels the task cannot read, before training. This hook is internal."""

    def check_dataset(self, index: Index) -> None:
        """Refuse a dataset that the task cannot learn from. This hook is internal."""

    def report_split(
        self,
        measured: Arrays,
        samples: np.ndarray,
        dataset: FrameDataset,
        rules: ScoringRules,
        folder: Path | None,
    ) -> Report:
        """Score a split with its dataset at hand, and write any files into `folder`. This is internal."""
        return self.score(measured)
