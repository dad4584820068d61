"""Post-processing, from the features of 15,000 cells to the final boxes of six class groups."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from flashbev_det.cli.bench.latency import (
    Latency,
    count_launches,
    count_syncs,
    each_switch,
    latencies,
    stage_latencies,
)
from flashbev_det.cli.bench.measure import Measurement, measure, replay
from flashbev_det.cli.bench.workload import box_difference, make_busy
from flashbev_det.core.batch import Detections
from flashbev_det.inference.tuned.graphs import capture
from flashbev_det.models import SparseHead
from flashbev_det.models.ops import TENSORIZED, Ops
from flashbev_ops import BEVGrid
from flashbev_ops.lowlevel import take_selected

_ROWS, _CHANNELS = 15_000, 128


@dataclass(frozen=True)
class TailResult:
    boxes: int
    difference: float  # The largest between the fused and the tensorized boxes.
    runs: dict[str, Latency]
    stages: dict[str, dict[str, Latency]]  # Of each op set, eager.
    kernels: dict[str, Measurement]  # The fused stages' device times.
    graphs: dict[str, Measurement]  # Device times of replays.
    work: dict[str, tuple[int, int]]  # Each run's launches and host synchronisations.


@torch.inference_mode()
def run_tail(device: torch.device, repeats: int) -> TailResult:
    head, rows, cells = tail_inputs(device)
    tail = partial(head.detect, rows, cells)
    detections = tail(Ops())
    difference = _checked_difference(detections, tail(TENSORIZED), "fused")

    whole = replay(partial(tail, Ops()))
    switches = each_switch("branches", "decode", "nms", "row_selective")
    calls: dict[str, Callable[[], object]] = {name: partial(tail, ops) for name, ops in switches.items()}
    compiled = partial(torch.compile(head.detect, fullgraph=True, dynamic=False), rows, cells)
    for name, plain in (("graph replay", tail), ("compiled, graph replay", compiled)):
        graph, found = capture(partial(plain, TENSORIZED))  # There the tensorized NMS stays on the device.
        graph.replay()
        _checked_difference(found, detections, f"tensorized, {name}")
        calls[f"tensorized, {name}"] = graph.replay
    calls["fused, graph replay"] = whole
    calls["fused, batch of 4"] = partial(head.detect, rows.repeat(4, 1, 1), cells.repeat(4, 1, 1), Ops())

    logits = head.heat.infer(rows, None, "fused")[:, 0]
    candidates = head.select(logits, None, Ops())

    def regress(ops: Ops) -> Tensor:
        if ops.row_selective:
            return head.box.infer(rows, candidates.rows, ops.backend("branches"))
        return take_selected(head.box.infer(rows, None, ops.backend("branches")), candidates.rows)

    codes = regress(Ops())
    steps: dict[str, Callable[[Ops], object]] = {
        "ranking branches": lambda ops: head.heat.infer(rows, None, ops.backend("branches")),
        "selection": partial(head.select, logits, None),
        "box branches": regress,
        "decode": partial(head.decode, codes, candidates, cells),
        "NMS and gather": partial(head.suppress, *head.decode(codes, candidates, cells, Ops()), candidates),
    }

    def branches(selected: Tensor | None) -> object:
        return head.heat.infer(rows, None, "fused"), head.box.infer(rows, selected, "fused")

    graphs = {
        "the whole tail": whole,
        "36 branches on all rows": replay(partial(branches, None)),
        "36 branches, row-selective": replay(partial(branches, candidates.rows)),
        "selection when every score survives": replay(partial(head.select, logits + 3, None, Ops())),
    }
    return TailResult(
        boxes=int((detections.classes >= 0).sum()),
        difference=difference,
        runs=latencies(calls, repeats),
        stages={name: stage_latencies(step, repeats) for name, step in steps.items()},
        kernels={name: measure(partial(step, Ops()), device, repeats, True) for name, step in steps.items()},
        graphs={name: measure(call, device, repeats) for name, call in graphs.items()},
        work={name: (count_launches(call), count_syncs(call)) for name, call in calls.items()},
    )


def _checked_difference(got: Detections, want: Detections, name: str) -> float:
    if not (difference := box_difference(got, want)) < 1e-3:
        raise RuntimeError(f"the boxes of {name} are off by {difference:.2g}, so they are not timed")
    return difference


def tail_inputs(device: torch.device) -> tuple[SparseHead, Tensor, Tensor]:
    """An untrained head on a smooth random map, so that candidates cluster as they do around objects."""
    grid = BEVGrid((-50, 50, 200), (-50, 50, 200), (-5, 5, 8))
    head = SparseHead(grid, _CHANNELS, _CHANNELS, _ROWS, score_threshold=0.1, nms_threshold=0.2)
    head.to(device).eval()
    bev = F.interpolate(torch.randn(1, _CHANNELS, 40, 40, device=device), (200, 200), mode="bicubic")
    rows, cells, _ = head.active_cells(bev, TENSORIZED)
    make_busy(head, rows)
    return head, rows, cells
