"""CenterPoint's 36 branches and its top 500 are timed on all cells, and on the selected ones only."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flashbev_det.cli.bench.measure import Measurement, measure, replay
from flashbev_det.cli.bench.tables import table, time_cell
from flashbev_det.cli.bench.workload import box_difference, make_busy
from flashbev_det.models import DenseHead
from flashbev_det.models.heads.branches import Branches
from flashbev_det.models.heads.center import CANDIDATES
from flashbev_det.models.layers import BatchNorm
from flashbev_det.selective import optimize
from flashbev_det.settings.ops import Ops
from flashbev_ops import BEVGrid

SIDE = 180
CHANNELS = 64

# How far rounding may move a code, as a share of the largest.
_TOLERANCES = {"float32": 1e-4, "TF32": 1e-2, "bfloat16": 5e-2}


@dataclass(frozen=True)
class Pair:
    form: str
    precision: str
    dense: Measurement
    selective: Measurement
    difference: float  # The largest between the two's codes.


@dataclass(frozen=True)
class CenterPointResult:
    boxes: int
    difference: float  # The largest between the dense and the row-selective detections, in float32.
    pairs: list[Pair]


class PlainHead(nn.Module):
    """This head has a `DenseHead`'s branches as 36 modules, as CenterPoint's own code reads them."""

    def __init__(self, head: DenseHead) -> None:
        super().__init__()
        self.heat = _unpacked(head.heat)[0]
        self.box = nn.ModuleList(_unpacked(head.box))

    def forward(self, maps: Tensor) -> Tensor:
        """Return the codes (B, G, K, 10) of each group's best (class, cell) pairs."""
        groups = []
        for heat, box in zip(self.heat, self.box, strict=True):
            best = heat(maps).float().sigmoid().flatten(1).topk(CANDIDATES).indices
            cells = best % (maps.shape[2] * maps.shape[3])
            codes = torch.cat([branch(maps) for branch in box.children()], dim=1).flatten(2).mT
            groups.append(codes.gather(1, cells[..., None].expand(-1, -1, codes.shape[2])))
        return torch.stack(groups, dim=1)


@torch.no_grad()
def run_centerpoint(device: torch.device, repeats: int) -> CenterPointResult:
    """Time each form, on a GPU as a graph's replay. The cost does not depend on the candidates' number."""
    grid = BEVGrid((-54, 54, SIDE), (-54, 54, SIDE), (-5, 3, 1))
    head = DenseHead(grid, CHANNELS, CHANNELS, score_threshold=0.1, nms_threshold=0.2).to(device).eval()
    plain = PlainHead(head).to(device).eval()
    maps = F.interpolate(torch.randn(1, CHANNELS, 36, 36, device=device), (SIDE, SIDE), mode="bicubic").relu()
    maps = maps.contiguous(memory_format=torch.channels_last)
    for module in (head, plain):
        module.to(memory_format=torch.channels_last)
    make_busy(head, maps)

    switches = replace(Ops(), row_selective=False), Ops()
    with _precision("float32", device):
        dense, selective = [head.detect(maps, head.cells[None], ops) for ops in switches]
    difference = box_difference(dense, selective)
    if not difference < 1e-3:
        raise RuntimeError(f"the row-selective boxes are off by {difference:.2g}, so they are not timed")

    def packed(ops: Ops) -> Tensor:
        return head.candidates(maps, None, ops)[1]

    forms: dict[str, list[Callable[[], Tensor]]] = {
        "packed, model/head=centerpoint": [partial(packed, ops) for ops in switches],
        "36 modules, optimize": [partial(module, maps) for module in (plain, optimize(plain, maps))],
    }
    pairs = []
    for precision in _TOLERANCES if device.type == "cuda" else ["float32"]:
        with _precision(precision, device):
            pairs += [_pair(form, precision, calls, device, repeats) for form, calls in forms.items()]
    return CenterPointResult(int((dense.classes >= 0).sum()), difference, pairs)


def format_centerpoint(result: CenterPointResult) -> list[str]:
    headers = "Form", "Precision", "Dense µs", "Selective µs", "Ratio", "To the faster dense", "Error"
    rows = []
    for pair in result.pairs:
        fastest = min(other.dense.time_us for other in result.pairs if other.precision == pair.precision)
        ratios = [f"{dense / pair.selective.time_us:.2f}x" for dense in (pair.dense.time_us, fastest)]
        times = time_cell(pair.dense), time_cell(pair.selective)
        rows.append([pair.form, pair.precision, *times, *ratios, f"{pair.difference:.1e}"])
    return [
        f"CenterPoint's branches and selection: {result.boxes} boxes, "
        f"which row-selective evaluation moves by at most {result.difference:.1e}.",
        table(rows, headers),
    ]


def _pair(
    form: str, precision: str, calls: list[Callable[[], Tensor]], device: torch.device, repeats: int
) -> Pair:
    want, got = [call().float() for call in calls]
    difference = (got - want).abs().max().item()
    if not difference < _TOLERANCES[precision] * want.abs().max():
        raise RuntimeError(f"{form} is off by {difference:.2g} in {precision}, so it is not timed")
    dense, selective = [
        measure(replay(call) if device.type == "cuda" else call, device, repeats) for call in calls
    ]
    return Pair(form, precision, dense, selective, difference)


@contextmanager
def _precision(name: str, device: torch.device) -> Iterator[None]:
    with (
        torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=name == "TF32"),
        torch.autocast(device.type, torch.bfloat16, enabled=name == "bfloat16", cache_enabled=False),
    ):
        yield


@torch.no_grad()
def _unpacked(packed: Branches) -> list[nn.ModuleList]:
    """Copy each group's branches into modules of their own."""
    channels = packed.hidden.shape[1]
    widths = packed.widths * len(packed.bias)
    hidden = [packed.hidden, packed.scale, packed.shift, packed.running_mean, packed.running_var]
    outputs = [packed.output, packed.bias.flatten()]
    names = ["0.weight", "1.weight", "1.bias", "1.running_mean", "1.running_var", "3.weight", "3.bias"]
    pieces = [tensor.split(channels) for tensor in hidden] + [tensor.split(widths) for tensor in outputs]
    branches = []
    for width, *tensors in zip(widths, *pieces, strict=True):
        branch = nn.Sequential(
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
            BatchNorm(channels),
            nn.ReLU(inplace=True),
            nn.Conv2d(channels, width, 3, padding=1),
        )
        branch.load_state_dict(dict(zip(names, tensors, strict=True)))
        branches.append(branch)
    size = len(packed.widths)
    return [nn.ModuleList(branches[start : start + size]) for start in range(0, len(branches), size)]
