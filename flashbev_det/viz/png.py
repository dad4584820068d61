"""Our PNG files carry a mark, by which a later run tells them from a user's images of the same names."""

from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from flashbev_det.core.files import replacing

_SOFTWARE = "flashbev-det"


def write_picture(path: Path, picture: Image.Image) -> None:
    """Write a PNG file with the mark."""
    mark = PngInfo()
    mark.add_text("Software", _SOFTWARE)
    with replacing(path) as partial:
        picture.save(partial, compress_level=3, pnginfo=mark)


def has_our_mark(path: Path) -> bool:
    """Say whether `write_picture` wrote the file. The mark follows the header."""
    with path.open("rb") as file:
        return f"tEXtSoftware\0{_SOFTWARE}".encode() in file.read(256)
