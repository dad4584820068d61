"""AOTInductor packages: `plain_r101` from images to boxes, and the view transform alone."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor, nn

from flashbev_det.cli.bench.cases import Case
from flashbev_det.cli.bench.frame import frame_inputs
from flashbev_det.cli.bench.latency import Latency, latencies
from flashbev_det.core.batch import Cameras, Frame
from flashbev_det.inference.export.aoti import package
from flashbev_det.inference.export.exporter import export_model
from flashbev_det.models.ops import TENSORIZED, Ops
from flashbev_det.settings.training import RunSettings
from flashbev_ops import Backend, view_transform

HEIGHTS = (8, 16, 32)


@dataclass(frozen=True)
class PackageResult:
    frame: dict[str, Latency]
    views: dict[int, dict[str, Latency]]  # Of each form's package, by the grid's heights.


class _View(nn.Module):
    def __init__(self, case: Case, backend: Backend) -> None:
        super().__init__()
        self.grid, self.backend = case.grid, backend

    def forward(self, features: Tensor, projections: Tensor) -> Tensor:
        return view_transform(features, projections, self.grid, backend=self.backend)


@torch.no_grad()
def run_package(run: RunSettings, device: torch.device, repeats: int) -> PackageResult:
    """All is float32, with TF32 convolutions once the package is checked."""
    model, frame = frame_inputs(run, device)
    assert frame.cameras is not None
    images, projections, _ = frame.cameras
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.pt2")
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            export_model(model, "aoti", path, Frame(Cameras(255 - images, projections.roll(1, 1))), frame)
        calls: dict[str, Callable[[], object]] = {
            "tensorized": partial(model, frame, TENSORIZED),
            "fused": partial(model, frame, Ops()),
            "package": partial(torch._inductor.aoti_load_package(str(path)), images, projections),
        }
        views = {count: _packaged_views(Case("", heights=count), device, Path(scratch)) for count in HEIGHTS}
        return PackageResult(
            latencies(calls, repeats, device),
            {count: latencies(forms, repeats, device) for count, forms in views.items()},
        )


def _packaged_views(case: Case, device: torch.device, scratch: Path) -> dict[str, Callable[[], Any]]:
    inputs = [levels[0] for levels in case.inputs(device)]
    forms: dict[str, Callable[[], Any]] = {}
    for backend in get_args(Backend):
        forms[backend] = partial(
            package(_View(case, backend), inputs, scratch / f"{backend}{case.heights}.pt2"), *inputs
        )
    want = _View(case, "fused")(*inputs)
    for name, form in forms.items():
        if not (error := ((form() - want).norm() / want.norm()).item()) < 1e-2:
            raise RuntimeError(f"the {name} package is off by {error:.2g}, so it is not timed")
    return forms
