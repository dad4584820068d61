"""Every model is a `BEVModel`, which runs the branches, the stages and the tasks that its config names."""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from flashbev_det.core.batch import Batch, Carried, Frame, Memory, Motion, Prediction, Tensors, map_tensors
from flashbev_det.core.errors import UserError, require
from flashbev_det.data.dataset import Needs
from flashbev_det.data.readers import READERS
from flashbev_det.models.fusing import fusing_layers
from flashbev_det.models.heads import CenterHead
from flashbev_det.models.layers import flip
from flashbev_det.parts.base import Branch, Features, Task, WithExtras
from flashbev_det.parts.capture import side_by_side
from flashbev_det.parts.dropout import originals, repeated, with_dropout_copies
from flashbev_det.parts.stages.temporal import TemporalStage
from flashbev_det.parts.tasks.boxes import BoxTask
from flashbev_det.settings.arguments import AlsoWithout, GridFrame
from flashbev_det.settings.data import DataSettings
from flashbev_det.settings.ops import Ops
from flashbev_ops import BEVGrid

Value = TypeVar("Value")


@dataclass(frozen=True)
class Origin:
    """The origin of a model is the `model` group that built it, and the data that its weights expect."""

    config: Mapping[str, object]
    data: DataSettings


class BEVModel(nn.Module):
    """The model runs its branches, its stages in order, and then its tasks. A part that is None is left out.

    Args:
        grid: The cells of the BEV features. A part that has a `grid` must have this one.
        branches: The sensors' networks, by name.
        stages: The steps between the branches and the tasks, by name.
        tasks: What is predicted and trained, by name.
    """

    def __init__(
        self,
        frame: GridFrame,
        grid: BEVGrid,
        branches: Mapping[str, Branch | None],
        stages: Mapping[str, nn.Module | None],
        tasks: Mapping[str, Task | None],
        also_without: AlsoWithout = (),
    ) -> None:
        super().__init__()
        if frame not in ("ego", "camera", "lidar"):
            raise ValueError(f"frame must be ego, camera or lidar, not {frame}")
        self.frame = frame
        self.grid = grid
        self.branches = _parts("branches", branches, Branch, grid)
        self.stages = _parts("stages", stages, nn.Module, grid)
        self.tasks = _parts("tasks", tasks, Task, grid)
        read = {sensor for branch in self.branches.values() for sensor in branch.sensors}
        if not (read and read <= set(READERS)):
            raise ValueError(f"the branches' sensors must be some of {list(READERS)}, not {sorted(read)}")
        if not self.tasks or (len(self.branches) > 1 and not self.stages):
            raise ValueError("there must be a task, and for several branches a stage that joins them")
        extras = [name for branch in self.branches.values() for name in branch.extras]
        for name, task in self.tasks.items():
            if task.reads is not None and extras.count(task.reads) != 1:
                raise ValueError(f"tasks.{name} needs just one branch that gives {task.reads}")
            if hasattr(task, "scan_targets"):
                raise ValueError(
                    f"tasks.{name} defines scan_targets, which is never called: "
                    "build those targets in targets(sample), from sample.scan() and sample.frame"
                )
        self.sensors = tuple(sensor for sensor in READERS if sensor in read)
        self.also_without = _some_sensors(also_without, self.sensors)
        names = [name for name, stage in self.stages.items() if isinstance(stage, TemporalStage)]
        if len(names) > 1 or (len(self.branches) > 1 and names == list(self.stages)[:1]):
            raise ValueError(
                "there can be one temporal stage, and it must come after the branches are joined"
            )
        self._temporal = names[0] if names else None
        self.ops = Ops()  # These run where a call names no others.
        self.frozen: list[str] = []  # The paths of the parts that stay in evaluation mode.
        self.origin: Origin | None = None  # `fb.build_model` and `fb.load_model` record it.
        self.carried: Carried | None = None  # It is no buffer, since DDP would make all processes share one.

    def train(self, mode: bool = True) -> "BEVModel":
        """Set the mode of all parts but the frozen ones, whose norm statistics must not change."""
        super().train(mode)
        for path in self.frozen:
            self.get_submodule(path).eval()
        return self

    @property
    def temporal(self) -> TemporalStage | None:
        return self.stages[self._temporal] if self._temporal else None

    @property
    def clip(self) -> int | None:
        """This is the length of the clips that the model trains on, if it does."""
        return self.temporal.clip if self.temporal and self.temporal.clip > 1 else None

    def forward(self, frame: Frame, ops: Ops | None = None) -> Prediction:
        """Predict for a batch of frames, and merge what the tasks give."""
        ops = ops or self.ops
        inputs, memory = self._inputs_and_memory(frame, ops)
        found = [task(inputs[task.reads], ops) for task in self.tasks.values()]
        with_boxes = [each for each in found if each.detections is not None]
        require(len(with_boxes) <= 1, "only one task of a model may give boxes")
        boxes = with_boxes[0] if with_boxes else Prediction()
        masks = merged(each.masks for each in found)
        outputs = merged(each.outputs for each in found)
        return Prediction(boxes.detections, masks, boxes.active, outputs, memory)

    def losses(self, batch: Batch, ops: Ops | None = None) -> Tensors:
        """Compute every task's weighted loss terms, by name. Training minimises their sum.

        A model that trains on clips carries its memory from each call in training mode to the next.
        """
        losses, carried = self.step(batch, self.carried if self.training else None, ops or self.ops)
        if self.training:
            self.carried = carried
        return losses

    def step(self, batch: Batch, carried: Carried | None, ops: Ops) -> tuple[Tensors, Carried | None]:
        """Do what `losses` does, with the memory as an argument and a result."""
        has_copies = self.training and bool(self.also_without)
        if has_copies:
            batch = with_dropout_copies(batch, self.also_without)
        with fusing_layers(self, ops):
            inputs, memory = self._inputs_and_memory(_continued(batch, carried), ops, has_copies)
            calls = [
                partial(task.losses, inputs[task.reads], batch.targets[name], ops)
                for name, task in self.tasks.items()
            ]
            losses = merged(side_by_side(calls, (inputs, batch.targets)))
        return losses, Carried(batch.samples, memory) if memory and self.clip else None

    def features(self, frame: Frame, ops: Ops | None = None) -> Features:
        """Compute the BEV features that the tasks get."""
        return self._inputs_and_memory(frame, ops or self.ops)[0][None]

    def heat_map(self, frame: Frame, ops: Ops | None = None) -> Tensor | None:
        """Compute the heat map of the first task that has one."""
        ops = ops or self.ops
        inputs, _ = self._inputs_and_memory(frame, ops)
        maps = (task.heat_map(inputs[task.reads], ops) for task in self.tasks.values())
        return next((heat for heat in maps if heat is not None), None)

    def completed(self, frame: Frame) -> Frame:
        """Give a temporal model's frame a motion and a memory, if it lacks them, as the first of a scene."""
        if self.temporal is None:
            return frame
        first = next(leaf for leaf in tree_leaves(frame) if leaf is not None)
        batch = len(first)
        device = first.device
        motion = frame.motion or Motion(
            torch.zeros(batch, 4, 4, device=device), torch.zeros(batch, device=device)
        )
        return frame._replace(motion=motion, memory=frame.memory or self.temporal.empty(batch, device))

    @property
    def box_head(self) -> Any:
        """This is the head of the task that gives boxes, or None. A user's head may be of any class."""
        return next((task.head for task in self.tasks.values() if isinstance(task, BoxTask)), None)

    def needs(self) -> Needs:
        """Say what the model needs of a dataset.

        The data workers get copies of the tasks, which stay on the CPU when the model moves to a GPU.
        """
        tasks = {name: deepcopy(task).cpu() for name, task in self.tasks.items()}
        targets = {name: task.targets for name, task in tasks.items()}
        past = self.temporal.history if self.temporal else None
        annotations = any(task.needs_annotations for task in tasks.values())
        pixels = not all(type(task).__module__.startswith("flashbev_det.") for task in tasks.values())
        return Needs(
            self.sensors,
            self.frame,
            self.grid,
            targets,
            past,
            self.clip,
            annotations=annotations,
            pixels=pixels,
        )

    def search_only(self, sectors: Sequence[Sequence[float]] | None) -> None:
        """Keep the heads to `data.sectors`, if there are any."""
        for head in self.modules():
            if isinstance(head, CenterHead) and sectors:
                head.search_only(sectors)

    def prove(self) -> None:
        """Prove the heads' plans now, since that cannot happen while the model is compiled or exported."""
        for head in self.modules():
            if isinstance(head, CenterHead):
                head.prove()

    def _inputs_and_memory(
        self, frame: Frame, ops: Ops, has_copies: bool = False
    ) -> tuple[dict[str | None, Features], Memory | None]:
        """Run the branches and the stages. The tasks' inputs are listed by `Task.reads`."""
        frame = self.completed(frame)
        memory = self._memory_of_past(frame, ops, has_copies) if frame.past else frame.memory
        maps, extras = self._run_branches(frame, ops, has_copies)
        for stage in self.stages.values():
            if isinstance(stage, TemporalStage):
                *maps, memory = stage(*maps, frame.motion, memory, ops)
            else:
                maps = [stage(*maps)]
        bev = maps[0]
        if frame.flipped is not None:
            require(isinstance(bev, Tensor), "data.augmentation.undo_flips needs dense BEV features")
            bev = flip(flip(bev, frame.flipped[:, 0], -2), frame.flipped[:, 1], -1)
        return {None: bev, **extras}, memory

    def _run_branches(
        self, frame: Frame, ops: Ops, has_copies: bool
    ) -> tuple[list[Features], dict[Any, Features]]:
        """Give each branch's BEV features, and all their extras.

        If the frame `has_copies` for dropout, a branch whose sensors those keep runs on the originals alone.
        """

        def run(branch: Branch) -> Any:
            if has_copies and set(branch.sensors).isdisjoint(self.also_without):
                return repeated(branch(originals(frame), ops))
            return branch(frame, ops)

        maps: list[Features] = []
        extras: dict[str, Features] = {}
        for found in side_by_side([partial(run, branch) for branch in self.branches.values()], frame):
            if isinstance(found, WithExtras):
                extras.update(found.extras)
                found = found.bev
            maps.append(found)
        return maps, extras

    @torch.no_grad()
    def _memory_of_past(self, frame: Frame, ops: Ops, has_copies: bool) -> Memory:
        """Compute the memory of `frame.past`. As in BEVDet4D, those frames get no gradient."""
        temporal = self.temporal
        memory = frame.memory
        assert temporal is not None and memory is not None
        for earlier in frame.past:
            assert earlier.motion is not None
            maps, _ = self._run_branches(earlier, ops, has_copies)
            for stage in takewhile(lambda each: each is not temporal, self.stages.values()):
                maps = [stage(*maps)]
            memory = temporal.remember(maps[0], earlier.motion, memory, ops)
        torch.clear_autocast_cache()  # It now holds copies of the weights through which no gradient flows.
        return memory


