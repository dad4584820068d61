"""The settings of `flashbev analyze`."""

from dataclasses import dataclass

from flashbev_det.settings.data import Source
from flashbev_det.settings.schema import key


@dataclass(kw_only=True)
class Analyze:
    results: str = key("A submission file in the official format.")
    data: Source
