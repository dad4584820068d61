"""A model is built from its settings here."""

import inspect
from collections.abc import Collection

import torch
from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate

from flashbev_det import models, parts
from flashbev_det.core.classes import parse_classes
from flashbev_det.core.errors import UserError, require, shortage
from flashbev_det.models.layers import guard_strided_convolutions
from flashbev_det.parts.model import BEVModel
from flashbev_det.settings.limits import check_limits
from flashbev_det.settings.model import SHORT_KEYS, SHORT_PARTS, is_built_in, parts_of, resolved, short_key
from flashbev_det.settings.schema import Config, UnknownKey
from flashbev_ops import SparseConv

# The `_target_` of each built-in class, by the class's name. A checkpoint may name these without trust.
TARGETS = {
    "BEVGrid": "flashbev_ops.BEVGrid",
    **{name: f"flashbev_det.models.{name}" for name in models.__all__},
    **{part.__name__: f"flashbev_det.parts.{part.__name__}" for part in parts.BUILT_IN},
}


def build_model(config: Config, classes: object = None, *, pretrained: bool = True) -> BEVModel:
    """Instantiate a `model` group for `data.classes`. Only `pretrained` downloads anything."""
    require("_target_" in config, "model._target_ must name the class of the model")
    check_limits(config)
    parse_classes(classes)  # Checked now, so that Hydra sees nothing but names.
    arguments = resolved(config)
    taken = _argument_names("model", arguments) or arguments.keys() - set(SHORT_KEYS)
    arguments = {name: value for name, value in arguments.items() if name in ("_target_", *taken)}
    for path, part in list(parts_of(arguments)):
        _check_arguments(config, path, part)
        if not pretrained and "pretrained" in part:
            part["pretrained"] = False
        if classes is not None and path.endswith(".head"):
            part["classes"] = {"_target_": "flashbev_det.core.classes.parse_classes", "value": classes}
    try:
        model = instantiate(arguments, _convert_="all")
    except InstantiationException as error:
        if error.__cause__ and shortage(error):  # No setting is wrong.
            raise error.__cause__ from None
        path = f"model.{str(error).partition('full_key: ')[2]}".rstrip(".")
        raise UserError(f"{short_key(config, path)}: {error.__cause__ or error}") from error
    require(isinstance(model, BEVModel), "model._target_ must be BEVModel, or derive from it")
    for layer in model.modules():
        if not isinstance(layer, SparseConv):  # Their channels are last as it is.
            for weight in layer.parameters(recurse=False):
                if weight.ndim == 4:
                    weight.data = weight.data.to(memory_format=torch.channels_last)
    guard_strided_convolutions(model)  # A user's layers have just become channels-last too.
    return model


def _argument_names(key: str, part: Config) -> Collection[str] | None:
    """List the arguments of a part's class, or return None if it takes any."""
    try:
        parameters = inspect.signature(get_object(str(part["_target_"]))).parameters
    except (ImportError, ValueError, TypeError) as error:
        raise UserError(f"{key}._target_: {error.__cause__ or error}") from error
    return None if any(each.kind == each.VAR_KEYWORD for each in parameters.values()) else list(parameters)


def _check_arguments(config: Config, path: str, part: Config) -> None:
    """Refuse a key that a part's class does not take, and a null for a part that it cannot do without."""
    key = short_key(config, path)
    taken = _argument_names(key, part)
    for name, value in part.items():
        if taken is not None and name not in taken and not name.startswith("_"):
            raise UnknownKey(f"{key}.{name}", [f"{key}.{other}" for other in taken])
        require(
            value is not None or name not in SHORT_PARTS or name == "depth" or not is_built_in(part),
            f"{key} needs {short_key(config, f'{path}.{name}')}: to leave out both, set {key}=null",
        )
