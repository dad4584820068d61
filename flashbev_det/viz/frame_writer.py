"""`predict` and `show` choose their samples here, and write their pictures as numbered files."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from flashbev_det.core.errors import require
from flashbev_det.data.tables.root import Index
from flashbev_det.data.tables.splits import Split
from flashbev_det.settings.data import SampleChoice
from flashbev_det.viz.marks import write_picture
from flashbev_det.viz.picture import draw_scene
from flashbev_det.viz.scene import Scene
from flashbev_det.viz.video import USUAL_RATE, write_video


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
    """A frame writer draws scenes into numbered pictures, and at the end joins them into a video."""

    folder: Path
    video: str | None
    files: list[Path] = field(default_factory=list)
    digits: int = 3  # Of a picture's number, so that the files sort by it.
    rate: float = USUAL_RATE  # The video's frames a second.

    @staticmethod
    def for_count(folder: Path, video: str | None, count: int, rate: float = USUAL_RATE) -> "FrameWriter":
        """Return a writer whose numbers have enough digits for `count` pictures."""
        return FrameWriter(folder, video, digits=max(3, len(str(count - 1))), rate=rate)

    def stem(self, number: int) -> str:
        return f"{number:0{self.digits}d}"

    def add(self, scene: Scene) -> str:
        """Write the next picture, and return its file's name."""
        self.files.append(self.folder / f"{self.stem(len(self.files))}.png")
        write_picture(self.files[-1], draw_scene(scene))
        return self.files[-1].name

    def finish(self) -> None:
        """Write the video, if one is wanted and there are several pictures."""
        if self.video and len(self.files) > 1:
            write_video(self.folder / f"scene.{self.video}", self.files, self.rate)
