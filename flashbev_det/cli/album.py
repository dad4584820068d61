"""What `predict` and `show` share: which samples to take, and their pictures as files."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from flashbev_det.data.root import Index
from flashbev_det.data.splits import Split
from flashbev_det.errors import require
from flashbev_det.viz.picture import draw_scene, write_film
from flashbev_det.viz.scene import Scene


@dataclass
class Choice:
    sample: str | None
    scene: str | None

    def __post_init__(self) -> None:
        require(None in (self.sample, self.scene), "give data.sample= or data.scene=, not both")

    def scenes(self, index: Index, split: str | list[str] | None) -> str | list[str] | None:
        """The split to open."""
        if self.sample is not None:
            found = index.keyframes.scene[index.keyframes.token == self.sample].tolist()
            require(found, f"data.sample: {index.root / index.version} has no sample {self.sample}")
            return found
        require(
            self.scene is None or self.scene in index.keyframes.scene,
            f"data.scene: {index.root / index.version} has no scene {self.scene}",
        )
        return split if self.scene is None else [self.scene]

    def samples(self, split: Split) -> list[int]:
        """By default the first."""
        if self.sample is not None:
            return np.flatnonzero(split.keyframes.token == self.sample).tolist()
        return list(range(1 if self.scene is None else len(split.keyframes)))


@dataclass
class Album:
    folder: Path
    video: str | None
    files: list[Path] = field(default_factory=list)

    def __post_init__(self) -> None:
        require(self.video in (None, "gif", "mp4"), f"video must be gif, mp4 or null, not {self.video}")

    def add(self, scene: Scene) -> str:
        self.files.append(self.folder / f"{len(self.files):03d}.png")
        draw_scene(scene).save(self.files[-1], compress_level=3)
        return self.files[-1].name

    def finish(self) -> None:
        if self.video and len(self.files) > 1:
            write_film(self.folder / f"scene.{self.video}", self.files)
