"""A whole scene as one picture, and pictures as a film."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from flashbev_det.outputs import replacing
from flashbev_det.viz.above import draw_above
from flashbev_det.viz.cameras import draw_cameras
from flashbev_det.viz.scene import Scene
from flashbev_det.viz.style import BACKGROUND, LABEL, TEXT, blank, class_colour, draw_caption

_WIDTH, _GAP = 1440, 4
_FRAMES_PER_SECOND = 2  # That of nuScenes' keyframes.


def draw_scene(scene: Scene) -> Image.Image:
    """A title, the cameras, the views from above, and a key to the colours."""
    title, key = blank(_WIDTH, 28, BACKGROUND), blank(_WIDTH, 24 * (1 + len(scene.classes) // 11), BACKGROUND)
    draw_caption(title, [(scene.title, TEXT)], size=15)
    compared = [("labels are white", LABEL)] if scene.predicted and scene.labelled else []
    if scene.predicted or scene.labelled:
        draw_caption(key, [*((name, class_colour(n)) for n, name in enumerate(scene.classes)), *compared])

    count = bool(scene.predicted or scene.labelled) + len(scene.predicted_masks) + bool(scene.heat)
    columns = min(max(count, 1), 4)
    side = _WIDTH // max(columns, 2)
    above = blank(_WIDTH, -(-count // columns) * side + _GAP, BACKGROUND)
    for number, panel in enumerate(draw_above(scene, side - _GAP)):
        top = _GAP + number // columns * side
        left = (_WIDTH - columns * side + _GAP) // 2 + number % columns * side
        above[top : top + len(panel), left : left + len(panel)] = panel
    cameras = [draw_cameras(scene, _WIDTH)] if scene.views else []
    return Image.fromarray(np.concatenate([title, *cameras, above, key]))


def write_film(path: Path, pictures: Sequence[Path]) -> None:
    """A .gif or .mp4 of the `pictures`, read one at a time."""
    size = Image.open(pictures[0]).size
    frames = (Image.open(file).convert("RGB").resize(size) for file in pictures)
    with replacing(path) as partial:
        if path.suffix == ".gif":
            duration = 1000 // _FRAMES_PER_SECOND
            next(frames).save(partial, save_all=True, append_images=frames, duration=duration, loop=0)
        else:
            _write_mp4(partial, frames, size)


def _write_mp4(path: Path, frames: Iterable[Image.Image], size: tuple[int, int]) -> None:
    """OpenCV reports no failed write and cannot take every path, so it encodes into a temporary file."""
    with tempfile.NamedTemporaryFile(suffix=".mp4") as film:
        writer = cv2.VideoWriter(film.name, cv2.VideoWriter.fourcc(*"mp4v"), _FRAMES_PER_SECOND, size)
        if not writer.isOpened():
            raise OSError("OpenCV cannot encode it; video=gif needs no codec")
        for frame in frames:
            writer.write(np.asarray(frame)[..., ::-1].copy())
        writer.release()
        content = Path(film.name).read_bytes()
    # An MP4 file is a row of boxes that each start with their length. The index, moov, is written last.
    index = content.rfind(b"moov") - 4
    if index < 0 or index + int.from_bytes(content[index : index + 4], "big") != len(content):
        raise OSError(
            f"it was cut off in {tempfile.gettempdir()}, by a full disk or a limit on a file's size"
        )
    path.write_bytes(content)
