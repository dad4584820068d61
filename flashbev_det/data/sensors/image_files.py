"""A camera's files are opened here, without the torch that `camera` needs to resize their pixels."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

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
