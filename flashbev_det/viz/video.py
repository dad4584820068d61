"""Pictures are joined into a video. Only one of them is in memory at a time, however many there are."""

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
from flashbev_det.viz.marks import MARK

USUAL_RATE = 2.0  # Frames a second, as of nuScenes' keyframes.
_RATES = (1, 50)  # The slowest and the fastest. Players show a faster GIF slowly.


def frame_rate(scenes: np.ndarray, seconds: np.ndarray) -> float:
    """Return the frames a second at which samples of these scenes and times (S,) play in real time."""
    intervals = np.diff(seconds)
    intervals = intervals[(scenes[1:] == scenes[:-1]) & (intervals > 0)]
    return float(np.clip(1 / np.median(intervals), *_RATES).round(1)) if len(intervals) else USUAL_RATE


def write_video(path: Path, pictures: Sequence[Path], rate: float = USUAL_RATE) -> None:
    """Write the `pictures` as a .gif or an .mp4, each at the size of the first."""
    with Image.open(pictures[0]) as first:
        size = first.size
    with replacing(path) as partial:
        if path.suffix == ".gif":
            _write_gif(partial, _read(pictures, size), rate)
        else:
            _write_mp4(partial, _read(pictures, size), size, rate)


def _read(pictures: Sequence[Path], size: tuple[int, int]) -> Iterator[Image.Image]:
    for file in tqdm(pictures, "Encoding", unit="frame", disable=None):
        with Image.open(file) as picture:
            yield picture.convert("RGB").resize(size)


def _with_palette(frame: Image.Image) -> Image.Image:
    """The median cut keeps up to 256 colours exactly. With more it is slow, and loses the rare ones."""
    return frame.quantize(method=Image.Quantize.MEDIANCUT if frame.getcolors() else Image.Quantize.FASTOCTREE)


def _write_gif(path: Path, frames: Iterable[Image.Image], rate: float) -> None:
    """Write the frames one by one, since Pillow's `save_all` would hold them all until the end."""
    with path.open("wb") as file:
        for number, frame in enumerate(map(_with_palette, frames)):
            if number == 0:
                file.writelines(GifImagePlugin.getheader(frame, info={"loop": 0, "comment": MARK})[0])
            blocks = GifImagePlugin.getdata(frame, duration=round(1000 / rate), include_color_table=True)
            file.writelines(blocks)
            blocks.clear()  # Pillow keeps this list in a class, which only the garbage collector frees.
        file.write(b";")  # The format's trailer.


def _write_mp4(path: Path, frames: Iterable[Image.Image], size: tuple[int, int], rate: float) -> None:
    """Encode into a temporary file, since OpenCV reports no failed write and cannot take every path.

    The codec is VP9, which is the only one in OpenCV's wheels that browsers play.
    """
    with tempfile.NamedTemporaryFile(suffix=".mp4") as encoded:
        writer = cv2.VideoWriter(encoded.name, cv2.VideoWriter.fourcc(*"vp09"), rate, size)
        if not writer.isOpened():
            raise OSError("OpenCV cannot encode it; video=gif needs no codec")
        for frame in frames:
            writer.write(np.asarray(frame)[..., ::-1].copy())
        writer.release()
        if not _is_whole(Path(encoded.name)):
            raise OSError(
                f"it was cut off in {tempfile.gettempdir()}, by a full disk or a limit on a file's size"
            )
        shutil.copyfile(encoded.name, path)
    with path.open("ab") as file:  # Players skip a box of the type "free".
        file.write((8 + len(MARK)).to_bytes(4, "big") + b"free" + MARK.encode())


def _is_whole(path: Path) -> bool:
    """Say whether an MP4 file ends with its index, the box moov, which starts with its length."""
    if not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        index = content.rfind(b"moov") - 4
        return index >= 0 and index + int.from_bytes(content[index : index + 4], "big") == len(content)
