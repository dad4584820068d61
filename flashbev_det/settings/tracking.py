"""The settings of `flashbev track`."""

from dataclasses import dataclass

from flashbev_det.settings.data import LabelSource
from flashbev_det.settings.schema import key


@dataclass(kw_only=True)
class Track:
    results: str = key("A detection submission file in the official format.")
    data: LabelSource
