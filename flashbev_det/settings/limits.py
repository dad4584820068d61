"""How large a model and a batch may be. Settings past a limit are refused before anything is allocated.

The limits lie far above what a GPU can train. They catch a slip, or a damaged checkpoint, that would
otherwise fill the machine's memory.
"""

import math
from collections.abc import Sequence
from typing import Any

from flashbev_det.core.classes import MAX_CLASSES
from flashbev_det.core.errors import require
from flashbev_det.settings.model import arguments_of, parts_of
from flashbev_det.settings.schema import Config

_AXIS_CELLS = {"x": 16_384, "y": 16_384, "z": 1_024}
_REACH, _FINEST_CELL = 10_000, 0.001  # In metres. At that reach, float32 has steps of a millimetre.
_DENSE_CELLS, _DENSE_VOXELS = 5_000_000, 50_000_000
_MAP_VALUES = 2**31 - 1  # In one sample's dense map.
_WEIGHTS = 500_000_000  # In one part.
_BATCH_SIZE, _BATCH_PIXELS = 1_024, 100_000_000

_WIDTH, _DEPTH, _VOXELS = (1, 2_048), (1, 32), (1, 2**24)
_HEAD = {"in_channels": _WIDTH, "channels": (1, 256), "peak_window": (1, 99)}
_UNET = {"channels": _WIDTH, "widths": _WIDTH, "blocks": _DEPTH}
_PILLARS = {"channels": _WIDTH, "point_channels": (2, 256), "pillars": (1, 8)}
_STAGES = 10

# The lowest and the highest value of each whole number that one of our classes takes.
LIMITS: dict[str, dict[str, tuple[int, int]]] = {
    "ImageEncoder": {"neck_channels": _WIDTH, "channels": _WIDTH},
    "SamplingView": {"channels": _WIDTH},
    "CrossAttentionView": {"channels": _WIDTH, "layers": _DEPTH, "heads": (1, 64), "points": (1, 128)},
    "DepthNet": {"channels": _WIDTH, "hidden": _WIDTH, "bins": (2, 1_024)},
    "UNetDecoder": _UNET,
    "BEVDecoder": _UNET,
    "TemporalStage": {"channels": _WIDTH, "frames": (1, 16)},
    "RadarBranch": {"channels": _WIDTH, "point_channels": (1, 256)},
    "LidarPillars": _PILLARS,
    "RadarPillars": _PILLARS,
    "DenseLidarBranch": {"channels": _WIDTH},
    "SimpleBEVPoints": {"channels": _WIDTH},
    "SimpleBEVJoin": {"channels": _WIDTH},
    "AttributeBoxTask": {"channels": _WIDTH},
    "MaskTask": {"channels": _WIDTH},
    "SimpleBEVTask": {"channels": _WIDTH},
    "VelocityTask": {"channels": _WIDTH},
    "BearingStage": {"channels": _WIDTH},
    "DenseHead": _HEAD,
    "SparseHead": {**_HEAD, "rows": (2, _DENSE_CELLS)},
    "Voxelizer": {"points": (1, 256), "training_voxels": _VOXELS, "voxels": _VOXELS},
    "VoxelBackbone": {"widths": _WIDTH, "blocks": _DEPTH},
    "VoxelHead": _HEAD,
}
_SPARSE = ("Voxelizer", "VoxelHead")  # Their memory grows with the points, and not with the grid.


def check_limits(model: Config, *, stored: bool = False) -> None:
    """Refuses a resolved `model` group whose built-in parts are too large, or have a count that is none.

    Args:
        stored: Whether it may come from a checkpoint. Release 0.1 trained parts with `blocks=0`.
    """
    # An interpolated value is a copy. Its original lies higher up, and is the key that the user has typed.
    if model.get("channels") is not None:
        _check_count("model.channels", model["channels"], *_WIDTH)
    parts = []
    for path, node in sorted(parts_of(model), key=lambda part: part[0].count(".")):
        if (name := _own_class(node)) == "BEVGrid":
            _check_grid(path, _arguments(node))
        elif name in LIMITS:
            parts.append((path, name, _arguments(node)))
    for path, name, given in parts:
        for argument, (low, high) in LIMITS[name].items():
            if argument in given:  # Else the constructor names it.
                check = _check_widths if argument == "widths" else _check_count
                check(
                    f"{path}.{argument}", given[argument], 0 if stored and argument == "blocks" else low, high
                )
        if isinstance(classes := given.get("classes"), list | tuple):
            require(len(classes) <= MAX_CLASSES, f"{path}.classes may list at most {MAX_CLASSES} names")
        if given.keys() >= LIMITS[name].keys() - {"peak_window"}:  # That one has a default.
            _check_size(path, name, given, "model.grid" if given.get("grid") == model.get("grid") else None)


