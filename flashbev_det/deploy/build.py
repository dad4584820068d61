"""A model from its settings."""

from collections.abc import Mapping
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate

from flashbev_det import models
from flashbev_det.classes import parse_classes
from flashbev_det.errors import UserError, require


def build_model(
    config: Mapping[str, Any], classes: object = None, *, pretrained: bool = True
) -> models.Model:
    """Instantiate a resolved `model` config for `data.classes`. Only `pretrained` downloads anything."""
    # `grid` and `channels` only feed the parts, through interpolation.
    arguments = {key: value for key, value in config.items() if key not in ("grid", "channels")}
    if not pretrained and "pretrained" in arguments.get("encoder", {}):
        arguments["encoder"] = {**arguments["encoder"], "pretrained": False}
    if classes is not None and "head" in arguments:
        parse_classes(classes)  # Now, so that Hydra sees nothing but names.
        groups = {"_target_": "flashbev_det.classes.parse_classes", "value": classes}
        arguments["head"] = {**arguments["head"], "classes": groups}
    try:
        model = instantiate(arguments, _convert_="all")
    except InstantiationException as error:
        where = str(error).partition("full_key: ")[2]
        raise UserError(f"{'model.' + where if where else 'model'}: {error.__cause__ or error}") from error
    # A sparse kernel's channels are last as it is.
    return model if isinstance(model, models.LidarDetector) else model.to(memory_format=torch.channels_last)


def check_pipeline(model: models.Model, pipeline: str) -> None:
    wanted = getattr(model, "pipeline", "camera")  # A user's own model need not say.
    require(
        wanted == pipeline,
        f"the model takes data.pipeline={wanted}, not {pipeline}: an experiment= sets both",
    )
