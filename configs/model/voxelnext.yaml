_target_: flashbev_det.models.LidarDetector
box_weight: 0.25

voxels:
  _target_: flashbev_det.models.Voxelizer
  grid: ${model.grid}
  points: 10  # That count in a voxel.
  training_voxels: 120000  # The most in a sample.
  voxels: 160000  # The same in evaluation.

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

# Shared by the parts.
channels: 128
grid:  # Low, high and voxels, in metres of the LiDAR's frame.
  _target_: flashbev_ops.BEVGrid
  x: [-54, 54, 1440]
  y: [-54, 54, 1440]
  z: [-5, 3, 40]
