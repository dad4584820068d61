"""The camera model: images to a vehicle mask and boxes."""

from torch import Tensor, nn

from flashbev_det.geometry.batch import CameraBatch, Prediction
from flashbev_det.models.attention import CrossAttentionView
from flashbev_det.models.decoder import BEVDecoder
from flashbev_det.models.encoder import ImageEncoder
from flashbev_det.models.heads import DenseHead, SparseHead
from flashbev_det.models.losses import Losses, check_weights, vehicle_loss
from flashbev_det.models.ops import Ops
from flashbev_det.models.view import SamplingView


class CameraDetector(nn.Module):
    """The weights scale the vehicle-mask and box losses against the heat maps'."""

    pipeline = "camera"

    def __init__(
        self,
        encoder: ImageEncoder,
        view: SamplingView | CrossAttentionView,
        decoder: BEVDecoder,
        head: SparseHead | DenseHead,
        vehicle_weight: float,
        box_weight: float,
    ) -> None:
        super().__init__()
        if view.grid != head.grid:
            raise ValueError("the view transform and the head must have the same grid")
        check_weights(vehicle_weight=vehicle_weight, box_weight=box_weight)
        self.encoder, self.view, self.decoder, self.head = encoder, view, decoder, head
        self.grid, self.vehicle_weight, self.box_weight = view.grid, vehicle_weight, box_weight

    def forward(self, images: Tensor, image_from_ego: Tensor, ops: Ops) -> Prediction:
        """Takes the fields of a `CameraBatch`, and never its labels."""
        bev, vehicle_logits = self.features(images, image_from_ego, ops)
        detections, active = self.head(bev, ops)
        return Prediction(detections, vehicle_logits, active)

    def losses(self, batch: CameraBatch, ops: Ops) -> Losses:
        labels = batch.labels
        bev, vehicle_logits = self.features(batch.images, batch.image_from_ego, ops)
        foreground, heat, box = self.head.losses(bev, labels.boxes, labels.classes, ops)
        vehicle = vehicle_loss(vehicle_logits, labels.vehicle, labels.valid)
        return Losses(self.vehicle_weight * vehicle, foreground, heat, self.box_weight * box)

    def heat_map(self, images: Tensor, image_from_ego: Tensor, ops: Ops) -> Tensor:
        """(B, X, Y) from 0 to 1: where objects' centres seem to be."""
        return self.head.heat_map(self.features(images, image_from_ego, ops)[0], ops)

    def features(self, images: Tensor, image_from_ego: Tensor, ops: Ops) -> tuple[Tensor, Tensor]:
        """The head's input (B, C, X, Y), and the vehicle logits (B, X, Y)."""
        return self.decoder(self.view(self.encoder(images), image_from_ego, images.shape[-2:], ops))
