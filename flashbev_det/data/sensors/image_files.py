"""A camera's files are opened here, without the torch that `camera` needs to resize their pixels."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import ExifTags, Image

from flashbev_det.core.errors import UserError, require


@contextmanager
def open_image(path: Path, source: tuple[int, int]) -> Iterator[Image.Image]:
    """Open an image that must be of the size `source`, and name the file if the block fails to decode it."""
    try:
        with Image.open(path) as image:
            require(
                image.size == source,
                f"the image {path} is {image.width} x {image.height}, "
                f"but its calibration is for {source[0]} x {source[1]}",
            )
            yield image
    except (OSError, Image.DecompressionBombError) as error:
        raise UserError(
            f"the image {path} cannot be read ({error}); flashbev check lists such files"
        ) from error


def image_size(path: Path) -> tuple[int, int]:
    """Read an image's width and height from its header, and refuse one that a dataset would misread."""
    try:
        with Image.open(path, formats=["JPEG", "PNG"]) as image:
            size = image.size
            mode = image.mode
            # Without this condition, Pillow would decode every PNG file to look for late metadata.
            turn = image.getexif().get(ExifTags.Base.Orientation) if "exif" in image.info else None
    except Image.UnidentifiedImageError:
        raise UserError(f"{path} is neither a JPEG nor a PNG file") from None
    except (OSError, Image.DecompressionBombError) as error:
        raise UserError(f"the image {path} cannot be read: {error}") from error
    require(not mode.startswith("I"), f"the image {path} has 16 bits of grey: save it with 8")
    require(
        turn not in range(2, 9),
        f"the image {path} is turned by its EXIF orientation: save it as it was calibrated, without that tag",
    )
    return size
