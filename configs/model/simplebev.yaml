defaults:
  - encoder: resnet
  - view: sampling
  - decoder: simplebev
  - _self_

_target_: flashbev_det.models.CameraSegmenter
encoder:
  backbone: resnet101.tv_in1k
view:
  height: stack
  pixels: simplebev

# Shared by the parts.
channels: 128
grid:  # Low, high and cells, in metres from the reference camera: x forward, y right, z down.
  _target_: flashbev_ops.BEVGrid
  x: [-50, 50, 200]
  y: [-50, 50, 200]
  z: [-4, 6, 8]
