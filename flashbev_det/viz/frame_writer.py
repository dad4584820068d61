"""`predict` and `show` choose their samples here, and write their pictures as numbered files."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from flashbev_det.core.errors import require
from flashbev_det.data.tables.root import Index
from flashbev_det.data.tables.splits import Split
from flashbev_det.settings.data import SampleChoice
from flashbev_det.viz.marks import write_picture
from flashbev_det.viz.picture import draw_scene
from flashbev_det.viz.scene import Scene
from flashbev_det.viz.video import USUAL_RATE, write_video

if TYPE_CHECKING:
    from flashbev_det.viz.viewer import ViewerFile

VIEWER_FILE = "scene.rrd"


def chosen_scenes(choice: SampleChoice, index: Index) -> str | list[str] | None:
    """Return the split to open, or the list of scenes."""
    tables = index.root / index.version
    if choice.sample is not None:
        found = index.keyframes.scene[index.keyframes.token == choice.sample].tolist()
        require(found, f"data.sample: {tables} has no sample {choice.sample}")
        return found
    if choice.scene is not None:
        require(choice.scene in index.keyframes.scene, f"data.scene: {tables} has no scene {choice.scene}")
    return choice.split if choice.scene is None else [choice.scene]


def chosen_samples(choice: SampleChoice, split: Split) -> list[int]:
    """Return the chosen samples' positions in `split`. Without a choice it is the first sample."""
    if choice.sample is not None:
        return np.flatnonzero(split.keyframes.token == choice.sample).tolist()
    return list(range(1 if choice.scene is None else len(split.keyframes)))


@dataclass
class FrameWriter:
    """A frame writer draws scenes into numbered pictures, and adds them to any file for the 3D viewer."""

    folder: Path
    digits: int  # Of a picture's number, so that the files sort by it.
    viewer: "ViewerFile | None" = None
    files: list[Path] = field(default_factory=list)

    def stem(self, number: int) -> str:
        return f"{number:0{self.digits}d}"

    def add(self, scene: Scene) -> str:
        """Write the next picture, and return its file's name."""
        self.add_to_viewer(scene)
        self.files.append(self.folder / f"{self.stem(len(self.files))}.png")
        write_picture(self.files[-1], draw_scene(scene))
        return self.files[-1].name

    def add_to_viewer(self, scene: Scene) -> None:
        if self.viewer:
            self.viewer.add(scene)


@contextmanager
def frame_writer(
    folder: Path, video: str | None, count: int, rate: float = USUAL_RATE, *, rerun: bool = False
) -> Iterator[FrameWriter]:
    """Give a writer for `count` frames. At the end, several pictures are joined into any wanted `video`."""
    writer = FrameWriter(folder, digits=max(3, len(str(count - 1))))
    with ExitStack() as stack:
        if rerun:
            from flashbev_det.viz.viewer import viewer_file

            writer.viewer = stack.enter_context(viewer_file(folder / VIEWER_FILE))
        yield writer
    if video and len(writer.files) > 1:
        write_video(folder / f"scene.{video}", writer.files, rate)


def require_viewer() -> None:
    """Refuse `rerun=true` without its extra, before any work is done."""
    require(find_spec("rerun"), "rerun=true needs Rerun's library: pip install 'flashbev-det[rerun]'")
