"""A model and a batch may be only so large. Settings past a limit are refused before any allocation.

The limits lie far above what a GPU can train. They catch a slip, or a damaged checkpoint, that would
otherwise fill the machine's memory. A single argument's limits are in its declaration in `arguments`.
"""

import math
from collections.abc import Sequence

from flashbev_det.core.classes import MAX_CLASSES
from flashbev_det.core.errors import require
from flashbev_det.settings.arguments import DENSE_CELLS, arguments_of
from flashbev_det.settings.model import is_built_in, parts_of, resolved, short_key
from flashbev_det.settings.schema import Config

_AXIS_CELLS = {"x": 16_384, "y": 16_384, "z": 1_024}
_RANGE = 10_000  # In metres. That far out, float32 has steps of a millimetre.
_FINEST_CELL = 0.001
_DENSE_VOXELS = 50_000_000
_MAP_VALUES = 2**31 - 1  # In one sample's dense map.
_WEIGHTS = 500_000_000  # In one part.
_STAGES = 10
_BATCH_SIZE = 1_024
_BATCH_PIXELS = 100_000_000


def check_limits(model: Config) -> None:
    """Refuse a `model` group whose built-in parts are too large, or have a count that is no whole number."""
    parts = {path: part for path, part in parts_of(resolved(model)) if is_built_in(part)}
    for path, part in parts.items():
        require("_args_" not in part, f"{short_key(model, path)} takes its arguments by name, not as _args_")
        for name, argument in arguments_of(part["_target_"]).items():
            if name in part and argument.limits:
                check = _check_widths if name == "widths" else _check_count
                check(short_key(model, f"{path}.{name}"), part[name], *argument.limits)
        if isinstance(classes := part.get("classes"), list):
            require(len(classes) <= MAX_CLASSES, f"{path}.classes may list at most {MAX_CLASSES} names")
        if _is_grid(part):
            _check_grid(short_key(model, path), part)
    for path, part in parts.items():
        _check_products(short_key(model, path), part, short_key(model, f"{path}.grid"))


def check_batch(batch_size: int, image_size: Sequence[int] | None) -> None:
    _check_count("data.batch_size", batch_size, 1, _BATCH_SIZE)
    pixels = batch_size * math.prod(image_size or [0])
    require(
        pixels <= _BATCH_PIXELS,
        f"a batch has {pixels:,} pixels for each camera, and the limit is {_BATCH_PIXELS:,}: "
        "lower data.batch_size or data.image_size",
    )


def _check_count(key: str, value: object, low: int, high: int) -> None:
    is_valid = type(value) is int and low <= value <= high
    require(is_valid, f"{key} must be a whole number from {low} to {high:,}, not {value!r}")


def _check_widths(key: str, value: object, low: int, high: int) -> None:
    widths = value if isinstance(value, list) else []
    require(1 <= len(widths) <= _STAGES, f"{key} must list the widths of 1 to {_STAGES} stages")
    for width in widths:
        _check_count(f"each of {key}", width, low, high)


def _is_grid(node: object) -> bool:
    return isinstance(node, dict) and str(node.get("_target_")).endswith(".BEVGrid") and is_built_in(node)


def _check_grid(key: str, grid: Config) -> None:
    for name, most in _AXIS_CELLS.items():
        axis = grid.get(name)
        numbers = isinstance(axis, list) and all(type(each) in (int, float) for each in axis)
        low, high, cells = axis if numbers and axis and len(axis) == 3 else (0, 0, 0)
        require(
            -_RANGE <= low < high <= _RANGE and 1 <= cells <= most and cells == int(cells),
            f"{key}.{name}: the grid axis {name} must be [low, high, cells], with low < high within "
            f"{_RANGE:,} m of the origin and a whole number of cells from 1 to {most:,}, not {axis}",
        )
        require(
            high - low >= cells * _FINEST_CELL, f"{key}.{name} has cells of under {_FINEST_CELL} m: {axis}"
        )


def _check_products(key: str, part: Config, grid_key: str) -> None:
    """Refuse a part whose arguments, though each is within its limits, give too many weights or values."""

    def check_weights(count: int, remedy: str) -> None:
        limit = f"{key} would have over {_WEIGHTS:,} weights, which is the limit"
        require(count <= _WEIGHTS, f"{limit}: lower {remedy}")

    channels = part.get("channels", 0)
    taps = 27 if part["_target_"].endswith(".VoxelBackbone") else 9  # A block has two such convolutions.
    squares = sum(width**2 for width in part.get("widths", ()))
    check_weights(2 * taps * part.get("blocks", 0) * squares, f"{key}.widths or {key}.blocks")
    check_weights(6 * part.get("layers", 0) * channels**2, f"{key}.layers or model.channels")

    # The memory of a sparse part grows with the points, and not with the grid.
    is_sparse = part["_target_"].endswith((".BEVModel", ".Voxelizer", ".VoxelHead"))
    if is_sparse or not _is_grid(part.get("grid")):
        return
    X, Y, Z = [int(part["grid"][axis][2]) for axis in "xyz"]
    require(
        X * Y <= DENSE_CELLS and X * Y * Z <= _DENSE_VOXELS,
        f"{grid_key} has {X} x {Y} x {Z} cells, and a dense model's limits are {DENSE_CELLS:,} in the "
        f"plane and {_DENSE_VOXELS:,} in all: give {grid_key}.x, {grid_key}.y or {grid_key}.z fewer cells",
    )
    is_stacked = part.get("height") == "stack"
    width = max(
        channels * (Z if is_stacked else 1 + part.get("frames", 0)),
        part.get("point_channels", 0) * part.get("pillars", 1) ** 2,
        16 * Z if part.get("kind") == "radar" else 0,  # The volume that `SimpleBEVPoints` fills.
    )
    require(
        X * Y * width <= _MAP_VALUES,
        f"{key} has a map of {X} x {Y} x {width} values, and the limit is {_MAP_VALUES:,}: "
        f"give {grid_key} fewer cells, or lower model.channels",
    )
    if is_stacked:
        check_weights(9 * width * channels, f"model.channels or the cells of {grid_key}.z")
