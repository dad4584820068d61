"""A part that is left out of an experiment takes with it the settings that only it needs."""

from collections.abc import Collection
from dataclasses import fields

from flashbev_det.core.errors import require
from flashbev_det.settings.data import DataSettings
from flashbev_det.settings.model import SHORT_PARTS, is_built_in, resolved, without_unused_parts
from flashbev_det.settings.schema import Config

# `model/GROUP=null` sets this key to null too, since an experiment may have given the part further keys.
KEY_OF_GROUP = {
    **{f"model/{name}": f"model.{name}" for name in SHORT_PARTS if name not in ("voxels", "backbone")},
    **{f"model/{name}": f"model.branches.{name}" for name in ("lidar", "radar")},
    "model/velocity": "model.tasks.velocity",
}
_SENSORS = {"camera": "cameras", "lidar": "lidar", "radar": "radar"}


def leave_out_dependents(model: Config, data: DataSettings, typed: Collection[str]) -> Config:
    """Return `model` without what depends on its null parts, and reset such keys of `data` in place.

    A `typed` key stays as it is, and is refused later if it has no effect.
    """
    parts = resolved(model)
    branches = [branch for branch in parts.get("branches", {}).values() if branch is not None]
    require(
        branches or "branches" not in parts,
        "the model has no branch left: give it another sensor's, as with model/lidar=pillars",
    )
    is_known = all(isinstance(branch, dict) and is_built_in(branch) for branch in branches)

    for name, task in parts.get("tasks", {}).items():
        if isinstance(task, dict) and is_built_in(task):
            lacks_depth = is_known and not any(branch.get("depth") for branch in branches)
            is_idle = lacks_depth if task["_target_"].endswith("DepthTask") else task.get("head", "") is None
            if is_idle and not any(key.startswith(f"model.tasks.{name}.") for key in typed):
                model["tasks"][name] = None

    if is_known and len(branches) < len(parts.get("branches", ())):
        sensors = {_sensor(branch) for branch in branches}
        for key, group, _ in list(data.idle_keys(sensors, model.get("frame", ""))):
            if key not in typed:
                field = next(each for each in fields(group) if key.endswith(f".{each.name}"))
                setattr(group, field.name, field.default)
        if data.sensors and "data.sensors" not in typed:
            data.sensors = [each for each in data.sensors if each in sensors]
        if isinstance(model.get("also_without"), list) and "model.also_without" not in typed:
            model["also_without"] = [each for each in model["also_without"] if {each} < sensors]
    return without_unused_parts(model)


def _sensor(branch: Config) -> str:
    """Tell a built-in branch's sensor without importing its class. It is in its name, or in its `kind`."""
    words = f"{branch['_target_']} {branch.get('kind')}".lower()
    return next((sensor for word, sensor in _SENSORS.items() if word in words), "")
