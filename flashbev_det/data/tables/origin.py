"""Before it is opened, a dataset tells its versions, its origin, and its own values for `data`."""

import hashlib
from pathlib import Path

import msgspec

from flashbev_det.core.errors import UserError, require
from flashbev_det.core.files import read_json
from flashbev_det.settings.data import SensorSource
from flashbev_det.settings.schema import parse

DEFAULTS = "flashbev.json"  # In the folder of tables.
UNLABELLED = "unlabelled"  # The split of an import without labels.
MOTION = (
    "timestamps in frames.csv, and either poses there or `stationary: true` in rig.yaml "
    "(in a bag, poses or bag.poses=stationary)"
)

# Each official version's training and validation split, in the order that they are looked for.
VERSIONS = {
    "v1.0-trainval": ("train", "val"),
    "v1.0-mini": ("mini_train", "mini_val"),
    "v1.0-test": ("train", "test"),
}


class Defaults(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """This is the content of `DEFAULTS`."""

    classes: object = None  # As in `data.classes`.
    scan_columns: list[str] | None = None
    scan_dtype: str | None = None
    lidars: list[str] | None = None  # The channels whose scans form a cloud; by default all.
    has_motion: bool = True  # False if the tables' times or poses only fill the place of unknown ones.
    stationary: bool = False  # Whether the rig is known to stand still, so that equal poses are no mistake.


class _Log(msgspec.Struct):
    token: str
    logfile: str
    vehicle: str


def token(*key: object) -> str:
    """Derive a record's token from what the record stands for."""
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def is_imported(root: str | Path, version: str | None = None) -> bool:
    """Tell whether `flashbev import` wrote this dataset. A folder that is no dataset was not.

    Anyone may write a `DEFAULTS` file, but only the importer derives a log's token from its name alone.
    """
    try:
        folder = Path(root).expanduser()
        tables = folder / choose_version(folder, version, None)
        logs = read_json(tables / "log.json", list[_Log])
    except (UserError, OSError, RuntimeError, msgspec.ValidationError):
        return False
    return any(not log.vehicle and log.token == token("log", log.logfile) for log in logs)


def choose_version(folder: Path, version: str | None, preferred: str | None) -> str:
    """Name the folder of tables: `version`, or else `preferred` if it is there, or else the first that is."""
    require(folder.is_dir(), f"data.root: {folder} is not a folder")
    others = sorted(table.parent.name for table in folder.glob("*/sample_data.json"))
    found = list(dict.fromkeys([*(name for name in VERSIONS if (folder / name).is_dir()), *others]))
    hint = f"; try {folder.parent}" if (folder / "sample_data.json").exists() else ""
    require(
        found,
        f"data.root: {folder} is not a nuScenes root, with tables in a folder such as v1.0-mini{hint}",
    )
    require(version in (None, *found), f"data.version: {folder} holds {', '.join(found)}, but not {version}")
    return version or (preferred if preferred in found else found[0])


def read_stated(tables: Path) -> Defaults:
    """Read a dataset's `DEFAULTS`, which may be absent."""
    path = tables / DEFAULTS
    try:
        return read_json(path, Defaults) if path.is_file() else Defaults()
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is malformed: {error}".replace("`", "'")) from error


def read_defaults(tables: Path) -> SensorSource:
    """Give the dataset's values for `data`. Every key that it does not state is None."""
    stated = read_stated(tables)
    try:
        keys = {key: getattr(stated, key) for key in ("classes", "scan_columns", "scan_dtype")}
        return parse(SensorSource, keys, "data.")
    except UserError as error:
        raise UserError(f"{tables / DEFAULTS}: {error}") from None
