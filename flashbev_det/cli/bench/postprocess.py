"""Post-processing, or the "tail", is timed from the features of 15,000 cells to the final boxes."""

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
)
from flashbev_det.cli.bench.measure import Measurement, measure, replay
from flashbev_det.cli.bench.tables import LATENCY_HEADERS, latency_rows, table, time_cell
from flashbev_det.cli.bench.workload import box_difference, make_busy
from flashbev_det.core.batch import Detections
from flashbev_det.models import SparseHead
from flashbev_det.parts.capture import capture
from flashbev_det.settings.ops import TENSORIZED, Ops
from flashbev_ops import BEVGrid

_ROWS = 15_000
_CHANNELS = 128


@dataclass(frozen=True)
class TailResult:
    boxes: int
    difference: float  # The largest between the fused and the tensorized boxes.
    runs: dict[str, Latency]
    graphs: dict[str, Measurement]  # Device times of replays.
    work: dict[str, tuple[int, int]]  # Each run's launches and host synchronisations.


@torch.inference_mode()
def run_tail(device: torch.device, repeats: int) -> TailResult:
    head, rows, cells = tail_inputs(device)
    tail = partial(head.detect, rows, cells)
    detections = tail(Ops())
    difference = _checked_difference(detections, tail(TENSORIZED), "fused")

    switches = each_switch("branches", "decode", "nms", "row_selective")
    calls: dict[str, Callable[[], object]] = {name: partial(tail, ops) for name, ops in switches.items()}
    compiled = partial(torch.compile(head.detect, fullgraph=True, dynamic=False), rows, cells)
    for name, plain in (("graph replay", tail), ("compiled, graph replay", compiled)):
        graph, found = capture(partial(plain, TENSORIZED))  # There the tensorized NMS stays on the device.
        graph.replay()
        _checked_difference(found, detections, f"tensorized, {name}")
        calls[f"tensorized, {name}"] = graph.replay
    calls["fused, graph replay"] = replay(partial(tail, Ops()))

    candidates = head.select(head.heat.infer(rows, None, "fused")[:, 0], None, Ops())

    def branches(selected: Tensor | None) -> object:
        return head.heat.infer(rows, None, "fused"), head.box.infer(rows, selected, "fused")

    graphs = {
        "36 branches on all rows": replay(partial(branches, None)),
        "36 branches, row-selective": replay(partial(branches, candidates.rows)),
    }
    return TailResult(
        boxes=int((detections.classes >= 0).sum()),
        difference=difference,
        runs=latencies(calls, repeats),
        graphs={name: measure(call, device, repeats) for name, call in graphs.items()},
        work={name: (count_launches(call), count_syncs(call)) for name, call in calls.items()},
    )


def format_tail(tail: TailResult) -> list[str]:
    runs = [[*row, *map(str, tail.work[row[0]])] for row in latency_rows(tail.runs)]
    graphs = [[name, time_cell(measurement)] for name, measurement in tail.graphs.items()]
    return [
        f"Post-processing: {tail.boxes} boxes; the op sets differ by at most {tail.difference:.1e}.",
        table(runs, [*LATENCY_HEADERS, "Launches", "Host syncs"]),
        table(graphs, ["Graph replay", "Device µs"]),
    ]


def _checked_difference(got: Detections, want: Detections, name: str) -> float:
    if not (difference := box_difference(got, want)) < 1e-3:
        raise RuntimeError(f"the boxes of {name} are off by {difference:.2g}, so they are not timed")
    return difference


def tail_inputs(device: torch.device) -> tuple[SparseHead, Tensor, Tensor]:
    """Build an untrained head on a smooth random map, so that candidates cluster as around objects."""
    grid = BEVGrid((-50, 50, 200), (-50, 50, 200), (-5, 5, 8))
    head = SparseHead(grid, _CHANNELS, _CHANNELS, _ROWS, score_threshold=0.1, nms_threshold=0.2)
    head.to(device).eval()
    bev = F.interpolate(torch.randn(1, _CHANNELS, 40, 40, device=device), (200, 200), mode="bicubic")
    rows, cells, _ = head.active_cells(bev, TENSORIZED)
    make_busy(head, rows)
    return head, rows, cells
