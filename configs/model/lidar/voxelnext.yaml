# @package _global_
# The voxels and the backbone are those of model=voxelnext, so that its checkpoints fit.
# experiment=auto fits them to the dataset instead.
data:
  sweeps: 10

model:
  voxels:
    _target_: flashbev_det.models.Voxelizer
    grid:
      _target_: flashbev_ops.BEVGrid
      x: [-54, 54, 1440]
      y: [-54, 54, 1440]
      z: [-5, 3, 40]
    points: 10
    training_voxels: 120000
    voxels: 16777216  # Only the published model drops voxels in evaluation.
  backbone:
    _target_: flashbev_det.models.VoxelBackbone
    widths: [16, 32, 64, "${model.channels}", "${model.channels}", "${model.channels}"]
    blocks: 2
  branches:
    lidar:
      _target_: flashbev_det.parts.DenseLidarBranch
      grid: ${model.grid}
      channels: ${model.channels}
      voxels: ${model.voxels}
      backbone: ${model.backbone}
      mount: [0.94, 0.0, 1.84, -90.0]  # nuScenes' LIDAR_TOP.
