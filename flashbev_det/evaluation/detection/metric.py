"""`DetectionMetric` offers the scorer of `flashbev score` to any PyTorch code, as a torchmetrics `Metric`."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed
from torchmetrics import Metric

from flashbev_det.core.classes import NUSCENES, Classes
from flashbev_det.core.errors import UserError, require
from flashbev_det.core.geometry.boxes import Cuboids, GroundTruth
from flashbev_det.evaluation.detection.protocol import PROTOCOL, MarkedBoxes, iou_thresholds, protocol_for
from flashbev_det.evaluation.detection.scoring import ERRORS, score_detections
from flashbev_det.settings.scoring import ScoringRules

Boxes = Mapping[str, Tensor | np.ndarray | Sequence | int | str]

_MEANS = ("mean_ap", "nd_score", "nd_score_known", "mean_ap_bev", "mean_ap_3d", "weighted_ap")
_RACK = -1  # The label of a bicycle rack, as of any annotation that is of no detection class.

# A stored row is a flat box's nine numbers, and then these. Each has the value that stands for its absence.
_COLUMNS = {"labels": _RACK, "scores": 1, "attributes": -1, "num_points": -1, "ignore": 0}
_STATES = ("detections", "annotations", "origins", "ids")


class DetectionMetric(Metric):
    """This metric computes nuScenes' mAP, NDS and errors, and AP by overlap, as `flashbev score` does.

    `update(preds, target)` takes two lists with a dictionary for each sample. Their values are tensors of
    any dtype on any device, or arrays or lists. Other keys are passed over, and N may be 0.

    | Key | In | Value |
    | --- | --- | --- |
    | `boxes` | both | (N, 7): the centre's x, y and z, then length, width, height and yaw, in metres and
      radians, with z up. (N, 9) adds vx and vy in m/s, which may be NaN. |
    | `labels` | both | (N,) positions in `classes`. A row with -1 is padding. |
    | `scores` | `preds` | (N,) |
    | `id` | `target` | An integer or a text that names the sample, which then counts once however often it
      comes. It is needed with several processes, since a `DistributedSampler` repeats samples. |
    | `origin` | `target`, optional | The vehicle's x and y, from which ranges count. By default (0, 0). |
    | `attributes` | both, optional | (N,) integers in any one numbering, with -1 for none |
    | `ignore` | both, optional | (N,) true for a box outside the labelled region. Such a label is not missed,
      nor is its match counted, and such a detection is not false. |
    | `num_points` | both, optional | (N,) points inside each box. nuScenes' rules drop a box with none. |
    | `bicycle_racks` | `target`, optional | (R, 7) boxes, in which nuScenes' rules drop the cycles |

    `compute()` returns scalar tensors under the names of `metrics.json`: `mean_ap`, `nd_score`,
    `nd_score_known`, `trans_err`, `scale_err`, `orient_err`, `vel_err` and `attr_err`; with an IoU,
    `mean_ap_bev` and `mean_ap_3d`; and without nuScenes' rules, `weighted_ap`. An undefined figure is NaN.

    Args:
        classes: The classes' names. Those of nuScenes have its ranges, and any other has 50 m.
        max_distance: As `scoring.max_distance`: the range in metres, for all classes or by name.
        match_distances: As `scoring.match_distances`: the metres within which a box matches a label.
        iou: As `scoring.iou`: the IoU for AP by overlap, for all classes or by name, or 0 for none.
        nuscenes_rules: Whether the devkit's rules hold, or those for imported data, by which the labels
            themselves always score 1. By default the devkit's hold if `classes` are nuScenes' ten.
        class_metrics: Whether to add each class's figures, such as `car/ap`, `car/ap_3d` and `car/vel_err`.
        options: Those of any `Metric`, such as `sync_on_compute` and `process_group`.
    """

    is_differentiable = False
    full_state_update = False

    # Each has a tensor for each sample. The numbers are float64 viewed as int64, since a module's
    # `.to(torch.bfloat16)` would round any floating state.
    detections: list[Tensor]
    annotations: list[Tensor]
    origins: list[Tensor]
    ids: list[Tensor]  # UTF-8, and empty for a sample without an id.

    def __init__(
        self,
        classes: Sequence[str],
        *,
        max_distance: float | dict[str, float] | None = None,
        match_distances: Sequence[float] | None = None,
        iou: float | dict[str, float] | None = None,
        nuscenes_rules: bool | None = None,
        class_metrics: bool = False,
        **options: Any,
    ) -> None:
        # A process that got no new sample would answer from its cache, and leave the others waiting.
        options.setdefault("compute_with_cache", False)
        super().__init__(**options)
        self.classes = _checked_names(classes)
        distances = None if match_distances is None else list(match_distances)
        require(
            all(0 < distance < np.inf for distance in distances or ()),
            f"match_distances must be positive numbers of metres, not {distances}",
        )
        self.rules = ScoringRules(max_distance=max_distance, match_distances=distances, iou=iou)
        is_nuscenes = set(self.classes) == set(NUSCENES.names)
        self.nuscenes_rules = is_nuscenes if nuscenes_rules is None else nuscenes_rules
        self.class_metrics = class_metrics
        # These refuse a setting that names an unknown class, which must show before the first epoch ends.
        protocol_for(self.classes, self.rules)
        iou_thresholds(self.classes, self.rules, not self.nuscenes_rules)
        for state in _STATES:
            self.add_state(state, [], dist_reduce_fx=None)

    def update(self, preds: Sequence[Boxes], target: Sequence[Boxes]) -> None:
        """Add a batch of samples. If one of them is refused, none is added."""
        for name, samples in (("preds", preds), ("target", target)):
            require(
                isinstance(samples, Sequence) and all(isinstance(sample, Mapping) for sample in samples),
                f"{name} must be a list with a dictionary for each sample",
            )
        require(len(preds) == len(target), f"preds has {len(preds)} samples, but target has {len(target)}")
        checked = [self._sample(number, *pair) for number, pair in enumerate(zip(preds, target, strict=True))]
        for sample in checked:
            for state, values in zip(_STATES, sample, strict=True):
                getattr(self, state).append(values)

    def compute(self) -> dict[str, Tensor]:
        """Score the samples that all processes were given since the last `reset`."""
        kept = self._distinct_samples()
        annotations = _marked_boxes([self.annotations[sample] for sample in kept])
        detections = _marked_boxes([self.detections[sample] for sample in kept])
        global_from_ego = np.tile(np.eye(4), (len(kept), 1, 1))
        for row, sample in enumerate(kept):
            global_from_ego[row, :2, 3] = _loaded(self.origins[sample])
        truth = GroundTruth(
            tokens=np.arange(len(kept)).astype(str),
            global_from_ego=global_from_ego,
            boxes=annotations,
            is_rack=annotations.label == _RACK,
            classes=Classes((self.classes,)),
            imported=not self.nuscenes_rules,
        )
        scores = score_detections(detections, truth, np.arange(len(kept)), self.rules)

        figures = {key: value for key, value in scores.items() if key in _MEANS} | scores["tp_errors"]
        for name in scores["label_counts"] if self.class_metrics else ():
            figures[f"{name}/ap"] = scores["mean_dist_aps"][name]
            if "ap_bev" in scores:
                figures[f"{name}/ap_bev"] = scores["ap_bev"][name]
                figures[f"{name}/ap_3d"] = scores["ap_3d"][name]
            figures |= {f"{name}/{error}": scores["label_tp_errors"][name][error] for error in ERRORS}
        return {key: torch.tensor(value, dtype=torch.float32) for key, value in figures.items()}

    def _sample(self, number: int, found: Boxes, wanted: Boxes) -> tuple[Tensor, ...]:
        """Check one sample of a batch, and return its entry for each of `_STATES`."""
        require("scores" in found, f"preds[{number}] has no 'scores'; the order is update(preds, target)")
        detections = _table(found, f"preds[{number}]", len(self.classes))
        limit = PROTOCOL.max_boxes_per_sample
        require(
            len(detections) <= limit or not self.nuscenes_rules,
            f"preds[{number}] has {len(detections)} boxes, and nuScenes' rules allow {limit}: keep the best",
        )
        where = f"target[{number}]"
        annotations = _table(wanted, where, len(self.classes))
        if "bicycle_racks" in wanted:
            racks = _flat_boxes(wanted, where, "bicycle_racks")
            racks = np.column_stack([racks, np.tile(list(_COLUMNS.values()), (len(racks), 1))])
            annotations = np.concatenate([annotations, racks])
        origin = _numbers(wanted, where, "origin") if "origin" in wanted else np.zeros(2)
        require(
            origin.shape in ((2,), (3,)) and np.isfinite(origin).all(),
            f"{where}['origin'] must be the vehicle's x and y, not {origin.tolist()}",
        )
        require(
            "id" in wanted or not self._is_shared(),
            f"{where} has no 'id', such as its index in the dataset. With several processes each sample "
            "needs one, since a DistributedSampler repeats samples, which must count once",
        )
        return _stored(detections), _stored(annotations), _stored(origin[:2]), _stored_id(wanted, where)

    def _is_shared(self) -> bool:
        """Say whether `compute` will gather the samples of several processes."""
        is_gathered = self.sync_on_compute and self.distributed_available_fn()
        return is_gathered and distributed.get_world_size(self.process_group) > 1

    def _sync_dist(
        self, dist_sync_fn: object = None, process_group: distributed.ProcessGroup | None = None
    ) -> None:
        """Gather the samples, of which `Metric` itself needs as many in each process.

        They are taken from the processes in turn, which undoes a `DistributedSampler`. So tied scores
        rank as they do in one process.
        """
        group = process_group or self.process_group
        states = [[values.cpu().numpy() for values in getattr(self, state)] for state in _STATES]
        shares: list[list] = [[] for _ in range(distributed.get_world_size(group))]
        distributed.all_gather_object(shares, list(zip(*states, strict=True)), group)
        samples = [sample for turn in zip_longest(*shares) for sample in turn if sample is not None]
        for position, state in enumerate(_STATES):
            setattr(self, state, [torch.from_numpy(sample[position]) for sample in samples])

    def _distinct_samples(self) -> list[int]:
        """Return the positions of the stored samples that count. Of those with one id, it is the latest."""
        latest: dict[str | int, int] = {}
        for sample, stored in enumerate(self.ids):
            name = bytes(stored.tolist()).decode() or sample
            if name in latest:
                require(
                    torch.equal(self.annotations[latest[name]].cpu(), self.annotations[sample].cpu()),
                    f"two samples with different labels have the id {name}, which must be unique in a split",
                )
            latest[name] = sample
        return list(latest.values())


def _checked_names(classes: Sequence[str]) -> tuple[str, ...]:
    names = tuple(classes) if isinstance(classes, list | tuple) else ()
    require(
        all(isinstance(name, str) for name in names) and 0 < len(names) == len(set(names)),
        f"classes must be a list of distinct names, as in ['car', 'pedestrian'], not {classes!r}",
    )
    return names


def _numbers(sample: Boxes, where: str, key: str) -> np.ndarray:
    require(key in sample, f"{where} has no {key!r}")
    values = sample[key]
    if isinstance(values, Tensor):
        return values.detach().cpu().double().numpy()
    try:
        return np.asarray(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise UserError(f"{where}[{key!r}] must be a tensor of numbers: {error}") from None


def _flat_boxes(sample: Boxes, where: str, key: str) -> np.ndarray:
    """Return the boxes as (N, 9), with NaN for velocities that are not given."""
    boxes = _numbers(sample, where, key)
    if boxes.shape[:1] == (0,):
        return np.empty((0, 9))
    require(
        boxes.ndim == 2 and boxes.shape[1] in (7, 9),
        f"{where}[{key!r}] must be (N, 7) of x, y, z, length, width, height and yaw, or (N, 9) with vx "
        f"and vy, not {boxes.shape}",
    )
    return np.pad(boxes, [(0, 0), (0, 9 - boxes.shape[1])], constant_values=np.nan)


def _table(sample: Boxes, where: str, classes: int) -> np.ndarray:
    """Check a sample's detections or labels, and return them as rows, without the padding."""
    boxes = _flat_boxes(sample, where, "boxes")
    columns = {}
    for key, default in _COLUMNS.items():
        is_given = key in sample or key == "labels"
        columns[key] = _numbers(sample, where, key) if is_given else np.full(len(boxes), default)
        require(
            columns[key].shape == (len(boxes),),
            f"{where}[{key!r}] must be ({len(boxes)},), with one value for each box, "
            f"not {columns[key].shape}",
        )
    labels = columns["labels"]
    unknown = labels[~np.isin(labels, np.arange(-1, classes))]
    if len(unknown):
        raise UserError(
            f"{where}['labels'] has {unknown[0]:g}, but the {classes} classes are 0 to {classes - 1}, "
            "and -1 is padding"
        )
    is_used = labels >= 0
    for key, values in {"boxes": boxes[:, :7], **columns}.items():
        require(np.isfinite(values[is_used]).all(), f"{where}[{key!r}] has a value that is not finite")
    require(not np.isinf(boxes[is_used]).any(), f"{where}['boxes'] has an infinite velocity")
    require((boxes[is_used, 3:6] > 0).all(), f"{where}['boxes'] has a size that is not positive")
    return np.column_stack([boxes, *columns.values()])[is_used]


