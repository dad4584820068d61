"""A model can start from the weights of another: what fits is loaded, and classes go by their names."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from flashbev_det.checkpoints.files import Checkpoint
from flashbev_det.core.classes import Classes, parse_classes
from flashbev_det.core.errors import require
from flashbev_det.models.heads import CenterHead
from flashbev_det.parts import BEVModel, BoxTask, MaskTask
from flashbev_det.settings.model import resolved

log = logging.getLogger(__name__)

_SCORE_LAYER = ("heat.output", "heat.bias")  # A head's other branch tensors go by class group.


@dataclass(frozen=True)
class _Blocks:
    """This describes a tensor of equal blocks, one for each class or for each class group."""

    stored: int  # How many blocks the checkpoint has.
    sources: Sequence[int | None]  # For each of the model's blocks, the stored one that it takes.

    def copy(self, stored: Tensor, own: Tensor) -> Tensor | None:
        """Return `own` with the blocks that it takes of `stored`, or None if their sizes differ."""
        if stored.ndim != own.ndim or stored.numel() * len(self.sources) != own.numel() * self.stored:
            return None
        old = stored.reshape(self.stored, -1)
        new = own.reshape(len(self.sources), -1).clone()
        for place, source in enumerate(self.sources):
            if source is not None:
                new[place] = old[source]
        return new.view(own.shape)


def joined(checkpoints: Sequence[Checkpoint], model: BEVModel) -> Checkpoint:
    """Take the checkpoint with the most of the model's stages, and add the branches that only others have.

    The tasks come from that one too, since a head only fits the features that it was trained on.
    """
    own = model.state_dict()

    def fitting(checkpoint: Checkpoint, part: str) -> dict[str, Tensor]:
        found = {name: value for name, value in checkpoint.weights.items() if name.startswith(f"{part}.")}
        return {
            name: value for name, value in found.items() if name in own and value.shape == own[name].shape
        }

    main, *others = sorted(checkpoints, key=lambda each: -len(fitting(each, "stages")))
    for other in others:
        other.check_finite()
        parts = [f"branches.{name}" for name in model.branches]
        taken = [part for part in parts if fitting(other, part) and not fitting(main, part)]
        require(taken, f"init_from: {other.path} has no branch of the model that {main.path} lacks")
        log.info(
            "Taking %s from %s, and counting that as part of %s.", ", ".join(taken), other.path, main.path
        )
        starts = tuple(f"{part}." for part in taken)
        weights = {name: value for name, value in other.weights.items() if name.startswith(starts)}
        main = replace(main, weights=main.weights | weights)
    return main


def load_what_fits(checkpoint: Checkpoint, model: BEVModel, classes: Classes) -> list[str]:
    """Load what fits, log what does not, and return the names of the model's tensors that stay new."""
    own = model.state_dict()
    stored = checkpoint.weights
    loaded = {name: stored[name] for name in own if name in stored and stored[name].shape == own[name].shape}
    remarks = []
    for remark, layouts in _by_class(checkpoint, model, classes):
        for name, blocks in layouts.items():
            loaded.pop(name, None)  # An equal shape says nothing about what its classes were.
            if name in stored and (tensor := blocks.copy(stored[name], own[name])) is not None:
                loaded[name] = tensor
        if loaded.keys() >= layouts.keys():
            remarks.append(remark)
    require(loaded, f"no tensor of {checkpoint.path} fits the model: choose the experiment that it was of")
    checkpoint.check_finite()
    model.load_state_dict(loaded, strict=False)

    log.info("Loaded %d of the model's %d tensors from %s.", len(loaded), len(own), checkpoint.path)
    lists = {
        "Not in the checkpoint, so new": _outermost(own.keys() - stored.keys(), own),
        "Of another shape, so new": _outermost((own.keys() & stored.keys()) - loaded.keys(), own),
        "Not in the model, so unused": _outermost(stored.keys() - own.keys(), stored),
    }
    for remark in [*remarks, *(f"{title}: {', '.join(names)}" for title, names in lists.items() if names)]:
        log.info("%s", remark)
    return [name for name in own if name not in loaded]


def _by_class(
    checkpoint: Checkpoint, model: BEVModel, classes: Classes
) -> Iterator[tuple[str, dict[str, _Blocks]]]:
    """Yield for each task a sentence on which classes it keeps, and its tensors that depend on them."""
    for name, task in model.tasks.items():
        head = f"tasks.{name}.head"
        if isinstance(task, MaskTask):
            stored_task = resolved(checkpoint.config["model"]).get("tasks", {}).get(name) or {}
            old = stored_task.get("classes", ["vehicle"])  # SimpleBEV's task has the one mask.
            names = [_stored_name(each, old) for each in task.classes]
            masks = _Blocks(len(old), [old.index(each) if each in old else None for each in names])
            yield _kept(name, task.classes, masks), {f"{head}.1.weight": masks, f"{head}.1.bias": masks}
        elif isinstance(task, BoxTask) and isinstance(task.head, CenterHead):
            groups, scores = _box_sources(parse_classes(checkpoint.data.classes), classes)
            branches = [each for each in task.head.state_dict() if each.startswith(("heat.", "box."))]
            layouts = {f"{head}.{each}": groups for each in branches if each not in _SCORE_LAYER}
            layouts |= {f"{head}.{each}": scores for each in _SCORE_LAYER}
            yield _kept(name, classes.names, scores), layouts


def _stored_name(name: str, stored: Sequence[str]) -> str:
    """Spell a class as the checkpoint does, since KITTI's `Car` is nuScenes' `car`."""
    return name if name in stored else next((each for each in stored if each.lower() == name.lower()), name)


def _kept(task: str, names: Sequence[str], blocks: _Blocks) -> str:
    new = [name for name, source in zip(names, blocks.sources, strict=True) if source is None]
    kept = [name for name in names if name not in new]
    return f"Classes of the {task}: kept {', '.join(kept) or 'none'}; new {', '.join(new) or 'none'}."


def _box_sources(old: Classes, new: Classes) -> tuple[_Blocks, _Blocks]:
    """Return the blocks of the class groups, and those of the classes.

    A group takes the branches of the stored group with which it shares the most classes. A class's score
    reads its group's hidden layer, so a class that was in another stored group starts anew.
    """
    group_of = {name: number for number, group in enumerate(old.groups) for name in group}
    groups: list[int | None] = []
    scores: list[int | None] = []
    for own in new.groups:
        group = [_stored_name(name, old.names) for name in own]
        shared = Counter(group_of[name] for name in group if name in group_of)
        groups.append(shared.most_common(1)[0][0] if shared else None)
        scores += [old.names.index(name) if group_of.get(name, -1) == groups[-1] else None for name in group]
    return _Blocks(len(old.groups), groups), _Blocks(len(old.names), scores)


def _outermost(chosen: Collection[str], names: Collection[str]) -> list[str]:
    """List the `chosen` of the dotted `names`. A part's name stands for its tensors if all are chosen."""

    def paths(name: str) -> list[str]:
        return [name.rsplit(".", cuts)[0] for cuts in range(name.count("."), -1, -1)]

    mixed = {path for name in names if name not in chosen for path in paths(name)}
    return list(dict.fromkeys(next(p for p in paths(n) if p not in mixed) for n in names if n in chosen))
