"""A model from its settings."""

import inspect
import json
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate

from flashbev_det.core.classes import parse_classes
from flashbev_det.core.errors import UserError, require, shortage
from flashbev_det.models.layers import guard_strided_convolutions
from flashbev_det.parts.compat import arguments
from flashbev_det.parts.model import BEVModel
from flashbev_det.settings.limits import check_limits
from flashbev_det.settings.model import parts_of
from flashbev_det.settings.schema import Config, UnknownKey
from flashbev_ops import SparseConv


def build_model(config: Config, classes: object = None, *, pretrained: bool = True) -> BEVModel:
    """Instantiates a resolved `model` group for `data.classes`. Only `pretrained` downloads anything."""
    require("_target_" in config, "model._target_ must name the class of the model")
    config = json.loads(json.dumps(config))  # A copy in which no two parts share a node.
    check_limits(config, stored=True)
    parse_classes(classes)  # Checked now, so that Hydra sees nothing but names.
    for path, node in list(parts_of(config)):
        _check_arguments(path, node)
        if not pretrained and "pretrained" in node:
            node["pretrained"] = False
        if classes is not None and path.endswith(".head"):
            node["classes"] = {"_target_": "flashbev_det.core.classes.parse_classes", "value": classes}
    try:
        model = instantiate(arguments(config), _convert_="all")
    except InstantiationException as error:
        if error.__cause__ and shortage(error):  # No setting is wrong.
            raise error.__cause__ from None
        where = str(error).partition("full_key: ")[2]
        name = where.rpartition(".")[2]  # A part that is shared is named as the user types it.
        path = f"model.{name if name in config else where}".rstrip(".")
        raise UserError(f"{path}: {error.__cause__ or error}") from error
    require(isinstance(model, BEVModel), "model._target_ must be BEVModel, or derive from it")
    for layer in model.modules():
        if not isinstance(layer, SparseConv):  # Their channels are last as it is.
            for weight in layer.parameters(recurse=False):
                if weight.ndim == 4:
                    weight.data = weight.data.to(memory_format=torch.channels_last)
    guard_strided_convolutions(model)  # A user's layers have just become channels-last too.
    return model


def _check_arguments(path: str, node: dict[str, Any]) -> None:
    """Names a key that a user's class does not take. Ours were checked before torch was imported."""
    try:
        parameters = inspect.signature(get_object(node["_target_"])).parameters
    except (ImportError, ValueError, TypeError) as error:
        raise UserError(f"{path}._target_: {error.__cause__ or error}") from error
    if path != "model" and all(each.kind != each.VAR_KEYWORD for each in parameters.values()):
        for name in node:
            if name not in parameters and not name.startswith("_"):
                raise UnknownKey(f"{path}.{name}", [f"{path}.{other}" for other in parameters])
