"""The rules that detections are scored by: nuScenes' `detection_cvpr_2019`, or a user's changes to it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from flashbev_det.errors import require
from flashbev_det.settings.scoring import ScoringRules

_OTHER_RANGE = 50  # Metres, for a class that nuScenes lacks.


@dataclass(frozen=True)
class Protocol:
    """The fields have the names that they have under `cfg` in the devkit's summary."""

    class_range: dict[str, float]  # The scored classes, each with the distance that its boxes must be under.
    dist_fcn: str = "center_distance"
    dist_ths: tuple[float, ...] = (0.5, 1.0, 2.0, 4.0)  # AP is the mean over these matching distances.
    dist_th_tp: float = 2.0  # The one whose matches the errors are measured on.
    min_recall: float = 0.1
    min_precision: float = 0.1
    max_boxes_per_sample: int = 500
    mean_ap_weight: int = 5  # In NDS, where each error has the weight 1.


PROTOCOL = Protocol(
    dict.fromkeys(("car", "truck", "bus", "trailer", "construction_vehicle"), 50)
    | dict.fromkeys(("pedestrian", "motorcycle", "bicycle"), 40)
    | dict.fromkeys(("traffic_cone", "barrier"), 30)
)


def protocol_for(names: Sequence[str], rules: ScoringRules | None = None) -> Protocol:
    """The protocol for the classes `names`. A class whose range is set to 0 is left out."""
    rules = rules or ScoringRules()
    ranges = {name: reach for name, reach in PROTOCOL.class_range.items() if name in names}
    ranges |= {name: _OTHER_RANGE for name in names if name not in ranges}
    if isinstance(rules.max_distance, dict):
        unknown = ", ".join(name for name in rules.max_distance if name not in names)
        require(not unknown, f"scoring.max_distance names {unknown}, but the classes are {', '.join(names)}")
        ranges = {name: reach for name, reach in (ranges | rules.max_distance).items() if reach}
        require(ranges, "scoring.max_distance is 0 for every class, which leaves nothing to score")
    elif rules.max_distance is not None:
        ranges = dict.fromkeys(ranges, rules.max_distance)
    distances = tuple(sorted(map(float, rules.match_distances or PROTOCOL.dist_ths)))
    for_errors = min(reversed(distances), key=lambda distance: abs(distance - PROTOCOL.dist_th_tp))
    return replace(PROTOCOL, class_range=ranges, dist_ths=distances, dist_th_tp=for_errors)


def departures(protocol: Protocol, names: Sequence[str]) -> list[str]:
    """A note on how `protocol` differs from the official one for the classes `names`, if it does."""
    usual, ranges, changes = protocol_for(names).class_range, protocol.class_range, []
    moved = [f"{reach:g} m for {name}" for name, reach in ranges.items() if reach != usual[name]]
    if moved and len(set(ranges.values())) == 1:
        moved = [f"{max(ranges.values()):g} m"]
    if moved:
        changes.append(f"boxes count within {', '.join(moved)}")
    if left_out := [name for name in usual if name not in ranges]:
        changes.append(f"the means leave out {', '.join(left_out)}")
    if protocol.dist_ths != PROTOCOL.dist_ths:
        listed = ", ".join(f"{distance:g}" for distance in protocol.dist_ths)
        changes.append(f"boxes match within {listed} m, and for the errors within {protocol.dist_th_tp:g} m")
    return [f"The protocol is not the official one: {'; '.join(changes)}."] if changes else []