def _stored_id(sample: Boxes, where: str) -> Tensor:
    if "id" not in sample:
        return torch.empty(0, dtype=torch.uint8)
    given: object = sample["id"]
    if isinstance(given, Tensor | np.ndarray | np.generic) and np.prod(given.shape) == 1:
        given = given.item()
    require(
        isinstance(given, int | str) and given != "",
        f"{where}['id'] must be one integer or a text, not {given!r}",
    )
    return torch.tensor(list(str(given).encode()), dtype=torch.uint8)


def _stored(values: np.ndarray) -> Tensor:
    return torch.tensor(np.ascontiguousarray(values).view(np.int64), device="cpu")


def _loaded(stored: Tensor) -> np.ndarray:
    return stored.cpu().numpy().view(np.float64)


def _marked_boxes(tables: list[Tensor]) -> MarkedBoxes:
    """Join the stored tables, of which there is one for each sample."""
    table = np.concatenate([np.empty((0, 9 + len(_COLUMNS))), *map(_loaded, tables)])
    label, score, attribute, points, ignore = table[:, 9:].T
    return MarkedBoxes(
        sample=np.arange(len(tables)).repeat([len(own) for own in tables]),
        cuboids=Cuboids.from_flat(table[:, :9]),
        label=label.astype(int),
        attribute=np.maximum(attribute + 1, 0).astype(int),  # The scorer has 0 for none.
        score=score,
        points=points.astype(int),
        in_region=ignore == 0,
    )
