"""Checkpoint format 1 had one model class for each sensor. Format 2 has the weight names of `BEVModel`."""

from dataclasses import fields
from typing import Any

from flashbev_det.settings.schema import Config
from flashbev_det.settings.training import RunSettings

RELEASED_DECODER, DECODER = "flashbev_det.models.BEVDecoder", "flashbev_det.parts.UNetDecoder"

# How a weight's name began, and how it begins now. The first match counts.
_PREFIXES = {
    "decoder.vehicle.": "tasks.masks.head.",
    "decoder.": "stages.decoder.",
    "log_variances": "tasks.masks.learned.log_variances",
    "head.": "tasks.boxes.head.",
    **{f"{part}.": f"branches.camera.{part}." for part in ("encoder", "view")},
    **{f"{part}.": f"branches.lidar.{part}." for part in ("voxels", "backbone")},
    **{f"{part}.": f"tasks.masks.{part}." for part in ("centre", "offset", "embedding")},
}


def upgrade(content: dict[str, Any]) -> None:
    """Turns a checkpoint of format 1 into one of format 2, in place. It keeps its released model class."""
    stamp, prefixes = content["flashbev"], dict(_PREFIXES)
    # Format 1 also stored top-level keys that had no effect.
    known = [each.name for each in fields(RunSettings)]
    stamp.update(format=2, config={key: value for key, value in stamp["config"].items() if key in known})
    model = stamp["config"]["model"]
    encoder, decoder = model.get("encoder", {}), model.get("decoder", {})
    if encoder.get("_target_") == "flashbev_det.models.ImageEncoder":
        encoder["legacy"] = True
    if decoder.get("_target_") == RELEASED_DECODER:
        decoder["_target_"] = DECODER
    elif "head" in model:  # A user's own decoder keeps its vehicle head.
        del prefixes["decoder.vehicle."]

    def renamed(name: str) -> str:
        old = next((prefix for prefix in prefixes if name.startswith(f"model.{prefix}")), "")
        return name.replace(f"model.{old}", f"model.{prefixes.get(old, '')}", 1)

    # AdamW's state goes by position. Only SimpleBEV's loss weights have moved: from the first to the last.
    if "model.log_variances" in content["state_dict"]:
        for optimizer in content.get("optimizer_states", []):
            count = len(optimizer["param_groups"][0]["params"])
            optimizer["state"] = {(index - 1) % count: state for index, state in optimizer["state"].items()}
    content["state_dict"] = {renamed(name): value for name, value in content["state_dict"].items()}


def in_released_layout(config: Config, stored: Config) -> Config:
    """The keys of the model group `config` that a `stored` group from format 1 has too, for comparing."""
    shared = {key: config.get(key) for key in stored} | {"_target_": stored["_target_"]}
    if stored.get("encoder", {}).get("legacy") and shared["encoder"]:
        shared["encoder"] = {**shared["encoder"], "legacy": True}
    return shared