def check_batch(batch_size: int, image_size: Sequence[int] | None) -> None:
    _check_count("data.batch_size", batch_size, 1, _BATCH_SIZE)
    pixels = batch_size * math.prod(image_size or [0])
    require(
        pixels <= _BATCH_PIXELS,
        f"a batch has {pixels:,} pixels for each camera, and the limit is {_BATCH_PIXELS:,}: "
        "lower data.batch_size or data.image_size",
    )


def _own_class(node: Any) -> str | None:
    target = str(node.get("_target_")) if isinstance(node, dict) else ""
    return target.rpartition(".")[2] if target.startswith(("flashbev_det.", "flashbev_ops.")) else None


def _arguments(node: Config) -> Config:
    """With those that Hydra would pass by position."""
    if not isinstance(node.get("_args_"), list | tuple):
        return node
    return {**dict(zip(arguments_of(node["_target_"]) or (), node["_args_"], strict=False)), **node}


def _check_count(key: str, value: Any, low: int, high: int) -> None:
    is_valid = type(value) is int and low <= value <= high
    require(is_valid, f"{key} must be a whole number from {low} to {high:,}, not {value!r}")


def _check_widths(key: str, widths: Any, low: int, high: int) -> None:
    is_list = isinstance(widths, list | tuple)
    require(is_list and 1 <= len(widths) <= _STAGES, f"{key} must list the widths of 1 to {_STAGES} stages")
    for width in widths:
        _check_count(f"each of {key}", width, low, high)


def _check_grid(path: str, grid: Config) -> None:
    for name, most in _AXIS_CELLS.items():
        axis = grid.get(name)
        numbers = isinstance(axis, list | tuple) and all(type(each) in (int, float) for each in axis)
        low, high, cells = axis if numbers and axis and len(axis) == 3 else (0, 0, 0)
        require(
            -_REACH <= low < high <= _REACH and 1 <= cells <= most and cells == int(cells),
            f"{path}.{name}: the grid axis {name} must be [low, high, cells], with low < high within "
            f"{_REACH:,} m of the origin and a whole number of cells from 1 to {most:,}, not {axis}",
        )
        require(
            high - low >= cells * _FINEST_CELL, f"{path}.{name} has cells of under {_FINEST_CELL} m: {axis}"
        )


def _point_volume(given: Config, heights: int) -> int:
    """The channels of the volume that `SimpleBEVPoints` fills."""
    return 16 * heights if given.get("kind") == "radar" else 0


def _check_size(path: str, name: str, given: Config, grid_key: str | None) -> None:
    """The limits on products of a part's arguments."""
    weights, keys = 0, ""
    if "widths" in LIMITS[name]:  # A block has two convolutions of 3 x 3, or of 3 x 3 x 3.
        taps = 27 if name == "VoxelBackbone" else 9
        weights = 2 * taps * given["blocks"] * sum(width**2 for width in given["widths"])
        keys = f"{path}.widths or {path}.blocks"
    elif name == "CrossAttentionView":
        weights, keys = 6 * given["layers"] * given["channels"] ** 2, f"{path}.layers or model.channels"
    if name not in _SPARSE and _own_class(given.get("grid")) == "BEVGrid":
        grid_key = grid_key or f"{path}.grid"
        X, Y, Z = [int(_arguments(given["grid"])[axis][2]) for axis in "xyz"]
        require(
            X * Y <= _DENSE_CELLS and X * Y * Z <= _DENSE_VOXELS,
            f"{grid_key} has {X} x {Y} x {Z} cells, and a dense model's limits are {_DENSE_CELLS:,} in the "
            f"plane and {_DENSE_VOXELS:,} in all: "
            f"give {grid_key}.x, {grid_key}.y or {grid_key}.z fewer cells",
        )
        maps = Z if given.get("height") == "stack" else 1 + given.get("frames", 0)
        points = given.get("point_channels", 0) * given.get("pillars", 1) ** 2
        width = max(given["channels"] * maps, points, _point_volume(given, Z))
        require(
            X * Y * width <= _MAP_VALUES,
            f"{path} has a map of {X} x {Y} x {width} values, and the limit is {_MAP_VALUES:,}: "
            f"give {grid_key} fewer cells, or lower model.channels",
        )
        if given.get("height") == "stack":
            weights, keys = 9 * width * given["channels"], f"model.channels or the cells of {grid_key}.z"
    require(
        weights <= _WEIGHTS, f"{path} would have over {_WEIGHTS:,} weights, which is the limit: lower {keys}"
    )
