"""These functions build a run's model, data and Lightning module, for `flashbev train` and for Python."""

import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from pytorch_lightning.utilities.seed import isolate_rng

from flashbev_det.checkpoints.files import Checkpoint, read_checkpoint
from flashbev_det.checkpoints.partial import joined, load_what_fits
from flashbev_det.core.classes import parse_classes
from flashbev_det.core.errors import require
from flashbev_det.data.loader import NuScenesData
from flashbev_det.data.tables.root import check_classes, open_data, with_defaults
from flashbev_det.data.tables.splits import noting_overlap
from flashbev_det.parts import BEVModel, build
from flashbev_det.parts.model import Origin
from flashbev_det.settings.data import DataSettings
from flashbev_det.settings.model import parts_of
from flashbev_det.settings.verbs import Train
from flashbev_det.training.module import BEVModule
from flashbev_det.training.optimizer import freeze


def build_model(run: Train) -> BEVModel:
    """Build the model that `flashbev train` starts with, on the CPU and in training mode.

    Its weights are drawn from `run.seed`, or come from `run.init_from` or `run.resume`. If `run.data.root`
    is set, the model has that dataset's classes.
    """
    _require_run(run)
    new: list[str] = []
    with isolate_rng(include_cuda=False):
        random.seed(run.seed)
        np.random.seed(run.seed)
        torch.default_generator.manual_seed(run.seed)
        if run.resume:
            model = _stored_model(read_checkpoint(run.resume), run.trusted_targets)
        else:
            data = with_defaults(run.data) if run.data.root else replace(run.data)
            start = replace(run, data=data)
            model, new = starting_model(start)
            model.origin = Origin(start.model, data)
    model.ops = run.ops
    freeze(model, run.freeze, new)
    return model


def load_model(checkpoint: str | Path, *, trusted_targets: Sequence[str] = ()) -> BEVModel:
    """Load a checkpoint's model, on the CPU and in evaluation mode.

    Args:
        checkpoint: A file from `flashbev train` or `flashbev convert`, or from a fit of `build_module`'s.
        trusted_targets: Your own classes that the checkpoint may name.
    """
    return _stored_model(read_checkpoint(checkpoint), trusted_targets).eval()


def build_data(run: Train, model: BEVModel) -> NuScenesData:
    """Open and check the run's dataset, and load from it just what the model needs.

    If only a part of each scene is labelled, the model looks for boxes only there from now on.
    """
    _require_run(run)
    origin = _origin(model)
    settings = replace(run.data) if run.resume else with_defaults(run.data)
    require(
        model.box_head is None or parse_classes(settings.classes) == parse_classes(origin.data.classes),
        f"the model has the classes {_names(origin.data)}, but the data has {_names(settings)}: set "
        "data.classes to the model's, or build a model for the data, which init_from= can start from it",
    )
    if "lidar" in model.sensors and settings.intensity_scale is None:
        settings.intensity_scale = origin.data.intensity_scale
    index = open_data(settings)
    check_classes(index)
    data = NuScenesData(index, settings, model.needs(), run.seed)
    if settings.train_split:
        data.val.split = noting_overlap(data.val.split, index, settings.train_split)
    for task in model.tasks.values():
        task.check_dataset(index)
        task.check_labels(data.train)
        task.check_labels(data.val)
    if model.temporal:
        model.temporal.check_dataset(index)

    if settings.sectors is None and model.box_head is not None:
        settings.sectors = data.train.labelled_sectors() or origin.data.sectors
    model.search_only(settings.sectors)
    if index.members:
        settings.root = [str(own.root.resolve()) for _, own in index.members]
    else:
        settings.root = str(index.root.resolve())
        settings.version = index.version
    model.origin = replace(origin, data=settings)
    return data


def build_module(
    run: Train, model: BEVModel, data: NuScenesData, output_dir: str | Path | None = None
) -> BEVModule:
    """Build the `LightningModule` that trains and scores `model` on `data`, under any `Trainer`.

    It brings the run's optimizer, schedule, loss weights and EMA, and puts the run's settings into every
    checkpoint. With an `output_dir`, each validation writes `metrics.json` there.
    """
    _require_run(run)
    require(isinstance(data, NuScenesData), f"data must come from build_data, not be {type(data).__name__}")
    if run.freeze and not model.frozen:
        freeze(model, run.freeze)
    stored = replace(run.stored(), model=dict(_origin(model).config), data=data.settings)
    folder = None if output_dir is None else Path(output_dir).expanduser()
    return BEVModule(model, run.ops, data.val, folder, stored)


def starting_model(run: Train) -> tuple[BEVModel, list[str]]:
    """Build a new run's model, and name the tensors that `init_partial` found nothing for."""
    config = run.model
    classes = run.data.classes
    if not run.starts:
        return build.build_model(config, classes), []
    starts = [read_checkpoint(file) for file in run.starts]
    if run.data.sweeps and run.data.intensity_scale is None:  # The weights have learned one scale.
        run.data.intensity_scale = next(filter(None, (each.data.intensity_scale for each in starts)), None)
    if run.init_partial or len(starts) > 1:
        # The download is spared where a checkpoint would replace it anyway.
        is_new = not _backbones(config) <= _backbones([each.config["model"] for each in starts])
        model = build.build_model(config, classes, pretrained=is_new)
        return model, load_what_fits(joined(starts, model), model, parse_classes(classes))
    [start] = starts
    model = build.build_model(config, classes, pretrained=False)
    advice = ". To load only what fits, add init_partial=true"
    if model.box_head is None or parse_classes(classes) == parse_classes(start.data.classes):
        start.load_into(model, advice)
        return model, []
    # Only the head's branches depend on the classes, which are matched by name. All else must fit.
    start.load_into(build.build_model(config, start.data.classes, pretrained=False), advice)
    return model, load_what_fits(start, model, parse_classes(classes))


def _backbones(models: object) -> set[str]:
    return {str(part.get("backbone")) for _, part in parts_of(models) if "pretrained" in part}


def _stored_model(checkpoint: Checkpoint, trusted_targets: Sequence[str]) -> BEVModel:
    model = checkpoint.model(trusted_targets)
    model.origin = Origin(checkpoint.config["model"], checkpoint.data)
    return model


def _origin(model: BEVModel) -> Origin:
    origin = getattr(model, "origin", None)
    require(origin, "the model must come from build_model or load_model, which record its settings")
    assert origin is not None
    return origin


def _require_run(run: object) -> None:
    require(isinstance(run, Train), f'run must come from experiment(), as in experiment("demo"), not {run!r}')


def _names(settings: DataSettings) -> str:
    return f"[{','.join(parse_classes(settings.classes).names)}]"
