"""SimpleBEV as published: images to a vehicle mask."""

import torch
from torch import Tensor, nn

from flashbev_det.geometry.batch import Prediction, SimpleBEVBatch
from flashbev_det.models.decoder import BEVDecoder
from flashbev_det.models.encoder import ImageEncoder
from flashbev_det.models.layers import map_head
from flashbev_det.models.losses import MaskLosses, centre_loss, offset_loss, vehicle_loss
from flashbev_det.models.ops import Ops
from flashbev_det.models.view import SamplingView


class CameraSegmenter(nn.Module):
    """The camera model's parts, with two auxiliary maps and learned loss weights in place of the boxes."""

    pipeline = "simplebev"

    def __init__(self, encoder: ImageEncoder, view: SamplingView, decoder: BEVDecoder) -> None:
        super().__init__()
        self.encoder, self.view, self.decoder, self.grid = encoder, view, decoder, view.grid
        channels = decoder.channels
        self.centre, self.offset = map_head(channels, 1), map_head(channels, 2)
        # The published model has this head, and no loss for it. It is kept so that an import is whole.
        self.embedding = map_head(channels, channels).requires_grad_(False)
        self.log_variances = nn.Parameter(torch.zeros(3))  # Of the vehicle, centre and offset losses.

    def forward(self, images: Tensor, image_from_ego: Tensor, ops: Ops) -> Prediction:
        """Takes the images and projections of a `SimpleBEVBatch`."""
        return Prediction(
            vehicle_logits=self.decoder.vehicle(self.features(images, image_from_ego, ops))[:, 0]
        )

    def heat_map(self, images: Tensor, image_from_ego: Tensor, ops: Ops) -> Tensor:
        """As `CameraDetector.heat_map`."""
        return self.centre(self.features(images, image_from_ego, ops))[:, 0].sigmoid()

    def features(self, images: Tensor, image_from_ego: Tensor, ops: Ops) -> Tensor:
        return self.decoder.features(self.view(self.encoder(images), image_from_ego, images.shape[-2:], ops))

    def losses(self, batch: SimpleBEVBatch, ops: Ops) -> MaskLosses:
        features, labels = self._flipped_features(batch, ops), batch.labels
        vehicle = vehicle_loss(self.decoder.vehicle(features)[:, 0], labels.vehicle, labels.valid)
        centre = centre_loss(self.centre(features)[:, 0], labels.centre)
        offset = offset_loss(self.offset(features), labels.offset, labels.vehicle & labels.valid)
        weighted = torch.stack([10 * vehicle, centre / 2, offset / 2]) * (-self.log_variances).exp()
        return MaskLosses._make([*weighted, self.log_variances.sum() / 2])

    def _flipped_features(self, batch: SimpleBEVBatch, ops: Ops) -> Tensor:
        """The encoder sees the batch's mirrored images, and the decoder its flipped volumes."""
        levels = self.encoder(_flip(batch.images, batch.mirrored, -1))
        levels = [_flip(level, batch.mirrored, -1) for level in levels]
        projections = batch.image_from_ego.clone()
        for axis, (low, high, _) in enumerate((self.grid.x, self.grid.y)):
            # Sampling at low + high - x flips the volume, with no copy of it.
            flipped = batch.flipped[:, axis, None, None]
            projections[..., 3] += flipped * (low + high) * projections[..., axis]
            projections[..., axis] *= 1 - 2 * flipped
        features = self.decoder.features(self.view(levels, projections, batch.images.shape[-2:], ops))
        return _flip(_flip(features, batch.flipped[:, 0], -2), batch.flipped[:, 1], -1)


def _flip(maps: Tensor, chosen: Tensor, axis: int) -> Tensor:
    """Reverse those of (..., C, H, W) that `chosen` (...) marks."""
    return torch.where(chosen[..., None, None, None], maps.flip(axis), maps)
