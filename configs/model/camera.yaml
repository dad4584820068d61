defaults:
  - encoder: resnet
  - view: sampling
  - decoder: simplebev
  - head: voxelnext
  - _self_

_target_: flashbev_det.models.CameraDetector
vehicle_weight: 10.0
box_weight: 0.25

# Shared by the parts.
channels: 128
grid:  # Low, high and cells, in metres of the ego frame.
  _target_: flashbev_ops.BEVGrid
  x: [-50, 50, 200]
  y: [-50, 50, 200]
  z: [-5, 5, 8]
