"""The settings of `flashbev analyze`."""

from dataclasses import dataclass

from flashbev_det.settings.data import Source
from flashbev_det.settings.schema import key
from flashbev_det.settings.scoring import ScoringRules


@dataclass(kw_only=True)
class Analyze:
    results: str = key("A submission file in the official format.")
    against: str | None = key("Another submission file, such as a baseline's, to compare with.", None)
    worst: int = key("How many of the worst samples to draw.", 6, limits=(0, 50))
    data: Source
    scoring: ScoringRules
