"""The model classes of release 0.1, as constructors of `BEVModel`. `flashbev_det.models` gives them out."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

from hydra.utils import get_object
from torch import Tensor, nn

from flashbev_det import parts
from flashbev_det.checkpoints.migrations import DECODER, RELEASED_DECODER
from flashbev_det.core.batch import Cameras, Detections, Frame
from flashbev_det.models.layers import map_head
from flashbev_det.settings.schema import Config


def arguments(config: Config) -> Config:
    """Those keys of a `model` group that its class takes. The others only feed its parts."""
    decoder = config.get("decoder") or {}
    if decoder.get("_target_") == RELEASED_DECODER:
        decoder["_target_"] = DECODER
        if "decoder" in config.get("stages", {}):
            config["stages"]["decoder"] = decoder
    elif _has_released_decoder(config):
        name = "CameraDetector" if "head" in config else "CameraSegmenter"
        config = {**config, "_target_": f"flashbev_det.models.{name}"}
    taken = inspect.signature(get_object(config["_target_"])).parameters
    if any(each.kind == each.VAR_KEYWORD for each in taken.values()):  # A subclass of a released class.
        left_out = ("grid", "channels", "frame", "branches", "stages", "tasks")
        return {key: value for key, value in config.items() if key not in left_out}
    return {key: value for key, value in config.items() if key in ("_target_", *taken)}


def _has_released_decoder(config: Config) -> bool:
    """Whether `model.decoder` is a user's class that gives the vehicle logits itself."""
    target = (config.get("decoder") or {}).get("_target_", "")
    return bool(target) and config["_target_"].endswith(".BEVModel") and _gives_logits(get_object(target))


def _gives_logits(decoder: Any) -> bool:
    is_stage = isinstance(decoder, type) and issubclass(decoder, parts.Stage)
    return not is_stage or issubclass(decoder, BEVDecoder)


class BEVDecoder(parts.UNetDecoder):
    """The decoder with the vehicle head inside. It gives the features and the vehicle logits."""

    def __init__(self, channels: int, widths: Sequence[int], blocks: int) -> None:
        super().__init__(channels, widths, blocks)
        self.vehicle = map_head(channels, 1)
        nn.init.constant_(self.vehicle.get_parameter("1.bias"), -3.0)

    def forward(self, bev: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        features = self.features(bev)
        return features, self.vehicle(features)[:, 0]

    def features(self, bev: Tensor) -> Tensor:
        return parts.UNetDecoder.forward(self, bev)


class _Prediction(NamedTuple):
    detections: Detections | None
    vehicle_logits: Tensor | None
    active: Tensor | None


class _Released(parts.BEVModel):
    """Also takes plain tensors in place of a `Frame`, and has its parts under their released names."""

    def forward(self, *inputs: Any) -> Any:
        if isinstance(inputs[0], Frame):
            return super().forward(*inputs)
        frame = Frame(lidar=inputs[0]) if self.frame == "lidar" else Frame(Cameras(*inputs[:2]))
        found = super().forward(frame, inputs[-1])
        return _Prediction(found.detections, found.masks.get("vehicle"), found.active)

    encoder = property(lambda self: self.branches["camera"].encoder)
    view = property(lambda self: self.branches["camera"].view)
    decoder = property(lambda self: self.stages["decoder"])
    voxels = property(lambda self: self.branches["lidar"].voxels)
    backbone = property(lambda self: self.branches["lidar"].backbone)
    head = property(lambda self: self.tasks["boxes"].head)


class CameraDetector(_Released):
    def __init__(
        self, encoder: Any, view: Any, decoder: Any, head: Any, vehicle_weight: float, box_weight: float
    ) -> None:
        gives_logits = _gives_logits(type(decoder))
        masks = parts.MaskTask(
            view.grid, 1 if gives_logits else decoder.channels, ["vehicle"], vehicle_weight
        )
        boxes = (_BoxesOfFeatures if gives_logits else parts.BoxTask)(head, box_weight)
        if gives_logits:
            masks.head = _GivenLogits()
        camera, tasks = parts.CameraBranch(encoder, view), {"masks": masks, "boxes": boxes}
        super().__init__("ego", view.grid, {"camera": camera}, {"decoder": decoder}, tasks)


class CameraSegmenter(_Released):
    def __init__(self, encoder: Any, view: Any, decoder: Any) -> None:
        masks, camera = parts.SimpleBEVTask(view.grid, decoder.channels), parts.CameraBranch(encoder, view)
        if _gives_logits(type(decoder)):  # This model always called the decoder's two halves apart.
            masks.head, decoder.forward = decoder.vehicle, decoder.features
            del decoder.vehicle
        super().__init__("camera", view.grid, {"camera": camera}, {"decoder": decoder}, {"masks": masks})


class LidarDetector(_Released):
    def __init__(self, voxels: Any, backbone: Any, head: Any, box_weight: float) -> None:
        lidar, boxes = parts.LidarBranch(voxels, backbone), parts.BoxTask(head, box_weight, lidar_labels=True)
        super().__init__("lidar", voxels.grid, {"lidar": lidar}, {}, {"boxes": boxes})


class _GivenLogits(nn.Module):
    def forward(self, decoded: tuple[Tensor, Tensor]) -> Tensor:
        return decoded[1][:, None]


class _BoxesOfFeatures(parts.BoxTask):
    def _inputs(self, bev: Any) -> tuple[Any, ...]:
        return bev[:1]
