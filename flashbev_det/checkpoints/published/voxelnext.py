"""VoxelNeXt's tensors are read as OpenPCDet stores them with spconv 2.2 or later.

Many of its layers have a bias just before a batch norm. Ours have none: we take it off the norm's running
mean, which gives the same results in evaluation and in training.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from flashbev_det.checkpoints.published.source import PublishedTensors
from flashbev_det.models.heads.branches import Branches
from flashbev_det.parts import BEVModel

ENTRY = "model_state"

_BACKBONE = "branches.lidar.backbone"
_HEAD = "tasks.boxes.head"
_BOX_BRANCHES = ("center", "center_z", "dim", "rot", "vel")


def experiment(source: PublishedTensors) -> str:
    return "voxelnext"


def translate(source: PublishedTensors, model: BEVModel) -> dict[str, Tensor]:
    source.take("global_step", (1,))  # Nothing reads it.
    own = model.state_dict()
    weights = {}
    for ours, conv, norm, biased in _convolutions(model):
        shape = own[f"{ours}.conv.weight"].shape
        weights[f"{ours}.conv.weight"] = source.take(f"backbone_3d.{conv}.weight", shape)
        bias = f"backbone_3d.{conv}.bias" if biased else None
        statistics = _norm(source, f"backbone_3d.{norm}", shape[0], bias)
        weights |= {f"{ours}.norm.{name}": value for name, value in statistics.items()}

    groups = [f"dense_head.heads_list.{group}" for group in range(len(model.box_head.box.bias))]
    for ours, packed, names in (
        ("heat", model.box_head.heat, [f"{group}.hm" for group in groups]),
        ("box", model.box_head.box, [f"{group}.{branch}" for group in groups for branch in _BOX_BRANCHES]),
    ):
        weights |= {
            f"{_HEAD}.{ours}.{name}": value for name, value in _branches(source, names, packed).items()
        }
    return weights


def _convolutions(model: BEVModel) -> Iterator[tuple[str, str, str, bool]]:
    """Yield our name for each convolution with its norm, their two, and whether theirs has a bias."""
    yield f"{_BACKBONE}.stem", "conv_input.0", "conv_input.1", False
    for stage, layers in enumerate(model.branches["lidar"].backbone.stages):
        ours = f"{_BACKBONE}.stages.{stage}"
        theirs = f"conv{stage + 1}"
        if stage:
            yield f"{ours}.entry", f"{theirs}.0.0", f"{theirs}.0.1", False
        for block in range(len(layers.blocks)):
            prefix = f"{theirs}.{block + 1 if stage else block}"
            yield f"{ours}.blocks.{block}.first", f"{prefix}.conv1", f"{prefix}.bn1", True
            yield f"{ours}.blocks.{block}.second", f"{prefix}.conv2", f"{prefix}.bn2", True
    yield f"{_BACKBONE}.out", "conv_out.0", "conv_out.1", False
    yield _HEAD, "shared_conv.0", "shared_conv.1", True


def _norm(source: PublishedTensors, name: str, channels: int, bias_before: str | None) -> dict[str, Tensor]:
    tensors = {
        field: source.take(f"{name}.{field}", (channels,))
        for field in ("weight", "bias", "running_mean", "running_var")
    }
    if bias_before:
        tensors["running_mean"] = tensors["running_mean"] - source.take(bias_before, (channels,))
    return {**tensors, "num_batches_tracked": source.take(f"{name}.num_batches_tracked", ())}


def _branches(source: PublishedTensors, names: Sequence[str], packed: Branches) -> dict[str, Tensor]:
    channels = packed.hidden.shape[-1]
    branches = []
    for name, width in zip(names, packed.widths * len(packed.bias), strict=True):
        norm = _norm(source, f"{name}.0.1", channels, f"{name}.0.0.bias")
        branches.append(
            {
                "hidden": _pointwise(source, f"{name}.0.0.weight", channels, channels),
                "scale": norm["weight"],
                "shift": norm["bias"],
                "running_mean": norm["running_mean"],
                "running_var": norm["running_var"],
                "output": _pointwise(source, f"{name}.1.weight", channels, width),
                "bias": source.take(f"{name}.1.bias", (width,)),
            }
        )
    return {
        field: torch.cat([branch[field] for branch in branches]).reshape(value.shape)
        for field, value in packed.state_dict().items()
    }


def _pointwise(source: PublishedTensors, name: str, inputs: int, outputs: int) -> Tensor:
    """Take a weight (out, in). spconv declares it as (out, 1, 1, in), but reads it as (in, out)."""
    return source.take(name, (outputs, 1, 1, inputs)).reshape(inputs, outputs).T
