"""SimpleBEV's tensors have our layouts, under other names."""

import re

import torch
from torch import Tensor

from flashbev_det.checkpoints.published.source import PublishedTensors
from flashbev_det.parts import BEVModel

ENTRY = "model_state_dict"

_COMPRESSOR = "bev_compressor.0.weight"
_CONSTANTS = ("encoder.mean", "encoder.std")  # In their code, and so not in their files.
# By the compressor's inputs, of which the first 1,024 are the cameras'.
_VARIANTS = {1152: "simplebev_radar", 1025: "simplebev_radar_binary", 1032: "simplebev_lidar"}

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


def experiment(source: PublishedTensors) -> str:
    """Tell the variant by its compressor. One of an unknown shape is later refused as the camera's."""
    if not any(str(name).startswith("bev_compressor.") for name in source.left):
        return "flashbev_paper"
    shape: tuple[int, ...] = getattr(source.left.get(_COMPRESSOR), "shape", ())
    return _VARIANTS.get(shape[1], "simplebev") if len(shape) == 4 else "simplebev"


def translate(source: PublishedTensors, model: BEVModel) -> dict[str, Tensor]:
    weights = model.state_dict()
    if compressors := [name for name in weights if ".compressor." in name]:  # One for each branch.
        widths = [weights[name].shape[1] for name in compressors]
        whole = source.take(_COMPRESSOR, (len(weights[compressors[0]]), sum(widths), 3, 3))
        weights.update(zip(compressors, whole.split(widths, 1), strict=True))
    for full_name, value in weights.items():
        name = re.sub(r"^(branches\.camera|stages|tasks\.masks)\.", "", full_name)
        if name == "learned.log_variances":
            losses = ("ce", "center", "offset")
            weights[full_name] = torch.stack([source.take(f"{loss}_weight", ()) for loss in losses])
        elif full_name not in compressors and name not in _CONSTANTS:
            prefix = next(prefix for prefix in _PREFIXES if name.startswith(prefix))
            weights[full_name] = source.take(_PREFIXES[prefix] + name.removeprefix(prefix), value.shape)
    return weights
