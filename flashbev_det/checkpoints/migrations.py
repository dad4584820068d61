"""Checkpoints of earlier formats are converted as they are read, so that all other code knows one form.

Format 1 had one model class for each sensor, with its own names for the weights. Format 2 has the weight
names of `BEVModel`, but could still name those classes, and held a copy of a setting wherever it was used.
Format 3 describes every model as branches, stages and tasks, and holds each setting once.

Nothing here imports a class that a checkpoint names, since the user has not yet been asked to trust it.
"""

import inspect
import re
from collections.abc import Collection
from dataclasses import fields
from typing import Any

from hydra.utils import get_object

from flashbev_det.parts.build import TARGETS
from flashbev_det.settings.model import MODEL, SHORT_KEYS, is_built_in, parts_of, without_unused_parts
from flashbev_det.settings.schema import Config
from flashbev_det.settings.training import RunSettings

FORMAT = 3

Content = dict[str, Any]  # All that a checkpoint's file holds.

# How a weight's name began in format 1, and how it begins now. The first match counts.
_PREFIXES = {
    "decoder.vehicle.": "tasks.masks.head.",
    "decoder.": "stages.decoder.",
    "log_variances": "tasks.masks.learned.log_variances",
    "head.": "tasks.boxes.head.",
    **{f"{part}.": f"branches.camera.{part}." for part in ("encoder", "view")},
    **{f"{part}.": f"branches.lidar.{part}." for part in ("voxels", "backbone")},
    **{f"{part}.": f"tasks.masks.{part}." for part in ("centre", "offset", "embedding")},
}
_FORMER_MODELS = ("CameraDetector", "CameraSegmenter", "LidarDetector")
_FORMER_KEYS = ({"encoder", "view", "decoder"}, {"voxels", "backbone", "head"})
_PLAIN_RESNET = re.compile(r"(test_resnet|resnet\d+)(\.\w+)?")
# The arguments that take a short key's value under another name.
_SHORT_KEY_OF = {"in_channels": "channels", "hidden": "channels"}


def upgrade(content: Content) -> None:
    """Bring a checkpoint of any earlier format to the present one, in place."""
    stamp = content["flashbev"]
    for step in (_to_format_2, _to_format_3)[stamp["format"] - 1 :]:
        step(content)
    stamp["format"] = FORMAT


def _to_format_2(content: Content) -> None:
    stamp = content["flashbev"]
    known = [each.name for each in fields(RunSettings)]  # Format 1 also stored keys that had no effect.
    stamp["config"] = {key: value for key, value in stamp["config"].items() if key in known}
    model = stamp["config"]["model"]
    if _built_in_name(model.get("encoder")) == "ImageEncoder":
        model["encoder"]["legacy"] = True
    prefixes = dict(_PREFIXES)
    if "head" in model and _has_own_decoder(model):  # It keeps its vehicle head.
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


def _to_format_3(content: Content) -> None:
    config = content["flashbev"]["config"]
    ops = config.get("ops") or {}
    if ops and "fused" not in ops.values():  # A run without any kernel may be on a machine that has none.
        ops["layers"] = "tensorized"
    model = config["model"]
    for _, part in list(parts_of(model)):
        _modernise(part)
        if _built_in_name(part) in ("SparseHead", "DenseHead") and not part.get("objective"):
            part["equal_shares"] = True  # So it finds the boxes that it always did.
    # A user's subclass of a former model has that one's keys, and no tasks.
    has_former_keys = "tasks" not in model and any(model.keys() >= keys for keys in _FORMER_KEYS)
    is_former = has_former_keys or _built_in_name(model) in _FORMER_MODELS
    has_head_inside = _has_own_decoder(model) and (is_former or _may_hold_head(model, content["state_dict"]))
    if is_former or (has_head_inside and "head" in model):
        model |= _former_layout(model)
        _drop_idle_legacy(model.get("encoder"))
    if _built_in_name(model) in ("BEVModel", *_FORMER_MODELS):
        model["_target_"] = TARGETS["OwnDecoderModel"] if has_head_inside else MODEL
    config["model"] = without_unused_parts(_with_references(model))


