"""A dataset's own values for keys of `data`, so that nobody has to type them for every command."""

from pathlib import Path
from typing import Any

import msgspec

from flashbev_det.errors import UserError
from flashbev_det.jsonfile import read_json
from flashbev_det.settings.data import Source
from flashbev_det.settings.schema import parse

DEFAULTS = "flashbev.json"  # In the folder of tables.


class Defaults(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    classes: Any = None
    scan_columns: list[str] | None = None
    scan_dtype: str | None = None


def read_defaults(tables: Path) -> Source:
    """Every key that the dataset does not state is None."""
    path = tables / DEFAULTS
    stated = {}
    try:
        if path.is_file():
            stated = msgspec.structs.asdict(read_json(path, Defaults))
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is malformed: {error}".replace("`", "'")) from error
    try:
        return parse(Source, stated, "data.")
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
