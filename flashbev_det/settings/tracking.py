"""The settings of `flashbev track`."""

from dataclasses import dataclass

from flashbev_det.settings.data import LabelSource
from flashbev_det.settings.schema import key

MAX_GAP = 3.25  # Seconds. At 2 Hz, that bridges five missed frames.


@dataclass(kw_only=True)
class Track:
    results: str = key("A detection submission file in the official format.")
    max_gap: float = key(
        "The most seconds between two successive boxes of a track.", MAX_GAP, limits=(0.001, 60)
    )
    data: LabelSource
