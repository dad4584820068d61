"""Checkpoints: tensors and plain data, with the settings that rebuild the model.

A checkpoint is Lightning's dictionary, plus `flashbev`: {"format": FORMAT, "config": the run's settings,
"plan": which of the head's branches rank and which are deferred}.
"""

import json
import logging
import os
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from flashbev_det import models
from flashbev_det.deploy.build import build_model
from flashbev_det.errors import UserError, require
from flashbev_det.selective import Plan

log = logging.getLogger(__name__)

FORMAT = 1

_OWN_TARGETS = (*(f"flashbev_det.models.{name}" for name in models.__all__), "flashbev_ops.BEVGrid")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    config: dict[str, Any]
    weights: dict[str, Tensor]
    step: int
    plan: object  # A record for readers. What runs is always the model's own proof.
    resumable: bool

    def model(self, trusted_targets: Sequence[str] = ()) -> models.Model:
        """The stored model. A file can make us build only our own modules and `trusted_targets`."""
        for target in _targets(self.config["model"]):
            require(
                target in (*_OWN_TARGETS, *trusted_targets),
                f"{self.path} wants to run {target}; if that is your code, add trusted_targets=[{target}]",
            )
        model = build_model(self.config["model"], self.config["data"].get("classes"), pretrained=False)
        self.load_into(model)
        if self.plan not in (None, _plan(model)):
            log.warning(
                "The plan stored in %s is not the one proved for its head, and is ignored.", self.path
            )
        return model

    def load_into(self, model: nn.Module) -> None:
        """Strict, because one skipped tensor can cost most of the accuracy without any error."""
        own = model.state_dict()
        faults = [f"{name} is missing" for name in own if name not in self.weights]
        for name, value in self.weights.items():
            if name not in own:
                faults.append(f"{name} is not in the model")
            elif value.shape != own[name].shape:
                faults.append(f"{name} is {tuple(value.shape)}, not {tuple(own[name].shape)}")
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        require(not faults, f"the weights in {self.path} do not fit the model: {'; '.join(faults[:3])}{more}")
        broken = first_not_finite(self.weights)
        require(broken is None, f"{self.path} is of a run that diverged: {broken} is not finite")
        model.load_state_dict(self.weights)


def first_not_finite(tensors: Mapping[str, Tensor]) -> str | None:
    return next((name for name, value in tensors.items() if not value.isfinite().all()), None)


def stamp(config: dict[str, Any], model: models.Model) -> dict[str, Any]:
    """The entry that makes a Lightning checkpoint one of ours."""
    return {"flashbev": {"format": FORMAT, "config": config, "plan": _plan(model)}}


def write_weights(path: Path, model: models.Model, config: dict[str, Any]) -> None:
    """A checkpoint without a run to resume."""
    save_atomically(
        path, {"state_dict": model.state_dict(prefix="model."), "global_step": 0, **stamp(config, model)}
    )


def save_atomically(path: Path, content: dict[str, Any]) -> None:
    """`path` keeps its old content until the new one is on the disk, whole."""
    partial = path.with_suffix(".partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch turns a failed write into the latter.
        raise UserError(
            f"{path} cannot be written, and is left as it was: {error.__context__ or error}"
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def load_plain(path: Path) -> Any:
    """A file of `torch.save`, if it holds only tensors and plain data."""
    require(path.is_file(), f"the checkpoint {path} is not a file")
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is not a checkpoint of tensors and plain data, so it is not opened"
        ) from error
    except Exception as error:  # torch's readers fail on a damaged file in many ways.
        raise UserError(f"{path} is damaged or is not a checkpoint: {error}") from error


def read_checkpoint(file: str | Path) -> Checkpoint:
    path = Path(file).expanduser()
    content = load_plain(path)
    try:
        version = content["flashbev"]["format"]
        require(
            version == FORMAT,
            f"{path} has checkpoint format {version}; this release reads {FORMAT}: upgrade flashbev-det",
        )
        config = {**content["flashbev"]["config"]}
        config.update({section: {**config[section]} for section in ("model", "data")})
        # Hydra would resolve interpolations, which can read the environment or assemble a target.
        require("${" not in json.dumps(config), f"{path} has an interpolation in its settings")
        weights = {
            name.removeprefix("model."): value.detach() for name, value in content["state_dict"].items()
        }
        step, plan = int(content["global_step"]), content["flashbev"].get("plan")
        return Checkpoint(path, config, weights, step, plan, "optimizer_states" in content)
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} is not a flashbev-det checkpoint; flashbev convert imports a published one"
        ) from error


def _plan(model: models.Model) -> dict[str, Any] | None:
    plan = getattr(getattr(model, "head", None), "plan", None)  # Not every model, or user's head, has one.
    return asdict(plan) if isinstance(plan, Plan) else None


def _targets(node: object) -> Iterator[object]:
    if isinstance(node, dict) and "_target_" in node:
        yield node["_target_"]
    if isinstance(node, dict | list | tuple):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _targets(child)
