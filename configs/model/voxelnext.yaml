_target_: flashbev_det.parts.BEVModel
frame: lidar
box_weight: 0.25

voxels:
  _target_: flashbev_det.models.Voxelizer
  grid: ${model.grid}
  points: 10
  training_voxels: 120000
  voxels: 160000

backbone:
  _target_: flashbev_det.models.VoxelBackbone
  widths: [16, 32, 64, "${model.channels}", "${model.channels}", "${model.channels}"]
  blocks: 2

head:
  _target_: flashbev_det.models.VoxelHead
  grid: ${model.grid}
  in_channels: ${model.channels}
  channels: 128
  score_threshold: 0.1
  nms_threshold: 0.2

channels: 128
grid:
  _target_: flashbev_ops.BEVGrid
  x: [-54, 54, 1440]
  y: [-54, 54, 1440]
  z: [-5, 3, 40]

branches:
  lidar:
    _target_: flashbev_det.parts.LidarBranch
    voxels: ${model.voxels}
    backbone: ${model.backbone}
stages: {}
tasks:
  boxes:
    _target_: flashbev_det.parts.BoxTask
    head: ${model.head}
    box_weight: ${model.box_weight}
    lidar_labels: true
