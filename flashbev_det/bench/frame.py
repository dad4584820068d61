"""A whole frame of `flashbev_r101`, from six images to boxes, at batch 1."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flashbev_det.bench.cases import rig
from flashbev_det.bench.crowd import fit_norms, make_busy
from flashbev_det.bench.latency import Latency, each_switch, latencies, stage_latencies
from flashbev_det.deploy.build import build_model
from flashbev_det.deploy.frame import FrameGraph
from flashbev_det.models import CameraDetector, SparseHead
from flashbev_det.models.ops import Ops


@dataclass(frozen=True)
class FrameResult:
    ops: str  # What "fused" means on this machine.
    weights_mib: float
    differences: dict[str, float]  # From the tensorized vehicle logits, as a share of their spread.
    runs: dict[str, Latency]
    stages: dict[str, dict[str, Latency]]  # Of each op set, eager.


def run_frame(config: dict[str, Any], device: torch.device, repeats: int) -> FrameResult:
    """`config` is a training run's. Eager runs are float32 with PyTorch's default TF32 convolutions."""
    model, images, image_from_ego = frame_inputs(config, device)
    with torch.inference_mode():
        switches = each_switch("view_transform", "sparse_conv", "branches", "decode", "nms", "row_selective")
        calls = {name: partial(model, images, image_from_ego, ops) for name, ops in switches.items()}
        calls["tuned"] = partial(FrameGraph(model, Ops()), images, image_from_ego)

        want, differences = calls["tensorized"]().vehicle_logits, {}
        for name, bound in (("fused", 0.02), ("tuned", 0.25)):  # Unrelated logits would differ by 1.4.
            error = (calls[name]().vehicle_logits - want).square().mean().sqrt()
            differences[name] = (error / want.std()).item()
            if not differences[name] < bound:
                raise RuntimeError(f"the {name} frame is off by {differences[name]:.2g}, so it is not timed")
        runs, steps = latencies(calls, repeats), _stages(model, images, image_from_ego)
        stages = {name: stage_latencies(step, repeats) for name, step in steps.items()}
    weights = sum(tensor.nbytes for tensor in model.state_dict().values())
    return FrameResult(Ops().describe(device), weights / 2**20, differences, runs, stages)


@torch.no_grad()
def frame_inputs(config: dict[str, Any], device: torch.device) -> tuple[CameraDetector, Tensor, Tensor]:
    """An untrained model, with its norms fitted to random images and its head finding a crowd in them."""
    model = build_model(config["model"], pretrained=False).to(device)
    assert isinstance(model, CameraDetector)
    height, width = config["data"]["image_size"]
    coarse = 255 * torch.rand(6, 3, height // 16, width // 16, device=device)
    images = F.interpolate(coarse, (height, width)).byte()[None]
    image_from_ego = torch.tensor(rig(6, height, width), device=device).float()[None]
    fit_norms(model, images, image_from_ego)
    bev, _ = model.features(images, image_from_ego, Ops())
    assert isinstance(model.head, SparseHead)
    make_busy(model.head, model.head.active_rows(bev, Ops())[0])
    return model, images, image_from_ego


def _stages(
    model: CameraDetector, images: Tensor, image_from_ego: Tensor
) -> dict[str, Callable[[Ops], object]]:
    view = partial(model.view, model.encoder(images), image_from_ego, images.shape[-2:])
    bev = view(Ops())
    assert isinstance(model.head, SparseHead)
    active_rows = partial(model.head.active_rows, model.decoder(bev)[0])
    return {
        "image encoder": lambda _: model.encoder(images),
        "view transform": view,
        "BEV decoder": lambda _: model.decoder(bev),
        "active rows and sparse convolution": active_rows,
        "tail": partial(model.head.detect, *active_rows(Ops())[:2]),
    }
