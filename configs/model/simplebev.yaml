defaults:
  - encoder: resnet
  - view: sampling
  - decoder: simplebev
  - _self_

_target_: flashbev_det.parts.BEVModel
frame: camera
encoder:
  backbone: resnet101.tv_in1k
view:
  height: stack
  pixels: simplebev
channels: 128
grid:  # From the reference camera: x forward, y right, z down.
  _target_: flashbev_ops.BEVGrid
  x: [-50, 50, 200]
  y: [-50, 50, 200]
  z: [-4, 6, 8]

branches:
  camera:
    _target_: flashbev_det.parts.CameraBranch
    encoder: ${model.encoder}
    view: ${model.view}
stages:
  join:
    _target_: flashbev_det.parts.AddMaps
  decoder: ${model.decoder}
tasks:
  masks:
    _target_: flashbev_det.parts.SimpleBEVTask
    grid: ${model.grid}
    channels: ${model.channels}
