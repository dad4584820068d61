"""The text files that users write, such as rig files, tables and labels, are all decoded here."""

from pathlib import Path

import webencodings

from flashbev_det.core.errors import UserError, require


def read_text(path: Path) -> str:
    """Read UTF-8, or the UTF-16 that a byte order mark announces."""
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: it is not Unicode text; save it as UTF-8") from None
    require("\0" not in text, f"{path} has zero bytes, so it is damaged or no plain text; save it as UTF-8")
    return text