def _continued(batch: Batch, carried: Carried | None) -> Frame:
    """Give the batch's frame the carried memory, in the rows whose sample follows the one that left it."""
    frame = batch.frame
    if carried is None or frame.motion is None or carried.samples.shape != batch.samples.shape:
        return frame
    samples, memory = map_tensors(lambda each: each.to(batch.samples.device), carried)
    seconds = frame.motion.seconds * (batch.samples == samples + 1)
    return frame._replace(motion=frame.motion._replace(seconds=seconds), memory=memory)


def merged(entries: Iterable[Mapping[str, Value]]) -> dict[str, Value]:
    """Put all tasks' entries into one dictionary, where none may hide another."""
    union: dict[str, Value] = {}
    for own in entries:
        for name, value in own.items():
            if name in union:
                raise UserError(f"two tasks of the model give a value called {name}: rename one")
            union[name] = value
    return union


def _some_sensors(names: Sequence[str], sensors: tuple[str, ...]) -> tuple[str, ...]:
    if not (isinstance(names, list | tuple) and set(map(str, names)) < set(sensors)):
        raise ValueError(f"also_without must be a list of some of {list(sensors)}, but not all; not {names}")
    return tuple(sensor for sensor in sensors if sensor in names)


def _parts(group: str, parts: Mapping[str, nn.Module | None], base: type, grid: BEVGrid) -> Any:
    """Check one group of parts. The result is a `ModuleDict`, whose type cannot say what it holds."""
    present = {name: part for name, part in parts.items() if part is not None}
    for name, part in present.items():
        if not isinstance(part, base):
            raise ValueError(f"{group}.{name} must have a _target_ that derives from {base.__name__}")
        if getattr(part, "grid", grid) != grid:
            raise ValueError(f"{group}.{name} must have the same grid as the model")
    return nn.ModuleDict(present)
