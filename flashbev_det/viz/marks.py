"""Our pictures, videos and Rerun files carry a mark, by which a later run tells them from a user's."""

from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from flashbev_det.core.files import replacing

MARK = "flashbev-det"
_MARKED = 1024  # The bytes that hold it. In a GIF it comes after 768 bytes of colours.


def write_picture(path: Path, picture: Image.Image) -> None:
    """Write a PNG file with the mark."""
    mark = PngInfo()
    mark.add_text("Software", MARK)
    with replacing(path) as partial:
        picture.save(partial, compress_level=3, pnginfo=mark)


def has_our_mark(path: Path) -> bool:
    """Say whether we wrote the file. The mark ends an MP4 file, and follows any other's header."""
    with path.open("rb") as file:
        if path.suffix == ".mp4":
            file.seek(max(path.stat().st_size - _MARKED, 0))
        return MARK.encode() in file.read(_MARKED)
