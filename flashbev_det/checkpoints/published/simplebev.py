"""SimpleBEV's tensors have our layouts, under other names."""

import re

import torch
from torch import Tensor

from flashbev_det.checkpoints.published.source import Source
from flashbev_det.parts import BEVModel

ENTRY = "model_state_dict"

# How our names begin within the branch, the stages or the task, and how theirs do. The first match counts.
_PREFIXES = {
    "encoder.backbone.conv1.": "encoder.backbone.0.",
    "encoder.backbone.bn1.": "encoder.backbone.1.",
    "encoder.backbone.layer1.": "encoder.backbone.4.",
    "encoder.backbone.layer2.": "encoder.backbone.5.",
    "encoder.backbone.layer3.": "encoder.layer3.",
    "encoder.neck.0.0.": "encoder.upsampling_layer.conv.0.",
    "encoder.neck.1.0.": "encoder.upsampling_layer.conv.3.",
    "encoder.neck.2.": "encoder.depth_layer.",
    "view.compressor.": "bev_compressor.",
    "decoder.down.0.0.0.": "decoder.first_conv.",
    "decoder.down.0.0.1.": "decoder.bn1.",
    "decoder.down.0.1.": "decoder.layer1.0.",
    "decoder.down.0.2.": "decoder.layer1.1.",
    "decoder.down.1.": "decoder.layer2.",
    "decoder.down.2.": "decoder.layer3.",
    **{f"decoder.up.{level}.conv.": f"decoder.up{level + 1}_skip.upsample_layer.1." for level in range(3)},
    **{
        f"{ours}.{our_layer}.": f"decoder.{theirs}_head.{their_layer}."
        for ours, theirs in (
            ("head", "segmentation"),
            ("centre", "instance_center"),
            ("offset", "instance_offset"),
            ("embedding", "feat"),
        )
        for our_layer, their_layer in (("0.0", "0"), ("1", "3"))
    },
}


def experiment(source: Source) -> str:
    """The two height modes differ in this one tensor."""
    return (
        "simplebev"
        if any(str(name).startswith("bev_compressor.") for name in source.left)
        else "flashbev_paper"
    )


def translate(source: Source, model: BEVModel) -> dict[str, Tensor]:
    weights = model.state_dict()
    for full_name, value in weights.items():
        name = re.sub(r"^(branches\.camera|stages|tasks\.masks)\.", "", full_name)
        if name == "learned.log_variances":
            losses = ("ce", "center", "offset")
            weights[full_name] = torch.stack([source.take(f"{loss}_weight", ()) for loss in losses])
        elif name not in ("encoder.mean", "encoder.std"):  # These are constants in their code.
            prefix = next(prefix for prefix in _PREFIXES if name.startswith(prefix))
            weights[full_name] = source.take(_PREFIXES[prefix] + name.removeprefix(prefix), value.shape)
    return weights
