# @package _global_
data:
  sweeps: 10

model:
  branches:
    lidar:
      _target_: flashbev_det.parts.LidarPillars
      grid: ${model.grid}
      channels: ${model.channels}
      point_channels: 32
      pillars: 2
      intensity: [12, 20]
