defaults:
  - encoder: resnet
  - view: sampling
  - decoder: simplebev
  - head: voxelnext
  - _self_
  - time: null
  - position: null
  - radar: null
  - lidar: null
  - depth: null
  - attributes: null
  - velocity: null
  - objective: null
  - map: null
  - occupancy: null

_target_: flashbev_det.parts.BEVModel
frame: ego
grid:
  _target_: flashbev_ops.BEVGrid
  x: [-50, 50, 200]
  y: [-50, 50, 200]
  z: [-5, 5, 8]
channels: 128
vehicle_weight: 10.0
box_weight: 0.25
time: null
position: null

branches:
  camera:
    _target_: flashbev_det.parts.CameraBranch
    encoder: ${model.encoder}
    view: ${model.view}
stages:
  join:
    _target_: flashbev_det.parts.AddMaps
  time: ${model.time}
  position: ${model.position}
  decoder: ${model.decoder}
tasks:
  masks:
    _target_: flashbev_det.parts.MaskTask
    grid: ${model.grid}
    channels: ${model.channels}
    classes: [vehicle]
    weight: ${model.vehicle_weight}
  boxes:
    _target_: flashbev_det.parts.BoxTask
    head: ${model.head}
    box_weight: ${model.box_weight}
