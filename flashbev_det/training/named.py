"""The Lightning loggers and callbacks that a config names."""

import inspect
import io
import pickle
from collections.abc import Iterator
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate
from pytorch_lightning import Callback, callbacks, loggers
from pytorch_lightning.loggers import Logger

from flashbev_det.errors import UserError, require


def named_loggers(config: Any, folder: Any, own: Logger | bool | None) -> list[Logger]:
    """Those of `trainer.logger`, then the verb's `own`. The default for their `save_dir` is `folder`."""
    if config is False:
        return []
    named = [] if config is True else _build("trainer.logger", config, Logger, {"save_dir": folder})
    return [*named, *([own] if isinstance(own, Logger) else [])]


def named_callbacks(config: Any) -> list[Callback]:
    built = _build("trainer.callbacks", config, Callback, {})
    for callback in built:  # Its state goes into every checkpoint, and those are never unpickled.
        stored = io.BytesIO()
        try:
            torch.save(callback.state_dict(), stored)
            torch.load(io.BytesIO(stored.getvalue()), weights_only=True)
        except pickle.PickleError:
            name = type(callback).__name__
            raise UserError(
                f"trainer.callbacks: the state of {name} must be tensors and plain data"
            ) from None
    return built


def is_lightnings(target: str) -> bool:
    """Whether it is a logger or a callback by the name that Lightning's manual gives it."""
    package, _, name = target.rpartition(".")
    return any(package == each.__name__ and name in each.__all__ for each in (loggers, callbacks))


def _build(key: str, config: Any, base: type, defaults: dict[str, Any]) -> list[Any]:
    built = []
    for node in _nodes(key, config, base):
        try:
            made = get_object(node["_target_"])
            require(
                isinstance(made, type) and issubclass(made, base),
                f"{key}: {node['_target_']} is no {base.__name__} of the package pytorch_lightning",
            )
            taken = inspect.signature(made).parameters.keys() - node.keys()
            extra = {name: value for name, value in defaults.items() if name in taken}
            built.append(instantiate(node, _partial_=True, _convert_="all")(**extra))
        except (ImportError, TypeError, ValueError, InstantiationException) as error:
            raise UserError(f"{key}: {node['_target_']}: {error.__cause__ or error}") from error
    return built


def _nodes(key: str, config: Any, base: type) -> Iterator[dict[str, Any]]:
    """A config may give one, a list of them, or a group of them by name, in which null leaves one out."""
    if isinstance(config, dict) and "_target_" in config:
        yield config
    elif isinstance(config, dict | list):
        for child in config.values() if isinstance(config, dict) else config:
            yield from _nodes(key, child, base)
    else:
        example = "loggers.CSVLogger" if base is Logger else "callbacks.ModelSummary"
        advice = f"as in {{_target_:pytorch_lightning.{example}}}"
        require(config is None, f"{key} must name each class, {advice}, not {config!r}")
