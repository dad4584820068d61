"""A radar's file or a caller's array becomes points, from which the radar's own motion can be estimated.

Most of what a radar sees stands still, and approaches at the vehicle's speed times the cosine of its
bearing (Kellner et al., 2013). What is left after that curve is taken away tells a moving object from a
parked one. It needs no poses, and works for a radar whose velocities wrap around.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from flashbev_det.core.errors import UserError, require
from flashbev_det.core.geometry.radar import AGE, COLUMNS, FIELDS, GROUND_VELOCITY, RCS, RELATIVE_VELOCITY
from flashbev_det.data.sensors.scan_formats import INTENSITY, MAX_COLUMNS, Fields, all_fields, format_of

log = logging.getLogger(__name__)

FORMAT_KEYS = ("columns", "dtype", "radial_velocity")
_MEANINGS = ("relative", "reversed", "compensated")
_DTYPES = ("float16", "float32", "float64")

# Fields as drivers and datasets call them, best first. Case and underscores do not matter.
_STRENGTH = ("rcs", "rcs_dbsm", *INTENSITY, "power", "magnitude", "amplitude", "strength", "snr", "snr_db")
_RADIAL = (
    *("radial_velocity", "velocity_radial", "radial_speed", "speed_radial", "v_r", "v_radial", "range_rate"),
    *("doppler", "doppler_velocity", "v_doppler", "v_doppler_mps", "velocity", "vel", "speed", "v"),
)
_COMPENSATED = tuple(
    name for each in _RADIAL for name in (f"{each}_comp", f"{each}_compensated", f"compensated_{each}")
)
_UNNAMED = ("x", "y", "z", "intensity")
_LINEAR_STRENGTH = 255  # Beyond it a strength can only be a linear power, and grows in decibels.

_NEEDED = ("x", "y", "z", "rcs", "vx_comp", "vy_comp")
_LAYOUTS = {len(names): names for names in (_NEEDED, (*_NEEDED, "age"), FIELDS, COLUMNS)}
# The states that the devkit keeps by default. A radar that does not report one gets its first.
_TRUSTED = {"invalid_state": [0], "dyn_prop": list(range(7)), "ambig_state": [3]}
_MAX_POINTS = 2**20
MAX_AGE = 60  # Seconds.
_LARGEST = (  # Far beyond any radar, so that only damage or a wrong unit is caught.
    (slice(0, 3), 2000, "position", "metres"),
    (GROUND_VELOCITY, 1000, "velocity", "metres a second"),
    (RCS, 1000, "rcs", "dBsm"),
    (AGE, MAX_AGE, "age", "seconds"),
)

TOLERANCE = 0.5  # A point counts as static within this many m/s of the curve.

# The vehicle's speeds that are tried, in m/s. Some radars count an approach as positive.
_SPEEDS = np.arange(-45, 45, 0.25, dtype=np.float32)
_VOTERS = 100  # The points that choose among them.
_FEWEST = 8


@dataclass(frozen=True)
class RadarFormat:
    """A format states what a radar's files do not say of themselves."""

    columns: tuple[str, ...] | None = None  # Of bare numbers, and of an NPY array without names.
    dtype: str = "float32"  # Of bare numbers.
    radial_velocity: str | None = None  # One of `_MEANINGS`. By default it is relative to the radar.


SELF_DESCRIBED = RadarFormat()


def read_format(entry: Mapping[str, Any]) -> RadarFormat:
    """Read the `FORMAT_KEYS` of a radar's entry, which are all optional."""
    columns = entry.get("columns")
    require(
        columns is None
        or (isinstance(columns, list | tuple) and [columns.count(axis) for axis in "xyz"] == [1, 1, 1]),
        f"columns must list all of a file's columns, as in [x, y, z, radial_velocity, rcs], not {columns}",
    )
    dtype = entry.get("dtype") or SELF_DESCRIBED.dtype
    require(dtype in _DTYPES, f"dtype must be one of {', '.join(_DTYPES)}, not {dtype}")
    meaning = entry.get("radial_velocity")
    require(
        meaning in (None, *_MEANINGS), f"radial_velocity must be one of {', '.join(_MEANINGS)}, not {meaning}"
    )
    return RadarFormat(tuple(map(str, columns)) if columns else None, dtype, meaning)


