"""A checkpoint holds tensors and plain data, with the settings that rebuild its model.

It is Lightning's dictionary, plus `flashbev`: {"format": FORMAT, "config": the run's settings,
"plan": which of the head's branches run on every cell, and which only on the selected ones,
"paths": a digest for each absolute path that is left out of the settings}.
"""

import json
import logging
import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from flashbev_det.checkpoints.migrations import FORMAT, Content, upgrade
from flashbev_det.checkpoints.paths import restore_paths, without_paths
from flashbev_det.core.errors import UserError, require
from flashbev_det.core.files import replacing, writing
from flashbev_det.parts import BEVModel
from flashbev_det.parts.build import TARGETS, build_model
from flashbev_det.selective import Plan
from flashbev_det.settings.data import DataSettings
from flashbev_det.settings.model import resolved, targets_of
from flashbev_det.settings.schema import Config, as_config, parse
from flashbev_det.settings.training import RunSettings
from flashbev_det.settings.verbs import Thresholds

log = logging.getLogger(__name__)

_TEXT_KEYS = ("root", "version", "split", "train_split")  # Those of `data`.


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's settings and weights are here in the present format, whichever the file has."""

    path: Path
    config: Config
    weights: dict[str, Tensor]
    step: int
    plan: object  # This is only a record for readers. What runs is always the plan that the head proves.
    resumable: bool

    @property
    def data(self) -> DataSettings:
        return parse(DataSettings, self.config["data"], "data.")

    def model(self, trusted_targets: Sequence[str] = (), thresholds: Thresholds | None = None) -> BEVModel:
        """Build the stored model. A file can make us build only our own classes and `trusted_targets`."""
        named = targets_of(resolved(self.config["model"]))
        self.check_trusted([target for target in named if target not in TARGETS.values()], trusted_targets)
        model = build_model(self.config["model"], self.data.classes, pretrained=False)
        self.load_into(model)
        model.search_only(self.data.sectors)
        for name, value in vars(thresholds or Thresholds()).items():
            if value is not None:
                require(hasattr(model.box_head, name), f"the model in {self.path} has no head with a {name}")
                setattr(model.box_head, name, value)
        if self.plan is not None and self.plan != _plan(model):
            log.warning(
                "The plan stored in %s is not the one proved for its head, and is ignored.", self.path
            )
        return model

    def check_trusted(self, foreign: Sequence[str], trusted_targets: Sequence[str]) -> None:
        require(
            set(foreign) <= set(trusted_targets),
            f"{self.path} wants to run {', '.join(foreign)}; "
            f"if that is your code, add trusted_targets=[{','.join(foreign)}]",
        )

    def load_into(self, model: nn.Module, advice: str = "") -> None:
        """Load every tensor or none, because one skipped tensor can silently cost most of the accuracy."""
        own = model.state_dict()
        faults = [f"{name} is missing" for name in own if name not in self.weights]
        for name, value in self.weights.items():
            if name not in own:
                faults.append(f"{name} is not in the model")
            elif value.shape != own[name].shape:
                faults.append(f"{name} is {tuple(value.shape)}, not {tuple(own[name].shape)}")
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        listed = f"{'; '.join(faults[:3])}{more}{advice}"
        require(not faults, f"the weights in {self.path} do not fit the model: {listed}")
        self.check_finite()
        model.load_state_dict(self.weights)

    def check_finite(self) -> None:
        broken = first_not_finite(self.weights)
        require(broken is None, f"{self.path} is of a run that diverged: {broken} is not finite")


def first_not_finite(tensors: Mapping[str, Tensor]) -> str | None:
    return next((name for name, value in tensors.items() if not value.isfinite().all()), None)


def stamp(settings: RunSettings, model: BEVModel) -> Content:
    """Return the entry that makes a Lightning checkpoint one of ours."""
    config, paths = without_paths(as_config(settings))
    return {"flashbev": {"format": FORMAT, "config": config, "plan": _plan(model), "paths": paths}}


def write_weights(path: Path, model: BEVModel, settings: RunSettings) -> None:
    """Write a checkpoint without a run to resume."""
    weights = model.state_dict(prefix="model.")
    save_atomically(path, {"state_dict": weights, "global_step": 0, **stamp(settings, model)})


def save_atomically(path: Path, content: Content) -> None:
    """Save to `path`, which keeps its old content until the new one is on the disk, whole."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial, partial.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # torch turns a failed write into this.
            raise OSError(getattr(error.__context__, "strerror", error)) from error


def load_plain(path: Path) -> Any:
    """Load a file of `torch.save`, if it holds only tensors and plain data."""
    require(path.is_file(), f"the checkpoint {path} is not a file")
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is not a checkpoint of tensors and plain data, so it is not opened"
        ) from error
    except Exception as error:  # torch's readers fail on a damaged file in many ways.
        raise UserError(f"{path} is damaged or is not a checkpoint: {error}") from error


def load_upgraded(path: Path) -> Content:
    """Load one of our checkpoints, converted to the present format, with its local paths put back."""
    content = load_plain(path)
    with _expected_layout(path):
        version = content["flashbev"]["format"]
        require(
            version in range(1, FORMAT + 1),
            f"{path} has checkpoint format {version}; we read up to {FORMAT}: upgrade flashbev-det",
        )
        restore_paths(content, path)  # Their digests go by the keys as they were stored.
        upgrade(content)
    return content


def read_checkpoint(file: str | Path) -> Checkpoint:
    path = Path(file).expanduser()
    content = load_upgraded(path)
    with _expected_layout(path):
        config = {**content["flashbev"]["config"]}
        config.update({section: {**config[section]} for section in ("model", "data")})
        require(not _has_interpolation(config), f"{path} has an interpolation in its settings")
        weights = {name.removeprefix("model."): each.detach() for name, each in content["state_dict"].items()}
        step = int(content["global_step"])
        plan = content["flashbev"].get("plan")
    return Checkpoint(path, config, weights, step, plan, "optimizer_states" in content)


def _has_interpolation(config: Config) -> bool:
    """Find an interpolation that Hydra would resolve, which can read the environment or assemble a target.

    The dataset's path and its names of tables, splits and sensors never go through it, so they are just text.
    """
    data = {name: value for name, value in config["data"].items() if name not in _TEXT_KEYS}
    for sensors in ("cameras", "radars"):
        if isinstance(data.get(sensors), list):
            del data[sensors]
    return "${" in json.dumps({**config, "data": data, "model": resolved(config["model"])})


@contextmanager
def _expected_layout(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} is not a flashbev-det checkpoint; flashbev convert imports a published one"
        ) from error


def _plan(model: BEVModel) -> dict[str, object] | None:
    plan = getattr(model.box_head, "plan", None)  # Not every model, or every user's head, has one.
    return asdict(plan) if isinstance(plan, Plan) else None
