"""Sensors are made to fail: at random in training, or by name in an evaluation."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from flashbev_det.core.batch import Frame
from flashbev_det.core.errors import require
from flashbev_det.data.tables.root import Index
from flashbev_det.settings.data import Augmentation


@dataclass(frozen=True)
class Failure:
    """A failure is what one training sample loses, in its own frame and in its past ones."""

    sensors: tuple[str, ...] = ()  # Fields of `Frame`.
    view: float | None = None  # From 0 to 1: the place of one more lost image among the cameras'.

    @staticmethod
    def drawn(ranges: Augmentation, sensors: Sequence[str], rng: np.random.Generator) -> "Failure":
        """Draw a failure. A chance of zero draws nothing, and so leaves a seed's other draws as they are."""

        def happens(chance: float) -> bool:
            return chance > 0 and rng.random() < chance

        lost = tuple(sensor for sensor in sensors if happens(ranges.dropout(sensor)))
        view = rng.random() if happens(ranges.drop_one_camera) else None
        return Failure(lost if len(lost) < len(sensors) else (), view)

    def applied(self, frame: Frame) -> Frame:
        """Apply the failure to a frame without a batch axis.

        A lost camera keeps its image and gets a matrix of zeros, which sees no voxel. A blank image would
        spoil the statistics of the encoder's norms.
        """
        points = {sensor: getattr(frame, sensor)[:0] for sensor in self.sensors if sensor != "cameras"}
        frame = frame._replace(**points)
        if frame.cameras is None or not ("cameras" in self.sensors or self.view is not None):
            return frame
        projections = frame.cameras.image_from_grid.clone()
        if "cameras" in self.sensors:
            projections[:] = 0
        elif self.view is not None and len(projections) > 1:
            projections[int(self.view * len(projections))] = 0
        return frame._replace(cameras=frame.cameras._replace(image_from_grid=projections))


def leave_out(
    index: Index, names: Sequence[str], sensors: Collection[str], frame: str
) -> tuple[Index, tuple[str, ...]]:
    """Take the cameras and radars among `names` out of the index, and list the `sensors` that are gone."""
    cameras = index.cameras if "cameras" in sensors else ()
    radars = index.radars.channels.tolist() if "radar" in sensors else []
    known = [*sensors, *cameras, *radars]
    unknown = [name for name in names if name not in known]
    require(not unknown, f"without: the model reads {', '.join(known)}, and not {', '.join(unknown)}")

    gone = set(names)
    for sensor, channels in (("cameras", cameras), ("radar", radars)):
        if channels and gone >= set(channels):
            gone.add(sensor)
    require(set(sensors) - gone, "without: the model needs at least one sensor")
    if "cameras" not in gone and gone & set(cameras):
        require(
            frame != "camera" or cameras[0] not in gone,
            f"without: this model's grid follows {cameras[0]}, so that camera cannot be left out alone",
        )
        kept = [number for number, name in enumerate(cameras) if name not in gone]
        names = tuple(cameras[number] for number in kept)
        index = replace(index, cameras=names, keyframes=index.keyframes.with_cameras(kept))
    if gone & set(radars):
        chosen = tuple(name for name in radars if name not in gone)
        index = replace(index, radar_source=replace(index.radar_source, chosen=chosen))
    return index, tuple(sensor for sensor in Frame._fields if sensor in gone)