def read_sweep(
    path: Path, stated: RadarFormat = SELF_DESCRIBED, own_velocity: np.ndarray | None = None
) -> np.ndarray:
    """Read a scan of any format, in the radar's frame, unfiltered, and with an age of zero.

    `own_velocity` (3,) is the radar's over the ground, along its own axes. Without it, a radial velocity is
    taken both as the relative one and as that over the ground.
    """
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"the radar sweep {path} cannot be read: {error.strerror}") from error
    try:
        fields = _fields(content, stated)
        needed = _NEEDED if "is_quality_valid" in fields else _NEEDED[:3]  # Only nuScenes has that field.
        missing = [name for name in needed if name not in fields]
        require(not missing, f"it lacks the fields {', '.join(missing)}, and has {', '.join(fields)}")
        points = _assembled({name: _numbers(fields, name) for name in FIELDS if name in fields})
        if set(_NEEDED) <= set(fields):  # nuScenes marks an empty sweep by a NaN in its first point.
            return points[:0] if np.isnan(points[:1]).any() else _checked(points)
        with np.errstate(all="ignore"):  # Points that are not finite are left out afterwards.
            _add_strength(points, fields)
            _add_velocities(points, fields, stated.radial_velocity, own_velocity)
        return _checked(points)
    except UserError as error:
        raise UserError(f"the radar sweep {path} cannot be used: {error}") from None


def needs_own_velocity(path: Path, stated: RadarFormat) -> bool:
    """Return whether a readable sweep gives velocities, but only relative to the radar."""
    fields = _fields(path.read_bytes(), stated)
    is_over_ground = stated.radial_velocity == "compensated" or _find(fields, (*_COMPENSATED, "vx_comp"))
    return bool(_find(fields, (*_RADIAL, "vx"))) and not is_over_ground


def has_radar_fields(names: Iterable[str]) -> bool:
    """Tell whether a cloud's fields, in lower case, hold a radial velocity or a radar cross-section."""
    return bool(_find(names, (*_RADIAL, *_COMPENSATED, "vx", "vx_comp", "rcs", "rcs_dbsm")))


def warn_of_unused_fields(path: Path, stated: RadarFormat) -> None:
    """Name a readable sweep's other fields if it gives no strength or no velocity, since one may be that."""
    fields = _fields(path.read_bytes(), stated)
    used = [_find(fields, _STRENGTH), _find(fields, (*_RADIAL, *_COMPENSATED, "vx", "vx_comp"))]
    if not all(used) and (unused := [name for name in fields if name not in (*FIELDS, *used)]):
        log.warning(
            "The radar sweep %s: %s is not used. Call a radial velocity radial_velocity, and a strength rcs; "
            "the radar's `columns:` names those of a plain array.",
            path,
            ", ".join(unused),
        )


def _fields(content: bytes, stated: RadarFormat) -> Fields:
    kind = format_of(content)
    if kind is None:
        names = stated.columns or ()
        require(
            names,
            "it does not begin with the header of a PCD, PLY or NPY file. If it is bare numbers, give the "
            "radar `columns:`, as in [x, y, z, radial_velocity, rcs]",
        )
        dtype = np.dtype(stated.dtype).newbyteorder("<")
        require(
            len(content) % (len(names) * dtype.itemsize) == 0,
            f"its {len(content)} bytes are no whole number of {stated.dtype} points of {', '.join(names)}",
        )
        columns = np.frombuffer(content, dtype).reshape(-1, len(names)).T
        return dict(zip(map(str.lower, names), columns, strict=True))

    numbered = [f"column {number + 1}" for number in range(MAX_COLUMNS)]
    fields = all_fields(content, kind, numbered)
    if numbered[0] not in fields:
        return fields
    usual = COLUMNS if len(fields) in (len(FIELDS), len(COLUMNS)) else (*_UNNAMED, *numbered[len(_UNNAMED) :])
    names = stated.columns or usual[: len(fields)]
    require(len(names) == len(fields), f"it has {len(fields)} columns, but `columns:` names {len(names)}")
    return dict(zip(map(str.lower, names), fields.values(), strict=True))


def _find(fields: Iterable[str], names: Sequence[str]) -> str | None:
    """Find the field that is the first of `names`. CloudCompare adds a prefix to each."""
    present = {name.removeprefix("scalar_").replace("_", ""): name for name in fields}
    return next(filter(None, (present.get(name.replace("_", "")) for name in names)), None)


def _numbers(fields: Fields, name: str) -> np.ndarray:
    values = fields[name]
    require(values.ndim == 1 and values.dtype.kind in "fiub", f"its {name} must be one number a point")
    return values


def _add_strength(points: np.ndarray, fields: Fields) -> None:
    if name := _find(fields, _STRENGTH):
        strength = _numbers(fields, name).astype(float)
        excess = np.maximum(strength / _LINEAR_STRENGTH, 1)
        points[:, RCS] = np.minimum(strength, _LINEAR_STRENGTH) + 10 * np.log10(excess)


