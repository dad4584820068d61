"""One layer of spatial cross-attention is timed at BEVFormer-base's size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from flashbev_det.cli.bench.cases import rig
from flashbev_det.cli.bench.measure import Measurement, measure, peak_bytes
from flashbev_det.cli.bench.tables import COMPARISON_HEADERS, comparison_cells, table
from flashbev_ops import spatial_cross_attention

SIDE = 200
SHAPES = [(116, 200), (58, 100), (29, 50), (15, 25)]
CAMERAS = 6
HEADS = 8
CHANNELS = 32
BASE_POINTS = 8
_POINTS = BASE_POINTS, 16, 32


@dataclass(frozen=True)
class AttentionResult:
    name: str
    fused: Measurement
    tensorized: Measurement
    error: float  # The norm of the forms' difference, as a share of the result's.


def run_attention(device: torch.device, repeats: int) -> list[AttentionResult]:
    return [result for points in _POINTS for result in _both_passes(points, device, repeats)]


def format_attention(results: list[AttentionResult]) -> list[str]:
    rows = [
        [
            *comparison_cells(result.name, result.fused, result.tensorized),
            f"{result.fused.peak_mib:,.0f} / {result.tensorized.peak_mib:,.0f}",
            f"{result.tensorized.peak_mib / result.fused.peak_mib:.1f}x",
            f"{result.error:.1e}",
        ]
        for result in results
    ]
    return [
        "Spatial cross-attention, against plain PyTorch that rebatches by camera.\n"
        "A backward pass's peak includes its forward pass.",
        table(rows, [*COMPARISON_HEADERS, "Peak MiB", "Memory ratio", "Error"]),
    ]


def initial_offsets(points: int, device: torch.device) -> Tensor:
    """Give BEVFormer's initial offsets (M, 1, P, 2), which lie along a ray for each head."""
    angle = torch.arange(HEADS, device=device) * 2 * torch.pi / HEADS
    heading = torch.stack([angle.cos(), angle.sin()], dim=-1)
    steps = torch.arange(1, points + 1, device=device)[:, None]
    return (heading / heading.abs().amax(-1, keepdim=True))[:, None, None] * steps


def geometry(device: torch.device) -> tuple[Tensor, Tensor]:
    """Give the anchors and the projections, as the op takes them."""
    # BEVFormer's heights are from its LiDAR, which is 1.84 m above the ego frame's origin.
    along = (torch.arange(SIDE, device=device) + 0.5) / SIDE * 102.4 - 51.2
    anchors = torch.cartesian_prod(along, along, torch.linspace(-4.5, 2.5, 4, device=device) + 1.84)
    u, v, depth = torch.tensor(rig(CAMERAS, 900, 1600), device=device).float()[None].unbind(-2)
    return anchors.view(-1, 4, 3), torch.stack([u / 1600, v / 928, depth], dim=-2)


def _inputs(points: int, device: torch.device) -> tuple[list[Tensor], partial[Tensor]]:
    """Return the value, offsets and logits, and the op with the rest bound."""
    pixels = sum(height * width for height, width in SHAPES)
    value = torch.randn(1, CAMERAS, pixels, HEADS, CHANNELS, device=device)
    logits = torch.randn(1, SIDE**2, HEADS, len(SHAPES), points, device=device)
    offsets = initial_offsets(points, device) + torch.randn(*logits.shape, 2, device=device)
    anchors, projections = geometry(device)
    attend = partial(spatial_cross_attention, anchors=anchors, projections=projections)
    return [tensor.requires_grad_() for tensor in (value, offsets, logits)], attend


def _both_passes(points: int, device: torch.device, repeats: int) -> list[AttentionResult]:
    inputs, attend = _inputs(points, device)
    forms = [
        partial(attend, inputs[0], SHAPES, *inputs[1:], backend=name) for name in ("fused", "tensorized")
    ]
    cotangent = torch.randn(1, SIDE**2, HEADS * CHANNELS, device=device)
    outputs = [form() for form in forms]
    passes: dict[str, list[Callable[[], Sequence[Tensor]]]] = {
        "forward": [torch.no_grad()(lambda form=form: [form()]) for form in forms],
        "backward": [
            partial(torch.autograd.grad, out, inputs, cotangent, retain_graph=True) for out in outputs
        ],
    }
    results = []
    for name, calls in passes.items():
        # A norm, since a sample within rounding of a pixel's edge rightly gets either side's slope.
        pairs = zip(*[call() for call in calls], strict=True)
        error = max(((got - want).norm() / want.norm()).item() for got, want in pairs)
        if not error < (1e-3 if name == "forward" else 2e-2):
            raise RuntimeError(f"the fused {name} pass is off by {error:.2g}, so it is not timed")
        fused, tensorized = [measure(call, device, repeats) for call in calls]
        if name == "backward":  # What the forward pass saves is most of its cost, so the peak is of both.
            steps = [
                partial(lambda form: torch.autograd.grad(form(), inputs, cotangent), form) for form in forms
            ]
            fused, tensorized = [
                replace(each, peak_mib=peak_bytes(step, device) / 2**20)
                for each, step in zip((fused, tensorized), steps, strict=True)
            ]
        results.append(AttentionResult(f"{points} points, {name}", fused, tensorized, error))
    return results
