"""Finds a source's files. In a sensor's folder, each is named after its frame."""

import os
import re
from pathlib import Path

from PIL import ExifTags, Image

from flashbev_det.errors import UserError, require

IMAGES = (".jpg", ".jpeg", ".png")
SCANS = (".pcd.bin", ".pcd", ".ply", ".npy", ".bin")


def entry_of(folder: Path, *names: str) -> Path | None:
    """Find the entry that has one of these names in any case, since Windows and macOS tell none apart."""
    wanted = [name.lower() for name in names]
    found = sorted(path for path in folder.glob("*") if path.name.lower() in wanted)
    require(len(found) < 2, f"{folder} has {' and '.join(path.name for path in found)}; keep one")
    return found[0] if found else None


def files_by_frame(folder: Path, endings: tuple[str, ...]) -> dict[str, Path]:
    """Empty if there is no such folder. Hidden files, such as a Mac's `._1.jpg`, are skipped."""
    found: dict[str, Path] = {}
    for name in sorted(os.listdir(folder)) if folder.is_dir() else ():  # noqa: PTH208
        ending = next((each for each in endings if name.lower().endswith(each)), None)
        if ending and not name.startswith("."):
            frame, path = name[: -len(ending)], folder / name
            require(frame not in found, f"{found.get(frame)} and {name} are of the same frame; keep one")
            require(
                not re.search(r"[\\\ud800-\udfff]", name),
                f"{path} has a backslash in its name, or bytes that are no UTF-8: rename it",
            )
            found[frame] = path
    return found


def image_size(path: Path) -> tuple[int, int]:
    """Its width and height, from the header. A link cannot mend an image that datasets would misread."""
    try:
        with Image.open(path, formats=["JPEG", "PNG"]) as image:
            size, mode = image.size, image.mode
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
