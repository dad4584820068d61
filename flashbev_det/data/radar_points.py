"""From a radar's file, or from a caller's array, to points (P, 19) in the columns of `geometry.radar`."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from flashbev_det.data.scan_formats import all_fields, format_of
from flashbev_det.errors import UserError, require
from flashbev_det.geometry.radar import AGE, COLUMNS, FIELDS, GROUND_VELOCITY, RCS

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


def read_sweep(path: Path) -> np.ndarray:
    """In the radar's frame, unfiltered, and with an age of zero."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"the radar sweep {path} cannot be read: {error.strerror}") from error
    try:
        require(format_of(content) == "PCD", "it does not begin with the header of a PCD file")
        fields = all_fields(content, "PCD")
        missing = [name for name in _NEEDED if name not in fields]
        require(not missing, f"it lacks the fields {', '.join(missing)}, and has {', '.join(fields)}")
        points = _assembled({name: fields[name] for name in FIELDS if name in fields})
        # nuScenes marks an empty sweep by a NaN in its first point.
        return points[:0] if np.isnan(points[:1]).any() else _checked(points)
    except UserError as error:
        raise UserError(f"the radar sweep {path} cannot be used: {error}") from None


def as_points(values: ArrayLike) -> np.ndarray:
    """Takes rows of x, y, z, rcs, vx_comp and vy_comp, or of all `FIELDS`; either may end in an age."""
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
    """(P,): which points pass the devkit's default filters."""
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
    """Without the points that are not finite."""
    points = points[np.isfinite(points).all(1)]
    for columns, limit, name, unit in _LARGEST:
        largest = np.abs(points[:, columns]).max(initial=0)
        require(largest <= limit, f"a point's {name} is {largest:.3g}, but must be within {limit} {unit}")
    return points
