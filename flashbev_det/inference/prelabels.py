"""A source's predictions become labels for people to correct, in one of the exporters' formats."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from flashbev_det.core.classes import Classes
from flashbev_det.core.errors import require
from flashbev_det.core.files import writing
from flashbev_det.core.geometry.boxes import Cuboids, WorldBoxes
from flashbev_det.core.result import Box
from flashbev_det.data.exporters.kitti import write_kitti
from flashbev_det.data.exporters.shared import LabelledSamples
from flashbev_det.data.exporters.sheet import write_sheet
from flashbev_det.data.exporters.sustechpoints import write_sustechpoints
from flashbev_det.data.importers.recordings import LabelledBoxes
from flashbev_det.data.tables.origin import MOTION
from flashbev_det.data.tables.splits import Split
from flashbev_det.evaluation.submission import to_world
from flashbev_det.evaluation.tracking.refining import refine_scenes
from flashbev_det.settings.verbs import MAX_GAP

log = logging.getLogger(__name__)

_WEAKEST = 0.25  # The share of the least score, under which a box is not even kept to support a track.


@dataclass(frozen=True)
class LabelFormat:
    name: str  # Of its file or folder in `output_dir`.
    write: Callable[[Path, LabelledSamples], None]
    needs_scans: bool = False

    def refuse_to_replace(self, output_dir: Path) -> None:
        """Labels are never an earlier run's to replace, since a person may have corrected them."""
        path = output_dir / self.name
        require(
            not os.path.lexists(path),
            f"{path} exists already, and may hold corrected labels: choose another output_dir, or delete it",
        )


LABEL_FORMATS = {
    "csv": LabelFormat("boxes.csv", write_sheet),
    "kitti": LabelFormat("kitti", write_kitti),
    "sustechpoints": LabelFormat("sustechpoints", write_sustechpoints, needs_scans=True),
}


class PreLabels:
    """This gathers the frames' boxes, and writes them once each object's future is known.

    Args:
        samples: The frames' positions in `split`, in the order in which `add` gets them.
        least_score: Of a track, or of a single box if the frames cannot be tracked.
    """

    def __init__(
        self, form: LabelFormat, split: Split, samples: list[int], classes: Classes, least_score: float
    ) -> None:
        require(
            split.has_scan[samples].any() or not form.needs_scans,
            f"labels={form.name} needs a LiDAR's scans, in which that tool shows the boxes: use labels=csv",
        )
        self._form = form
        self._split = split
        self._samples = samples
        self._frames = split.keyframes[np.array(samples)]
        self._classes = classes
        self._least_score = least_score
        self._found: list[WorldBoxes] = []

    def add(self, boxes: list[Box]) -> None:
        """Take the next frame's boxes, which are in its ego frame."""
        boxes = [box for box in boxes if box.score >= _WEAKEST * self._least_score]
        self._found.append(
            to_world(
                np.full(len(boxes), len(self._found)),
                np.array([[*box.centre, *box.size, box.yaw, *box.velocity] for box in boxes]).reshape(-1, 9),
                np.array([box.score for box in boxes]),
                np.array([self._classes.names.index(box.name) for box in boxes], int),
                self._frames.global_from_ego,
                self._classes,
            )
        )

    def write(self, folder: Path) -> int:
        """Write the labels into `folder`, and return their number."""
        boxes, tracks = self._chosen(WorldBoxes.joined(self._found))
        in_ego_frame = boxes.cuboids.moved(np.linalg.inv(self._frames.global_from_ego)[boxes.sample])
        no_text = np.full(len(boxes), "")
        labels = LabelledBoxes(
            frame=self._frames.token[boxes.sample],
            origin=no_text,
            category=np.array(self._classes.names)[boxes.label],
            cuboids=Cuboids.from_flat(in_ego_frame.flat()),
            track=no_text if tracks is None else tracks.astype(str),
            visibility=no_text,
        )
        with writing(folder / self._form.name):
            self._form.write(folder / self._form.name, LabelledSamples(self._split, self._samples, labels))
        return len(labels)

    def _chosen(self, boxes: WorldBoxes) -> tuple[WorldBoxes, np.ndarray | None]:
        """Return the boxes that become labels, and their tracks (M,) if the frames are a log."""
        scenes = self._frames.scene
        is_log = (scenes[1:] == scenes[:-1]).any()
        if is_log and self._split.has_motion:
            tracks = refine_scenes(boxes, scenes, self._frames.timestamp, MAX_GAP, self._least_score)
            return tracks.boxes, tracks.identities
        if is_log:
            log.info("Each frame is labelled by itself, because refining whole tracks needs %s.", MOTION)
        return boxes[boxes.score >= self._least_score], None
