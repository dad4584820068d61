"""Pictures as a film. Only one of them is in memory at a time, however long the film."""

import mmap
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import GifImagePlugin, Image
from tqdm import tqdm

from flashbev_det.core.files import replacing

USUAL_RATE = 2.0  # Frames a second, as of nuScenes' keyframes.


def write_film(path: Path, pictures: Sequence[Path], rate: float = USUAL_RATE) -> None:
    """A .gif or .mp4 of the `pictures`, each at the size of the first."""
    with Image.open(pictures[0]) as first:
        size = first.size
    with replacing(path) as partial:
        if path.suffix == ".gif":
            _write_gif(partial, _read(pictures, size), rate)
        else:
            _write_mp4(partial, _read(pictures, size), size, rate)


def _read(pictures: Sequence[Path], size: tuple[int, int]) -> Iterator[Image.Image]:
    for file in tqdm(pictures, "Filming", unit="frame", disable=None):
        with Image.open(file) as picture:
            yield picture.convert("RGB").resize(size)


def _write_gif(path: Path, frames: Iterable[Image.Image], rate: float) -> None:
    """Pillow's `save_all` would hold every frame until the end."""
    with path.open("wb") as file:
        for number, frame in enumerate(each.quantize() for each in frames):
            if number == 0:
                file.writelines(GifImagePlugin.getheader(frame, info={"loop": 0})[0])
            blocks = GifImagePlugin.getdata(frame, duration=round(1000 / rate), include_color_table=True)
            file.writelines(blocks)
            blocks.clear()  # Pillow keeps this list in a class, which only the garbage collector frees.
        file.write(b";")  # The format's trailer.


def _write_mp4(path: Path, frames: Iterable[Image.Image], size: tuple[int, int], rate: float) -> None:
    """OpenCV reports no failed write and cannot take every path, so it encodes into a temporary file.

    The codec is VP9, which is the only one in OpenCV's wheels that browsers play.
    """
    with tempfile.NamedTemporaryFile(suffix=".mp4") as film:
        writer = cv2.VideoWriter(film.name, cv2.VideoWriter.fourcc(*"vp09"), rate, size)
        if not writer.isOpened():
            raise OSError("OpenCV cannot encode it; video=gif needs no codec")
        for frame in frames:
            writer.write(np.asarray(frame)[..., ::-1].copy())
        writer.release()
        if not _is_whole(Path(film.name)):
            raise OSError(
                f"it was cut off in {tempfile.gettempdir()}, by a full disk or a limit on a file's size"
            )
        shutil.copyfile(film.name, path)


def _is_whole(path: Path) -> bool:
    """An MP4 file is a row of boxes that each start with their length. The index, moov, is written last."""
    if not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        index = content.rfind(b"moov") - 4
        return index >= 0 and index + int.from_bytes(content[index : index + 4], "big") == len(content)
