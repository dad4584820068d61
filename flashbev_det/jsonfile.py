"""JSON files of a gigabyte, read straight into typed records."""

import json
import re
from pathlib import Path
from typing import Any

import msgspec

from flashbev_det.errors import UserError


def read_json(path: Path, schema: Any) -> Any:
    """Raises `msgspec.ValidationError` if the content is not a `schema`. NaN and infinities come as None."""
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
        del content
        try:
            return msgspec.json.decode(text, type=schema, strict=False)
        except msgspec.DecodeError:  # Python writes these, though JSON has none. Looking takes seconds.
            for constant in ("NaN", "-Infinity", "Infinity"):
                text = re.sub(constant + r"(?=\s*[,\]}])", "null", text)
            return msgspec.json.decode(text, type=schema, strict=False)
    except msgspec.ValidationError:
        raise
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not Unicode text ({error}); save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}); was it written to its end?") from error
