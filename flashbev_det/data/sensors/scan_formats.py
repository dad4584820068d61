"""PCD, PLY, NPY and Feather files describe their own fields. They are known by their content."""

import codecs
import io
import re
import struct
import threading
from collections.abc import Callable, Sequence
from importlib.util import find_spec

import numpy as np

from flashbev_det.core.errors import UserError, require

Fields = dict[str, np.ndarray]  # One (P,) array for each name.

_STARTS = {
    "PCD": rb"(\s*#[^\n]*\n)*\s*(VERSION|FIELDS)\s|# \.PCD",
    "PLY": rb"ply\s",
    "NPY": rb"\x93NUMPY",
    "Feather": rb"ARROW1",
}
# As drivers and editors call it, best first. CloudCompare adds the prefix.
INTENSITY = ("intensity", "scalar_intensity", "i", "reflectivity", "reflectance", "remission")
MAX_COLUMNS = 64
_MAX_PCD_NUMBERS = 4096  # Of one point. PCL's longest descriptor has 1,980.
# NumPy reads a header with Python's parser, which early releases of 3.11 cannot run in two threads at once.
_PARSING = threading.Lock()


def format_of(content: bytes) -> str | None:
    """Name a file's format, or give None for bare numbers."""
    header = content[:4096].removeprefix(codecs.BOM_UTF8)
    return next((name for name, start in _STARTS.items() if re.match(start, header)), None)


def all_fields(content: bytes, kind: str, columns: Sequence[str] = ()) -> Fields:
    """Read all fields, by their names in lower case. `columns` names those of a plain NPY array."""
    content = content.removeprefix(codecs.BOM_UTF8)  # An editor may put it before a file of text.
    readers: dict[str, Callable[[], Fields]] = {
        "PCD": lambda: _pcd(content),
        "PLY": lambda: _ply(content),
        "NPY": lambda: _npy(content, columns),
        "Feather": lambda: _feather(content),
    }
    try:
        return {name.lower(): values for name, values in readers[kind]().items()}
    # The readers have no error of their own for a damaged file.
    except (ValueError, LookupError, TypeError, RuntimeError, EOFError, MemoryError, struct.error) as error:
        reason = " ".join(str(error).splitlines()[:3])[:200]
        raise UserError(f"it is damaged, cut off, or of a kind that is not supported ({reason})") from None


def lidar_fields(fields: Fields) -> Fields:
    """Choose a LiDAR's fields, which are x, y, z and any intensity."""
    require({*"xyz"} <= set(fields), f"it needs the fields x, y and z, but has {', '.join(fields)}")
    chosen = {axis: fields[axis] for axis in "xyz"}
    if name := next((name for name in INTENSITY if name in fields), None):
        chosen["intensity"] = fields[name]
    for name, values in chosen.items():
        require(values.ndim == 1 and values.dtype.kind in "fiu", f"its {name} must be one number a point")
    return chosen


def _pcd(content: bytes) -> Fields:
    from pypcd4 import PointCloud  # Like trimesh, it takes too long to import for runs that never need it.

    # The reader is stricter than the format: it needs positive counts, and single spaces between numbers.
    header, start, body = re.split(rb"(?m)^(DATA +\w+)[ \r]*\n", content, maxsplit=1)
    header = _with_positive_counts(header)
    if start.endswith(b"ascii"):
        body = b"\n".join(b" ".join(line.split()) for line in body.splitlines())
        require(body or re.search(rb"(?m)^POINTS +0\s", header), "it ends after its header")
    cloud = PointCloud.from_fileobj(io.BytesIO(header + start + b"\n" + body))  # type: ignore[arg-type]
    return _counted(_named(cloud.pc_data), cloud.metadata.points)


def _with_positive_counts(header: bytes) -> bytes:
    """Rewrite a PCD header so that it has the line COUNT, and no field that takes no bytes."""
    rows = [line.split() for line in header.splitlines() if not line.lstrip().startswith(b"#")]
    lines = {row[0].upper(): row[1:] for row in rows if row}
    counts = list(map(int, lines.setdefault(b"COUNT", [b"1"] * len(lines[b"SIZE"]))))
    require(
        sum(map(abs, counts)) <= _MAX_PCD_NUMBERS,
        f"its COUNT gives a point over {_MAX_PCD_NUMBERS} numbers, so its header is damaged",
    )
    for key in (b"FIELDS", b"SIZE", b"TYPE", b"COUNT"):
        lines[key] = [word for word, count in zip(lines[key], counts, strict=True) if count]
    return b"".join(b" ".join([key, *words]) + b"\n" for key, words in lines.items())


def _ply(content: bytes) -> Fields:
    from trimesh.exchange.ply import load_ply

    # The reader fails on some empty elements, such as the faces that PCL declares for every cloud.
    header, end, body = content.partition(b"end_header")
    content = re.sub(rb"(?m)^element +(?!vertex\s)\w+ +0\s*\n(property.*\n)*", b"", header) + end + body
    # With these options it opens no texture that the file names. Only the raw elements have the intensity.
    loaded = load_ply(io.BytesIO(content), fix_texture=False, skip_materials=True)
    vertices = loaded["metadata"]["_ply_raw"]["vertex"]
    if not vertices["length"]:
        return dict.fromkeys(vertices["properties"], np.empty(0))
    fields = {name: vertices["data"][name].ravel() for name in vertices["properties"]}
    return _counted(fields, vertices["length"])


def _npy(content: bytes, columns: Sequence[str]) -> Fields:
    with _PARSING:
        array = np.load(io.BytesIO(content), allow_pickle=False)
    if array.dtype.names:
        return _named(array)
    require(
        array.ndim in (2, 3) and 3 <= array.shape[-1] <= MAX_COLUMNS,
        f"its shape is {array.shape}, but it must have one row of x, y, z and so on for each point",
    )
    return dict(zip(columns, array.reshape(-1, array.shape[-1]).T, strict=False))


def _feather(content: bytes) -> Fields:
    require(find_spec("pyarrow"), "Feather files need pyarrow: pip install 'flashbev-det[argoverse2]'")
    from pyarrow import ArrowException, ipc

    try:  # A data worker that was forked must not wait for its parent's threads.
        table = ipc.open_file(content, options=ipc.IpcReadOptions(use_threads=False)).read_all()
    except (ArrowException, OSError) as error:
        raise ValueError(error) from error
    return {name: table[name].to_numpy() for name in table.column_names}


def _named(records: np.ndarray) -> Fields:
    return {name: records.ravel()[name] for name in records.dtype.names or ()}


def _counted(fields: Fields, stated: int) -> Fields:
    """Refuse a file that was cut off, which both libraries' readers sometimes accept."""
    found = min(map(len, fields.values()))
    require(found == stated, f"it has {found} points, but its header states {stated}")
    return fields