def _built_in_name(part: Config | None) -> str | None:
    """Return the name of a part's class if that is ours, whichever of our modules it was taken from."""
    return part["_target_"].rpartition(".")[2] if part and "_target_" in part and is_built_in(part) else None


def _modernise(part: Config) -> None:
    """Name a built-in class by its public path, and its arguments by their names."""
    name = _built_in_name(part)
    if target := TARGETS.get("UNetDecoder" if name == "BEVDecoder" else str(name)):
        part["_target_"] = target
        part.update(
            zip(inspect.signature(get_object(target)).parameters, part.pop("_args_", ()), strict=False)
        )


def _has_own_decoder(model: Config) -> bool:
    return bool(model.get("decoder")) and _built_in_name(model["decoder"]) is None


def _may_hold_head(model: Config, weights: Collection[str]) -> bool:
    """Tell whether a user's decoder in format 2 may be of format 1's kind, with the vehicle head inside."""
    masks = _built_in_name(model.get("tasks", {}).get("masks"))
    has_weights = any(name.startswith("model.tasks.masks.") for name in weights)
    return masks == "SimpleBEVTask" or (masks == "MaskTask" and not has_weights)


def _former_layout(model: Config) -> Config:
    """Give the arguments of `BEVModel` for the parts that a model class of format 1 took."""

    def part(name: str, **arguments: object) -> Config:
        return {"_target_": TARGETS[name], **arguments}

    grid = (model.get("view") or model["voxels"]).get("grid") or model["grid"]
    boxes = part("BoxTask", head=model.get("head"), box_weight=model.get("box_weight"))
    if not model.get("view"):
        branches = {"lidar": part("LidarBranch", voxels=model["voxels"], backbone=model["backbone"])}
        tasks = {"boxes": boxes | {"lidar_labels": True}}
        return {"frame": "lidar", "grid": grid, "branches": branches, "stages": {}, "tasks": tasks}

    branches = {"camera": part("CameraBranch", encoder=model["encoder"], view=model["view"])}
    stages = {"join": part("AddMaps"), "decoder": model["decoder"]}
    cells = {"grid": grid, "channels": model["decoder"].get("channels", model.get("channels"))}
    if "head" in model and _built_in_name(model) != "CameraSegmenter":
        frame = "ego"
        masks = part("MaskTask", **cells, classes=["vehicle"], weight=model["vehicle_weight"])
        tasks = {"masks": masks, "boxes": boxes}
    else:
        frame = "camera"
        tasks = {"masks": part("SimpleBEVTask", **cells)}
    return {"frame": frame, "grid": grid, "branches": branches, "stages": stages, "tasks": tasks}


def _drop_idle_legacy(encoder: Config | None) -> None:
    """A plain ResNet is the same without `legacy`, and so equals the encoder of its experiment."""
    if encoder and _built_in_name(encoder) and _PLAIN_RESNET.fullmatch(encoder["backbone"]):
        encoder.pop("legacy", None)


def _with_references(model: Config) -> Config:
    """Replace each copy of the grid, or of a short key's value, by a reference."""
    originals = {name: model[name] for name in ("grid", *SHORT_KEYS) if model.get(name) is not None}

    def linked(node: Any, path: str) -> Any:
        if not isinstance(node, dict):
            return node
        children = {}
        for name, child in node.items():
            key = f"{path}.{name}"
            short = "vehicle_weight" if key == "tasks.masks.weight" else _SHORT_KEY_OF.get(name, name)
            is_copy = short in originals and child == originals[short] and not key.endswith("head.channels")
            children[name] = f"${{model.{short}}}" if is_copy else linked(child, key)
        return children

    return {name: linked(value, name) for name, value in model.items()}
