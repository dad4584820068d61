"""The `scoring` group sets the rules of the scores. On nuScenes its defaults are the official protocol."""

from dataclasses import dataclass, fields, replace
from typing import Any

from flashbev_det.core.errors import require
from flashbev_det.settings.schema import key

_FARTHEST = 10_000  # Metres.
_MOST_DISTANCES = 10


@dataclass(kw_only=True)
class ScoringRules:
    """A run stores these. None keeps a checkpoint's value, or else the official one."""

    max_distance: Any = key(
        "Metres within which boxes count, as one number or {class:metres}; by default 30 to 50.", None
    )
    match_distances: list[float] | None = key(
        "Metres within which a box matches a label; by default [0.5,1,2,4].", None, limits=(0.001, 20)
    )
    iou: Any = key(
        "The IoU for ap_bev and ap_3d, as one number or {class:IoU}; 0 for none. Imported data has 0.5.", None
    )

    def __post_init__(self) -> None:
        ranges = self.max_distance
        distances = self.match_distances
        if isinstance(ranges, dict):  # Hydra makes a number of a class called 7.
            self.max_distance = {str(name): metres for name, metres in ranges.items()}
        if isinstance(ranges, dict | list):
            is_valid = all(map(_is_range, ranges.values() if isinstance(ranges, dict) else ranges))
        else:
            is_valid = ranges is None or (_is_range(ranges) and ranges > 0)
        require(
            is_valid,
            f"scoring.max_distance must be a positive number of metres up to {_FARTHEST:,}, or one for each "
            f"class, in quotes, as in '{{car:30,bus:40}}', not {ranges}",
        )
        require(
            distances is None or 1 <= len(set(distances)) == len(distances) <= _MOST_DISTANCES,
            f"scoring.match_distances must list 1 to {_MOST_DISTANCES} distinct distances, not {distances}",
        )
        self._check_iou()

    def _check_iou(self) -> None:
        if self.iou is False:
            self.iou = 0
        if isinstance(self.iou, dict):
            self.iou = {str(name): least for name, least in self.iou.items()}
        if isinstance(self.iou, dict | list):
            listed = self.iou.values() if isinstance(self.iou, dict) else self.iou
            is_valid = all(_is_range(least) and 0 < least <= 1 for least in listed)
        else:
            is_valid = self.iou is None or (_is_range(self.iou) and self.iou <= 1)
        require(
            is_valid,
            "scoring.iou must be a number up to 1, such as 0.5, or one for each class, in quotes, as in "
            f"'{{car:0.7,bus:0.5}}', or 0 for no AP by overlap, not {self.iou}",
        )

    def given(self) -> dict[str, Any]:
        """Return the rules that are not None."""
        values = {each.name: getattr(self, each.name) for each in fields(ScoringRules)}
        return {name: value for name, value in values.items() if value is not None}

    def over(self, stored: "ScoringRules") -> "ScoringRules":
        """Return `stored`, with the rules that are given here in place of its own."""
        return replace(stored, **self.given())


@dataclass(kw_only=True)
class Scoring(ScoringRules):
    """The verbs that have a submission file can also hand it to the devkit."""

    official: bool = key("Whether to run the nuScenes devkit too, and print the largest difference.", False)


def _is_range(metres: object) -> bool:
    return isinstance(metres, int | float) and not isinstance(metres, bool) and 0 <= metres <= _FARTHEST
