"""A whole frame of `plain_r101`, from six images to boxes, at batch 1."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from flashbev_det.cli.bench.cases import rig
from flashbev_det.cli.bench.latency import Latency, each_switch, latencies, stage_latencies
from flashbev_det.cli.bench.workload import fit_norms, make_busy
from flashbev_det.core.batch import Cameras, Frame
from flashbev_det.inference.tuned.graphs import FrameGraph
from flashbev_det.models.ops import Ops, describe_ops
from flashbev_det.parts import BEVModel
from flashbev_det.parts.build import build_model
from flashbev_det.settings.training import RunSettings


@dataclass(frozen=True)
class FrameResult:
    ops: str  # What "fused" means on this machine.
    weights_mib: float
    differences: dict[str, float]  # From the tensorized vehicle logits, as a share of their spread.
    runs: dict[str, Latency]
    stages: dict[str, dict[str, Latency]]  # Of each op set, eager.


def run_frame(run: RunSettings, device: torch.device, repeats: int) -> FrameResult:
    """Unless its name says otherwise, a run is eager and in float32, with TF32 convolutions."""
    model, frame = frame_inputs(run, device)
    with torch.inference_mode():
        switches = each_switch("view_transform", "sparse_conv", "branches", "decode", "nms", "row_selective")
        calls = {name: partial(model, frame, ops) for name, ops in switches.items()}
        for name in ("tensorized", "fused"):
            calls[f"{name}, bfloat16"] = torch.autocast(device.type, torch.bfloat16)(calls[name])
        for mode, compiled in (("tuned=graph", False), ("tuned=true", True)):
            for name in ("tensorized", "fused"):
                calls[f"{name}, {mode}"] = partial(FrameGraph(model, switches[name], compiled), frame)
        calls["tuned"] = calls.pop("fused, tuned=true")  # Its name in the files of release 0.1.

        want, differences = calls["tensorized"]().masks["vehicle"], {}
        bounds = {"fused": 0.02} | {name: 0.25 for name in calls if "tuned" in name}
        for name, bound in bounds.items():  # Unrelated logits would differ by 1.4.
            error = (calls[name]().masks["vehicle"] - want).square().mean().sqrt()
            differences[name] = (error / want.std()).item()
            if not differences[name] < bound:
                raise RuntimeError(f"the {name} frame is off by {differences[name]:.2g}, so it is not timed")
        runs, steps = latencies(calls, repeats), _stages(model, frame)
        stages = {name: stage_latencies(step, repeats) for name, step in steps.items()}
    weights = sum(tensor.nbytes for tensor in model.state_dict().values())
    return FrameResult(describe_ops(Ops(), device), weights / 2**20, differences, runs, stages)


@torch.no_grad()
def frame_inputs(run: RunSettings, device: torch.device) -> tuple[BEVModel, Frame]:
    """An untrained model, with its norms fitted to random images and its head finding a crowd in them."""
    assert run.data.image_size is not None
    model, (height, width) = build_model(run.model, pretrained=False).to(device), run.data.image_size
    coarse = 255 * torch.rand(6, 3, height // 16, width // 16, device=device)
    images = F.interpolate(coarse, (height, width)).byte()[None]
    frame = Frame(Cameras(images, torch.tensor(rig(6, height, width), device=device).float()[None]))
    fit_norms(model, frame)
    make_busy(model.box_head, model.box_head.active_cells(model.features(frame, Ops()), Ops())[0])
    return model, frame


def _stages(model: BEVModel, frame: Any) -> dict[str, Callable[[Ops], object]]:
    camera, decoder, images = model.branches["camera"], model.stages["decoder"], frame.cameras.images
    view = partial(camera.view, camera.encoder(images), frame.cameras.image_from_grid, images.shape[-2:])
    bev = view(Ops())
    active_cells = partial(model.box_head.active_cells, decoder(bev))
    return {
        "image encoder": lambda _: camera.encoder(images),
        "view transform": view,
        "BEV decoder": lambda ops: model.tasks["masks"](decoder(bev), ops),
        "active rows and sparse convolution": active_cells,
        "tail": partial(model.box_head.detect, *active_cells(Ops())[:2]),
    }
