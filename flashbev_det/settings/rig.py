"""Where an export finds its rig's calibration and points in a dataset, and the room that it gives points."""

from dataclasses import dataclass

from flashbev_det.settings.data import StoredSamples, as_in_training
from flashbev_det.settings.schema import key

MOST_POINTS = 2**24


@dataclass(kw_only=True)
class RigSample:
    """Any of these keys names a dataset."""

    root: str | None = key("A dataset of the rig to export for; by default as in training.", None)
    version: str | None = key("That dataset's folder of tables; by default as in training.", None)
    sample: str | None = key("The one sample to use; by default the first gives the calibration.", None)
    scene: str | None = key("The one scene to use, in place of a sample.", None)
    cameras: list[str] | None = key("The fixed rig's cameras, in order; by default as in training.", None)
    radars: list[str] | None = as_in_training("radars")
    scan_columns: list[str] | None = as_in_training("scan_columns")
    scan_dtype: str | None = as_in_training("scan_dtype")
    sweeps: int | None = as_in_training("sweeps")
    radar_sweeps: int | None = as_in_training("radar_sweeps")

    def __post_init__(self) -> None:
        self.as_samples()  # It checks the keys against each other.

    def as_samples(self) -> StoredSamples:
        return StoredSamples(**vars(self))


@dataclass(kw_only=True)
class Room:
    margin: float = key(
        "The spare room for points, voxels and sites, as a share of the most that were measured.",
        0.5,
        limits=(0, 20),
    )
    samples: int = key("How many of a dataset's samples are measured, at the most.", 50, limits=(1, 100_000))
    lidar_points: int | None = key(
        "The rows of the input lidar; by default as measured.", None, limits=(1, MOST_POINTS)
    )
    radar_points: int | None = key(
        "The rows of the input radar; by default as measured.", None, limits=(1, MOST_POINTS)
    )