def _add_velocities(
    points: np.ndarray, fields: Fields, meaning: str | None, own_velocity: np.ndarray | None
) -> None:
    """Fill in both velocities from those that the radar gives. A speed is positive away from the radar."""
    rays = points[:, :3] / np.linalg.norm(points[:, :3], axis=1, keepdims=True).clip(min=1e-6)

    def speed(names: Sequence[str], vector: slice) -> np.ndarray | None:
        if name := _find(fields, names):
            return _numbers(fields, name).astype(float) * (-1 if meaning == "reversed" else 1)
        return (points[:, vector] * rays[:, :2]).sum(1) if set(COLUMNS[vector]) <= set(fields) else None

    relative = speed(_RADIAL, RELATIVE_VELOCITY)
    ground = speed(_COMPENSATED, GROUND_VELOCITY)
    if meaning == "compensated" and ground is None:
        relative, ground = None, relative
    own = 0 if own_velocity is None else rays @ own_velocity
    if ground is None and relative is not None:
        ground = relative + own
    if ground is not None:
        points[:, GROUND_VELOCITY] = ground[:, None] * rays[:, :2]
        points[:, RELATIVE_VELOCITY] = (ground - own if relative is None else relative)[:, None] * rays[:, :2]


def as_points(values: ArrayLike) -> np.ndarray:
    """Check rows of x, y, z, rcs, vx_comp and vy_comp, or of all `FIELDS`; either may end in an age."""
    try:
        rows = np.asarray(values)
    except ValueError:
        raise UserError("its rows must be equally long") from None
    require(
        rows.ndim == 2 and rows.shape[1] in _LAYOUTS and rows.dtype.kind in "fiu",
        f"its points must be rows of {', '.join(_NEEDED)} or of nuScenes' {len(FIELDS)} fields, with or "
        f"without an age after them, not {rows.dtype} {rows.shape}",
    )
    return _checked(_assembled(dict(zip(_LAYOUTS[rows.shape[1]], rows.T, strict=True))))


def is_trusted(points: np.ndarray) -> np.ndarray:
    """Tell which points (P,) pass the devkit's default filters."""
    passes = [(points[:, [COLUMNS.index(name)]] == states).any(1) for name, states in _TRUSTED.items()]
    return np.logical_and.reduce(passes)


def _assembled(fields: Mapping[str, np.ndarray]) -> np.ndarray:
    count = len(fields["x"])
    require(count <= _MAX_POINTS, f"it has {count:,} points, and the limit is {_MAX_POINTS:,}")
    points = np.zeros((count, len(COLUMNS)))
    with np.errstate(invalid="ignore"):  # Damage can be a signalling NaN.
        for column, name in enumerate(COLUMNS):
            points[:, column] = fields.get(name, _TRUSTED.get(name, [0])[0])
    return points


def _checked(points: np.ndarray) -> np.ndarray:
    """Leave out the points that are not finite, and refuse values that no radar gives."""
    points = points[np.isfinite(points).all(1)]
    for columns, limit, name, unit in _LARGEST:
        largest = np.abs(points[:, columns]).max(initial=0)
        require(largest <= limit, f"a point's {name} is {largest:.3g}, but must be within {limit} {unit}")
    return points


def radial_velocities(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give x and y (P, 2) of the unit rays of points (P, 19) in the radar's frame, and their speeds (P,)."""
    rays = points[:, :2] / np.linalg.norm(points[:, :3], axis=1, keepdims=True).clip(min=1e-6)
    return rays, (points[:, RELATIVE_VELOCITY] * rays).sum(1) / (rays * rays).sum(1).clip(min=1e-6)


def without_own_motion(points: np.ndarray, forward: np.ndarray, span: float) -> np.ndarray:
    """Give a sweep's points (P, 19) the velocities over the ground that the sweep itself shows.

    Args:
        points: In the radar's frame.
        forward: (2,) the vehicle's x axis in that frame.
        span: The m/s from the lowest velocity that the radar reports to the highest. Others wrap around.
    """
    rays, radial = radial_velocities(points)
    if len(points) < _FEWEST or not radial.any():  # A caller may give velocities only over the ground.
        return points

    def wrapped(velocities: np.ndarray) -> np.ndarray:
        return velocities - span * np.rint(velocities / span)

    voters = slice(None, None, -(-len(points) // _VOTERS))
    cosines = (rays[voters] @ forward).astype(np.float32)
    errors = wrapped(radial[voters].astype(np.float32) + _SPEEDS[:, None] * cosines)
    own = _SPEEDS[(1 - np.abs(errors) / TOLERANCE).clip(min=0).sum(1).argmax()] * forward
    for _ in range(2):  # In a bend, the radar moves sideways too.
        left = wrapped(radial + rays @ own)
        static = np.abs(left) < TOLERANCE
        own = own - np.linalg.solve(rays[static].T @ rays[static] + np.eye(2), left[static] @ rays[static])
    result = points.copy()
    result[:, GROUND_VELOCITY] = wrapped(radial + rays @ own)[:, None] * rays
    return result
